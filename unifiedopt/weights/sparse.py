"""Sparse gradients as users give them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from unifiedopt.adapters.base import Backend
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


def densified(backend: Backend, gradient: Any, shape: Sequence[int]) -> Tensor:
    """A gradient that `backend` computed for a weight of this shape, as a dense tensor."""
    rows = backend.sparse_rows(gradient) if isinstance(gradient, backend.tensor_types) else gradient
    if isinstance(rows, SparseRows):
        indices = rows.indices
        at_hand = isinstance(indices, backend.tensor_types) and backend.is_on_host(indices)
        return backend.sum_rows(rows.values, backend.to_numpy(indices) if at_hand else indices, shape[0])
    return rows.values if isinstance(rows, DenseRows) else gradient
