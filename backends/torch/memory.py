"""torch's memory and CPU threads."""

import contextlib
import ctypes
import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from unifiedopt.adapters.base import Array, dtype_name
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory, aligned_empty

PRIVATE = "torch's private interfaces"
FORKED_WITHOUT_EXEC = 0x40
"""Among the flags of a Linux process."""
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
HUGE_PAGES_FROM = 1 << 20
"""Values. NumPy asks for huge pages from about here; torch does not, and scattered rows then miss the TLB."""

_threads_set_aside: list[int] = []


class TorchMemory(Memory):
    written = staticmethod(torch.autograd.graph.increment_version)

    def __init__(self, device_type: str = "cpu") -> None:
        self._is_here = operator.attrgetter(f"is_{device_type}")

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        plain = type(tensor) in PLAIN_TYPES and self._is_here(tensor) and tensor.layout is torch.strided
        if (
            not plain
            or tensor.is_neg()
            or tensor.is_conj()
            or tensor._is_zerotensor()
            or not torch._C._has_storage(tensor)
        ):
            return None
        return tensor.stride()  # type: ignore[no-any-return]

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, tensors))

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        if like is None:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        else:
            copy = torch.empty_like(like, dtype=tensor.dtype, requires_grad=False)
        return copy.copy_(tensor.detach())

    def aliases(self, slots: Sequence[Tensor]) -> list[Tensor]:
        return [slot.detach() for slot in slots]

    def adopt(self, array: Array, like: Tensor | None) -> Tensor | None:
        with torch.inference_mode(False):
            if like is None:
                return torch.nn.Parameter(sharing(array).to(torch.get_default_device()))
            slot = sharing(array)
        return slot if slot.stride() == self.strides(like) else None

    def threads(self) -> int:
        return _threads_set_aside[0] if _threads_set_aside else torch.get_num_threads()

    def team(self) -> Callable[[int, int, int], None] | None:
        return None if is_forked() else _openmp_team()


def sharing(array: Array) -> Tensor:
    if dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def empty_like(weight: Tensor, dtype: str) -> Tensor:
    if type(weight) is torch.Tensor and weight.is_cpu and weight.is_contiguous() and weight.numel() >= HUGE_PAGES_FROM:
        return sharing(aligned_empty(weight.shape, dtype))
    return torch.empty_like(weight, dtype=getattr(torch, dtype))


@functools.cache
def _openmp_team() -> Callable[[int, int, int], None] | None:
    """After a backward pass torch's threads spin for a while, and would take the cores from any others."""
    bundled = next((Path(torch.__file__).parent / "lib").glob("libgomp*.so*"), None)
    parallel = bundled and attempt("torch's OpenMP threads", lambda: ctypes.CDLL(str(bundled)).GOMP_parallel)
    if not parallel:
        return None
    parallel.argtypes, parallel.restype = ([ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None)
    return lambda function, argument, threads: parallel(function, argument, threads, 0)


@functools.cache
def is_forked() -> bool:
    """OpenMP's threads do not survive a fork, and a child waits for them for ever. It may predate our import."""
    status = Path("/proc/self/stat")
    return status.exists() and bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & FORKED_WITHOUT_EXEC)


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """For torch's own operations. Our kernels go on with as many threads, from a pool of their own."""
    _threads_set_aside.append(torch.get_num_threads())
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(_threads_set_aside.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=is_forked.cache_clear)
