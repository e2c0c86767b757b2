"""Sparse gradients as users give them."""

from dataclasses import dataclass, field
from typing import Any

from unifiedopt.adapters.math import Tensor


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A gradient that is `values[i]` at row `indices[i]`, and zero elsewhere. Repeated rows add up.

    `indices` are integers of any shape, and `values` has that shape followed by the shape of one row.
    """

    indices: Any
    values: Tensor
    height: int | None = field(default=None, kw_only=True)
    """The number of rows in the dense gradient, if known. It is checked against the weight."""


@dataclass(frozen=True, eq=False)
class DenseRows:
    """A sparse gradient that is held densely: its rows are those that are not all zero."""

    values: Tensor
