"""Schedules as values: worked rates, printing, plain data and refused arguments."""

import dataclasses
import json
import math
import pickle

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt import schedules as s
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnifiedOptError, UnsupportedError
from unifiedopt.schedules.reading import KINDS

WORKED = {
    s.Constant(0.3): {0: 0.3, 99: 0.3},
    s.Exponential(1, 2, 0.5, True, 0.2, 4, 0.4): {0: 0.4, 3: 0.4, 4: 1, 5: 1, 6: 0.5, 8: 0.25, 10: 0.2},
    s.Exponential(1, 2, 0.25, False, 0.3, 4, 0.2, "ramp"): {0: 0.3, 1: 0.4, 3: 0.8, 4: 1, 5: 0.5, 6: 0.3},
    s.Exponential(1, 1, 0.01, burnin_steps=10_000): {0: 1, 10_001: 0.01},
    s.Exponential(1, 2, 0, staircase=True): {1: 1, 2: 0},
    s.Exponential(1, 1, 2): {3: 8},
    s.ManualSteps([4, 6], [0, 1, 0.5], warmup=True): {0: 0, 1: 0.25, 4: 1, 5: 1, 6: 0.5},
    s.Cosine(1, 10, 2, 0.5, 4): {0: 0.5, 1: 0.75, 2: 1, 6: 1, 8: 0.5, 10: 0, 11: 0},
    s.Cosine(1, 4, 4): {2: 0.5, 4: 1, 5: 0},
    s.CosineSteps([0, 4, 6], [1, 0.5, 0.1]): {0: 1, 2: 0.75, 4: 0.5, 5: 0.3, 6: 0.1, 60: 0.1},
    s.Polynomial(1, 4, 0.2, 2): {0: 1, 2: 0.4, 4: 0.2, 9: 0.2},
    s.Polynomial(1, 4, cycle=True): {0: 1, 4: 0, 5: 3 / 8, 8: 0, 9: 1 / 4},
    s.Transformer(2, 16, 4): {0: 1 / 16, 1: 1 / 8, 3: 1 / 4, 15: 1 / 8},
    s.InverseTime(1, 2, 0.5, True): {1: 1, 2: 2 / 3, 4: 0.5},
    s.Power(2, max_learning_rate=1.5): {0: 1.5, 1: 1.5, 4: 1, 16: 0.5},
    s.Power(2, total_steps=32, linear_decay_fraction=0.875): {4: 1, 16: 0.5 * 16 / 28, 32: 0, 40: 0},
    s.Power(1, 30): {2: 2**30},
    s.CosineRestarts(1, 2, 2, 0.5): {0: 1, 1: 0.5, 2: 0.5, 4: 0.25, 6: 0.25},
    s.OneCycle(1, 10, 0.5, 10, 10, "linear"): {0: 0.1, 2: 0.55, 4: 1, 9: 0.01, 50: 0.01},
    s.OneCycle(1, 10, 0.1): {0: 1},
    s.WarmupStableDecay(1, 10, 2, 4, "sqrt"): {0: 0, 1: 0.5, 6: 1, 7: 0.5, 10: 0, 11: 0},
    s.Warmup(s.Polynomial(1, 8), 4, power=2, skip_zero=True): {
        0: 1 / 32,
        1: 1 / 32,
        2: 1 / 8,
        4: 0.5,
        6: 0.25,
    },
    s.Warmup(0.5, 0): {0: 0.5},
    s.Offset(s.Polynomial(1, 4), 2): {0: 1, 2: 1, 3: 0.75},
    s.Offset(s.Polynomial(1, 4), 2, hold=False): {0: 1.5, 3: 0.75},
    s.Offset(s.Polynomial(1, 4), -1): {0: 0.75},
    s.Join([2, s.Polynomial(1, 4)], [2]): {1: 2, 2: 1, 3: 0.75},
    s.Join([2, s.Polynomial(1, 4)], [2], restart=False): {1: 2, 2: 0.5},
    s.Product([2, s.Polynomial(1, 4), s.InverseTime(1, 1, 1)]): {0: 2, 1: 0.75},
}
every_schedule = pytest.mark.parametrize("schedule", WORKED, ids=repr)


def test_the_cases_cover_every_exported_schedule():
    assert {type(schedule).__name__ for schedule in WORKED} == set(KINDS)
    assert set(KINDS) == set(s.__all__) - {"Schedule", "from_config"}


@every_schedule
def test_worked_rates_for_single_steps_and_arrays(schedule):
    steps, rates = zip(*WORKED[schedule].items())
    singly = [schedule(step) for step in steps]
    assert singly == pytest.approx(rates, rel=1e-12, abs=1e-16)
    assert {type(rate) for rate in [*singly, schedule(np.int32(3))]} == {float}
    np.testing.assert_allclose(schedule([steps, steps]), [rates, rates], rtol=1e-12, atol=1e-16)


