"""The traced update on the framework's own operations. It takes any tensor on any device."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.engines.batch import Batch, Masked, Rows, Slots
from unifiedopt.engines.replay import replay
from unifiedopt.engines.runner import COMPILING, Runner, Write, joint_norm
from unifiedopt.engines.stacking import Stacked, most_at_once, stacked, unstacked
from unifiedopt.errors import InvalidValueError
from unifiedopt.program import stages
from unifiedopt.program.slots import NORMS
from unifiedopt.program.task import Task, measuring, slots_with_own_shape
from unifiedopt.program.tracing import Program, trace

Evaluate: TypeAlias = Callable[[Any, Mapping[str, Tensor]], dict[str, Tensor]]
"""From a weight's place in its batch and its arrays, to the arrays that change. A stack has a slice of places."""
Result: TypeAlias = tuple[int, dict[str, Tensor]]
"""A weight's place in its runner, and its arrays that change."""

VALUES_HELD = 1 << 24
"""New values are held back for weights of this many values, largest first, before any is written. Each later
weight needs less memory than was already found, and the state of a large model is never held twice."""


def _in_pairs(xp: Namespace, evaluate: Evaluate, place: Any, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`evaluate` for a complex weight, on arrays that have the real and imaginary parts along a new first axis."""

    def split(name: str, x: Tensor) -> Tensor:
        if name in ("global_norm", "present"):
            return x
        return xp.real(x) if name in NORMS else xp.stack([xp.real(x), xp.imag(x)])

    def joined(name: str, x: Tensor) -> Tensor:
        return xp.complex(x, x) if name in NORMS else xp.complex(x[0], x[1]) if len(x.shape) else x

    outputs = evaluate(place, {name: split(name, x) for name, x in arrays.items()})
    return {name: joined(name, x) for name, x in outputs.items()}


class OpsRunner(Runner):
    """Runs one weight at a time, or one stack of matrices.

    `norm_of` and `apply` touch only their arguments, so a subclass can compile them.
    """

    serves: Collection[str] = (*COMPILING, "ops")
    kernel = "ops"
    computes_ahead = True
    """False in a subclass whose `apply` writes as it computes."""
    stacks = True
    """False in a subclass whose `evaluator` takes no stacks."""
    _weights_overlap = False

    @classmethod
    def takes(cls, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        return backend.in_place or batch.task.form != "rows"

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        super().__init__(backend, batches, weights, gradients, xp)
        if batches[0].numbers[0]["engine"] == "ops":  # otherwise this is the fused engine's last resort
            self.engine = "ops"
        self.read: Callable[[Tensor], Tensor] = backend.read
        self.updating = [batch.task for batch in batches]
        self.measuring = list(map(measuring, self.updating))
        self.slots = [slots for batch in batches for slots in batch.slots]
        ends = itertools.accumulate((len(batch.positions) for batch in batches), initial=0)
        self.spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self._programs: dict[int, list[Program]] = {}
        for batch in batches:
            for position, slots in zip(batch.positions, batch.slots):
                for name in self.used(batch.task, slots):
                    if not isinstance(array := slots[name], backend.tensor_types):  # the Numba kernels left it
                        slots[name] = backend.new_slot(weights[position], array, array.dtype.name, array.shape)

    @np.errstate(all="ignore")
    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        cells = self.slots
        if self.measures_weights:
            cells = [slots | {"weight": weight} for slots, weight in zip(cells, self.own(weights))]
        return self.norm_of(self.own(gradients), cells, self.numbers(self.measuring))

    @functools.cached_property
    def measures_weights(self) -> bool:
        """Whether what is measured may depend on the weights. Then `norm_of` gets each among its slots."""
        return any(task.stage is stages.totals or "weight" in trace(task).inputs for task in self.measuring)

    @np.errstate(all="ignore")  # both arms of a `where` are computed, and the unused one may divide by 0
    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, in_turn: bool) -> Write:
        own, own_gradients = self.own(weights), self.unshared(self.own(gradients), weights)
        call = own, own_gradients, self.slots, self.numbers(self.updating), norm
        self._weights_overlap = in_turn and self.xp is HOST
        if not self.computes_ahead or in_turn:
            return lambda: self.hand_back(weights, self.apply(*call))
        sizes = [math.prod(weight.shape) for weight in own]
        order = sorted(range(len(own)), key=lambda place: -sizes[place])
        count = 1 + sum(held < VALUES_HELD for held in itertools.accumulate(sizes[place] for place in order))
        results = self.results(self.updating, *call, order)
        ready = list(itertools.islice(results, count))[::-1]
        everything = itertools.chain((ready.pop() for _ in range(len(ready))), results)
        return lambda: self.hand_back(weights, self.store(own, own_gradients, self.slots, everything))

    def own(self, values: list[Any]) -> list[Any]:
        """This runner's part of the call's list, batch after batch."""
        return [values[position] for position in self.positions]

    def hand_back(self, weights: list[Tensor], updated: list[Tensor]) -> None:
        for position, weight in zip(self.positions, updated):
            weights[position] = weight

    def unshared(self, gradients: list[Any], weights: list[Tensor]) -> list[Any]:
        """A gradient that is itself a weight must be read before any weight changes."""
        if self.updating[0].stage is stages.average:
            return [None] * len(gradients)
        identities = set(map(id, weights))
        if identities.isdisjoint(map(id, gradients)):
            return gradients
        return [self.backend.copy(g) if id(g) in identities else g for g in gradients]

    def used(self, task: Task, cells: Slots) -> list[str]:
        """Those of `cells` that the task reads or writes."""
        program = trace(task)
        return [name for name in cells if name in program.inputs or name in program.outputs]

    def numbers(self, tasks: list[Task]) -> list[Sequence[Any]]:
        """The scalars of each batch for the current step."""
        if id(tasks) not in self._programs:
            self._programs[id(tasks)] = list(map(trace, tasks))
        return [
            list(batch.scalars[task.stage].T[1:]) if task.stage in batch.scalars else p.scalars(self.xp, *batch.numbers)
            for task, p, batch in zip(tasks, self._programs[id(tasks)], self.batches)
        ]

    def norm_of(self, gradients: list[Any], slots: list[Slots], numbers: list[Sequence[Any]]) -> Tensor:
        results = self.results(self.measuring, [None] * len(slots), gradients, slots, numbers, None, range(len(slots)))
        if self.measuring[0].stage is stages.measure:
            return joint_norm(self.backend, [outputs["norm"] for _, outputs in results])
        xp, rows = self.backend.math, [list(outputs.values()) for _, outputs in results]
        dtype = max(task.dtype for task in self.measuring)
        return xp.stack([xp.sum(xp.stack([xp.cast(x, dtype) for x in column])) for column in zip(*rows)])

    def apply(
        self, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: list[Any], norm: Tensor
    ) -> list[Tensor]:
        """Write the slots, and return the weights."""
        results = self.results(self.updating, weights, gradients, slots, numbers, norm, range(len(slots)))
        return self.store(weights, gradients, slots, results)

    def results(
        self,
        tasks: list[Task],
        weights: list[Tensor],
        gradients: list[Any],
        slots: list[Slots],
        numbers: list[Any],
        norm: Tensor,
        order: Iterable[int],
    ) -> Iterator[Result]:
        backend, batches = self.backend, []
        for task, span, scalars in zip(tasks, self.spans, numbers):
            like, count = weights[span.start], span.stop - span.start
            if like is None:
                like = gradients[span.start] if task.form == "dense" else gradients[span.start].values
            names = self.used(task, slots[span.start] | ({} if weights[span.start] is None else {"weight": like}))
            evaluate, shared = self.evaluator(task, scalars, like, count), self.shared(task, norm, like)
            evaluate = functools.partial(_in_pairs, backend.math, evaluate) if task.is_complex else evaluate
            batches += [(task, span.start, evaluate, shared, names, slots_with_own_shape(task))] * count
        for places in self._stacks(tasks, order):
            task, start, evaluate, shared, names, shaped = batches[places[0]]
            inputs = [self.arrays(names, {"weight": weights[p]} | slots[p], gradients[p], task) for p in places]
            if len(places) == 1:
                each = [evaluate(places[0] - start, shared | inputs[0])]
            else:
                part = slice(places[0] - start, places[-1] + 1 - start)
                each = unstacked(evaluate(part, shared | stacked(backend.math, inputs)), len(places))
            for place, arrays, outputs in zip(places, inputs, each):
                for name, value in outputs.items():
                    if name in shaped and tuple(value.shape) != shaped[name].shape:
                        raise InvalidValueError(f"the rule gives its slot {name!r} the shape {tuple(value.shape)}")
                    if any(value is array for other, array in arrays.items() if other != name):
                        outputs[name] = backend.copy(value)  # an old value that moves to another cell
                yield place, outputs

    def _stacks(self, tasks: list[Task], order: Iterable[int]) -> list[range]:
        """The places that are evaluated together. `order` keeps each batch of matrices in one run."""
        found: list[range] = []
        for task, span in zip(tasks, self.spans):
            most = most_at_once(task) if self.stacks and not self._weights_overlap else 1
            found += (range(start, min(start + most, span.stop)) for start in range(span.start, span.stop, most))
        by_first = {places[0]: places for places in found}
        return [by_first[place] for place in order if place in by_first]

    @np.errstate(all="ignore")
    def store(
        self, weights: list[Tensor], gradients: list[Any], slots: list[Slots], results: Iterable[Result]
    ) -> list[Tensor]:
        backend, updated = self.backend, list(weights)
        for place, outputs in results:
            cells, gradient = slots[place] | {"weight": weights[place]}, gradients[place]
            for name, value in outputs.items():
                if type(gradient) is Rows:
                    cells[name] = backend.scatter(cells[name], gradient.indices, value)
                else:
                    cells[name] = backend.write(cells[name], value)
            updated[place] = cells.pop("weight")
            slots[place].update(cells)
        return updated

    def shared(self, task: Task, norm: Tensor, like: Tensor) -> dict[str, Tensor]:
        """The inputs that are the same for every weight of a batch."""
        needed = norm is not None and self.used(task, {"global_norm": norm})
        return {"global_norm": self.backend.scalar(norm, task.dtype, like)} if needed else {}

    def arrays(self, names: list[str], cells: Slots, gradient: Any, task: Task) -> dict[str, Tensor]:
        backend = self.backend
        if task.form == "rows":
            arrays = {name: backend.gather(cells[name], gradient.indices) for name in names}
        else:
            arrays = {name: self.read(cells[name]) for name in names}
        if gradient is not None:
            arrays["gradient"] = self.read(gradient if task.form == "dense" else gradient.values)
        if isinstance(gradient, Masked):
            arrays["present"] = gradient.present
        return arrays

    def evaluator(self, task: Task, numbers: Sequence[Any], like: Tensor, count: int) -> Evaluate:
        backend, run = self.backend, replay(trace(task))
        scalars = [backend.scalar(number, task.dtype, like) for number in numbers]
        # Under a trace each weight has its own count, so what depends on it comes as a vector.
        places = [] if self.xp is HOST else [place for place, x in enumerate(scalars) if backend.describe(x).shape]
        columns = {place: backend.math.unstack(scalars[place]) for place in places}

        def evaluate(place: Any, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
            is_stack, own = type(place) is slice, list(scalars)
            for index, column in columns.items():
                own[index] = (scalars[index] if is_stack else column)[place]
            return run(Stacked(backend.math) if is_stack else backend.math, arrays, own)

        return evaluate
