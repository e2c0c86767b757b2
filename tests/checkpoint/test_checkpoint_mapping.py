"""A mapping that splits and merges arrays."""

import numpy as np
import pytest
from checkpoint_runs import assert_identical

import unifiedopt as uo
from unifiedopt.checkpoint.file import read
from unifiedopt.step.recoding import without_codes

pytestmark = pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning")
RANDOM = np.random.default_rng(0)
START, *GRADIENTS = RANDOM.normal(size=(6, 4, 3))
SPLIT = {"a": ("whole", lambda w: w[:1].T), "b": ("whole", lambda w: w[1:])}
MERGE = {"whole": (["a", "b"], lambda a, b: np.concatenate([a.T, b]))}


def whole(array):
    return {"whole": array.copy()}


def parts(array):
    return {"a": array[:1].T.copy(), "b": array[1:].copy()}


def train(opt, weights, form, gradients):
    for gradient in gradients:
        weights = opt.apply_gradients({name: uo.tensor(g) for name, g in form(gradient).items()}, weights)
    return weights


@pytest.mark.parametrize(("old", "new", "mapping"), [(whole, parts, SPLIT), (parts, whole, MERGE)])
def test_a_run_goes_on_in_the_other_form(path, backend, old, new, mapping):
    def adam():
        return uo.AdamW(0.1, ema_decay=0.5, accumulate_steps=2, engine="reference")

    opt, unbroken = adam(), adam()
    uo.save(path, opt, train(opt, uo.variables(old(START)), old, GRADIENTS[:3]))
    opt, weights = uo.load(path, into=uo.variables(new(0 * START)), mapping=mapping)
    weights, wanted = train(opt, weights, new, GRADIENTS[3:]), train(unbroken, uo.variables(new(START)), new, GRADIENTS)
    assert_identical(uo.to_numpy(weights), uo.to_numpy(wanted))
    for name, slots in unbroken.state().items():
        assert_identical(opt.state()[name], slots)


def test_a_part_of_an_array_and_a_padded_one(path):
    opt = uo.Adagrad(0.1, initial_accumulator_value=0.5, engine="reference")
    uo.save(path, opt, old := train(opt, whole(START), whole, GRADIENTS))
    _, weights = uo.load(path, into={"b": np.zeros((3, 3))}, mapping={"b": SPLIT["b"], None: "whole"})
    np.testing.assert_array_equal(weights["b"], old["whole"][1:])
    grown = {"whole": ("whole", lambda w: np.pad(w, ((0, 1), (0, 0))))}
    new, weights = uo.load(path, into=whole(np.ones((5, 3))), mapping=grown)
    np.testing.assert_array_equal(weights["whole"], [*old["whole"], [0, 0, 0]])
    np.testing.assert_array_equal(new.state()["whole"]["a"], [*opt.state()["whole"]["a"], [0.5, 0.5, 0.5]])


def test_a_sum_keeps_the_value_and_says_that_training_differs(path):
    uo.save(path, uo.Adam(), {"a": START[0], "b": START[1]})
    with pytest.warns(uo.UnifiedOptWarning, match="'sum' are sums"):
        _, weights = uo.load(path, into={"sum": np.zeros(3)}, mapping={"sum": (["a", "b"], lambda a, b: a + b)})
    np.testing.assert_array_equal(weights["sum"], START[0] + START[1])


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"a": None, "b": SPLIT["b"]}, "only a part of the saved 'whole'; give its other 3 values"),
        (SPLIT | {"a": ("whole", lambda w: w[1:2].T)}, "twice"),
        (SPLIT | {"a": ("whole", lambda w: w[:1])}, r"has shape \(3, 1\).*gives \(1, 3\)"),
        (SPLIT | {"a": ("whole", lambda w: w[:1].T * 2)}, "only move the values"),
        (SPLIT | {"a": ("whole", lambda w: w[:1].T + 1)}, "only move the values"),
        (SPLIT | {"a": ("whole", lambda w, other: w)}, "fails on arrays of shapes"),
        (SPLIT | {"a": (["whole", "other"], np.add)}, "names the saved 'other'"),
        (SPLIT | {"a": ([], np.add)}, "must be a saved name"),
    ],
)
def test_a_bad_split_is_refused_and_changes_nothing(path, mapping, message):
    uo.save(path, uo.Adam(), whole(START))
    weights = parts(0 * START)
    with pytest.raises(uo.UnifiedOptError, match=message):
        uo.load(path, into=weights, mapping=mapping)
    assert not any(array.any() for array in weights.values())


@pytest.mark.parametrize(("bits", "bound"), [(16, 0), (8, 0.03)])
@pytest.mark.parametrize(("new", "mapping"), [(parts, SPLIT), (lambda w: whole(w.T), {"whole": ("whole", (1, 0))})])
def test_compact_state_moves_too(path, bits, bound, new, mapping):
    def half(form):
        return lambda array: form(array.astype("bfloat16"))

    opt = uo.Adam(0.1, state_bits=bits, engine="reference")
    uo.save(path, opt, train(opt, half(whole)(START), half(whole), GRADIENTS[:1]))
    opt, weights = uo.load(path, into=half(new)(0 * START), mapping=mapping)
    saved = without_codes(read(path)["weights"]["whole"]["slots"])
    for slot in ("m", "v", "master"):
        for name, wanted in new(saved[slot].astype(float)).items():
            got = without_codes(opt.state_dict(weights)["weights"][name]["slots"])[slot].astype(float)
            np.testing.assert_allclose(got, wanted, rtol=bound * (slot != "master"))
