"""Fixed weights, gradients and rates, which our optimizers and the frameworks' own are both run on."""

from dataclasses import dataclass

import numpy as np

import unifiedopt as uo

SHAPES = {"tall": (6, 4), "wide": (3, 5), "zeros": (4,), "cube": (2, 4, 3)}


def falling_rate(step):
    return 0.05 * 0.7 ** (step // 3)


def rate_from_zero(step):
    """It warms up from 0, falls, and is 0 once more."""
    return falling_rate(step) * min(step / 4, 1) * (step != 11)


@dataclass(frozen=True)
class Problem:
    scale: float = 1.0
    weight_scale: float = 1.0
    steps: int = 40
    dtype: str = "float64"
    shapes: tuple = tuple(SHAPES.items())
    gaps: bool = False
    """The weight "wide" has no gradient in every third step, the first among them."""
    sparse: bool = False
    """Every gradient is three rows, and the first and last of them are the same row."""
    zeros: tuple = ()
    """The steps in which all gradients are 0."""

    def weights(self):
        random = np.random.default_rng(0)
        return {
            name: np.array(self.weight_scale * (name != "zeros") * random.normal(size=shape), self.dtype)
            for name, shape in self.shapes
        }

    def gradients(self):
        random = np.random.default_rng(1)

        def draw(step, name, shape):
            if self.gaps and name == "wide" and step % 3 == 0:
                return None
            size = (3, *shape[1:]) if self.sparse else shape
            # They fade, so that AMSGrad's maximum matters.
            scale = self.scale * 0.95**step * (step not in self.zeros)
            values = np.array(scale * random.normal(0.3, size=size), self.dtype)
            return uo.SparseRows(random.permutation(shape[0])[[0, 1, 0]], values) if self.sparse else values

        return [{name: draw(step, name, shape) for name, shape in self.shapes} for step in range(self.steps)]

    def run(self, opt, before_step=lambda step: None):
        """The weights after all steps on the selected backend. No step may change its gradients."""
        weights = uo.variables(self.weights())
        for step, arrays in enumerate(self.gradients()):
            before_step(step)
            dense = {name: uo.tensor(g) for name, g in arrays.items() if isinstance(g, np.ndarray)}
            weights = opt.apply_gradients(arrays | dense, weights)
            assert all(np.array_equal(g, arrays[name]) for name, g in uo.to_numpy(dense).items())
        return uo.to_numpy(weights)

    def error(self, got, expected):
        """The largest difference in how far a weight has moved, relative to that distance."""
        return np.max(
            [
                np.abs(got[name] - expected[name]).max() / np.abs(expected[name] - start).max()
                for name, start in self.weights().items()
            ]
        )
