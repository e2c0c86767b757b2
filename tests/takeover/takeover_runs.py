"""Ten native steps and ten of ours, beside twenty native ones."""

import numpy as np

import unifiedopt as uo

SHAPES = {"kernel": (6, 4), "bias": (4,), "filter": (5, 2, 3)}
MATRICES = {"kernel": (6, 4), "wide": (3, 5)}
EXACT, ROUNDED = 1e-10, 2e-5
"""Bounds against a native optimizer that is exact in float64, and one that rounds its hyperparameters."""


def draw(seed, shapes, dtype="float64", scale=1.0):
    random = np.random.default_rng(seed)
    return {name: (scale * random.normal(size=shape)).astype(dtype) for name, shape in shapes.items()}


def gradients(step, shapes, dtype="float64"):
    return draw(step + 1, shapes, dtype, 0.03 * 0.95**step)


def assert_same_run(got, expected, start, bound):
    for name in expected:
        moved = np.abs(expected[name] - start[name]).max()
        assert np.abs(got[name] - expected[name]).max() <= bound * moved, name


def take_over(begin, bound, shapes=SHAPES, dtype="float64", at=10, absent=lambda step, name: False, engine="reference"):
    """`begin(start)` returns a run with `weights`, `step(gradients)` and `hand_over(**options)`."""
    start = draw(0, shapes, dtype)
    steps = [
        {name: None if absent(step, name) else value for name, value in gradients(step, shapes, dtype).items()}
        for step in range(20)
    ]
    whole, half = begin(start), begin(start)
    for step, values in enumerate(steps):
        whole.step(values)
        if step < at:
            half.step(values)
    opt, weights = half.hand_over(engine=engine), half.weights
    for values in steps[at:]:
        weights = opt.apply_gradients({k: v if v is None else uo.tensor(v) for k, v in values.items()}, weights)
    expected = uo.to_numpy(whole.weights)
    assert any(np.abs(expected[name] - start[name]).max() > 0 for name in start)
    assert_same_run(uo.to_numpy(weights), expected, start, bound)
    return opt, whole
