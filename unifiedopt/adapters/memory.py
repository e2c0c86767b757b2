"""How generated kernels reach a framework's memory."""

import ctypes
import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor

THREAD_LIMITS = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")
CACHE_LINE = 64
WEIGHTS_PER_CALL = 128
"""A framework takes more than linear time to set up a function over many tensors, so weights go in slices."""

_DATA_OFFSET = object.__basicsize__
"""NumPy's ABI puts an array's data pointer right after the object header. `.ctypes.data` is ten times slower."""


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> Tensor:
    """A NumPy array that starts on a cache line, which a framework can adopt without a copy."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def array_addresses(tensors: Sequence[Tensor]) -> list[int]:
    if not _has_data_offset():
        return [array.ctypes.data for array in tensors]
    read = ctypes.c_ssize_t.from_address
    return [read(id(array) + _DATA_OFFSET).value for array in tensors]


@functools.cache
def _has_data_offset() -> bool:
    array = np.ones(1)
    found = ctypes.c_ssize_t.from_address(id(array) + _DATA_OFFSET).value
    return bool(attempt("NumPy's array layout", lambda: found == array.ctypes.data or None))


@functools.lru_cache(maxsize=1024)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def call_slices(count: int) -> list[slice]:
    return [slice(start, start + WEIGHTS_PER_CALL) for start in range(0, count, WEIGHTS_PER_CALL)]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Memory(ABC):
    """A backend offers this only if `works` says so, since it rests on the framework's private interfaces."""

    numpy_slots = False
    """True: the framework may share any tensor's memory, so the kernels keep their slots in NumPy arrays."""
    lends_slots = True
    """False: no user can have got hold of a slot, so its `aliases` need not be compared in each step."""

    @abstractmethod
    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        """In elements. None unless `tensor` is of the plain type, and its values lie in this memory as is."""

    @abstractmethod
    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """Where each tensor starts. This runs in every step."""

    @abstractmethod
    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        """A plain copy of `tensor` in the memory order of `like`, or in row-major order."""

    def weight_strides(self, weight: Tensor) -> tuple[int, ...] | None:
        """`strides`, where a weight is another kind of object than a gradient."""
        return self.strides(weight)

    def access(self, weights: Sequence[Tensor], writes: bool, by_rows: frozenset[int]) -> "Access":
        """The way to these weights in each step. If it `writes` them, then at the places `by_rows` only in part."""
        return Access(self)

    def aliases(self, slots: Sequence[Tensor]) -> list[Tensor]:
        """If users can give a slot other memory, as with `.data =`: tensors that keep its present memory alive."""
        return []

    def adopt(self, array: Any, like: Tensor | None) -> Tensor | None:
        """An array that nobody else holds, uncopied: as a slot of the weight `like`, or else as a new weight."""
        return None

    def written(self, weights: Sequence[Tensor]) -> None:  # noqa: B027
        """Tell the framework that the weights changed behind its back."""

    def threads(self) -> int:
        """How many threads the user allows."""
        limits = (os.environ.get(name, "") for name in THREAD_LIMITS)
        return max(1, min([usable_cores(), *(int(limit) for limit in limits if limit.isdigit())]))

    def team(self) -> Callable[[int, int, int], None] | None:
        """Runs `function(argument)`, given as two addresses, on that many of the framework's own threads."""
        return None

    def works(self, weight: Tensor, gradient: Tensor) -> "Memory | None":
        """Itself, if it finds the values of two tensors of three float32 ones where it says that they are."""
        if self.weight_strides(weight) != (1,):  # an accelerator has them, and so will have all others
            return self
        access = self.access([weight], True, frozenset())
        addresses = [found[0] for found in access.open([weight], [gradient])[:2]]
        are_ones = all((ctypes.c_float * 3).from_address(address)[:] == [1, 1, 1] for address in addresses)
        self.written([weight])
        access.close()
        return self if are_ones and self.strides(gradient) == (1,) else None


class Access:
    """One step's hold on the memory of some weights. This one writes to them where they lie."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def open(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> tuple[list[int], list[int], list[int]]:
        """The addresses of the weights, of the gradients and, where arrays are immutable, of the new weights."""
        return self._memory.addresses(weights), self._memory.addresses(gradients), []

    def close(self) -> Sequence[Tensor] | None:
        """The kernels are done. Where arrays are immutable, this returns the new weights."""
        return None
