"""The Numba kernels as an engine."""

import functools

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.batch import Batch
from unifiedopt.engines.cpu import kernels
from unifiedopt.engines.cpu.job import Job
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
        return bool(source and attempt("Numba", functools.partial(kernels.load, source.text, task.dtype)))

    def job(self, batch: Batch, task: Task, shapes: list[tuple[int, ...]], memory: Memory) -> Job:
        return Job(task, shapes, memory, batch.each is not None)


NUMBA = NumbaKernels()
