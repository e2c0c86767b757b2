"""Which engine runs which batch. The criteria are fixed, never timed, so that runs repeat."""

import dataclasses
from typing import Any

from unifiedopt.adapters.base import Backend, Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.cpu.runner import CpuRunner
from unifiedopt.engines.loops.layout import fills_its_memory
from unifiedopt.engines.loops.runner import LoopRunner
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
    """Whether a generated kernel can take this weight."""
    if engine in ("reference", "ops"):
        return False
    memory = _loop_runner(backend, spec.device).memory_for(backend, spec.dtype)
    return memory is not None and fills_its_memory(spec.shape, memory.weight_strides(weight), row_major)


def keeps_numpy_slots(backend: Backend, batch: Batch, gradients: list[Any]) -> bool:
    wanted = backend.memory is not None and backend.memory.numpy_slots and batch.recipe.values["engine"] != "native"
    return wanted and _has_loop(backend, batch, gradients)


def _loop_runner(backend: Backend, device: str | None) -> type[LoopRunner]:
    return backend.loop_runner(device) or CpuRunner


def _has_loop(backend: Backend, batch: Batch, gradients: list[Any]) -> bool:
    return batch.in_memory and _loop_runner(backend, batch.device).supports(backend, batch, gradients)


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
        in_one_pass = runner and runner.is_one_pass and not task.averages
        if engine == "auto" and not in_one_pass and _has_loop(backend, batch, gradients):
            runner = None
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
            groups.setdefault((_runner_type(backend, batch, gradients, clock.traced), batch.device), []).append(batch)
        return [kind(backend, group, weights, gradients, clock.xp) for (kind, _), group in groups.items()]

    return native + grouped(first), grouped(later)


def _runner_type(backend: Backend, batch: Batch, gradients: list[Any], traced: bool) -> type[Runner]:
    engine = batch.recipe.values["engine"]
    if sharded := backend.sharded_runner(batch.device):
        return sharded
    if engine == "reference":
        return ReferenceRunner
    if engine == "ops":
        return ChosenOpsRunner
    if _has_loop(backend, batch, gradients):
        return _loop_runner(backend, batch.device)
    if batch.task.form == "rows":  # compiled forms need fixed shapes
        return OpsRunner
    return (backend.traced_runner if traced else backend.compiled_runner)(batch.device) or OpsRunner
