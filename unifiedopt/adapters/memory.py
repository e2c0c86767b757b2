"""How the Numba kernels reach a framework's CPU memory."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from unifiedopt.adapters.math import Tensor

THREAD_LIMITS = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")
CACHE_LINE = 64

Successors = Callable[[Sequence[Tensor]], tuple[list[Tensor], list[int]]]
"""From weights to their successors and the addresses of those."""


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> Tensor:
    """A NumPy array that starts on a cache line, which a framework can adopt without a copy."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Memory(ABC):
    @abstractmethod
    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        """In elements. None unless `tensor` is of the plain type, and its values lie in CPU memory as is."""

    @abstractmethod
    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """Where each tensor starts. This runs in every step."""

    @abstractmethod
    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        """A plain copy of `tensor` in the memory order of `like`, or in row-major order."""

    def successors(self, weights: Sequence[Tensor], copied: set[int]) -> Successors:
        """Where arrays are immutable: a function that gives new, private arrays for a kernel to fill.

        Those at the places `copied` start with the values of the weights that the function is given.
        """
        raise NotImplementedError

    def written(self, weights: Sequence[Tensor]) -> None:  # noqa: B027
        """Tell the framework that the weights changed behind its back."""

    def is_private(self, slot: Tensor) -> bool:
        """Whether a kernel may write to this slot."""
        return True

    def threads(self) -> int:
        """How many threads the user allows."""
        limits = (os.environ.get(name, "") for name in THREAD_LIMITS)
        return max(1, min([usable_cores(), *(int(limit) for limit in limits if limit.isdigit())]))

    def team(self) -> Callable[[int, int, int], None] | None:
        """Runs `function(argument)`, given as two addresses, on that many of the framework's own threads."""
        return None
