"""When a tensor can be treated as one flat run of values."""

from typing import TypeAlias

Strides: TypeAlias = tuple[int, ...] | None


def fills_its_memory(shape: tuple[int, ...], strides: Strides, row_major: bool) -> bool:
    """Whether the elements lie side by side with no gap or overlap, in any order unless `row_major`."""
    if strides is None or 0 in shape:
        return False
    axes = [(stride, length) for stride, length in zip(strides, shape) if length != 1]
    expected = 1
    for stride, length in reversed(axes) if row_major else sorted(axes):
        if stride != expected:
            return False
        expected *= length
    return True


def memory_order(shape: tuple[int, ...], strides: Strides) -> tuple[int, ...]:
    """The axes, from the outermost to the innermost. Empty if that is row-major order."""
    if strides is None or fills_its_memory(shape, strides, row_major=True):
        return ()
    return tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))


def same_order(shape: tuple[int, ...], a: Strides, b: Strides) -> bool:
    return a is not None and b is not None and (a == b or all(x == y or n == 1 for x, y, n in zip(a, b, shape)))
