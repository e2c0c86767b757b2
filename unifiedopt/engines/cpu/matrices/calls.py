"""What a program is lowered to: calls of kernels on strided views of memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from unifiedopt.adapters.math import Lengths
from unifiedopt.adapters.memory import row_major

BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int16": 2, "int8": 1, "uint8": 1}
NUMBERS, CONSTANTS, PRIVATE = "<numbers>", "<constants>", "<private>"
"""Buffers beside a weight's arrays: the step's numbers, the program's, and a thread's space for parts of matrices."""


@dataclass(eq=False)
class Buffer:
    dtype: str
    size: int = 0
    name: str | None = None
    """That of a weight's array, or one of the three above. None: it is scratch space."""


class View(NamedTuple):
    """Strides and the offset count values."""

    buffer: Buffer
    shape: Lengths = ()
    strides: Lengths = ()
    offset: int = 0

    def transposed(self, order: Sequence[int]) -> "View":
        return self._replace(shape=tuple(self.shape[k] for k in order), strides=tuple(self.strides[k] for k in order))

    @property
    def T(self) -> "View":
        rank = len(self.shape)
        return self.transposed((*range(rank - 2), rank - 1, rank - 2))

    def broadcast(self, shape: Lengths) -> "View":
        strides = [stride * (length > 1) for length, stride in zip(self.shape, self.strides)]
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(strides)), *strides))

    def reshaped(self, shape: Lengths) -> "View | None":
        """None if that needs a copy."""
        runs, strides = [(length, stride) for length, (stride,) in merged_axes([self])], []
        for length in reversed(shape):
            left, stride = runs.pop() if runs else (1, 0)
            if left % length:
                return None
            strides.append(stride)
            runs += [(left // length, stride * length)] * (left > length)
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def part(self, *slices: slice) -> "View":
        spans = [range(length)[one] for length, one in zip(self.shape, slices, strict=True)]
        offset = self.offset + sum(span.start * stride for span, stride in zip(spans, self.strides))
        return self._replace(shape=tuple(map(len, spans)), offset=offset)

    def each(self, rank: int) -> Iterator["View"]:
        """The views of the last `rank` axes."""
        for index in np.ndindex(self.shape[:-rank]):
            offset = self.offset + sum(map(math.prod, zip(index, self.strides)))
            yield View(self.buffer, self.shape[-rank:], self.strides[-rank:], offset)


def dense(shape: Lengths, dtype: str, name: str | None = None) -> View:
    return View(Buffer(dtype, math.prod(shape), name), shape, row_major(shape))


def merged_axes(views: Sequence[View]) -> list[tuple[int, Lengths]]:
    """The fewest axes that go through views of one shape in the same order: a length, and each view's stride."""
    axes: list[tuple[int, Lengths]] = []
    for length, strides in zip(views[0].shape, zip(*(view.strides for view in views))):
        if length > 1:
            follows = axes and axes[-1][1] == tuple(length * stride for stride in strides)
            axes.append((axes.pop()[0] * length if follows else length, strides))
    return axes


Argument: TypeAlias = View | int
"""A kernel gets the address of a view."""


class Call(NamedTuple):
    text: str
    """The kernel's source. It takes a *frame* of 64-bit words: the number of a part, and then the arguments."""
    arguments: Sequence[Argument]
    parts: int
    """They can run at the same time. How many there are never changes a result."""
    work: int
    """Roughly, in multiplications of a product."""


def unpacked(names: Sequence[str]) -> list[str]:
    """The first lines of a kernel."""
    return [f"{name} = frame[{place}]" for place, name in enumerate(["part", *names])]
