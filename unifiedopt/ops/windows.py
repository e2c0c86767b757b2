"""Convolution and pooling, on (batch, *space, channels) with one to three axes of space."""

import math
from collections.abc import Sequence
from typing import Any

from unifiedopt.adapters.math import Lengths, Math, Tensor, Widths
from unifiedopt.errors import InvalidValueError, unknown
from unifiedopt.ops.arguments import fits, is_whole
from unifiedopt.ops.dispatch import call, shape_of

Size = int | Sequence[int]


def conv(x: Tensor, kernel: Tensor, stride: Size = 1, padding: str = "valid") -> Tensor:
    """`kernel` is (*space, in, out), and is not flipped."""
    rank, shape = len(_space(x)), shape_of(kernel)
    if not fits(shape, (*[None] * rank, x.shape[-1], None)) or 0 in shape:
        raise InvalidValueError(
            f"for x of shape {shape_of(x)}, kernel must have {rank} axes of space, then {x.shape[-1]} inputs, then "
            f"the outputs; got {shape}"
        )
    _, steps, widths = _windows(x, shape[:-2], stride, padding)
    return call("conv", x, kernel, floating=True, stride=steps, padding=widths)


def max_pool(x: Tensor, size: Size, stride: Size | None = None, padding: str = "valid") -> Tensor:
    """`stride` is `size` unless given. The first of a window's largest values gets its whole gradient."""
    size, stride, widths = _windows(x, size, stride, padding)
    if any(map(any, widths)):
        x = call("pad_space", x, floating=True, padding=widths, value=-math.inf)
    return call("max_pool", x, floating=True, size=size, stride=stride)


def avg_pool(x: Tensor, size: Size, stride: Size | None = None, padding: str = "valid") -> Tensor:
    """`stride` is `size` unless given. Padding does not count towards the average."""
    size, stride, widths = _windows(x, size, stride, padding)

    def average(xp: Math, x: Tensor) -> Tensor:
        return xp.avg_pool(xp.pad_space(x, widths, 0.0), size, stride)

    def without_padding(xp: Math, x: Tensor) -> Tensor:
        return average(xp, x) / average(xp, xp.ones_like(x[:1, ..., :1]))

    return call(without_padding if any(map(any, widths)) else average, x, floating=True)


def _space(x: Tensor) -> tuple[Any, ...]:
    shape = shape_of(x)
    if not 3 <= len(shape) <= 5:
        raise InvalidValueError(f"x must have a batch axis, 1 to 3 axes of space, then channels; got shape {shape}")
    return shape[1:-1]


def _lengths(name: str, value: Any, rank: int) -> Lengths:
    lengths = value if isinstance(value, Sequence) else [value] * rank
    if len(lengths) != rank or not all(is_whole(length) and length > 0 for length in lengths):
        raise InvalidValueError(f"{name} must be a positive integer, or {rank} of them; got {value!r}")
    return tuple(map(int, lengths))


def _windows(x: Tensor, size: Size, stride: Size | None, padding: str) -> tuple[Lengths, Lengths, Widths]:
    """The size, stride and padding of each axis of space."""
    space = _space(x)
    size = _lengths("size", size, len(space))
    stride = size if stride is None else _lengths("stride", stride, len(space))
    if padding not in ("valid", "same"):
        raise InvalidValueError(unknown("padding", padding, ("valid", "same")))
    widths = tuple(_same(*axis) if padding == "same" else (0, 0) for axis in zip(space, size, stride))
    if any(length is not None and length + sum(pair) < window for length, pair, window in zip(space, widths, size)):
        raise InvalidValueError(f"a window of size {size} does not fit in space of size {space}")
    return size, stride, widths


def _same(length: int | None, size: int, stride: int) -> tuple[int, int]:
    """The padding that gives ⌈length / stride⌉ windows. Of an odd amount, the larger part goes after."""
    if length is None and stride > 1:
        raise InvalidValueError('padding "same" with a stride needs the lengths of space, which this trace lacks')
    total = max(size - ((length or 0) % stride or stride), 0)
    return total // 2, total - total // 2
