"""MLX's CPU memory. Arrays may share it, so kernels fill new weights before anyone else has them, and keep their
slots in NumPy arrays."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Access, Memory, array_addresses, row_major

from .math import on_cpu


class MlxMemory(Memory):
    numpy_slots = True

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        return row_major(tensor.shape) if on_cpu() and memoryview(tensor).c_contiguous else None

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return array_addresses(list(map(np.asarray, tensors)))

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        return np.array(tensor, order="C")

    def access(self, weights: Sequence[Tensor], writes: bool, by_rows: frozenset[int]) -> Access:
        return _NewWeights(self) if writes else Access(self)


class _NewWeights(Access):
    def open(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> tuple[list[int], list[int], list[int]]:
        # An array made from NumPy's gets memory of its own at once, where `mx.zeros` waits for another thread.
        views = list(map(np.asarray, weights))
        self._new = [mx.array(view, weight.dtype) for view, weight in zip(views, weights)]
        return array_addresses(views), self._memory.addresses(gradients), self._memory.addresses(self._new)

    def close(self) -> list[Tensor]:
        new, self._new = self._new, []
        return new
