"""Steps whose set of None gradients keeps changing, as with experts or layer drop, and gradients of any size."""

import gc
import itertools

import numpy as np
import pytest
from core_support import advance, arrays, assert_close, dense, gradients_like, train

import unifiedopt as uo
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt.step.plan import Plan

START = arrays(table=(6, 3), **{f"w{i}": (3, 2 + i % 2) for i in range(5)})


def dropped(steps, sparse=False):
    random = np.random.default_rng(2)
    for gradients in gradients_like(START, steps):
        gradients["table"] = uo.SparseRows([4, 1, 4], gradients["table"][:3])
        gradients["table"] = gradients["table"] if sparse else dense(gradients["table"], 6)
        yield {name: g if random.random() < 0.5 else None for name, g in gradients.items()}


def each_alone(rule, options, gradients):
    """Without a global norm or a window, a weight does not depend on the others, so each gets an optimizer."""
    with uo.use_backend("numpy"):
        own = {name: [g[name] for g in gradients if g[name] is not None] for name in START}
        return {name: train(rule(0.1, engine="reference", **options), START[name], own[name]) for name in START}


@pytest.mark.parametrize("engine", ["auto", "ops", "native", "without numba"])
@pytest.mark.parametrize("rule", [uo.Nadam, uo.Lamb])
def test_each_weight_goes_by_its_own_count(backend, rule, engine, monkeypatch):
    if engine == "without numba":
        monkeypatch.setattr(NUMBA, "takes", lambda *_: False)
    options, gradients = {"weight_decay": 0.1, "clip_norm": 2.0, "ema_decay": 0.5}, list(dropped(12))
    opt = rule(0.1, engine="auto" if engine == "without numba" else engine, **options)
    rounds = engine == "native" and backend == "paddle"
    assert_close(train(opt, START, gradients), each_alone(rule, options, gradients), 2e-5 if rounds else 1e-11)


@pytest.mark.parametrize(
    "options", [{"global_clip_norm": 1.0}, {"accumulate_steps": 2, "lazy": "table", "global_clip_norm": 1.0}], ids=len
)
def test_plans_stop_being_made(backend, options, monkeypatch):
    gradients, made, commit = list(dropped(90, sparse=True)), [], Plan.commit
    with uo.use_backend("numpy"), monkeypatch.context() as patch:
        patch.setattr("unifiedopt.step.plans.PATTERNS_KEPT", 1000)
        expected = train(uo.Adam(0.1, engine="reference", **options), START, gradients)
    opt = uo.Adam(0.1, **options)
    weights = advance(opt, uo.variables(START), gradients[:40])
    monkeypatch.setattr(Plan, "commit", lambda *args: made.append(None) or commit(*args))
    assert_close(advance(opt, weights, gradients[40:]), expected)
    assert not made


def test_a_bad_gradient_is_still_refused():
    opt = uo.Adam()
    weights = advance(opt, uo.variables(START), dropped(20))
    with pytest.raises(uo.InvalidValueError, match="must have shape"):
        opt.apply_gradients(dict.fromkeys(START) | {"w0": np.ones(1)}, weights)


@pytest.mark.backend("tensorflow")
def test_ever_new_lists_of_variables_leave_tensorflows_memory_flat():
    def megabytes():
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096 / 1e6

    uo.set_backend("tensorflow")
    weights, opt = uo.variables([np.ones(1 + i, "float32") for i in range(24)]), uo.SGD()
    lists, sizes = itertools.combinations(weights, 20), []
    for steps in 100, 200:
        for chosen in itertools.islice(lists, steps):
            opt.apply_gradients([weight.read_value() for weight in chosen], list(chosen))
        sizes.append(megabytes())
    assert sizes[1] - sizes[0] < 30  # an instance of the functions for each list would take 120


@pytest.mark.parametrize("engine", ["auto", "ops", "reference", "without numba"])
@pytest.mark.parametrize("option", ["global_clip_norm", "clip_norm"])
def test_a_norm_whose_square_overflows_float32(backend, option, engine, monkeypatch):
    if engine == "without numba":
        monkeypatch.setattr(NUMBA, "takes", lambda *_: False)
    opt = uo.SGD(1.0, engine="auto" if engine == "without numba" else engine, skip_nonfinite=True, **{option: 5.0})
    start, gradient = {"a": np.zeros(2, "float32"), "b": np.zeros(1, "float32")}, np.float32([3e30, 4e30])
    assert_close(train(opt, start, [{"a": gradient, "b": np.float32([0])}]), {"a": [-3, -4], "b": [0]}, 1e-6)
    assert opt.global_norm == pytest.approx(5e30 if option == "global_clip_norm" else 5)
