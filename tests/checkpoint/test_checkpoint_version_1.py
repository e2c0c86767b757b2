"""Every release must open version_1.safetensors, so that file is never written again.

It holds a torch `Sequential(Linear(3, 3), BatchNorm1d(3))` in float64, after the first five calls of `by_formula`:
two updates and half an accumulation. Its running mean is (1, 2, 3).
"""

from pathlib import Path

import numpy as np
import pytest
from checkpoint_runs import assert_conforms

import unifiedopt as uo

FILE = Path(__file__).with_name("version_1.safetensors")
SHAPES = {"0.weight": (3, 3), "0.bias": (3,), "1.weight": (3,), "1.bias": (3,)}


def values(seed):
    return {
        name: np.sin(seed + place + 1.7 * np.arange(np.prod(shape))).reshape(shape)
        for place, (name, shape) in enumerate(SHAPES.items())
    }


def by_formula(calls):
    """AdamW on means of two gradients, with a falling rate, undecayed biases and a moving average."""
    weights, averages = values(-1), values(-1)
    for name, w in values(-1).items():
        m = v = 0.0
        for t in range(1, calls // 2 + 1):
            g, rate = (values(2 * t - 2)[name] + values(2 * t - 1)[name]) / 2, 0.05 * (1 + np.cos(np.pi * (t - 1) / 10))
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            w = w * (1 - rate * 0.2 * ("bias" not in name)) - rate * m / (1 - 0.9**t) / (
                np.sqrt(v / (1 - 0.999**t)) + 1e-3
            )
            weights[name], averages[name] = w, 0.8 * averages[name] + 0.2 * w
    return weights, averages


def test_it_resumes_on_every_backend(backend):
    opt, weights = uo.load(FILE, engine="ops")
    for call in range(5, 10):
        given = {name: uo.tensor(value) for name, value in values(call).items()}
        weights = opt.apply_gradients(dict.fromkeys(weights) | given, weights)
    assert opt.step_count == 5
    for got, wanted in zip((weights, opt.averages()), by_formula(10)):
        assert_conforms(uo.to_numpy(got), wanted, values(-1))


@pytest.mark.backend("paddle")
def test_it_crosses_into_a_paddle_model():
    from paddle import nn

    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1D(3)).to(dtype="float64")
    uo.load(FILE, into=model)
    np.testing.assert_allclose(model[0].weight.numpy(), by_formula(4)[0]["0.weight"].T, rtol=1e-12)
    np.testing.assert_array_equal(model[1]._mean.numpy(), [1, 2, 3])
