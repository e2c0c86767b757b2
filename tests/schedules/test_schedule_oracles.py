"""Schedules against torch, Keras and optax, and under the tracers that the step uses."""

import types

import numpy as np
import pytest

from unifiedopt import schedules as s

STEPS = np.arange(130)


def assert_rates(schedule, expected, tolerance=1e-12):
    expected = np.asarray(expected, dtype=float)
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(schedule(STEPS[: len(expected)]), expected, rtol=tolerance, atol=tolerance / 10)


TORCH = [
    (s.Exponential(0.5, 1, 0.97), "ExponentialLR", {"gamma": 0.97}),
    (s.Exponential(0.5, 7, 0.5, staircase=True), "StepLR", {"step_size": 7, "gamma": 0.5}),
    (s.ManualSteps([10, 40], [0.5, 0.05, 0.005]), "MultiStepLR", {"milestones": [10, 40]}),
    (s.Cosine(0.5, 100, final_fraction=0.1), "CosineAnnealingLR", {"T_max": 100, "eta_min": 0.05}),
    (s.Cosine(0.5, 30, rebound=True), "CosineAnnealingLR", {"T_max": 30}),
    (s.Polynomial(0.5, 60, power=2.5), "PolynomialLR", {"total_iters": 60, "power": 2.5}),
    (s.Warmup(0.5, 20, 0.05), "LinearLR", {"start_factor": 0.1, "total_iters": 20}),
    (s.CosineRestarts(0.5, 7), "CosineAnnealingWarmRestarts", {"T_0": 7}),
    (
        s.CosineRestarts(0.5, 3, 3, final_fraction=0.2),
        "CosineAnnealingWarmRestarts",
        {"T_0": 3, "T_mult": 3, "eta_min": 0.1},
    ),
    (s.OneCycle(0.5, 100), "OneCycleLR", {"max_lr": 0.5, "total_steps": 100}),
    (
        s.OneCycle(0.5, 100, 0.255, 10, 50, "linear", three_phase=True),
        "OneCycleLR",
        {
            "max_lr": 0.5,
            "total_steps": 100,
            "pct_start": 0.255,
            "div_factor": 10,
            "final_div_factor": 50,
            "anneal_strategy": "linear",
            "three_phase": True,
        },
    ),
    (s.OneCycle(0.5, 100, 0), "OneCycleLR", {"max_lr": 0.5, "total_steps": 100, "pct_start": 0.0}),
]


@pytest.mark.backend("torch")
@pytest.mark.parametrize(("schedule", "name", "options"), TORCH, ids=[repr(case[0]) for case in TORCH])
def test_matches_torch(schedule, name, options):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **options)
    rates = []
    for _ in range(100):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    assert_rates(schedule, rates)


KERAS = [
    (s.Exponential(0.5, 9, 0.8), "ExponentialDecay", (0.5, 9, 0.8)),
    (s.Exponential(0.5, 8, 1.1, True), "ExponentialDecay", (0.5, 8, 1.1, True)),
    (
        s.ManualSteps([5, 9], [1, 0.5, 0.1], switch="after"),
        "PiecewiseConstantDecay",
        ([5, 9], [1.0, 0.5, 0.1]),
    ),
    (s.Polynomial(0.5, 16, 0.01, 2, cycle=True), "PolynomialDecay", (0.5, 16, 0.01, 2.0, True)),
    (s.InverseTime(0.5, 7, 0.3), "InverseTimeDecay", (0.5, 7, 0.3)),
    (s.InverseTime(0.5, 8, 0.3, True), "InverseTimeDecay", (0.5, 8, 0.3, True)),
    (s.Cosine(0.5, 50, 10, 0.1, final_fraction=0.2), "CosineDecay", (0.1, 40, 0.2, "cosine", 0.5, 10)),
    (s.CosineRestarts(0.5, 7, 1.37, 0.7, 0.1), "CosineDecayRestarts", (0.5, 7, 1.37, 0.7, 0.1)),
]


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(("schedule", "name", "arguments"), KERAS, ids=[repr(case[0]) for case in KERAS])
def test_matches_keras(schedule, name, arguments):
    import keras

    theirs = getattr(keras.optimizers.schedules, name)(*arguments)
    assert_rates(schedule, [float(theirs(step)) for step in range(60)], tolerance=1e-5)


@pytest.mark.backend("jax")
def test_matches_optax():
    import optax

    rise, fall = optax.linear_schedule(0.1, 0.5, 10), optax.cosine_decay_schedule(0.5, 30, alpha=0.2)
    phases = [rise, optax.constant_schedule(0.5)]
    cases = {
        s.Exponential(0.5, 9, 0.5, True, 0.01, 12): optax.exponential_decay(0.5, 9, 0.5, 12, True, 0.01),
        s.Offset(s.Polynomial(0.5, 50, 0.1, 2), 20): optax.polynomial_schedule(0.5, 0.1, 2, 50, 20),
        s.Warmup(s.Offset(s.Exponential(0.5, 9, 0.5), 10), 10, 0.1): optax.warmup_exponential_decay_schedule(
            0.1, 0.5, 10, 9, 0.5
        ),
        s.Cosine(0.5, 100, 10, 0.1, 60, 0.2): optax.join_schedules([*phases, fall], [10, 70]),
        s.WarmupStableDecay(0.5, 100, 10, 30, "cosine", 0.1, 0.2): optax.join_schedules([*phases, fall], [10, 70]),
        s.WarmupStableDecay(0.5, 100, 10, 30, "linear", 0.1): optax.join_schedules(
            [*phases, optax.linear_schedule(0.5, 0.0, 30)], [10, 70]
        ),
        s.Join([s.Polynomial(0.1, 10, 0.5), s.Cosine(0.5, 30, final_fraction=0.2)], [25]): optax.join_schedules(
            [rise, fall], [25]
        ),
    }
    for schedule, theirs in cases.items():
        assert_rates(schedule, theirs(STEPS), tolerance=1e-6)


FUNCTIONS = [
    "where",
    "minimum",
    "maximum",
    "abs",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "cos",
    "floor",
    "ceil",
    "power",
]


@pytest.mark.backend("jax")
def test_jumps_fall_on_the_right_step_in_compiled_float32():
    """41, 47 and 55 times their float32 reciprocal are below 1."""
    import jax

    jumping = [
        *(s.Exponential(1, period, 0.9, staircase=True) for period in (41, 47, 55)),
        s.InverseTime(1, 41, 1, staircase=True),
        s.Polynomial(1, 47, power=0.5, cycle=True),
        s.CosineRestarts(1, 55),
        *(s.CosineRestarts(1, first, growth) for first, growth in [(41, 2), (7, 3), (100, 1.5), (100, 1.1)]),
    ]
    xp = types.SimpleNamespace(**{name: getattr(jax.numpy, name) for name in FUNCTIONS})
    steps = np.arange(20_000, dtype=np.float32)
    with jax.enable_x64(False):
        compiled = jax.jit(lambda step: [schedule.rate(xp, step) for schedule in jumping])(steps)
    for schedule, rates in zip(jumping, compiled):
        assert rates.dtype == np.float32
        np.testing.assert_allclose(rates, schedule(steps), rtol=1e-4, atol=2e-5, err_msg=repr(schedule))
