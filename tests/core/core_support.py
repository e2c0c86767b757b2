"""Data, a training loop and a few formulas that the behaviour tests share."""

import contextlib

import numpy as np
import pytest

import unifiedopt as uo


def on(*names):
    """Run a test on these backends only."""
    marked = [pytest.param(name, marks=pytest.mark.backend(name)) for name in names]
    return pytest.mark.parametrize("backend", marked, indirect=True)


def arrays(seed=0, dtype="float64", scale=1.0, **shapes):
    rng = np.random.default_rng(seed)
    shapes = shapes or {"kernel": (4, 3), "bias": (3,)}
    return {name: np.asarray(scale * rng.normal(size=shape), dtype) for name, shape in shapes.items()}


def gradients_like(start, steps, scale=1.0):
    rng = np.random.default_rng(1)
    return [{k: np.asarray(scale * rng.normal(size=w.shape), w.dtype) for k, w in start.items()} for _ in range(steps)]


def tensors(tree):
    if isinstance(tree, dict):
        return {key: tensors(value) for key, value in tree.items()}
    if isinstance(tree, uo.SparseRows):
        return uo.SparseRows(tree.indices, uo.tensor(tree.values))
    return None if tree is None else uo.tensor(tree)


def advance(opt, weights, gradients):
    for gradient in gradients:
        weights = opt.apply_gradients(tensors(gradient), weights)
    return weights


def train(opt, start, gradients):
    return uo.to_numpy(advance(opt, uo.variables(start), gradients))


def dense(rows, height):
    total = np.zeros((height, *rows.values.shape[1:]), rows.values.dtype)
    np.add.at(total, rows.indices, rows.values)
    return total


def adam(w, gradients, rate, beta_1=0.9, beta_2=0.999, epsilon=1e-8):
    """Algorithm 1 of Kingma and Ba."""
    m = v = 0.0
    for t, g in enumerate(gradients, 1):
        m, v = beta_1 * m + (1 - beta_1) * g, beta_2 * v + (1 - beta_2) * g**2
        w = w - rate * (m / (1 - beta_1**t)) / (np.sqrt(v / (1 - beta_2**t)) + epsilon)
    return w


def adam_each(start, gradients, rate, **options):
    return {name: adam(w, [g[name] for g in gradients], rate, **options) for name, w in start.items()}


def assert_close(actual, expected, tolerance=1e-11):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key], tolerance)
    else:
        actual = uo.to_numpy(actual)
        assert actual.shape == np.shape(expected)
        np.testing.assert_allclose(actual.astype(float), expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same(actual, expected):
    assert_close(actual, expected, 0)


@contextlib.contextmanager
def refused(kind, match, opt=None, weights=None):
    """The block raises one of our errors that is also a `kind`, and leaves `opt` and `weights` as they were."""

    def snapshot():
        return uo.to_numpy(weights), opt and (opt.state(), opt.step_count, opt.skipped_steps, opt.settings())

    before = snapshot()
    with pytest.raises(uo.UnifiedOptError, match=match) as caught:
        yield
    assert isinstance(caught.value, kind)
    np.testing.assert_equal(snapshot(), before)
