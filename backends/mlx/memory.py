"""MLX's CPU memory. Arrays may share it, so kernels fill new weights before anyone else has them, and keep their
slots in NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from unifiedopt.adapters.base import Array, bfloat16
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Access, Memory, array_addresses, row_major

from .math import on_cpu

REUSED_BYTES = 1 << 19
"""Copying less than this is quicker than an operation of MLX."""


class MlxMemory(Memory):
    numpy_slots = True

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        return row_major(tensor.shape) if on_cpu() and _view(tensor).flags.c_contiguous else None

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return array_addresses(list(map(_view, tensors)))

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        return np.array(_view(tensor), order="C")

    def access(self, weights: Sequence[Tensor], writes: bool, by_rows: frozenset[int]) -> Access:
        return _NewWeights(self, weights, by_rows) if writes else Access(self)


class _NewWeights(Access):
    """MLX cannot make an array without filling it. So a small new weight starts as a copy of the old one, and a large
    one in the memory of its last value but one, which MLX copies instead if anyone else still holds it."""

    def __init__(self, memory: Memory, weights: Sequence[Tensor], by_rows: frozenset[int]) -> None:
        super().__init__(memory)
        self._large = [k for k, weight in enumerate(weights) if weight.nbytes >= REUSED_BYTES and k not in by_rows]
        self._earlier: dict[int, Tensor] = {}
        self._new: list[Tensor] = []

    def open(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> tuple[list[int], list[int], list[int]]:
        spare, self._earlier = self._earlier, {place: mx.array(weights[place]) for place in self._large}
        for array in spare.values():
            array[(0,) * array.ndim] = 0  # any write gives a handle memory of its own
        mx.eval(spare)
        views = list(map(_view, weights))
        self._new = [spare[k] if k in spare else _copy(view, weights[k].dtype) for k, view in enumerate(views)]
        return array_addresses(views), self._memory.addresses(gradients), self._memory.addresses(self._new)

    def close(self) -> list[Tensor]:
        new, self._new = self._new, []
        return new


def _view(tensor: Tensor) -> Array:
    """NumPy can see a bfloat16 array only as its bits."""
    if type(tensor) is np.ndarray or tensor.dtype != mx.bfloat16:
        return np.asarray(tensor)
    return np.asarray(tensor.view(mx.uint16)).view(bfloat16())


def _copy(view: Array, dtype: Any) -> Tensor:
    return mx.array(view.view(np.uint16)).view(dtype) if dtype == mx.bfloat16 else mx.array(view, dtype)
