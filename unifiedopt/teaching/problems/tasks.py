"""The problems that are not a surface: Reddi's counterexample, and models fitted to data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from unifiedopt import ops
from unifiedopt.adapters.base import Array
from unifiedopt.data import to_numpy
from unifiedopt.display.extras import require
from unifiedopt.rules import SGD
from unifiedopt.teaching.problems.base import Batch, Problem


@dataclass(frozen=True, kw_only=True)
class Counterexample(Problem):
    """Theorem 1 of Reddi, Kale and Kumar (2018) with C = 3: the slopes 3, -1, -1 repeat, and |x| <= 1."""

    slopes: tuple[float, ...] = (3.0, -1.0, -1.0)
    tracked: tuple[str, ...] = ("x (the best is −1)",)
    clips_weights: bool = True

    def initial(self, random: np.random.Generator) -> Any:
        return {"x": np.zeros(1, self.dtype)}

    def batch(self, random: np.random.Generator, step: int) -> Batch:
        return (np.array([self.slopes[step % len(self.slopes)]]),)

    def step(self, optimizers: Sequence[Any], weights: Sequence[Any], batches: Sequence[Batch]) -> list[Any]:
        moved = [
            optimizer.apply_gradients({"x": self.tensor(slope)}, own)
            for optimizer, own, (slope,) in zip(optimizers, weights, batches)
        ]
        return [self._project(own) for own in moved]

    def observe(self, weights: Sequence[Any]) -> Array:
        x = np.concatenate([to_numpy(own["x"]) for own in weights]).clip(-1, 1)  # drops rounding only
        return np.column_stack([np.mean(self.slopes) * (x + 1), x])

    def _project(self, weights: Any) -> Any:
        x = to_numpy(weights["x"])
        if abs(x[0]) <= 1:
            return weights
        # The weight is clipped in place, or it would lose its state. An SGD step at rate 1 does so on any backend.
        excess = {"x": self.tensor(x - x.clip(-1, 1))}
        return SGD(1.0, engine="reference").apply_gradients(excess, weights)


@dataclass(frozen=True, kw_only=True)
class LinearLayer(Problem):
    """Least squares for one square matrix, on inputs whose variance differs from direction to direction."""

    rotated: bool  # else those directions are the axes; nothing else differs, not even the random numbers
    size: int = 16
    least_variance: float = 1e-4  # and the greatest is 1
    batch_size: int = 64
    seeds: int = 3
    frames: int = 50
    tracked: tuple[str, ...] = ("directions learnt (of 16)",)

    @cached_property
    def _truth(self) -> tuple[Array, Array, Array]:
        """The directions as rows, the inputs' deviation along each, and the best matrix."""
        random = np.random.default_rng(100)  # apart from the seeds of the runs
        best, mixing = random.normal(size=(2, self.size, self.size))
        directions = np.linalg.qr(mixing)[0] if self.rotated else np.eye(self.size)
        return directions, np.geomspace(1, self.least_variance, self.size) ** 0.5, directions.T @ best / self.size**0.5

    def initial(self, random: np.random.Generator) -> Any:
        return {"w": np.zeros((self.size, self.size), self.dtype)}

    def batch(self, random: np.random.Generator, step: int) -> Batch:
        directions, deviations, best = self._truth
        inputs = random.normal(0, deviations, (self.batch_size, self.size)) @ directions
        return inputs, inputs @ best

    def loss(self, weights: Any, *batch: Any) -> Any:
        inputs, targets = batch
        return ops.sum((ops.matmul(inputs, weights["w"]) - targets) ** 2) / (2 * self.batch_size)

    def observe(self, weights: Sequence[Any]) -> Array:
        """The expected loss, and the directions in which less than a tenth of the first error is left."""
        directions, deviations, best = self._truth
        errors = np.linalg.norm(directions @ np.stack([to_numpy(own["w"]) - best for own in weights]), axis=2)
        learnt = errors < np.linalg.norm(directions @ best, axis=1) / 10
        return np.column_stack([np.square(errors * deviations).sum(axis=1) / 2, learnt.sum(axis=1)])