@every_schedule
@pytest.mark.filterwarnings("error")
def test_far_and_negative_steps_are_computable(schedule):
    steps = [0, 10**6 - 1, 10**6, 10**6 + 1, 2**40]
    shifted = s.Offset(schedule, 10**6, hold=False)
    singly = [shifted(step) for step in steps]
    assert all(math.isfinite(rate) and rate >= 0 for rate in singly)
    np.testing.assert_allclose(shifted(steps), singly, rtol=1e-9, atol=1e-15)


@every_schedule
def test_survives_printing_json_and_pickle(schedule):
    copies = [
        eval(repr(schedule), vars(s).copy()),
        s.from_config(json.loads(json.dumps(schedule.to_config()))),
        pickle.loads(pickle.dumps(schedule)),
    ]
    assert {schedule, *copies} == {schedule}
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(schedule, dataclasses.fields(schedule)[0].name, 1)


def test_prints_without_defaults_and_stores_them():
    schedule = s.Polynomial(1, 1e3, power=np.float32(2))
    assert repr(schedule) == "Polynomial(learning_rate=1.0, decay_steps=1000, power=2.0)"
    assert schedule.to_config()["cycle"] is False


@every_schedule
def test_every_argument_is_checked(schedule):
    for field in dataclasses.fields(schedule):
        for bad in [math.nan, math.inf, "1", {}, 10**400, *([] if field.default is None else [None])]:
            with pytest.raises(UnifiedOptError, match=f"{type(schedule).__name__}: {field.name}"):
                dataclasses.replace(schedule, **{field.name: bad})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.Constant(-1), ">= 0"),
        (lambda: s.Cosine(1, 0), "total_steps"),
        (lambda: s.Cosine(1, 2.5), "whole number"),
        (lambda: s.Cosine(1, 5, 6), "at most total_steps"),
        (lambda: s.Exponential(1, 1, 0.5, burnin_learning_rate=0.1), "needs burnin_steps"),
        (lambda: s.Power(1, linear_decay_fraction=0.5), "needs total_steps"),
        (lambda: s.ManualSteps([3, 3], [1, 1, 1]), "must increase"),
        (lambda: s.ManualSteps([3], [1]), "one more entry"),
        (lambda: s.ManualSteps([0], [1, 1], warmup=True), "first boundary"),
        (lambda: s.CosineSteps([0, 3], [1]), "same number"),
        (lambda: s.OneCycle(1, 9, 0.6, three_phase=True), "at most 0.5"),
        (lambda: s.WarmupStableDecay(1, 9, 5, 5), "at most total_steps"),
        (lambda: s.Join([1, 2], []), "one more entry"),
        (lambda: s.Product([]), "at least one"),
        (lambda: s.Constant(1)(-1), "at least 0"),
        (lambda: s.Constant(1)([1, math.nan]), "finite"),
        (lambda: s.from_config({"type": "Cosin"}), "did you mean 'Cosine'"),
        (lambda: s.from_config({"type": "Constant", "learning_rat": 1}), "did you mean 'learning_rate'"),
        (lambda: s.from_config({"type": "Cosine"}), "needs learning_rate, total_steps"),
    ],
)
def test_refused_values(make, message):
    with pytest.raises(InvalidValueError, match=message):
        make()


@pytest.mark.parametrize("step", [None, "3", True, [[1], [1, 2]]])
def test_refused_steps(step):
    with pytest.raises(InvalidTypeError, match="step must be a number"):
        s.Constant(1)(step)


def test_endless_and_exploding_configs_are_refused():
    endless = {"type": "Offset", "steps": 1}
    endless["schedule"] = endless
    exploding = 1.0
    for _ in range(20):
        exploding = {"type": "Product", "schedules": [exploding] * 2}
    for config in (endless, exploding):
        with pytest.raises(InvalidValueError, match="nested 32 deep"):
            s.from_config(config)


def test_a_subclass_runs_but_is_not_stored():
    class Halving(s.Schedule):
        def rate(self, xp, step):
            return xp.power(0.5, step)

    assert s.Warmup(Halving(), 2)([1, 3]).tolist() == [0.125, 0.125]
    with pytest.raises(UnsupportedError, match="Halving is Python code"):
        s.Warmup(Halving(), 2).to_config()


@pytest.mark.backend("tensorflow")
def test_every_schedule_advances_inside_a_traced_step():
    import tensorflow as tf

    schedule = s.Join(list(WORKED), range(8, 8 * len(WORKED), 8))
    opt, weight = uo.SGD(schedule), tf.Variable(0.0, dtype=tf.float64)
    step = tf.function(lambda: opt.apply_gradients([tf.constant(-1.0, tf.float64)], [weight])[0] + 0)
    steps = range(8 * len(WORKED))
    np.testing.assert_allclose([step() for _ in steps], schedule(steps).cumsum(), rtol=1e-12)
