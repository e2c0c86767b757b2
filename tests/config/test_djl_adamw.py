"""`AdamW(like="djl")` against DJL's update, written out."""

import math

import numpy as np
import pytest

import unifiedopt as uo


def test_defaults():
    opt = uo.AdamW(like="djl")
    assert (opt.learning_rate, opt.beta_1, opt.beta_2, opt.epsilon) == (0.001, 0.9, 0.999, 1e-8)
    assert (opt.weight_decay, opt.gradient_scale, opt.clip_value) == (0.01, 1, None)


def tracker(name, t):
    return {"early": 0.1}.get(name, 0.2) / (1 + t)


@pytest.mark.parametrize(
    ("rate", "formula"),
    [(tracker, tracker), (uo.schedules.InverseTime(0.1, 1, 1), lambda name, t: 0.1 / (1 + t))],
    ids=["by name", "schedule"],
)
def test_update(backend, rate, formula):
    opt = uo.AdamW(rate, epsilon=0.01, weight_decay=0.5, gradient_scale=0.1, clip_value=0.15, like="djl")
    expected = {"early": np.ones(3), "late": np.ones(3)}
    weights, m, v = uo.variables(expected), dict.fromkeys(expected, 0), dict.fromkeys(expected, 0)
    for t in range(1, 6):
        raw = np.array([-3.0, 0.2 * t, 2.0])
        active = ["early"] if t < 3 else list(expected)
        gradients = {name: uo.tensor(raw) if name in active else None for name in expected}
        weights = opt.apply_gradients(gradients, weights)
        g = np.clip(0.1 * raw, -0.15, 0.15)
        for name in active:
            m[name], v[name], eta = 0.9 * m[name] + 0.1 * g, 0.999 * v[name] + 0.001 * g * g, formula(name, t)
            step = eta * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m[name] / (np.sqrt(v[name]) + 0.01)
            expected[name] = (1 - eta * 0.5) * expected[name] - step
    for name, weight in uo.to_numpy(weights).items():
        np.testing.assert_allclose(weight, expected[name], rtol=1e-10)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_rate_or_decay_that_is_not_finite_is_refused(bad):
    for name in ("learning_rate", "weight_decay"):
        with pytest.raises(uo.UnifiedOptError, match=name):
            uo.AdamW(like="djl", **{name: bad})
    opt, weights = uo.AdamW(lambda step: bad, like="djl", engine="reference"), {"w": np.ones(2)}
    with pytest.raises(uo.UnifiedOptError, match="learning_rate"):
        opt.apply_gradients({"w": np.ones(2)}, weights)
    assert (opt.step_count, weights["w"].tolist()) == (0, [1, 1])
