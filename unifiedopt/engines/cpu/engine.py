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
from unifiedopt.engines.loops.runner import Kernels
from unifiedopt.program.task import Task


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
        return bool(lowered(task) and attempt("Numba", functools.partial(listing, task)))

    def job(self, batch: Batch, task: Task, shapes: list[tuple[int, ...]], memory: Memory) -> Job | MatrixJob:
        return (Job if source_of(task) else MatrixJob)(task, shapes, memory, batch.each is not None)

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
