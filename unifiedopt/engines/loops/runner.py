"""Hands the addresses of weights, gradients and slots to generated kernels."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.batch import Batch, DistinctRows, picker
from unifiedopt.engines.loops.layout import Strides, fills_its_memory, same_order
from unifiedopt.engines.overlap import ITEM_BYTES, Occupied
from unifiedopt.engines.runner import COMPILING, Runner, Write, joint_norm
from unifiedopt.errors import InvalidValueError
from unifiedopt.program import stages
from unifiedopt.program.slots import Slot
from unifiedopt.program.task import Task, measuring, stored_slots, totals_of
from unifiedopt.program.tracing import trace

NEW_WEIGHT = "new_weight"

Job = Any
"""A kernel, set up for one batch. `cpu.job.Job` shows its members."""


class Kernels(ABC):
    """An engine that generates loops over memory."""

    name: str
    serves = COMPILING
    takes_traced = False
    """Whether a job can read its scalars from `Batch.scalars`."""
    distinct_rows: DistinctRows | None = None

    @abstractmethod
    def memory(self, backend: Backend, task: Task) -> Memory | None:
        """None if the kernels take no weights of this backend and dtype."""

    @abstractmethod
    def supports(self, task: Task, device: str | None) -> bool:
        """Whether there is a kernel for this task, and it runs here."""

    @abstractmethod
    def job(
        self, batch: Batch, task: Task, shapes: list[tuple[int, ...]], strides: list[Strides], memory: Memory
    ) -> Job: ...

    def needs_row_major(self, task: Task) -> bool:
        return task.form == "rows" or bool(task.shape) or "spread" in trace(task).operations

    def combine(self, jobs: list[Job]) -> None:  # noqa: B027
        """Note that `run` will get these jobs together."""

    def run(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.run()

    def takes(self, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        task, can_count = _as_run(backend, batch.task), self.takes_traced or not traced
        memory = self.memory(backend, task) if can_count else None
        return (
            memory is not None
            and fills_its_memory(tuple(weight.shape), memory.weight_strides(weight), self.needs_row_major(task))
            and self.supports(task, batch.device)
            and not (
                task.stage is stages.update and task.total_names and not self.supports(totals_of(task), batch.device)
            )
        )

    def __call__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> Runner:
        return LoopRunner(self, backend, batches, weights, gradients)


class LoopRunner(Runner):
    """The plan's guards hold every shape, dtype and stride to what is seen here. Addresses are read in each step."""

    def __init__(
        self, kernels: Kernels, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any]
    ) -> None:
        super().__init__(backend, batches, weights, gradients, HOST)
        memory = kernels.memory(backend, batches[0].task)
        assert memory is not None
        self.kernel, self._memory = kernels.name, memory
        self._parts = [_Part(kernels, backend, memory, batch, weights, gradients) for batch in batches]
        self._run, self._jobs = kernels.run, [part.job for part in self._parts]
        kernels.combine(self._jobs)
        self._writes_weights = batches[0].task.stage is stages.update
        placed: list[int] = []
        plain: list[int] = []
        for part in self._parts:
            part.span = _append(placed, part.batch.positions)
            if "gradient" in part.job.arrays and not part.doubtful:
                part.gradient_span = _append(plain, part.batch.positions)
        self._pick, self._pick_plain = picker(placed, len(weights)), picker(plain, len(weights))
        self._takes_all = placed == list(range(len(weights)))
        self._varies = batches[0].each is not None
        by_rows = frozenset(part.span.start for part in self._parts if part.batch.task.form == "rows")
        self._access = memory.access(self._pick(weights), self._writes_weights, by_rows)
        self._bytes = np.concatenate([part.bytes for part in self._parts])
        self._plain_bytes = np.concatenate([part.bytes[: None if part.gradient_span else 0] for part in self._parts])
        self._addresses: list[int] = []
        self._gradient_addresses: list[int] = []
        self._occupied: Occupied | None = None
        self._adds_up = batches[0].task.stage is stages.totals
        may_measure_weights = self._adds_up or any(
            ("clip_after_decay", True) in batch.task.structure for batch in batches
        )
        self._reading = memory.access(self._pick(weights), False, frozenset()) if may_measure_weights else None

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        addresses = self._reading.open(self._pick(weights), [])[0] if self._reading else []
        norms = [part.measure(weights, gradients, addresses) for part in self._parts]
        if self._reading:
            self._reading.close()
        return sum(norms[1:], norms[0]) if self._adds_up else joint_norm(self.backend, norms)

    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, in_turn: bool) -> Write:
        own, access, parts = weights if self._takes_all else self._pick(weights), self._access, self._parts
        addresses, of_gradients, of_new_weights = access.open(own, self._pick_plain(gradients))
        if addresses != self._addresses:
            self._move_weights(addresses)
        occupied = self._occupied
        moved, apart = of_gradients != self._gradient_addresses, True
        if moved:
            _require_memory(of_gradients, "gradient")
            apart = occupied is None or not occupied.overlaps(of_gradients, self._plain_bytes).any()
            self._gradient_addresses = []
        copies = []
        for part in parts:
            job = part.job
            if not (apart and part.gradient_span):
                copies.append(part.load_gradients(job, weights, gradients, occupied))
            elif moved:
                job.set_addresses("gradient", of_gradients[part.gradient_span])
            if of_new_weights:
                job.set_addresses(NEW_WEIGHT, of_new_weights[part.span])
            part.load(job, weights, norm, occupied is not None and occupied.is_shared)
        if apart:
            self._gradient_addresses = of_gradients

        return functools.partial(self._write, weights, gradients, own, copies)

    def _write(self, weights: list[Tensor], gradients: list[Any], own: Sequence[Tensor], copies: list[Any]) -> None:
        self._run(self._jobs)
        copies.clear()  # they had to live until now
        new = self._access.close()
        if self._writes_weights:
            self._memory.written(self._given(weights, gradients) if self._varies else own)
        if new and self._takes_all and not self._varies:
            weights[:] = new
        elif new:
            for position, weight in zip(self.positions, new):
                if gradients[position] is not None:
                    weights[position] = weight

    def _given(self, weights: list[Tensor], gradients: list[Any]) -> list[Tensor]:
        return [weights[position] for position in self.positions if gradients[position] is not None]

    def _move_weights(self, addresses: list[int]) -> None:
        _require_memory(addresses, "weight")
        if self._writes_weights and not self._memory.numpy_slots:  # else the framework keeps memory apart
            self._occupied, self._gradient_addresses = Occupied(addresses, self._bytes), []
        for part in self._parts:
            if "weight" in part.job.arrays:
                part.job.set_addresses("weight", addresses[part.span])
        self._addresses = addresses


