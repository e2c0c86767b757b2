"""The update of DTensors. Each worker updates its own part, and only sums cross between workers."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.engines import choose
from unifiedopt.engines.ops import OpsRunner, Slots
from unifiedopt.engines.program import trace
from unifiedopt.engines.reference import ReferenceRunner
from unifiedopt.engines.runner import Runner, add_up
from unifiedopt.rules import Adafactor
from unifiedopt.step.batch import Batch, Task
from unifiedopt.step.clock import Clock
from unifiedopt.step.state import Entry

from . import fsdp, shards
from .foreach import ForeachRunner


class ShardedRunner(Runner):
    """Takes weights that are all placed alike, and hands each batch to the fastest runner that is right for it.

    Every choice that leads to a collective operation depends on global shapes alone, so all workers make the same.
    """

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        super().__init__(backend, batches, weights, gradients, xp)
        self._positions = [position for batch in batches for position in batch.positions]
        self._split = Split(weights[self._positions[0]])
        self._device = weights[self._positions[0]].device
        parts = self._parts(weights), self._parts(gradients)
        elementwise: list[Batch] = []
        summing: list[Batch] = []
        gathering: list[Batch] = []
        referring: list[Batch] = []
        for batch in batches:
            if batch.recipe.values["engine"] == "reference":
                referring.append(batch)
            elif self._split.axes and _needs_whole(batch.task):
                gathering.append(batch)
            elif self._split.axes and not trace(batch.task).operations.isdisjoint(("sum", "sum_of_squares")):
                summing.append(_of_parts(backend, batch, parts[0], keep_empty=True))
            else:
                elementwise.append(_of_parts(backend, batch, parts[0], keep_empty=False))

        self._has_elementwise = bool(elementwise)  # on every worker, even one whose parts are all empty
        elementwise = [batch for batch in elementwise if batch.positions]
        self._alone, self._followers = choose.runners(backend, elementwise, *parts, Clock())
        self._summing = [SummingRunner(self._split, weights, backend, summing, *parts, xp)] if summing else []
        self._gathering = [GatheringRunner(backend, gathering, weights, gradients, xp)] if gathering else []
        self._reference = [ReferenceRunner(backend, referring, weights, gradients, xp)] if referring else []
        summing = summing + [_of_parts(backend, batch, parts[0], keep_empty=True) for batch in gathering]
        self._measuring = [SummingRunner(self._split, weights, backend, summing, *parts, xp)] if summing else []
        entries = {position: entry for batch in batches for position, entry in zip(batch.positions, batch.entries)}
        for batch in elementwise:
            for position, own_entry in zip(batch.positions, batch.entries):
                for name, slot in own_entry.slots.items():  # a kernel may have rearranged it
                    entries[position].slots[name]._local_tensor = slot
        runners = self._alone + self._summing + self._gathering + self._reference
        self.engine = "+".join(sorted({runner.engine for runner in runners})) or "fused"
        self.kernel = "+".join(sorted({runner.kernel for runner in runners})) or "ops"

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        parts = self._parts(weights), self._parts(gradients)
        terms = [runner.measure(*parts) for runner in self._measuring]
        terms += [runner.measure(weights, gradients) for runner in self._reference]
        if self._has_elementwise:
            own = add_up(self.backend, [runner.measure(*parts) for runner in self._alone])
            terms.append(self._split.total(torch.as_tensor(own, dtype=torch.float64, device=self._device)))
        return add_up(self.backend, [float(term) if term.is_cpu else term for term in terms])

    def update(self, weights: list[Tensor], gradients: list[Any], norm: Tensor) -> None:
        parts = self._parts(weights), self._parts(gradients)
        for runner in self._alone + self._followers + self._summing:
            runner.update(*parts, norm)
        for runner in self._gathering + self._reference:
            runner.update(weights, gradients, norm)
        own = [weights[position] for position in self._positions]
        torch.autograd.graph.increment_version(own)
        fsdp.drop_gathered(own)

    def _parts(self, tensors: list[Any]) -> list[Any]:
        parts = list(tensors)
        for position in self._positions:
            parts[position] = tensors[position]._local_tensor
        return parts


class Split:
    """How a runner's weights are spread over the workers."""

    def __init__(self, weight: Tensor) -> None:
        self.axes = shards.split_axes(weight)
        self._device = weight.device_mesh.device_type  # not the weight's, if that is offloaded

    def total(self, sums: Tensor, axis: int | None = None) -> Tensor:
        """Sums over this worker's parts, along one axis or all, as sums over the whole weights."""
        groups = [group for group, split in self.axes if axis in (None, split)]
        total = sums.to(self._device) if groups else sums
        for group in groups:
            torch.distributed.all_reduce(total, group=group)
        return total.to(sums.device)


class SummingRunner(ForeachRunner):
    """For programs with norms, or sums along an axis."""

    def __init__(self, split: Split, sharded: list[Tensor], *args: Any) -> None:
        super().__init__(*args)
        self._split, self._sharded = split, self.own(sharded)

    def total(self, sums: Tensor, axis: int | None) -> Tensor:
        """One collective operation for all weights of a call."""
        return self._split.total(sums, axis)

    def _slices(
        self, tasks: list[Task], tensors: list[Any], numbers: list[Sequence[Any]]
    ) -> Iterator[tuple[Task, slice, Sequence[Any]]]:
        return super()._slices(tasks, self._sharded, numbers)


class GatheringRunner(OpsRunner):
    """For matrix products: every worker computes the whole update of one weight at a time, and keeps its part."""

    def arrays(self, names: list[str], cells: Slots, gradient: Any, task: Task) -> dict[str, Tensor]:
        return {name: shards.whole(array) for name, array in super().arrays(names, cells, gradient, task).items()}


def _needs_whole(task: Task) -> bool:
    """Adafactor is known to take norms only of arrays that are shaped as the weight. Another rule may not."""
    elementwise = trace(task).operations.isdisjoint(("sum", "matmul", "transpose"))
    return not elementwise and task.rule.update is not Adafactor.update


def _of_parts(backend: Backend, batch: Batch, weights: list[Tensor], keep_empty: bool) -> Batch:
    """The same batch, over this worker's parts."""
    kept = [(p, entry) for p, entry in zip(batch.positions, batch.entries) if keep_empty or weights[p].numel()]
    own = [weights[position] for position, _ in kept]
    engine, by_axis = batch.recipe.values["engine"], batch.task.shape is not None
    return dataclasses.replace(
        batch,
        device=backend.describe(weights[batch.positions[0]]).device,
        in_memory=all(choose.in_memory(backend, engine, part, backend.describe(part), by_axis) for part in own),
        positions=[position for position, _ in kept],
        entries=[Entry(e.name, slots={name: shards.local(slot) for name, slot in e.slots.items()}) for _, e in kept],
    )
