"""Runs the Triton kernels: one launch for each pass, however many weights there are, and no wait for the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.batch import Batch
from unifiedopt.engines.loops.runner import Kernels
from unifiedopt.errors import UnsupportedError
from unifiedopt.program.task import Task, cached_by_task
from unifiedopt.program.tracing import WHOLE_SUMS, trace

from .triton_launch import Addresses, Launch, Scalars, sent
from .triton_repeats import distinct_rows, try_summing
from .triton_rows import COUNT, INDICES, USUAL_WIDTH, rows_source_of
from .triton_source import ADD_UP, BLOCK, Source, source_of
from .triton_sums import tiled_source_of


class TritonKernels(Kernels):
    name, takes_traced = "triton", True
    distinct_rows = staticmethod(distinct_rows)

    def memory(self, backend: Backend, task: Task) -> Memory | None:
        return backend.memory and backend.device_memory

    def supports(self, task: Task, device: str | None) -> bool:
        place = str(device)
        if not (_source(task, (0, USUAL_WIDTH)) and attempt(f"Triton on {place}", lambda: _try_out(task, place))):
            return False
        return task.form != "rows" or bool(attempt(f"Summing rows on {place}", lambda: try_summing(place, task.dtype)))

    def job(self, batch: Batch, task: Task, shapes: list[tuple[int, ...]], strides: Any, memory: Memory) -> "Job":
        return Job(task, shapes, str(batch.device))


TRITON = TritonKernels()


class Job:
    """The kernels of one batch, and their arguments, which `triton_source` describes."""

    def __init__(self, task: Task, shapes: list[tuple[int, ...]], device: str) -> None:
        source, sizes = _source(task, shapes[0]), list(map(math.prod, shapes))
        assert source is not None
        self.program, self.arrays, self.size = trace(task), source.arrays, sum(sizes)
        self._device, self._reads_norm = torch.device(device), "global_norm" in self.program.inputs
        self._addresses = Addresses(self.arrays, len(sizes), self._device)
        self._scalars = Scalars(len(self.program.scalar_nodes), task.dtype, self._device)
        self.set_addresses = self._addresses.set
        self._width = math.prod(shapes[0][1:])
        self._held: dict[Any, Tensor] = {}
        for name, length in source.lengths.items():
            self.set_addresses(name, [length] * len(sizes))
        for names, size in source.scratch.items():
            space = self._held[names] = torch.empty(len(sizes), size, dtype=getattr(torch, task.dtype), device=device)
            for name in names:
                self.set_addresses(name, [row.data_ptr() for row in space])

        blocks = [source.blocks or max(1, -(-size // BLOCK)) for size in sizes]
        self._counts = len(sizes), sum(blocks)
        grids = [len(sizes) * count for count in source.instances or ()] or [sum(blocks)] * len(source.passes)
        self._passes = [
            (Launch(text, grid, num_warps=source.warps), sums) for (text, sums), grid in zip(source.passes, grids)
        ]
        self._add_up = Launch(ADD_UP, len(sizes))
        owners = sent(np.repeat(np.arange(len(sizes), dtype=np.int32), blocks), self._device)
        self._bounds = sent(np.array([0, *np.cumsum(blocks), *sizes], np.int64), self._device)
        self._totals, self._partials = (
            torch.empty(max(1, source.sums * count), dtype=torch.float64, device=device) for count in self._counts
        )
        self._tables = owners, self._bounds, self._partials, self._totals

    def set_rows(self, indices: Tensor) -> None:
        self._held[INDICES], self.size = indices, len(indices) * self._width
        self.set_addresses(INDICES, [indices.data_ptr()])
        self.set_addresses(COUNT, [len(indices)])

    def set_scalars(self, rows: Sequence[Sequence[float] | None] | Tensor, norm: Tensor, shares_memory: bool) -> None:
        if shares_memory:  # their blocks would race, and updates would be lost
            raise UnsupportedError("weights have come to share memory; pass one tensor, or use engine='ops'")
        norm = self._placed(norm) if self._reads_norm else self._totals
        table, scalars = self._addresses.on_device(), self._scalars.arguments(rows)
        self._arguments = table, *self._tables, norm, *self._counts, *scalars

    def run(self) -> None:
        with torch.cuda.device_of(self._totals):  # Triton launches on the current device
            for launch, sums in self._passes:
                launch(*self._arguments)
                for place in sums:
                    self._add_up(self._partials, self._totals, self._bounds, place, *self._counts)

    def norm(self) -> Tensor:
        """The program's last norm, over all weights."""
        return self._partials[-self._counts[1] :].sum().sqrt()

    def totals(self) -> Tensor:
        """The outputs of a program that only sums, over all weights."""
        sums = [node for node in self.program.nodes if node.op in WHOLE_SUMS]
        whole, indices = self._partials.view(len(sums), -1).sum(1), [node.index for node in sums]
        return torch.stack([whole[indices.index(node.index)] for node in self.program.outputs.values()])

    def _placed(self, norm: Tensor) -> Tensor:
        if isinstance(norm, torch.Tensor) and (self._device.type == "cpu" or not norm.is_cpu):
            return norm.to(self._device, torch.float64)
        return torch.full((), float(norm), dtype=torch.float64, device=self._device)


def _source(task: Task, shape: tuple[int, ...]) -> Source | None:
    if task.form == "rows":
        return rows_source_of(task, shape)
    return tiled_source_of(task) if "sum" in trace(task).operations else source_of(task)


@cached_by_task
def _try_out(task: Task, device: str) -> bool:
    """Triton needs a recent GPU and a C compiler, so each kernel is first launched on a weight that sits out."""
    job = Job(task, [(0, USUAL_WIDTH)], device)
    job.set_scalars([None], 1.0, False)
    job.run()
    return True
