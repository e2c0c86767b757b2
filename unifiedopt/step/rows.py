"""Sparse and lazy gradients, checked and put into the form that their update takes.

The forms: "dense"; "rows", distinct rows that are gathered and scattered; "masked", a dense gradient that
updates only the rows marked present; and "masked_decay", which confines only the decay to those rows.
"""

from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array, Backend, Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import DistinctRows, Masked, Rows
from unifiedopt.errors import InvalidTypeError, InvalidValueError, RowIndexError
from unifiedopt.weights.checks import WORKING_DTYPES, check_gradient, check_owner
from unifiedopt.weights.sparse import DenseRows, SparseRows


def as_sparse(backend: Backend, gradient: Any) -> SparseRows | DenseRows | None:
    if isinstance(gradient, SparseRows | DenseRows):
        return gradient
    return backend.sparse_rows(gradient) if isinstance(gradient, backend.tensor_types) else None


class RowConverter:
    """Converts the gradient of one weight, in every step."""

    def __init__(
        self, backend: Backend, name: str, spec: Spec, form: str, traced: bool, on_device: DistinctRows | None = None
    ) -> None:
        self.backend, self.name, self.spec, self.form = backend, name, spec, form
        self.on_device = on_device if form == "rows" else None
        self.traced = traced and not self.on_device
        self._complaint = f"the gradient of {name!r} has a row outside its weight"
        self.in_range: Tensor = True
        """Under a trace, where an error cannot always be raised, the step applies only if this holds."""

    def __call__(self, gradient: Any, weight: Tensor, accumulated: Tensor = None) -> Tensor | Rows | Masked:
        """The rows of what is `accumulated` already count as present too."""
        backend, sparse = self.backend, as_sparse(self.backend, gradient)
        if isinstance(sparse, SparseRows) and accumulated is None:
            return self._from_rows(sparse, weight, self.form)
        if isinstance(sparse, SparseRows):
            dense = self._from_rows(sparse, weight, "dense")
        else:
            dense = sparse.values if sparse else gradient
            check_gradient(backend, self.name, dense, self.spec)
        if self.form == "dense":
            return dense
        dense = backend.read(dense)
        present = self._nonzero_rows(dense)
        if accumulated is not None:
            present = backend.math.logical_or(present, self._nonzero_rows(backend.read(accumulated)))
        if self.form != "rows":
            return Masked(dense, present)
        indices = np.flatnonzero(backend.to_numpy(present))
        values = backend.gather(dense, indices)
        return self._summed(values, indices) if self.on_device else Rows(values, indices)

    def needs_host(self, gradient: Any) -> bool:
        """False if the device can make this update by itself, and it is sure to count."""
        sparse = as_sparse(self.backend, gradient)
        indices = sparse.indices if self.on_device and isinstance(sparse, SparseRows) else None
        is_tensor = isinstance(indices, self.backend.tensor_types)
        return not is_tensor or self.backend.is_on_host(indices) or 0 in self.backend.describe(indices).shape

    def has_rows(self, gradient: Rows | Masked) -> Tensor:
        """Whether this update counts for the weight."""
        math = self.backend.math
        if isinstance(gradient, Masked):
            return math.any(gradient.present) if self.traced else bool(math.any(gradient.present))
        return math.size(gradient.indices) > 0 if self.traced else len(gradient.indices) > 0

    def _from_rows(self, sparse: SparseRows, weight: Tensor, form: str) -> Tensor | Rows | Masked:
        backend, math = self.backend, self.backend.math
        indices, values = self.checked(sparse, weight, form == "rows" and self.on_device is not None)
        height = self.spec.shape[0]
        if isinstance(indices, np.ndarray) and len(indices) and not 0 <= indices.min() <= indices.max() < height:
            bad = indices[(indices < 0) | (indices >= height)][0]
            raise RowIndexError(f"the gradient of {self.name!r} has row {bad}, outside its {height} rows")
        if self.traced:
            distinct, places, count, self.in_range = backend.execution.distinct_rows(indices, height)
            indices = math.take(distinct, places)
        if form == "rows":
            if self.traced:
                return Rows(backend.sum_rows(values, places, count), distinct)
            return self._summed(values, indices)
        dense = backend.sum_rows(values, indices, height)
        if form == "dense":
            return dense
        return Masked(dense, self._nonzero_rows(backend.sum_rows(math.ones_like(values), indices, height)))

    def _summed(self, values: Tensor, indices: Any) -> Rows:
        if self.on_device:
            return self.on_device(values, indices, self.spec.shape[0], self._complaint)
        distinct, places = np.unique(indices, return_inverse=True)
        if len(distinct) == len(indices):
            return Rows(values, indices)
        return Rows(self.backend.sum_rows(values, places, len(distinct)), distinct)

    def checked(self, sparse: SparseRows, weight: Tensor, stay: bool = False) -> tuple[Any, Tensor]:
        """Flat indices, and one row of values for each. The indices come to the host, unless they may `stay`."""
        backend, spec, what = self.backend, self.spec, f"the sparse gradient of {self.name!r}"
        if not spec.shape or sparse.height not in (None, spec.shape[0]):
            raise InvalidValueError(f"{what} does not fit the weight's shape {spec.shape}")
        indices, values = sparse.indices, sparse.values
        owner = None if isinstance(indices, list | tuple) else registry.owner(indices)
        if not ((self.traced or stay) and owner is backend and not backend.is_on_host(indices)):
            indices = owner.to_numpy(indices) if owner else _listed_indices(indices)
            owner = registry.load("numpy")
        shape, dtype, _ = owner.describe(indices)
        if "int" not in dtype:
            raise InvalidTypeError(f"the indices of {what} must be integers, got {dtype}")
        if isinstance(values, np.ndarray) and not isinstance(values, backend.tensor_types):
            values = backend.tensor(values, weight)
        check_owner(backend, f"the values of {what}", values)
        check_gradient(backend, self.name, values, spec._replace(shape=shape + spec.shape[1:]))
        values = backend.read(values)
        if spec.dtype != WORKING_DTYPES[spec.dtype]:  # repeats would lose digits if summed in half precision
            values = backend.math.cast(values, WORKING_DTYPES[spec.dtype])
        if len(shape) != 1:
            indices, values = (owner.math.reshape(indices, (-1,)), backend.math.reshape(values, (-1, *spec.shape[1:])))
        return (indices.astype(np.int64, copy=False) if isinstance(indices, np.ndarray) else indices), values

    def _nonzero_rows(self, dense: Tensor) -> Tensor:
        math = self.backend.math
        nonzero = math.not_equal(dense, math.constant(0.0, dense))
        axes = tuple(range(1, len(self.spec.shape)))
        return math.any(nonzero, axis=axes, keepdims=True) if axes else nonzero


def _listed_indices(indices: Any) -> Array:
    """Indices that are not a tensor. Whatever cannot be an array of integers comes back as another dtype."""
    try:
        array = np.asarray(indices)
    except ValueError:  # ragged
        return np.asarray(indices, object)
    return array if array.size else array.astype(np.int64)
