"""The update of DTensors. Each worker updates its own part, and only sums cross between workers."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Namespace, Tensor, rows_fill_blocks
from unifiedopt.engines import choose
from unifiedopt.engines.batch import Batch
from unifiedopt.engines.ops import OpsRunner
from unifiedopt.engines.reference import ReferenceRunner
from unifiedopt.engines.runner import Runner, Write, joint_norm
from unifiedopt.program import stages
from unifiedopt.program.task import Task, measuring
from unifiedopt.program.tracing import WHOLE_SUMS, trace
from unifiedopt.rules import Adafactor
from unifiedopt.shared_options import ENGINES

from . import fsdp, shards
from .foreach import ALONG_AXES, ForeachRunner


class ShardedRunner(Runner):
    """Takes weights that are all placed alike, and hands each batch to the fastest runner that is right for it.

    Every choice that leads to a collective operation depends on global shapes alone, so all workers make the same.
    """

    serves = ENGINES

    @classmethod
    def takes(cls, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        return True

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        super().__init__(backend, batches, weights, gradients, xp)
        first = weights[self.positions[0]]
        self._split, self._device = shards.Split(first), first.device
        parts = self._parts(weights), self._parts(gradients)
        elementwise: list[Batch] = []
        summing: list[Batch] = []
        gathering: list[Batch] = []
        is_reference = batches[0].numbers[0]["engine"] == "reference"
        for batch in () if is_reference else _by_blocks(batches, weights):
            if self._split.axes and (_needs_whole(batch.task) or _cuts_blocks(batch, weights[batch.positions[0]])):
                gathering.append(batch)
            elif self._split.axes and _sums_within(batch.task):
                summing.append(_of_parts(backend, batch, parts[0], keep_empty=True))
            else:
                elementwise.append(_of_parts(backend, batch, parts[0], keep_empty=False))

        def across_workers(some: list[Batch]) -> list[Runner]:
            return [ForeachRunner(backend, some, *parts, xp, self._split, weights)] if some else []

        self._adds_up = batches[0].task.stage is stages.totals
        others = summing + [_of_parts(backend, batch, parts[0], True) for batch in gathering if not self._adds_up]
        in_parts = [batch for batch in others if not _sums_within(measuring(batch.task))]
        self._has_own_sums = bool(elementwise or in_parts)  # on every worker, even one whose parts are all empty
        elementwise = [part for batch in elementwise for part in choose.split(backend, batch, parts[0], False)]
        self._alone, self._followers = choose.runners(backend, elementwise, *parts, xp, False)
        self._summing = across_workers(summing)
        self._measuring = across_workers([batch for batch in others if batch not in in_parts])
        self._measuring_parts = self._alone + ([ForeachRunner(backend, in_parts, *parts, xp)] if in_parts else [])
        self._whole: list[Runner] = []
        if is_reference or gathering:  # every worker computes the whole update of a weight, and keeps its part
            runner = (ReferenceRunner if is_reference else OpsRunner)(
                backend, gathering or batches, weights, gradients, xp
            )
            runner.read, self._whole = lambda cell: shards.whole(backend.read(cell)), [runner]
        self._is_reference = is_reference
        slots = {position: own for batch in batches for position, own in zip(batch.positions, batch.slots)}
        for batch in elementwise:
            for position, own in zip(batch.positions, batch.slots):
                for name, slot in own.items():  # a kernel may have rearranged it
                    slots[position][name]._local_tensor = slot
        runners = self._alone + self._summing + self._whole
        self.engine = "+".join(sorted({runner.engine for runner in runners})) or "fused"
        self.kernel = "+".join(sorted({runner.kernel for runner in runners})) or "ops"

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        if self._is_reference:
            return self._whole[0].measure(weights, gradients)
        parts = self._parts(weights), self._parts(gradients)
        norms = [runner.measure(*parts) for runner in self._measuring]
        if self._adds_up:
            return self._totals(parts, norms + [runner.measure(weights, gradients) for runner in self._whole])
        if self._has_own_sums:
            own = joint_norm(self.backend, [runner.measure(*parts) for runner in self._measuring_parts])
            norms.append(self._split.total(torch.as_tensor(own, dtype=torch.float64, device=self._device) ** 2).sqrt())
        return joint_norm(self.backend, [float(norm) if norm.is_cpu else norm for norm in norms])

    def _totals(self, parts: tuple[list[Any], list[Any]], complete: list[Tensor]) -> Tensor:
        """`complete` are the vectors that span all workers already."""
        total = torch.zeros(len(self.batches[0].task.total_names), dtype=torch.float64, device=self._device)
        for runner in self._alone:
            total += torch.as_tensor(runner.measure(*parts), device=self._device)
        return sum(complete, self._split.total(total) if self._has_own_sums else total)

    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, in_turn: bool) -> Write:
        parts = self._parts(weights), self._parts(gradients)
        writes = [runner.prepare(*parts, norm, in_turn) for runner in self._alone + self._summing]
        writes += [runner.prepare(weights, gradients, norm, in_turn) for runner in self._whole]

        def write() -> None:
            for one in writes:
                one()
            for runner in self._followers:
                runner.prepare(*parts, norm, in_turn)()
            if self.batches[0].task.stage is stages.update:
                own = [weights[position] for position in self.positions]
                torch.autograd.graph.increment_version(own)
                fsdp.drop_gathered(own)

        return write

    def _parts(self, tensors: list[Any]) -> list[Any]:
        parts = list(tensors)
        for position in self.positions:
            parts[position] = shards.local(tensors[position])
        return parts


def _sums_within(task: Task) -> bool:
    """Whether it needs a sum over other workers' values before it ends. What it measures is joined afterwards."""
    program = trace(task)
    sums = {node for node in program.nodes if node.op == "sum" or node.op in WHOLE_SUMS}
    if not task.measures:
        return bool(sums)
    ends = program.outputs.values()
    is_read = any(arg in sums for node in program.nodes for arg in node.args)
    return is_read or any(node.op != ("total" if task.stage is stages.totals else "norm") for node in ends)


