"""Moving data between NumPy and the selected backend."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.sparse import DenseRows, SparseRows
from unifiedopt.weights.tree import flatten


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
    """NumPy copies of any nesting of tensors. A model gives a dict of its weights by name."""

    def copy(value: Any) -> Any:
        if isinstance(value, SparseRows):
            return SparseRows(_as_array(value.indices), _as_array(value.values), height=value.height)
        if isinstance(value, int | float) or registry.owner(value):
            return _as_array(value)
        model = flatten(value)
        return model.rebuild(list(map(_as_array, model.leaves)), plain=True)

    return _map(copy, tree, numbers_are_arrays=False)


def _as_array(value: Any) -> Array:
    backend = None if isinstance(value, int | float | list | tuple) else registry.owner(value)
    if backend is None:
        array = np.asarray(value)
        if array.dtype.kind not in "biufc":
            raise InvalidTypeError(f"wanted an array of numbers, got {type(value).__name__} of {array.dtype}")
        return array
    sparse = backend.sparse_rows(value)
    if isinstance(sparse, SparseRows) and sparse.height is not None:
        value = backend.sum_rows(sparse.values, _as_array(sparse.indices), sparse.height)
    return backend.to_numpy(sparse.values if isinstance(sparse, DenseRows) else value)


def _map(function: Callable[[Any], Any], node: Any, numbers_are_arrays: bool) -> Any:
    def only_numbers(item: Any) -> bool:
        return type(item) in (int, float) or (
            type(item) is list and bool(item) and all(map(only_numbers, item))
        )

    if isinstance(node, Mapping):
        return {key: _map(function, value, numbers_are_arrays) for key, value in node.items()}
    if isinstance(node, list | tuple) and not (numbers_are_arrays and only_numbers(node)):
        values = [_map(function, value, numbers_are_arrays) for value in node]
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    return None if node is None else function(node)
