"""A run that is saved and loaded is the run that was never stopped."""

import collections
import itertools
import re

import numpy as np
import pytest
from checkpoint_runs import arrays, assert_conforms, assert_identical, busy_adam, gradients, outcome, start, train

import unifiedopt as uo
from unifiedopt import rules

ENGINES = ("reference", "ops", "native", "fused")
BUILT_IN_RULES = [rule for rule in rules.RULES.values() if rule.__module__.startswith("unifiedopt.")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("into", [False, True])
def test_resumes_bit_for_bit_in_the_middle_of_an_accumulation(backend, path, into):
    opt = busy_adam()
    weights = train(opt, start(), range(7))
    uo.save(path, opt, weights)
    saved, norm = outcome(opt, weights), opt.global_norm
    unbroken = outcome(opt, train(opt, weights, range(7, 13)))

    loaded, weights = uo.load(path, into=start(seed=5) if into else None)
    assert_identical(outcome(loaded, weights), saved)
    assert (loaded.to_config(), loaded.global_norm) == (opt.to_config(), norm)
    assert_identical(outcome(loaded, train(loaded, weights, range(7, 13))), unbroken)


@pytest.mark.parametrize("rule", BUILT_IN_RULES)
def test_every_rule_resumes_bit_for_bit(rule, path):
    opt = rule(0.05, engine="reference")
    weights = train(opt, start(), range(6))
    uo.save(path, opt, weights)
    loaded, loaded_weights = uo.load(path)
    assert type(loaded) is rule
    assert_identical(
        outcome(loaded, train(loaded, loaded_weights, range(6, 9))), outcome(opt, train(opt, weights, range(6, 9)))
    )


def test_any_engine_resumes_on_any_other(backend, path):
    def adam(engine):
        return uo.Adam(uo.schedules.Cosine(0.1, 8), epsilon=1e-3, engine=engine)

    for first, second in zip(ENGINES, ENGINES[1:] + ENGINES[:1]):
        opt = adam(first)
        weights = train(opt, start(), range(3))
        uo.save(path, opt, weights)
        unbroken = outcome(opt, train(opt, weights, range(3, 6)))
        same, weights = uo.load(path)
        assert_identical(outcome(same, train(same, weights, range(3, 6))), unbroken)
        other, weights = uo.load(path, engine=second)
        assert_conforms(uo.to_numpy(train(other, weights, range(3, 6))), unbroken, arrays(1000))
        assert (same.engine, other.engine) == (first, second)


@pytest.mark.parametrize(("dtype", "bound"), [("float64", 1e-10), ("float32", 1e-4)])
def test_a_run_moves_from_numpy_to_each_backend_and_back(backend, path, dtype, bound):
    with uo.use_backend("numpy"):
        opt = busy_adam("reference")
        weights = train(opt, start(dtype), range(4), dtype)
        uo.save(path, opt, weights)
        unbroken = uo.to_numpy(train(opt, weights, range(4, 15), dtype))
    opt, weights = uo.load(path, engine="ops")
    uo.save(path, opt, train(opt, weights, range(4, 11), dtype))
    with uo.use_backend("numpy"):
        opt, weights = uo.load(path)
        assert_conforms(train(opt, weights, range(11, 15), dtype), unbroken, arrays(1000, dtype), bound)


@pytest.mark.backend("torch", "tensorflow", "paddle", "jax", "mlx")
def test_a_run_visits_every_backend(path):
    opt = busy_adam("reference")
    unbroken = train(opt, start(), range(20))
    uo.save(path, busy_adam(), start())
    for visit, name in enumerate(("torch", "tensorflow", "mlx", "paddle", "jax")):
        uo.set_backend(name)
        opt, weights = uo.load(path)
        weights = train(opt, weights, range(4 * visit, 4 * visit + 4))
        uo.save(path, opt, weights)
    assert_conforms(uo.to_numpy(weights), unbroken, arrays(1000))


def test_resumes_at_every_step_of_warm_up_and_decay(backend, path):
    schedule = uo.schedules.Cosine(0.1, 6, warmup_steps=3)
    opt = uo.Adam(schedule, engine="ops")
    unbroken = outcome(opt, train(opt, start(), range(7)))
    opt, weights = uo.Adam(schedule, engine="ops"), start()
    for step in range(7):
        uo.save(path, opt, weights)
        opt, weights = uo.load(path)
        assert opt.learning_rate_at(opt.step_count) == schedule(step)
        weights = train(opt, weights, [step])
    assert_identical(outcome(opt, weights), unbroken)


@pytest.mark.parametrize("at_load", [False, True])
def test_a_rate_that_is_changed_after_resuming_is_the_one_used(backend, path, at_load):
    opt = uo.SGD(uo.schedules.Cosine(0.1, 6), engine="ops")
    uo.save(path, opt, train(opt, start(), range(2)))
    opt, weights = uo.load(path, **({"learning_rate": 0.5} if at_load else {}))
    if not at_load:
        opt.learning_rate = 0.5
    before = uo.to_numpy(weights)["kernel"]
    after = uo.to_numpy(train(opt, weights, [2]))["kernel"]
    np.testing.assert_allclose(before - after, 0.5 * arrays(2, size=0.1)["kernel"], rtol=1e-10)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_weights_keep_their_float32_state(backend, path, dtype):
    opt = uo.Adam(1e-4, engine="ops")  # too small a step for the weights alone to show
    weights = train(opt, start(dtype), range(3), dtype)
    uo.save(path, opt, weights)
    unbroken = outcome(opt, train(opt, weights, range(3, 6), dtype))
    for into in (None, start(dtype, seed=5)):
        loaded, weights = uo.load(path, into=into)
        assert {slot.dtype.name for slot in loaded.state()["kernel"].values()} == {"float32"}
        assert_identical(outcome(loaded, train(loaded, weights, range(3, 6), dtype)), unbroken)


def test_counts_of_late_and_lazy_weights_sparse_sums_and_skips_are_kept(backend, path):
    def step(opt, weights, number):
        given = gradients(number)
        given["table"] = uo.SparseRows(uo.tensor([number % 5]), uo.tensor(np.full((1, 2), 0.1 * number + 0.1)))
        if number < 4 or number % 3:
            given["bias"] = None
        if number == 1:
            given["scale"] = uo.tensor(np.array(np.inf))
        return opt.apply_gradients(given, weights)

    ends = []
    for stop in (None, 7):
        opt, weights = (
            uo.Adam(0.1, sparse_update="lazy", accumulate_steps=2, skip_nonfinite=True, engine="ops"),
            start(),
        )
        for number in range(14):
            if number == stop:
                uo.save(path, opt, weights)
                opt, weights = uo.load(path)
            weights = step(opt, weights, number)
        ends.append(outcome(opt, weights))
    assert opt.skipped_steps == 1
    assert_identical(*ends)


def test_the_nesting_comes_back(backend, path):
    a, b, c, d, e = (uo.variables(np.full(2, float(value))) for value in range(5))
    pair = collections.namedtuple("pair", "left right")
    uo.save(path, uo.SGD(), {"é/1": [a, (b, None)], 7: {"": c}, "named": pair(d, e), "empty": []})
    plain = repr(uo.to_numpy(uo.load(path)[1]))
    a, b, c, d, e = (np.full(2, float(value)) for value in range(5))
    assert plain == repr({"é/1": [a, (b, None)], 7: {"": c}, "named": {"left": d, "right": e}, "empty": []})


@pytest.mark.parametrize("value", [np.array(2.0), np.zeros((0, 3)), np.arange(6.0).reshape(2, 3)])
def test_one_tensor_alone(backend, path, value):
    opt = uo.Momentum(0.1, engine="ops")
    weight = opt.apply_gradients(uo.tensor(np.ones_like(value)), uo.variables(value))
    uo.save(path, opt, weight)
    for into in (None, uo.variables(np.zeros_like(value))):
        loaded, back = uo.load(path, into)
        assert_identical(outcome(loaded, {"w": back}), outcome(opt, {"w": weight}))


def test_strided_and_byte_swapped_arrays_are_saved_by_value(path):
    table = np.arange(24.0).reshape(4, 6)
    weights = {"transposed": table.copy().T, "sliced": table.copy()[::-2, 1::2], "swapped": table.astype(">f8")}
    uo.save(path, uo.SGD(), weights)
    for name, value in uo.load(path)[1].items():
        np.testing.assert_array_equal(value, weights[name])


def test_tied_weights_stay_tied_or_are_refused(backend, path):
    with uo.use_backend("numpy"):
        shared = np.ones(3)
        uo.save(path, uo.Adam(), {"in": shared, "out": shared})
    with pytest.raises(uo.InvalidValueError, match="nothing for 'out'"):
        uo.load(path, into=uo.variables({"in": shared, "out": shared}))
    if backend in ("jax", "mlx"):
        with pytest.raises(uo.UnsupportedError, match="listed twice"):
            uo.load(path)
    else:
        weights = uo.load(path)[1]
        assert weights["in"] is weights["out"]


def test_state_follows_the_object_when_the_save_names_it_otherwise(path):
    """Trained as a list, where the pattern picks the second weight; saved as a dict."""
    weights, opt = start(), uo.Adam(0.1, groups=[uo.Group("^1$", learning_rate=0.5)], engine="reference")

    def steps(opt, weights, numbers):
        for number in numbers:
            opt.apply_gradients(list(gradients(number).values()), list(weights.values()))
        return weights

    uo.save(path, opt, dict(reversed(steps(opt, weights, range(3)).items())))
    loaded, back = uo.load(path)
    assert loaded.learning_rate_at(3, "bias") == 0.5
    assert_identical(train(loaded, back, range(3, 6)), steps(opt, weights, range(3, 6)))


def test_a_save_that_would_lose_state_is_refused(backend, path):
    opt = busy_adam(accumulate_steps=1)
    weights = train(opt, start(), range(2))
    with pytest.raises(uo.InvalidValueError, match="state for 'bias'"):
        uo.save(path, opt, {name: weight for name, weight in weights.items() if name != "bias"})
    assert not path.exists()


def test_averages_are_not_saved_or_loaded_as_the_weights(path):
    opt = busy_adam()
    weights = train(opt, start(), range(3))
    uo.save(path, opt, weights)
    with opt.averaged(weights):
        with pytest.raises(uo.UnsupportedError, match="averages"):
            uo.save(path, opt, weights)
        with pytest.raises(uo.UnsupportedError, match="averages"):
            uo.load(path, weights, optimizer=opt)


class Halving(uo.schedules.Schedule):
    def rate(self, xp, step):
        return 0.1 * 0.5**step


def by_name(name, step):
    return 0.01 * len(name) / (1 + step)


@pytest.mark.parametrize(
    "code",
    [
        {"learning_rate": lambda step: 0.1 / (1 + step)},
        {"learning_rate": by_name},
        {"learning_rate": Halving()},
        {"exclude_from_weight_decay": ["scale", lambda name: name == "bias"]},
        {"exclude_from_weight_decay": re.compile("BIAS", re.IGNORECASE)},
        {"groups": [uo.Group(lambda name: name == "table", uo.SGD(lambda step: 0.3))]},
    ],
)
def test_python_functions_are_asked_for_at_load(path, code):
    opt = busy_adam(**code)
    weights = train(opt, start(), range(4))
    uo.save(path, opt, weights)
    unbroken = outcome(opt, train(opt, weights, range(4, 9)))
    with pytest.raises(uo.InvalidValueError, match=rf"Python function.*uo.load\(path, {next(iter(code))}=\.\.\.\)"):
        uo.load(path)
    with pytest.raises(uo.InvalidValueError, match="Python function"):
        uo.load(path, optimizer=uo.AdamW())
    for arguments in (code, {"optimizer": uo.AdamW(engine="ops", **code)}):
        loaded, weights = uo.load(path, **arguments)
        assert_identical(outcome(loaded, train(loaded, weights, range(4, 9))), unbroken)


def test_options_at_load_are_checked(path):
    opt = busy_adam()
    uo.save(path, opt, train(opt, start(), range(2)))
    for options, message in [
        ({"lr": 0.1}, "lr"),
        ({"beta_1": 2}, "beta_1"),
        ({"accumulate_steps": 2}, "accumulated 2 gradients"),
        ({"mapping": {}}, "into="),
        ({"optimizer": uo.Adam()}, "saved by AdamW"),
        ({"optimizer": "adam"}, "optimizer must be"),
    ]:
        with pytest.raises(uo.UnifiedOptError, match=message):
            uo.load(path, **options)


def test_arguments_in_the_wrong_order_are_refused(path):
    right = (path, uo.Adam(), start())
    for arguments in [*itertools.islice(itertools.permutations(right), 1, None), (*right[:2], None)]:
        with pytest.raises(uo.InvalidTypeError):
            uo.save(*arguments)


@pytest.mark.backend("jax")
def test_float64_is_not_narrowed_on_jax(path):
    import jax

    uo.save(path, uo.Adam(), start())
    uo.set_backend("jax")
    with jax.enable_x64(False), pytest.raises(uo.InvalidTypeError, match="JAX_ENABLE_X64"):
        uo.load(path)
