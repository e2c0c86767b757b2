"""Tensors that share memory. A gradient that is a view of a weight would change while the step still reads it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.batch import Masked, Rows

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16}


class Occupied:
    """The memory of some weights, from each one's first address and its size in bytes."""

    def __init__(self, starts: Sequence[int], sizes: Sequence[int] | Array) -> None:
        order = np.argsort(starts)
        self._starts = np.asarray(starts, np.int64)[order]
        self._ends = np.maximum.accumulate(np.concatenate([[0], self._starts + np.asarray(sizes, np.int64)[order]]))
        self.is_shared = bool((self._ends[:-1] > self._starts).any())
        """Whether some of the weights overlap each other."""

    def overlaps(self, starts: Sequence[int], sizes: Sequence[int] | Array) -> Array:
        """A flag for each of these other tensors."""
        begins = np.array(starts, np.int64)
        return self._ends[self._starts.searchsorted(begins + sizes)] > begins


def _extent(backend: Backend, memory: Memory, tensor: Tensor) -> tuple[int, int]:
    strides, (shape, dtype, _) = memory.strides(tensor), backend.describe(tensor)
    if strides is None or not math.prod(shape) or dtype not in ITEM_BYTES:
        return 0, 0
    reaches = [(length - 1) * stride * ITEM_BYTES[dtype] for length, stride in zip(shape, strides)]
    start = memory.addresses([tensor])[0] + sum(reach for reach in reaches if reach < 0)
    return start, sum(map(abs, reaches)) + ITEM_BYTES[dtype]


def sharing_device_memory(backend: Backend, weights: Sequence[Tensor]) -> set[int]:
    """The ids of separate weights that overlap on an accelerator, where a kernel's updates of them would race."""
    if (memory := backend.device_memory) is None or backend.memory is None:
        return set()
    seen = {id(weight): weight for weight in weights if memory.strides(weight) is not None}
    found, last, end = set(), 0, 0
    for start, size, key in sorted((*_extent(backend, memory, weight), key) for key, weight in seen.items()):
        if start < end:
            found |= {key, last}
        if start and start + size > end:
            last, end = key, start + size
    return found


def separated(
    backend: Backend, weights: list[Tensor], gradients: list[Any], positions: Sequence[int]
) -> tuple[list[Any], bool]:
    """The gradients, with copies of those that overlap a weight, and whether weights overlap each other."""
    memory = backend.memory
    if memory is None or memory.numpy_slots:  # such a framework copies shared memory before it is written to
        return gradients, False

    def extent(tensor: Tensor) -> tuple[int, int]:
        return _extent(backend, memory, tensor)

    given = [position for position in positions if gradients[position] is not None]
    if not given or not backend.is_on_host(weights[given[0]]):
        return gradients, False
    occupied, gradients = Occupied(*zip(*(extent(weights[position]) for position in given))), list(gradients)
    values = [g.values if isinstance(g, Rows | Masked) else g for g in map(gradients.__getitem__, given)]
    for place in np.flatnonzero(occupied.overlaps(*zip(*map(extent, values)))):
        old, copy = gradients[given[place]], backend.copy(values[place])
        gradients[given[place]] = old._replace(values=copy) if isinstance(old, Rows | Masked) else copy
    return gradients, occupied.is_shared
