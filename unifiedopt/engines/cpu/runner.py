"""Runs the Numba kernels, on as many threads as pay."""

from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.cpu.job import Job
from unifiedopt.engines.cpu.source import source_of
from unifiedopt.engines.loops.runner import LoopRunner
from unifiedopt.step.batch import Batch, Task

VALUES_PER_THREAD = 1 << 18
"""Less work than this does not pay for waking a thread."""
VALUES_PER_TEAM_THREAD = 1 << 15
"""A framework's own threads spin between jobs, so they start sooner."""


class CpuRunner(LoopRunner):
    kernel = "numba"

    @classmethod
    def memory_for(cls, backend: Backend, dtype: str) -> Memory | None:
        return backend.memory if dtype in ("float32", "float64") else None

    @classmethod
    def supports(cls, backend: Backend, batch: Batch, gradients: list[Any]) -> bool:
        return batch.task.form in ("dense", "rows") and source_of(batch.task) is not None

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        super().__init__(backend, batches, weights, gradients, xp)
        self._team = self.memory.team()
        self._values_per_thread = VALUES_PER_TEAM_THREAD if self._team else VALUES_PER_THREAD

    def job(self, batch: Batch, task: Task, shapes: list[tuple[int, ...]], gradients: list[Any]) -> Job:
        return Job(task, shapes)

    def run(self, job: Job, batch: Batch, norm: Tensor) -> None:
        threads = job.size // self._values_per_thread
        # Weights that share memory are updated one after the other, as the other engines do it.
        threads = min(threads, self.memory.threads()) if threads > 1 and not self.overlapping else 1
        scalars = job.program.scalars(HOST, batch.recipe.values, *batch.numbers)
        job.run(scalars, 0.0 if norm is None else float(norm), threads, self._team)
