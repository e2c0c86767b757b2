"""Which engine runs which batch. The criteria are fixed, never timed, so that runs repeat."""

import dataclasses
from typing import Any

from unifiedopt.adapters.base import Backend, Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.cpu.layout import fills_its_memory
from unifiedopt.engines.cpu.runner import CpuRunner
from unifiedopt.engines.native import NativeRunner
from unifiedopt.engines.ops import OpsRunner
from unifiedopt.engines.reference import ReferenceRunner
from unifiedopt.engines.runner import Runner
from unifiedopt.errors import UnsupportedError
from unifiedopt.step import update
from unifiedopt.step.batch import Batch
from unifiedopt.step.clock import Clock


class ChosenOpsRunner(OpsRunner):
    """The operations runner when it was asked for by name, not as the fused engine's last resort."""

    engine = "ops"


def check_engine(engine: str, traced: bool) -> None:
    if traced and engine == "reference":
        raise UnsupportedError("engine='reference' runs on NumPy, so it cannot be traced; use engine='auto'")


def in_memory(backend: Backend, engine: str, weight: Tensor, spec: Spec, row_major: bool) -> bool:
    """Whether a Numba kernel can take this weight."""
    if engine in ("reference", "ops") or backend.memory is None or spec.dtype not in ("float32", "float64"):
        return False
    return fills_its_memory(spec.shape, backend.memory.weight_strides(weight), row_major)


def keeps_numpy_slots(backend: Backend, batch: Batch) -> bool:
    own_kernel = batch.in_memory and batch.recipe.values["engine"] != "native" and CpuRunner.supports(batch.task)
    return own_kernel and backend.memory is not None and backend.memory.numpy_slots


def runners(
    backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], clock: Clock
) -> tuple[list[Runner], list[Runner]]:
    """The runners of the update, and those of the averages that it leaves for afterwards."""
    native: list[Runner] = []
    first: list[Batch] = []
    later: list[Batch] = []
    for batch in batches:
        task, engine = batch.task, batch.recipe.values["engine"]
        wants_native = engine == "native" or (engine == "auto" and backend.prefers_native(batch.device))
        runner = None
        if wants_native and not clock.traced and not backend.sharded_runner(batch.device):
            runner = NativeRunner.create(backend, batch, weights, gradients, clock.xp)
        if task.averages and (runner or task.form == "rows"):
            later.append(dataclasses.replace(batch, task=task._replace(stage=update.average, form="dense")))
            task = task._replace(averages=False)
        if runner:
            native.append(runner)
        else:
            first.append(dataclasses.replace(batch, task=task))

    def grouped(some: list[Batch]) -> list[Runner]:
        groups: dict[tuple[type[Runner], str | None], list[Batch]] = {}
        for batch in some:
            groups.setdefault((_runner_type(backend, batch, clock.traced), batch.device), []).append(batch)
        return [kind(backend, group, weights, gradients, clock.xp) for (kind, _), group in groups.items()]

    return native + grouped(first), grouped(later)


def _runner_type(backend: Backend, batch: Batch, traced: bool) -> type[Runner]:
    engine = batch.recipe.values["engine"]
    if sharded := backend.sharded_runner(batch.device):
        return sharded
    if engine == "reference":
        return ReferenceRunner
    if engine == "ops":
        return ChosenOpsRunner
    if batch.in_memory and CpuRunner.supports(batch.task):
        return CpuRunner
    if batch.task.form == "rows":  # compiled forms need fixed shapes
        return OpsRunner
    return (backend.traced_runner if traced else backend.compiled_runner)(batch.device) or OpsRunner
