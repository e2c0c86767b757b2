"""Which engine runs which weight. The criteria are fixed, never timed, so that runs repeat."""

import dataclasses
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.engines.batch import Batch
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt.engines.native import Native
from unifiedopt.engines.ops import OpsRunner
from unifiedopt.engines.reference import ReferenceRunner
from unifiedopt.engines.runner import Engine, Runner
from unifiedopt.program import stages

NATIVE_BY_NAME = Native(serves=("native",))


def first(
    backend: Backend, batch: Batch, weight: Tensor, traced: bool, without: Any = None, overlaps: bool = False
) -> Engine | None:
    """The first engine that takes `weight`. Only rows may find none."""
    wanted = batch.numbers[0]["engine"]
    at_once = () if overlaps else (NATIVE_BY_NAME, NUMBA, *backend.engines(batch.device))
    engines: Any = *at_once, ReferenceRunner, OpsRunner
    offered = (engine for engine in engines if wanted in engine.serves and engine is not without)
    return next((engine for engine in offered if engine.takes(backend, batch, weight, traced)), None)


def split(backend: Backend, batch: Batch, weights: list[Tensor], traced: bool) -> list[Batch]:
    """The batch, in one part for each engine that its weights get."""
    parts: dict[Any, Batch] = {}
    for position, slots in zip(batch.positions, batch.slots):
        engine = first(backend, batch, weights[position], traced)
        if engine not in parts:
            parts[engine] = dataclasses.replace(batch, engine=engine, positions=[], slots=[])
        parts[engine].positions.append(position)
        parts[engine].slots.append(slots)
    return list(parts.values())


def runners(
    backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace, apart: bool
) -> tuple[list[Runner], list[Runner]]:
    """The runners of the update, and those of the moving averages that it leaves for afterwards.

    With `apart`, batches can sit a step out, so only those that do that weight by weight share a runner.
    """
    updates, averages = [], []
    for batch in batches:
        task = batch.task
        if task.averages and (isinstance(batch.engine, Native) or task.form == "rows"):
            later = dataclasses.replace(batch, task=task._replace(stage=stages.average, form="dense"))
            averages += split(backend, later, weights, xp is not HOST)
            batch = dataclasses.replace(batch, task=task._replace(averages=False))
        updates.append(batch)

    def grouped(some: list[Batch]) -> list[Runner]:
        groups: dict[Any, list[Batch]] = {}
        for batch in some:
            alone = isinstance(batch.engine, Native) or (apart and batch.each is None)
            groups.setdefault(batch if alone else (batch.engine, batch.device), []).append(batch)
        return [group[0].engine(backend, group, weights, gradients, xp) for group in groups.values()]

    return grouped(updates), grouped(averages)
