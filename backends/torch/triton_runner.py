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
from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.loops.runner import LoopRunner
from unifiedopt.engines.program import trace
from unifiedopt.errors import UnsupportedError, warn
from unifiedopt.step import update
from unifiedopt.step.batch import Batch, Task, cached_by_task

from .memory import TorchMemory
from .triton_source import ADD_UP, BLOCK, source_of

OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
"""Unfused, each operation rounds as it does in the Numba kernels."""


class TritonRunner(LoopRunner):
    kernel = "triton"
    device_memory = TorchMemory("cuda")

    @classmethod
    def memory_for(cls, backend: Backend, dtype: str) -> Memory | None:
        return cls.device_memory

    @classmethod
    def supports(cls, backend: Backend, batch: Batch, gradients: list[Any]) -> bool:
        dtype = _gradient_dtype(batch, gradients)
        return dtype is not None and _runs(batch.task, dtype, str(batch.device))

    def job(self, batch: Batch, task: Task, shapes: list[tuple[int, ...]], gradients: list[Any]) -> "Job":
        return Job(task, str(_gradient_dtype(batch, gradients)), list(map(math.prod, shapes)), str(batch.device))

    def run(self, job: "Job", batch: Batch, norm: Tensor) -> None:
        if self.overlapping:  # their blocks would race, and updates would be lost
            raise UnsupportedError("some weights share memory; pass one tensor for them, or use engine='ops'")
        job.run(job.program.scalars(HOST, batch.recipe.values, *batch.numbers), norm)


class Job:
    """The kernels of one batch, and their arguments, which `triton_source` describes."""

    def __init__(self, task: Task, gradient_dtype: str, sizes: list[int], device: str) -> None:
        source = source_of(task, gradient_dtype)
        assert source is not None
        self.program, self.arrays, self.size = trace(task), source.arrays, sum(sizes)
        self._passes = [(_kernel(text), sums) for text, sums in source.passes]
        self._device, self._dtype = torch.device(device), getattr(torch, task.dtype)

        table = len(self.arrays) * len(sizes)
        self._words = np.zeros(table + len(self.program.scalar_nodes), np.int64)
        self._rows = dict(zip(self.arrays, self._words[:table].reshape(len(self.arrays), -1)))
        self._scalars = self._words[table:].view(task.dtype)[: len(self.program.scalar_nodes)]

        blocks = [max(1, -(-size // BLOCK)) for size in sizes]
        self._counts = len(sizes), sum(blocks)
        self._owners = self._sent(np.repeat(np.arange(len(sizes), dtype=np.int32), blocks))
        self._bounds = self._sent(np.array([0, *np.cumsum(blocks), *sizes], np.int64))
        self._totals, self._partials = (
            torch.empty(max(1, source.sums * count), dtype=self._dtype, device=device) for count in self._counts
        )

    def set_addresses(self, array: str, addresses: Sequence[int]) -> None:
        self._rows[array][:] = addresses

    def run(self, scalars: Sequence[float], norm: Tensor) -> None:
        with np.errstate(over="ignore"):
            self._scalars[:] = scalars
        weights, blocks = self._counts
        with torch.cuda.device_of(self._totals):  # Triton launches on the current device
            tables = self._sent(self._words), self._owners, self._bounds, self._partials, self._totals
            norm = self._placed(norm) if "global_norm" in self.program.inputs else self._totals
            for kernel, sums in self._passes:
                kernel[(blocks,)](*tables, norm, weights, blocks, **OPTIONS)
                for place in sums:
                    _kernel(ADD_UP)[(weights,)](
                        self._partials, self._totals, self._bounds, place, weights, blocks, **OPTIONS
                    )

    def total(self) -> Tensor:
        """The program's last sum, over all weights."""
        return self._partials[-self._counts[1] :].sum()

    def _sent(self, array: Array) -> Tensor:
        """From pinned memory a copy takes its turn on the stream, and torch keeps that memory until it has."""
        host = torch.from_numpy(array)
        return host.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else host.clone()

    def _placed(self, norm: Tensor) -> Tensor:
        if isinstance(norm, torch.Tensor) and not norm.is_cpu:
            return norm.to(self._device, self._dtype)
        return torch.full((), float(norm), dtype=self._dtype, device=self._device)


def _gradient_dtype(batch: Batch, gradients: list[Any]) -> str | None:
    """A half-precision weight may have a float32 gradient. None unless the whole batch is certain to agree."""
    task = batch.task
    if task.stored_dtype == task.dtype or task.stage is update.average:
        return task.dtype
    found = set() if batch.converted else {gradients[position].dtype for position in batch.positions}
    return str(found.pop()).removeprefix("torch.") if len(found) == 1 else None


@cached_by_task
def _runs(task: Task, gradient_dtype: str, device: str) -> bool:
    """Triton needs a recent GPU and a C compiler, so each kernel is first launched on a weight with no values."""
    if source_of(task, gradient_dtype) is None:
        return False
    try:
        job = Job(task, gradient_dtype, [0], device)
        job.run([1.0] * len(job.program.scalar_nodes), 1.0)
    except Exception as error:  # its compiler, its driver and the build of its launcher each have their own kinds
        warn(f"Triton cannot run on {device}, so torch's slower multi-tensor operations are used: {error}")
        return False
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
