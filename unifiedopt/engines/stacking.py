"""Matrices of one shape along a new first axis, so that one batched product serves them all.

A rule is written for one weight. Its program runs unchanged on `Stacked`, which moves every axis along by one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unifiedopt.adapters.math import BLOCK, NORM_SCALE, Math, Tensor, blocks_shape
from unifiedopt.program.task import Task
from unifiedopt.program.tracing import PRODUCTS, trace

VALUES_ON_ACCELERATOR = 1 << 25
"""The most in one stack, unless one matrix has more. It bounds the temporary memory."""
VALUES_ON_HOST, LARGEST_ON_HOST = 1 << 17, 1 << 13
"""A CPU gains only while the stack stays in its cache, and a matrix is so small that a call costs more than a copy."""


def most_at_once(task: Task) -> int:
    """How many weights of a batch go into one stack."""
    if task.shape is None or task.form != "dense" or trace(task).operations.isdisjoint(PRODUCTS):
        return 1
    size = max(1, math.prod(task.shape))
    limit = VALUES_ON_ACCELERATOR if task.on_accelerator else VALUES_ON_HOST if size <= LARGEST_ON_HOST else 0
    return max(1, limit // size)


def stacked(xp: Math, arrays: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: xp.stack([own[name] for own in arrays]) for name in arrays[0]}


def unstacked(arrays: Mapping[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    return [{name: array[place] for name, array in arrays.items()} for place in range(count)]


class Stacked:
    """A `Math` whose arrays have a first axis over weights. What has no axes is the same for all of them."""

    def __init__(self, xp: Math) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        function = getattr(self._xp, name)
        return lambda *args, **options: function(*self._aligned(args), **options)

    def _aligned(self, args: Sequence[Any]) -> list[Any]:
        """Broadcasting matches axes from the last, so an array with fewer gets new ones after its first."""
        shapes = [tuple(getattr(arg, "shape", ())) for arg in args]
        rank = max(map(len, shapes))
        return [
            self._xp.reshape(arg, (shape[0], *[1] * (rank - len(shape)), *shape[1:])) if 0 < len(shape) < rank else arg
            for arg, shape in zip(args, shapes)
        ]

    def sum(self, x: Tensor, axis: int, keepdims: bool) -> Tensor:
        return self._xp.sum(x, axis=axis + (axis >= 0), keepdims=keepdims)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self._xp.transpose(x, (0, *(1 + axis % len(axes) for axis in axes)))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self._xp.reshape(x, (x.shape[0], *shape))

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        has_vector = min(len(a.shape), len(b.shape)) < 3
        return self._each(self._xp.matmul, a, b) if has_vector else self._xp.matmul(*self._aligned((a, b)))

    def total(self, x: Tensor) -> Tensor:
        return self._xp.sum(self.reshape(x, (-1,)), axis=1)

    def branch(self, condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        if not len(condition.shape):
            return self._xp.branch(condition, then, otherwise)
        return self._xp.branch(self._xp.any(condition), lambda: self.where(condition, then(), otherwise()), otherwise)

    def norm(self, x: Tensor) -> Tensor:
        """As `Math.norm`, for each weight."""
        xp, rows = self._xp, self.reshape(x, (-1,))
        plain = xp.sqrt(xp.sum(rows * rows, axis=1))
        if xp.is_known(total := xp.sum(plain)) and float(total) < math.inf:
            return plain
        smaller = rows * NORM_SCALE
        return xp.where(plain < math.inf, plain, xp.sqrt(xp.sum(smaller * smaller, axis=1)) * (1 / NORM_SCALE))

    # A block of compact state never spans two weights.

    def block_max(self, x: Tensor) -> Tensor:
        if not _fills_blocks(x):
            return self._each(self._xp.block_max, x)
        return self._xp.reshape(self._xp.block_max(x), (x.shape[0], *blocks_shape(tuple(x.shape)[1:])))

    def spread(self, of_blocks: Tensor, like: Tensor) -> Tensor:
        return self._xp.spread(of_blocks, like) if _fills_blocks(like) else self._each(self._xp.spread, of_blocks, like)

    def lanes(self, like: Tensor, dtype: str) -> Tensor:
        return self._xp.lanes(like[0], dtype)[None]

    def _each(self, function: Callable[..., Tensor], *args: Tensor) -> Tensor:
        return self._xp.stack([function(*(arg[place] for arg in args)) for place in range(args[0].shape[0])])


def _fills_blocks(x: Tensor) -> bool:
    return math.prod(tuple(x.shape)[1:]) % BLOCK == 0