class Data(NamedTuple):
    train: Batch
    test: Batch


@dataclass(frozen=True, kw_only=True)
class Model(Problem):
    """A model trained on random batches of its data."""

    batch_size: int
    seeds: int = 3
    frames: int = 40

    def data(self) -> Data:
        raise NotImplementedError

    def batch(self, random: np.random.Generator, step: int) -> Batch:
        inputs, labels = self.data().train
        rows = random.choice(len(labels), self.batch_size, replace=False)
        return inputs[rows], labels[rows]


@dataclass(frozen=True, kw_only=True)
class SparseRegression(Model):
    """Logistic regression on 200 rare binary features, of which 20 matter."""

    loss_label: str = "test loss"
    tracked: tuple[str, ...] = ("weights that are exactly 0 (%)",)

    @staticmethod
    @cache
    def data() -> Data:
        random = np.random.default_rng(0)
        inputs = (random.random((3000, 200)) < 0.1).astype(float)
        truth = np.zeros((200, 1))
        truth[:20, 0] = np.resize([3.0, -3.0], 20)
        labels = random.random((3000, 1)) < 1 / (1 + np.exp(-inputs @ truth))
        return _split(inputs, labels.astype(float), 2000)

    def initial(self, random: np.random.Generator) -> Any:
        return {"w": np.zeros((self.data().train[0].shape[1], 1), self.dtype)}

    def loss(self, weights: Any, *batch: Any) -> Any:
        inputs, labels = batch
        return ops.binary_cross_entropy(ops.matmul(inputs, weights["w"]), labels)

    def observe(self, weights: Sequence[Any]) -> Array:
        test = [self.tensor(part) for part in self.data().test]
        return np.array([[to_numpy(self.loss(own, *test)), 100 * np.mean(to_numpy(own["w"]) == 0)] for own in weights])


@dataclass(frozen=True, kw_only=True)
class DigitsNetwork(Model):
    """A 64-32-32-10 ReLU network on scikit-learn's 8×8 digits."""

    widths: tuple[int, ...] = (64, 32, 32, 10)
    loss_label: str = "training loss"
    tracked: tuple[str, ...] = ("test accuracy (%)",)
    # Muon's authors leave the output layer to AdamW, and in a plain dict it cannot tell which that is.
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {"muon": {"adam_weights": "layer3"}})

    @staticmethod
    @cache
    def data() -> Data:
        images, labels = require("sklearn.datasets").load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(labels))
        return _split(images[order] / 16, labels[order], 1400)

    def initial(self, random: np.random.Generator) -> Any:
        # Biases start away from 0, where a trust ratio would hold them for ever.
        return {
            f"layer{index}": {
                "kernel": random.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)).astype(self.dtype),
                "bias": random.normal(0, 0.1, outputs).astype(self.dtype),
            }
            for index, (inputs, outputs) in enumerate(zip(self.widths, self.widths[1:]), start=1)
        }

    def logits(self, weights: Any, images: Any) -> Any:
        *hidden, last = (weights[name] for name in sorted(weights))
        for layer in hidden:
            images = ops.relu(ops.matmul(images, layer["kernel"]) + layer["bias"])
        return ops.matmul(images, last["kernel"]) + last["bias"]

    def loss(self, weights: Any, *batch: Any) -> Any:
        images, labels = batch
        return ops.cross_entropy(self.logits(weights, images), labels)

    def observe(self, weights: Sequence[Any]) -> Array:
        train = [self.tensor(part) for part in self.data().train]
        images, labels = self.tensor(self.data().test[0]), self.data().test[1]
        losses = [to_numpy(self.loss(own, *train)) for own in weights]
        accuracies = [100 * np.mean(to_numpy(self.logits(own, images)).argmax(axis=1) == labels) for own in weights]
        return np.column_stack([losses, accuracies])


def _split(inputs: Array, labels: Array, train_size: int) -> Data:
    return Data((inputs[:train_size], labels[:train_size]), (inputs[train_size:], labels[train_size:]))
