"""Runs the Triton kernels: one launch for each pass, however many weights there are, and no wait for the device."""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.batch import Batch
from unifiedopt.engines.loops.runner import Kernels
from unifiedopt.errors import UnsupportedError
from unifiedopt.program.task import Task, cached_by_task
from unifiedopt.program.tracing import trace

from .memory import TorchMemory
from .triton_source import ADD_UP, BLOCK, source_of

OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
"""Unfused, each operation rounds as it does in the Numba kernels."""


class TritonKernels(Kernels):
    name = "triton"
    device_memory = TorchMemory("cuda")

    def memory(self, backend: Backend, task: Task) -> Memory | None:
        return backend.memory and self.device_memory

    def supports(self, task: Task, device: str | None) -> bool:
        return source_of(task) is not None and bool(attempt(f"Triton on {device}", lambda: _try_out(task, str(device))))

    def job(self, batch: Batch, task: Task, shapes: list[tuple[int, ...]], memory: Memory) -> "Job":
        return Job(task, list(map(math.prod, shapes)), str(batch.device), batch.each is not None)


TRITON = TritonKernels()


class Job:
    """The kernels of one batch, and their arguments, which `triton_source` describes."""

    def __init__(self, task: Task, sizes: list[int], device: str, each: bool) -> None:
        source = source_of(task)
        assert source is not None
        self.program, self.arrays, self.size = trace(task), source.arrays, sum(sizes)
        self._passes = [(_kernel(text), sums) for text, sums in source.passes]
        self._device, self._dtype = torch.device(device), getattr(torch, task.dtype)

        table, shape = len(self.arrays) * len(sizes), (len(sizes) if each else 1, 1 + len(self.program.scalar_nodes))
        self._words = np.zeros(table + 1 + math.prod(shape), np.int64)
        self._rows = dict(zip(self.arrays, self._words[:table].reshape(len(self.arrays), -1)))
        self._words[table] = shape[1] * each
        self._scalars = self._words[table + 1 :].view(task.dtype)[: math.prod(shape)].reshape(shape)

        blocks = [max(1, -(-size // BLOCK)) for size in sizes]
        self._counts = len(sizes), sum(blocks)
        self._owners = self._sent(np.repeat(np.arange(len(sizes), dtype=np.int32), blocks))
        self._bounds = self._sent(np.array([0, *np.cumsum(blocks), *sizes], np.int64))
        self._totals, self._partials = (
            torch.empty(max(1, source.sums * count), dtype=torch.float64, device=device) for count in self._counts
        )

    def set_addresses(self, array: str, addresses: Sequence[int]) -> None:
        self._rows[array][:] = addresses

    def set_scalars(self, rows: Sequence[Sequence[float] | None], norm: Tensor, shares_memory: bool) -> None:
        if shares_memory:  # their blocks would race, and updates would be lost
            raise UnsupportedError("some weights share memory; pass one tensor for them, or use engine='ops'")
        with np.errstate(over="ignore"):
            for row, scalars in zip(self._scalars, rows):
                row[:] = 0 if scalars is None else (1, *scalars)
        with torch.cuda.device_of(self._totals):
            self._norm = self._placed(norm) if "global_norm" in self.program.inputs else self._totals
            self._tables = self._sent(self._words), self._owners, self._bounds, self._partials, self._totals

    def run(self) -> None:
        (weights, blocks), tables, norm = self._counts, self._tables, self._norm
        with torch.cuda.device_of(self._totals):  # Triton launches on the current device
            for kernel, sums in self._passes:
                kernel[(blocks,)](*tables, norm, weights, blocks, **OPTIONS)
                for place in sums:
                    _kernel(ADD_UP)[(weights,)](
                        self._partials, self._totals, self._bounds, place, weights, blocks, **OPTIONS
                    )

    def norm(self) -> Tensor:
        """The program's last norm, over all weights."""
        return self._partials[-self._counts[1] :].sum().sqrt()

    def _sent(self, array: Array) -> Tensor:
        """From pinned memory a copy takes its turn on the stream, and torch keeps that memory until it has."""
        host = torch.from_numpy(array)
        return host.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else host.clone()

    def _placed(self, norm: Tensor) -> Tensor:
        if isinstance(norm, torch.Tensor) and not norm.is_cpu:
            return norm.to(self._device, self._dtype)
        too_large = float(norm) > torch.finfo(self._dtype).max  # which torch refuses to round
        return torch.full((), math.inf if too_large else float(norm), dtype=self._dtype, device=self._device)


@cached_by_task
def _try_out(task: Task, device: str) -> bool:
    """Triton needs a recent GPU and a C compiler, so each kernel is first launched on a weight that sits out."""
    job = Job(task, [0], device, False)
    job.set_scalars([None], 1.0, False)
    job.run()
    return True


@functools.cache
def _kernel(text: str) -> Any:
    import triton
    import triton.language as tl

    name = f"<unifiedopt {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads the source back
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    # So one compilation serves every model, and the trial launch covers it.
    numbers = [number for number in ("place", "weight_count", "block_count") if number in text.partition("\n")[0]]
    return triton.jit(scope["kernel"], do_not_specialize=numbers)