def _needs_whole(task: Task) -> bool:
    """Adafactor is known to take norms only of arrays that are shaped as the weight. Another rule may not."""
    operations = trace(task).operations
    if _sums_within(task) and not operations.isdisjoint(("binade", "lanes")):
        return True  # the multi-tensor operations, which can sum across workers, have no compact state
    return not operations.isdisjoint(ALONG_AXES) and task.rule.update is not Adafactor.update


def _cuts_blocks(batch: Batch, weight: Tensor) -> bool:
    """Whether values that share an 8-bit scale may be on several workers."""
    by_rows = all(how.is_replicate() or how.is_shard(0) for how in weight.placements)
    return "spread" in trace(batch.task).operations and not (by_rows and rows_fill_blocks(weight.shape))


def _by_blocks(batches: list[Batch], weights: list[Tensor]) -> Iterator[Batch]:
    for batch, cuts in itertools.product(batches, (False, True)):
        if own := [(p, s) for p, s in zip(batch.positions, batch.slots) if _cuts_blocks(batch, weights[p]) == cuts]:
            yield dataclasses.replace(batch, positions=[p for p, _ in own], slots=[slots for _, slots in own])


def _of_parts(backend: Backend, batch: Batch, weights: list[Tensor], keep_empty: bool) -> Batch:
    """The same batch, over this worker's parts."""
    kept = [(p, slots) for p, slots in zip(batch.positions, batch.slots) if keep_empty or weights[p].numel()]
    return dataclasses.replace(
        batch,
        device=backend.describe(weights[batch.positions[0]]).device,
        positions=[position for position, _ in kept],
        slots=[{name: shards.local(slot) for name, slot in slots.items()} for _, slots in kept],
    )
