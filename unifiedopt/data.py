"""Moving data between NumPy and the selected backend."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.sparse import DenseRows, SparseRows
from unifiedopt.weights.tree import MAX_DEPTH, flatten


def tensor(array: Any) -> Tensor:
    """A copy of `array` on the selected backend, with the same dtype."""
    return registry.current().tensor(_as_array(array))


def variables(tree: Any) -> Any:
    """Trainable copies, on the selected backend, of any nesting of arrays. A list of numbers is one array."""
    backend = registry.current()

    def variable(value: Any) -> Tensor:
        array = _as_array(value)
        if array.dtype.name not in WORKING_DTYPES:
            raise InvalidTypeError(f"a weight must be {', '.join(WORKING_DTYPES)}; got {array.dtype}")
        return backend.variable(array)

    return _map(variable, tree, numbers_are_arrays=True)


def to_numpy(tree: Any) -> Any:
    """NumPy copies of any nesting of tensors. A model gives a dict of its weights by name.

    A sparse gradient becomes dense, unless it does not say how many rows its weight has.
    """

    def copy(value: Any) -> Any:
        if isinstance(value, SparseRows):
            indices, values = _as_array(value.indices), _as_array(value.values)
            if value.height is None:
                return SparseRows(indices, values)
            return registry.load("numpy").sum_rows(values, indices, value.height)
        if isinstance(value, int | float) or registry.owner(value):
            return _as_array(value)
        model = flatten(value)
        return model.nested(list(map(_as_array, model.leaves)), _as_array)

    return _map(copy, tree, numbers_are_arrays=False)


def _as_array(value: Any) -> Array:
    backend = None if isinstance(value, int | float | list | tuple) else registry.owner(value)
    if backend is None:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InvalidTypeError(f"wanted an array of numbers, got a ragged {type(value).__name__}") from error
        if array.dtype.kind not in "biufc":
            raise InvalidTypeError(f"wanted an array of numbers, got {type(value).__name__} of {array.dtype}")
        return array
    sparse = backend.sparse_rows(value)
    if isinstance(sparse, SparseRows) and sparse.height is not None:
        value = backend.sum_rows(sparse.values, _as_array(sparse.indices), sparse.height)
    return backend.to_numpy(sparse.values if isinstance(sparse, DenseRows) else value)


def _map(function: Callable[[Any], Any], node: Any, numbers_are_arrays: bool, depth: int = 0) -> Any:
    def only_numbers(item: Any, depth: int) -> bool:
        nested = type(item) is list and bool(item) and depth < MAX_DEPTH
        return all(only_numbers(inner, depth + 1) for inner in item) if nested else type(item) in (int, float)

    if depth > MAX_DEPTH:
        raise InvalidValueError(f"the arrays are nested more than {MAX_DEPTH} deep, or contain themselves")
    if isinstance(node, Mapping) and not callable(node):  # an MLX module is a dict too
        return {key: _map(function, value, numbers_are_arrays, depth + 1) for key, value in node.items()}
    if isinstance(node, list | tuple) and not (numbers_are_arrays and only_numbers(node, depth)):
        values = [_map(function, value, numbers_are_arrays, depth + 1) for value in node]
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    return None if node is None else function(node)