class _Part:
    """One batch. A kernel runs over memory in order, so its arrays must all be laid out as the weight is."""

    span: slice
    """Where its weights are among the runner's."""
    gradient_span: slice | None = None
    """Where its gradients are among those that are used as they come."""

    def __init__(
        self,
        kernels: Kernels,
        backend: Backend,
        memory: Memory,
        batch: Batch,
        weights: list[Tensor],
        gradients: list[Any],
    ) -> None:
        self.batch, self._kernels, self._backend, self._memory = batch, kernels, backend, memory
        self._pick = picker(batch.positions, len(weights))
        own = self._pick(weights)
        self._shapes = [tuple(weight.shape) for weight in own]
        self._strides = [memory.weight_strides(weight) for weight in own]
        self._real_shapes = [(*shape, 2) for shape in self._shapes] if batch.task.is_complex else self._shapes
        self.bytes = ITEM_BYTES[batch.task.stored_dtype] * np.array(list(map(math.prod, self._real_shapes)), np.int64)
        self.job = self._job(_as_run(backend, batch.task))
        self._measuring: Job | None = self.job if batch.task.measures else None
        self._names = [name for name in batch.slots[0] if name in self.job.arrays]
        self._slot_shapes = [tuple(slots[name].shape) for name in self._names for slots in batch.slots]
        self._take_slots(weights)
        # The plan's guards do not hold these gradients to one layout, so they are looked at in every step.
        self.doubtful = [
            place
            for place, position in enumerate(batch.positions)
            if "gradient" in self.job.arrays
            and (
                batch.each is not None
                or position in batch.converted
                or not self._is_arranged(gradients[position], self._shapes[place], place)
            )
        ]

    def measure(self, weights: list[Tensor], gradients: list[Any], addresses: list[int]) -> Tensor:
        """`addresses` are those of the runner's weights, if any norm depends on them."""
        if self._measuring is None:
            self._measuring = self._job(measuring(self.batch.task))
            self._take_slots(weights)
        job = self._measuring
        if "weight" in job.arrays:
            _require_memory(addresses, "weight")
            job.set_addresses("weight", addresses[self.span])
        copies = self.load_gradients(job, weights, gradients, None)
        self.load(job, weights, None, False)
        job.run()
        del copies
        return job.totals() if self.batch.task.stage is stages.totals else job.norm()

    def load(self, job: Job, weights: list[Tensor], norm: Tensor, shares_memory: bool) -> None:
        """Give `job` this step's numbers, and make sure that the slots are where it has them."""
        if self._aliases and self._memory.lends_slots and self._memory.addresses(self._cells) != self._slot_addresses:
            self._take_slots(weights)
        batch, scalars = self.batch, job.program.scalars
        rows = batch.scalars.get(batch.task.stage if job is self.job else stages.measure) if batch.scalars else None
        if rows is None:
            rows = [scalars(HOST, *batch.numbers)] if batch.each is None else _scalars_of_each(scalars, batch.each)
        job.set_scalars(rows, norm, shares_memory)

    def _job(self, task: Task) -> Job:
        return self._kernels.job(self.batch, task, self._real_shapes, self._strides, self._memory)

    def _take_slots(self, weights: list[Tensor]) -> None:
        """A bridge lends its slots to the user, who can move, rearrange or even replace their memory."""
        backend, memory, count, cells = self._backend, self._memory, len(self._shapes), []
        own, shapes = self._pick(weights), iter(self._slot_shapes)
        for name in self._names:
            dtype = stored_slots(self.batch.task).get(name, Slot()).dtype or self.batch.task.slot_dtype
            for place, (slots, shape) in enumerate(zip(self.batch.slots, shapes)):
                if backend.describe(slots[name])[:2] != (shape, dtype):
                    raise InvalidValueError(f"slot {name!r} must keep its shape {shape} and {dtype}")
                is_private = type(slots[name]) is np.ndarray or not memory.numpy_slots
                if not (is_private and self._is_arranged(slots[name], shape, place)):
                    slots[name] = memory.arranged(slots[name], own[place] if shape == self._shapes[place] else None)
                cells.append(slots[name])
        addresses = memory.addresses(cells)
        _require_memory(addresses, "slot")
        for job in filter(None, (self.job, self._measuring)):
            for row, name in enumerate(self._names):
                if name in job.arrays:
                    job.set_addresses(name, addresses[row * count : (row + 1) * count])
        self._cells, self._aliases, self._slot_addresses = cells, memory.aliases(cells), addresses

    def load_gradients(self, job: Job, weights: list[Tensor], gradients: list[Any], occupied: Occupied | None) -> Any:
        """Returns the copies that it had to make, which the caller keeps alive while the kernel runs."""
        if "gradient" not in job.arrays:
            return None
        memory, own, shapes, rows = self._memory, self._pick(gradients), self._shapes, self.batch.task.form == "rows"
        if rows:
            job.set_rows(own[0].indices)
            own, shapes = [own[0].values], [tuple(own[0].values.shape)]
        if self.doubtful:
            own = list(own)
            for place in self.doubtful:
                if own[place] is not None and not self._is_arranged(own[place], shapes[place], place):
                    own[place] = memory.arranged(own[place], None if rows else weights[self.batch.positions[place]])
        places = range(len(own)) if self.batch.each is None else [k for k, g in enumerate(own) if g is not None]
        given = own if self.batch.each is None else [own[place] for place in places]
        addresses = memory.addresses(given)
        if occupied is not None and given:
            sizes = [ITEM_BYTES[self.batch.task.slot_dtype] * math.prod(shapes[place]) for place in places]
            if (overlaps := occupied.overlaps(addresses, sizes)).any():
                given = [memory.arranged(g, g) if overlap else g for g, overlap in zip(given, overlaps)]
                addresses = memory.addresses(given)
        if job.size:
            _require_memory(addresses, "gradient")
            if len(given) < len(own):
                by_place = dict(zip(places, addresses))
                addresses = [by_place.get(place, 0) for place in range(len(own))]
            job.set_addresses("gradient", addresses)
        return given

    def _is_arranged(self, tensor: Tensor, shape: tuple[int, ...], place: int) -> bool:
        strides = self._memory.strides(tensor)
        if shape != self._shapes[place]:  # some rows, or a slot that is summed along an axis
            return 0 in shape or fills_its_memory(shape, strides, row_major=True)
        return same_order(shape, strides, self._strides[place])


def _scalars_of_each(scalars: Any, each: list[Any]) -> list[Any]:
    """Weights with the same count share one list of numbers."""
    distinct = {id(numbers): numbers for numbers in each if numbers}
    computed = {key: scalars(HOST, *numbers) for key, numbers in distinct.items()}
    return [computed.get(id(numbers)) for numbers in each]


def _as_run(backend: Backend, task: Task) -> Task:
    return task if backend.in_place or task.measures else task._replace(weight_output=NEW_WEIGHT)


def _append(values: list[int], more: list[int]) -> slice:
    values += more
    return slice(len(values) - len(more), len(values))


def _require_memory(addresses: Sequence[int], what: str) -> None:
    if not all(addresses):
        raise InvalidValueError(f"a {what} has no memory: its storage was freed, or was never allocated")
