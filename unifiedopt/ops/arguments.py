"""Checks of the arguments that a framework would misread, or refuse in words of its own."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.ops.dispatch import INTEGERS, backend_of, dtype_of, shape_of
from unifiedopt.weights.checks import shapes_agree


def is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_axis(axis: Any, rank: int) -> int:
    """Counted from the front."""
    if not is_whole(axis):
        raise InvalidTypeError(f"an axis must be an integer, got {axis!r}")
    if not -rank <= axis < rank:
        raise InvalidValueError(f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank


def as_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """None is every axis."""
    listed = range(rank) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = tuple(sorted(as_axis(one, rank) for one in listed))
    if len(set(axes)) != len(axes):
        raise InvalidValueError(f"axis {axis} names an axis twice")
    return axes


def fits(shape: Sequence[Any], pattern: Sequence[Any]) -> bool:
    """None in `pattern` stands for any length."""
    return shapes_agree(shape, pattern)


def check_shape(name: str, x: Tensor, wanted: Sequence[int]) -> None:
    """Broadcasting would hide the mistake."""
    if not fits(shape_of(x), wanted):
        raise InvalidValueError(f"{name} must have shape {tuple(wanted)}, got {shape_of(x)}")


def as_tensor(data: Any, like: Tensor) -> Tensor:
    """Labels, ids and masks have no gradient, so they may also be lists or NumPy arrays."""
    backend = backend_of(like)
    return data if isinstance(data, backend.tensor_types) else backend.tensor(np.asarray(data), like)


def as_indices(name: str, indices: Tensor) -> Tensor:
    dtype, xp = dtype_of(indices), backend_of(indices).math
    if dtype not in INTEGERS:
        raise InvalidTypeError(f"{name} must be integers, got {dtype}")
    return indices if dtype in ("int32", "int64") else xp.cast(indices, xp.held_as("int64"))


def in_range(name: str, indices: Tensor, limit: int) -> tuple[Tensor, Tensor | None]:
    """Indices that are safe to look up, and where they are the ones given: None for everywhere.

    Out of range, the frameworks wrap, clamp or raise. Values that are at hand are refused here. For those in a trace
    or on a device, the caller puts NaN in the result.
    """
    backend = backend_of(indices)
    if backend.is_on_host(indices):
        values = backend.to_numpy(indices)
        if values.size and not 0 <= values.min() <= values.max() < limit:
            raise InvalidValueError(f"{name} must be in [0, {limit}), got {values.min()} to {values.max()}")
        return indices, None
    xp = backend.math
    valid = xp.logical_and(indices >= 0, indices < limit)
    return xp.where(valid, indices, xp.constant(0, indices)), valid
