"""Hands the addresses of weights, gradients and slots to generated kernels."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Backend, watch_attributes
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.loops.layout import fills_its_memory, same_order
from unifiedopt.engines.runner import Runner, add_up
from unifiedopt.errors import InvalidValueError
from unifiedopt.step import update
from unifiedopt.step.batch import Batch, Task, picker

SUCCESSOR = "new_weight"
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

Job = Any
"""A kernel, set up for one batch. It has `arrays`, `size`, `set_addresses`, `total` and, for rows, `set_rows`."""


class LoopRunner(Runner):
    """The plan's guards hold every shape, dtype and stride to what is seen here. Addresses are read each step."""

    overlapping = False
    """Whether some of the weights share memory."""

    @classmethod
    @abstractmethod
    def memory_for(cls, backend: Backend, dtype: str) -> Memory | None:
        """None if the kernels take no weights of this backend and dtype."""

    @classmethod
    @abstractmethod
    def supports(cls, backend: Backend, batch: Batch, gradients: list[Any]) -> bool:
        """Whether there is a kernel for this batch, whose weights are `in_memory`."""

    @abstractmethod
    def job(self, batch: Batch, task: Task, shapes: list[tuple[int, ...]], gradients: list[Any]) -> Job: ...

    @abstractmethod
    def run(self, job: Job, batch: Batch, norm: Tensor) -> None: ...

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        super().__init__(backend, batches, weights, gradients, xp)
        memory = self.memory_for(backend, batches[0].task.stored_dtype)
        assert memory is not None
        self.memory = memory
        self._parts = [_Part(backend, memory, batch, weights, gradients, self.job) for batch in batches]
        self._writes_weights = batches[0].task.stage is update.update
        self._positions: list[int] = []
        plain: list[int] = []
        for part in self._parts:
            part.span = _append(self._positions, part.batch.positions)
            if self._writes_weights and not part.doubtful:
                part.gradient_span = _append(plain, part.batch.positions)
        self.pick, self._pick_plain = picker(self._positions, len(weights)), picker(plain, len(weights))
        self._takes_all = self._positions == list(range(len(weights)))
        own = self.pick(weights)
        by_rows = frozenset(part.span.start for part in self._parts if part.batch.task.form == "rows")
        self._access = memory.access(own, self._writes_weights, by_rows)
        self._bytes = [math.prod(spec.shape) * ITEM_BYTES[spec.dtype] for spec in map(backend.describe, own)]
        self._addresses: list[int] = []
        self._occupied: set[int] = set()

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        totals = []
        for part in self._parts:
            if part.measuring is None:
                task = part.batch.task._replace(stage=update.measure)
                part.measuring = self.job(part.batch, task, part.shapes, gradients)
            part.load_gradients(part.measuring, weights, gradients, ())
            self.run(part.measuring, part.batch, None)
            totals.append(part.measuring.total())
            part.copies = ()
        return add_up(self.backend, totals)

    def update(self, weights: list[Tensor], gradients: list[Any], norm: Tensor) -> None:
        own, occupied = self.pick(weights), self._occupied
        for part in self._parts:
            part.load_slots(weights)
        addresses, of_gradients, of_successors = self._access.open(own, self._pick_plain(gradients))
        if addresses != self._addresses:
            self._move_to(addresses)
        _require_memory(of_gradients, "gradient")
        apart = not occupied or occupied.isdisjoint(of_gradients)
        if self._writes_weights:
            for part in self._parts:
                if apart and part.gradient_span:
                    part.job.set_addresses("gradient", of_gradients[part.gradient_span])
                else:
                    part.load_gradients(part.job, weights, gradients, occupied)
                if of_successors:
                    part.job.set_addresses(SUCCESSOR, of_successors[part.span])
            self.memory.written(own)
        try:
            for part in self._parts:
                self.run(part.job, part.batch, norm)
                part.copies = ()
        finally:
            successors = self._access.close()
        if successors and self._takes_all:
            weights[:] = successors
        elif successors:
            for position, successor in zip(self._positions, successors):
                weights[position] = successor

    def _move_to(self, addresses: list[int]) -> None:
        _require_memory(addresses, "weight")
        if self.backend.in_place:
            spans = sorted(zip(addresses, self._bytes))
            self.overlapping = any(a + size > b for (a, size), (b, _) in itertools.pairwise(spans))
            self._occupied.clear()
            self._occupied.update(addresses)
        for part in self._parts:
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
        backend: Backend,
        memory: Memory,
        batch: Batch,
        weights: list[Tensor],
        gradients: list[Any],
        make_job: Callable[..., Job],
    ) -> None:
        self.batch, self._backend, self._memory = batch, backend, memory
        self.copies: Sequence[Tensor] = ()
        """Rearranged gradients, kept alive while the kernel reads them."""
        self._pick = picker(batch.positions, len(weights))
        own = self._pick(weights)
        self.shapes = [backend.describe(weight).shape for weight in own]
        self._strides = [memory.weight_strides(weight) for weight in own]
        task = batch.task if backend.in_place else batch.task._replace(weight_output=SUCCESSOR)
        self.job = make_job(batch, task, self.shapes, gradients)
        self.measuring: Job | None = None
        self._slot_names = list(batch.entries[0].slots.keys() & self.job.arrays)
        self._slot_specs = [backend.describe(slot)[:2] for slot in self._slots()]
        self._same_slots: Callable[[list[Tensor]], bool] = lambda slots: False
        self.load_slots(weights)
        # Converted gradients are not guarded, so those are looked at in every step.
        self.doubtful = [
            place
            for place, position in enumerate(batch.positions)
            if "gradient" in self.job.arrays
            and (position in batch.converted or not self._is_arranged(place, gradients[position]))
        ]

    def _slots(self) -> list[Tensor]:
        return [entry.slots[name] for name in self._slot_names for entry in self.batch.entries]

    def load_slots(self, weights: list[Tensor]) -> None:
        """Whoever has been lent a slot can move its memory, so its address is read in every step."""
        backend, memory, count, slots = self._backend, self._memory, len(self.shapes), self._slots()
        if not self._same_slots(slots):
            if [backend.describe(slot)[:2] for slot in slots] != self._slot_specs:
                raise InvalidValueError("the shape or dtype of a slot was changed in place")
            for name in self._slot_names:
                for place, (entry, weight) in enumerate(zip(self.batch.entries, self._pick(weights))):
                    slot = entry.slots[name]
                    is_private = type(slot) is np.ndarray or not memory.numpy_slots
                    if not (is_private and self._is_arranged(place, slot)):
                        reduced = backend.describe(slot).shape != self.shapes[place]
                        entry.slots[name] = memory.arranged(slot, None if reduced else weight)
            slots = self._slots()
            self._same_slots = watch_attributes(slots, id) if memory.numpy_slots else backend.watch(slots)
        addresses = memory.addresses(slots)
        _require_memory(addresses, "slot")
        for row, name in enumerate(self._slot_names):
            self.job.set_addresses(name, addresses[row * count : (row + 1) * count])

    def load_gradients(self, job: Job, weights: list[Tensor], gradients: list[Any], occupied: Any) -> None:
        memory, own, rows = self._memory, self._pick(gradients), self.batch.task.form == "rows"
        if rows:
            job.set_rows(own[0].indices)
            own = [own[0].values]
        if self.doubtful:
            own = list(own)
            for place in self.doubtful:
                if not self._is_arranged(place, own[place]):
                    own[place] = memory.arranged(own[place], None if rows else weights[self.batch.positions[place]])
        addresses = memory.addresses(own)
        if occupied and not occupied.isdisjoint(addresses):  # a gradient that is a weight would change under us
            own = [memory.arranged(g, g) if address in occupied else g for g, address in zip(own, addresses)]
            addresses = memory.addresses(own)
        if job.size:
            _require_memory(addresses, "gradient")
            job.set_addresses("gradient", addresses)
        self.copies = own

    def _is_arranged(self, place: int, tensor: Tensor) -> bool:
        shape, strides = self._backend.describe(tensor).shape, self._memory.strides(tensor)
        if shape != self.shapes[place]:  # some rows, or a slot that is summed along an axis
            return 0 in shape or fills_its_memory(shape, strides, row_major=True)
        return same_order(shape, strides, self._strides[place])


def _append(values: list[int], more: list[int]) -> slice:
    values += more
    return slice(len(values) - len(more), len(values))


def _require_memory(addresses: list[int], what: str) -> None:
    if not all(addresses):
        raise InvalidValueError(f"a {what} has no memory: its storage was freed, or was never allocated")
