"""Functions that only move values about."""

import math
from collections.abc import Sequence
from typing import Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.ops.arguments import as_axis, as_indices, as_tensor, in_range, is_whole
from unifiedopt.ops.dispatch import INEXACT, backend_of, call, dtype_of, shape_of
from unifiedopt.ops.elementwise import where


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """One length may be -1. So may a length that a trace does not know, which `x.shape` gives as None."""
    return backend_of(x).math.reshape(x, tuple(-1 if length is None else length for length in shape))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Without `axes`, reverse them."""
    rank = len(shape_of(x))
    if axes is not None and sorted(axis + rank if axis < 0 else axis for axis in axes) != list(range(rank)):
        raise InvalidValueError(f"axes must list each of the {rank} axes once, got {tuple(axes)}")
    return backend_of(x).math.transpose(x, range(rank)[::-1] if axes is None else [axis % rank for axis in axes])


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _join("concatenate", list(tensors), axis, new_axes=0)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _join("stack", list(tensors), axis, new_axes=1)


def _join(name: str, tensors: list[Tensor], axis: int, new_axes: int) -> Tensor:
    backend_of(*tensors)
    axis = as_axis(axis, len(shape_of(tensors[0])) + new_axes)
    return call(lambda xp, *parts: getattr(xp, name)(list(parts), axis), *tensors)


def pad(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """`widths` has one (before, after) for each axis. The result has the dtype of `x`."""
    rank = len(shape_of(x))
    if not (isinstance(widths, Sequence) and len(widths) == rank and all(map(_is_width, widths))):
        raise InvalidValueError(f"widths must be {rank} pairs of integers that are at least 0, got {widths!r}")
    dtype = dtype_of(x)
    if dtype not in INEXACT and not float(value).is_integer():
        raise InvalidValueError(f"{dtype} cannot be padded with {value!r}; cast it to a float first")
    pairs = tuple((int(before), int(after)) for before, after in widths)
    return call("pad", x, widths=pairs, value=float(value) if dtype in INEXACT else int(value)) if rank else x


def _is_width(pair: Any) -> bool:
    return isinstance(pair, Sequence) and len(pair) == 2 and all(is_whole(width) and width >= 0 for width in pair)


def embedding(table: Tensor, ids: Any, sparse: bool = False) -> Tensor:
    """The rows `ids` of `table`. With `sparse`, torch and Paddle give a sparse gradient, as TensorFlow always does."""
    shape = shape_of(table)
    ids, valid = in_range("ids", as_indices("ids", as_tensor(ids, table)), shape[as_axis(0, len(shape))])
    rows = backend_of(table).math.embedding(table, ids, sparse)
    if valid is None:
        return rows
    return where(valid[(..., *[None] * (len(shape) - 1))], rows, math.nan if dtype_of(table) in INEXACT else False)
