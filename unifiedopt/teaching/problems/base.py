"""What a comparison needs from a problem, and the problems that are a function of x and y."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unifiedopt import ops
from unifiedopt.adapters.base import Array
from unifiedopt.data import tensor, to_numpy, variables
from unifiedopt.rules import SGD

Batch = tuple[Array, ...]
Point = tuple[float, float]
Window = tuple[float, float, float, float]  # x from, x to, y from, y to


def inside(window: Window, x: Any, y: Any) -> Any:
    return (window[0] <= x) & (x <= window[1]) & (window[2] <= y) & (y <= window[3])


@contextmanager
def tolerant() -> Iterator[None]:
    """Overflow is an expected result here, reported as divergence, and a flat function is a fair problem."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Output seems independent of input")
        yield


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A loss to minimise. Methods that touch tensors are called with the entry's backend selected."""

    name: str
    title: str
    lesson: str
    steps: int = 200
    seeds: int = 1  # above 1 for the problems that draw random numbers
    frames: int = 1000  # at most this many steps are recorded
    decades: tuple[int, int] = (-4, 3)  # rates are tried between these powers of ten
    target: float | None = None  # a loss that counts as solved
    schedule: str = "constant"
    suggested: tuple[str, ...] = ("sgd", "momentum", "rmsprop", "adam")
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # settings by optimizer
    loss_label: str = "loss"
    log_loss: bool = True  # draw the loss on a logarithmic axis, unless it is ever negative
    tracked: tuple[str, ...] = ()  # what `track` returns: x and y, one other quantity, or nothing
    clips_weights: bool = False
    dtype: str = "float64"

    def initial(self, random: np.random.Generator) -> Any:
        """The first weights, as NumPy arrays."""
        raise NotImplementedError

    def batch(self, random: np.random.Generator, step: int) -> Batch:
        """What the loss sees in one step."""
        return ()

    def loss(self, weights: Any, *batch: Any) -> Any:
        raise NotImplementedError

    def step(self, optimizers: Sequence[Any], weights: Sequence[Any], batches: Sequence[Batch]) -> list[Any]:
        """One update of each run; gives their new weights."""
        return [
            optimizer.apply_gradients(optimizer.gradient(self.loss, own, *map(self.tensor, batch)))
            for optimizer, own, batch in zip(optimizers, weights, batches)
        ]

    def observe(self, weights: Sequence[Any]) -> Array:
        """A row for each run: the loss without noise, then the `tracked` quantities."""
        raise NotImplementedError

    def tensor(self, array: Array) -> Any:
        return tensor(array.astype(self.dtype, copy=False) if array.dtype.kind == "f" else array)


@dataclass(frozen=True, kw_only=True)
class Surface(Problem):
    """An elementwise function of x and y. The point is one weight, so a layer-wise rule sees one layer."""

    function: Callable[[Any, Any], Any]
    start: Point
    window: Window | None = None  # None frames the paths
    minima: tuple[Point, ...] = ()
    noise: float = 0.0  # standard deviation of what is added to each gradient
    tracked: tuple[str, ...] = ("x", "y")

    def initial(self, random: np.random.Generator) -> Any:
        return {"w": np.array(self.start, self.dtype)}

    def batch(self, random: np.random.Generator, step: int) -> Batch:
        return (random.normal(0, self.noise, 2) if self.noise else np.zeros(2),)

    def step(self, optimizers: Sequence[Any], weights: Sequence[Any], batches: Sequence[Batch]) -> list[Any]:
        # The runs are independent, so one backward pass through the sum of their losses serves them all.
        x, y = variables([column.copy() for column in self._points(weights).T])
        pairs = SGD().gradient(lambda xy: ops.sum(self.function(*xy)), [x, y])
        columns = [np.zeros(len(weights)) if slope is None else to_numpy(slope) for _, slope in pairs]
        gradients = np.stack(columns, axis=1) + [noise for (noise,) in batches]
        return [
            optimizer.apply_gradients({"w": self.tensor(gradient)}, own)
            for optimizer, own, gradient in zip(optimizers, weights, gradients)
        ]

    def observe(self, weights: Sequence[Any]) -> Array:
        points = self._points(weights)
        return np.column_stack([self.heights(*points.T), points])

    def heights(self, x: Array, y: Array) -> Array:
        return np.asarray(to_numpy(self.function(self.tensor(x), self.tensor(y))))

    @staticmethod
    def _points(weights: Sequence[Any]) -> Array:
        return np.stack([to_numpy(own["w"]) for own in weights])
