"""What a case is, and the data that it trains on. The data depends on nothing but the case."""

import functools
import hashlib
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.groups import Group
from unifiedopt.optimizer import Optimizer
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.sparse import SparseRows

PRECISION = "matmul_precision"
WEIGHT_SIZE, GRADIENT_SIZE = 0.2, 0.03
ENVELOPE = (1, 1, 0.5, 1, 0.5, 0.2, 0.02, 0.02, 0.02, 0.2, 0.1, 1, 2)
"""Factors on the gradients' size, one for each call in turn. The small ones make ε and running maxima matter."""
ROW_COUNTS = (4, 4, 0, 4, 4)
"""Rows in a sparse gradient, for each call in turn. With 0, a lazy weight's step count falls behind the others."""


class GradientSource(NamedTuple):
    """A series of gradients. Weights with equal sources are given the same tensors."""

    shape: tuple[int, ...] = (4, 3)
    dtype: str = "float64"
    form: Literal["dense", "sparse", "zero_rows"] = "dense"
    """zero_rows: the dense form of the sparse gradient."""
    overflows_at: int | None = None
    seed: int = 0

    def gradient(self, call: int) -> Array | SparseRows:
        return _gradient(self, call)


class Bound(NamedTuple):
    """The largest error that passes, for a case whose arithmetic is coarser than its dtype."""

    limit: float
    reason: str


@dataclass(frozen=True)
class Weight:
    name: str
    source: GradientSource
    group: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of a group that holds this weight alone. Empty: it is in no group."""
    size: float = WEIGHT_SIZE

    def initial(self) -> Array:
        random, shape = _random(self.name, self.source.seed), self.source.shape
        values = self.size * random.uniform(0.5, 1, shape) * random.choice([-1, 1], shape)
        return np.asarray(values).astype(self.source.dtype)


@dataclass(frozen=True)
class Case:
    """One training run. Its weights are in groups of their own, so it tries many settings at once."""

    name: str
    rule: type[Optimizer]
    options: Mapping[str, Any]
    weights: tuple[Weight, ...]
    steps: int
    """Calls of `apply_gradients`."""
    differentiates: bool = False
    """The gradients are those of `model.loss`, not those of the weights' sources."""
    bound: Bound | None = None

    @property
    def dtype(self) -> str:
        """The dtype that the update is computed in, which decides the usual bound."""
        return min(WORKING_DTYPES[weight.source.dtype] for weight in self.weights)

    def optimizer(self, engine: str) -> Optimizer:
        groups = [Group(f"^{re.escape(weight.name)}$", **weight.group) for weight in self.weights if weight.group]
        exact = {PRECISION: "highest"} if PRECISION in self.rule.options else {}  # so that no device decides it
        return self.rule(**exact | dict(self.options), engine=engine, groups=groups)

    def digest(self) -> str:
        """A hash of the case, which shows whether records from two machines ran the same thing."""
        data = [weight.initial().tobytes() for weight in self.weights]
        described = self.rule.__name__, self.options, self.weights, self.steps, ENVELOPE, ROW_COUNTS, data
        text = repr(described).replace("GradientSource(", "Source(")  # the spelling that format 2 records hash
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _random(*key: Any) -> np.random.RandomState:
    """Unlike those of `default_rng`, this generator's streams are the same in every release of NumPy."""
    return np.random.RandomState(zlib.crc32(repr(key).encode()))


@functools.lru_cache(maxsize=4096)
def _gradient(source: GradientSource, call: int) -> Array | SparseRows:
    random, dense = _random(source.shape, source.seed, call), source.form == "dense"
    shape = source.shape if dense else (ROW_COUNTS[call % len(ROW_COUNTS)], *source.shape[1:])
    values = np.array(GRADIENT_SIZE * ENVELOPE[call % len(ENVELOPE)] * random.standard_normal(shape))
    if values.size > 1 and call % 3 == 1:
        values.flat[call % values.size] = 0.0
    if call == source.overflows_at:
        values.flat[0] = np.inf
    if dense:
        return values.astype(source.dtype)
    rows = random.randint(source.shape[0], size=len(values)).astype(np.int64)
    rows[-1:] = rows[:1]  # one is always repeated
    if source.form == "sparse":
        return SparseRows(rows, values.astype(source.dtype))
    table = np.zeros(source.shape)
    np.add.at(table, rows, values)
    return table.astype(source.dtype)
