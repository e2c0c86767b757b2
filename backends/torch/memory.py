"""torch's memory and CPU threads."""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory, aligned_empty

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
HUGE_PAGES_FROM = 1 << 20
"""Values. NumPy asks for huge pages from about here; torch does not, and scattered rows then miss the TLB."""


class TorchMemory(Memory):
    threads = staticmethod(torch.get_num_threads)
    written = staticmethod(torch.autograd.graph.increment_version)

    def __init__(self, device_type: str = "cpu") -> None:
        self._is_here = operator.attrgetter(f"is_{device_type}")

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        plain = type(tensor) in PLAIN_TYPES and self._is_here(tensor) and tensor.layout is torch.strided
        if not plain or tensor.is_neg() or tensor._is_zerotensor() or not torch._C._has_storage(tensor):
            return None
        return tensor.stride()  # type: ignore[no-any-return]

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, tensors))

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        if like is None:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        else:
            copy = torch.empty_like(like, dtype=tensor.dtype)
        return copy.copy_(tensor.detach())

    def team(self) -> Callable[[int, int, int], None] | None:
        return _openmp_team()


def empty_like(weight: Tensor, dtype: str) -> Tensor:
    if type(weight) is torch.Tensor and weight.is_cpu and weight.is_contiguous() and weight.numel() >= HUGE_PAGES_FROM:
        return torch.from_numpy(aligned_empty(weight.shape, dtype))
    return torch.empty_like(weight, dtype=getattr(torch, dtype))


@functools.cache
def _openmp_team() -> Callable[[int, int, int], None] | None:
    """After a backward pass torch's threads spin for a while, and would take the cores from any others."""
    bundled = next((Path(torch.__file__).parent / "lib").glob("libgomp*.so*"), None)
    if bundled is None:
        return None
    parallel = ctypes.CDLL(str(bundled)).GOMP_parallel
    parallel.argtypes, parallel.restype = ([ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None)
    return lambda function, argument, threads: parallel(function, argument, threads, 0)
