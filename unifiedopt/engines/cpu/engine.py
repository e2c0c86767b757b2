"""The Numba kernels as an engine."""

import functools
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.batch import Batch
from unifiedopt.engines.cpu import kernels
from unifiedopt.engines.cpu.job import Job
from unifiedopt.engines.cpu.matrices.job import MatrixJob, listing
from unifiedopt.engines.cpu.matrices.lowering import lowered
from unifiedopt.engines.cpu.source import source_of
from unifiedopt.engines.loops.layout import Strides, memory_order
from unifiedopt.engines.loops.runner import Kernels
from unifiedopt.program.task import Task
from unifiedopt.program.tracing import trace


class NumbaKernels(Kernels):
    name = "numba"

    def memory(self, backend: Backend, task: Task) -> Memory | None:
        if task.is_complex and backend.memory and backend.memory.numpy_slots:  # these lend only real arrays
            return None
        is_float16 = "float16" in (task.stored_dtype, task.gradient_dtype)
        return None if is_float16 and not kernels.converts_float16() else backend.memory

    def supports(self, task: Task, device: str | None) -> bool:
        source = source_of(task) if task.form in ("dense", "rows") else None
        if source:
            return bool(attempt("Numba", functools.partial(kernels.load, source.text, task.dtype)))
        return bool(lowered(task, (), 1) and attempt("Numba, for products,", functools.partial(listing, task, (), 1)))

    def job(
        self, batch: Batch, task: Task, shapes: list[tuple[int, ...]], strides: list[Strides], memory: Memory
    ) -> Job | MatrixJob:
        if source_of(task):
            return Job(task, shapes, memory, batch.each is not None)
        return MatrixJob(task, list(map(memory_order, shapes, strides)), memory, batch.each is not None)

    def needs_row_major(self, task: Task) -> bool:
        if task.shape is None or task.form != "dense" or task.total_names:
            return super().needs_row_major(task)
        return source_of(task) is not None and not trace(task).operations.isdisjoint({"sum", "spread", "lanes"})

    def combine(self, jobs: list[Any]) -> None:
        matrices = [job for job in jobs if type(job) is MatrixJob]
        total = sum(job.size for job in matrices)
        for job in matrices:
            job.all_work = total

    def run(self, jobs: list[Any]) -> None:
        chained = []
        for job in jobs:
            if type(job) is Job:
                job.run()
            else:
                chained.append(job)
        if chained:
            MatrixJob.run_all(chained)


NUMBA = NumbaKernels()
