"""The traced update on the framework's own operations. It takes any tensor on any device."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.engines.program import Program, trace
from unifiedopt.engines.runner import Runner, add_up
from unifiedopt.step import update
from unifiedopt.step.batch import Batch, Task
from unifiedopt.step.rows import Masked, Rows

Slots: TypeAlias = dict[str, Tensor]
Evaluate: TypeAlias = Callable[[int, Mapping[str, Tensor]], dict[str, Tensor]]
"""From a weight's place in its batch and its arrays, to the arrays that change."""


@functools.lru_cache(maxsize=1024)
def replay(program: Program) -> Callable[[Namespace, Mapping[str, Tensor], Sequence[Tensor]], dict[str, Tensor]]:
    """The program as a function of a namespace, the inputs and the scalars. It frees each value after its last use."""
    last_use = {arg.index: node.index for node in program.nodes for arg in node.args if node.op != "scalar"}
    results = {node.index for node in program.outputs.values()}
    scalars = {node.index: place for place, node in enumerate(program.scalar_nodes)}
    lines = ["def run(xp, arrays, scalars):"]
    for node in program.nodes:
        args = [f"n{arg.index}" for arg in node.args]
        if node.op == "input":
            expression = f"arrays[{node.detail!r}]"
        elif node.op == "scalar":
            expression = f"scalars[{scalars[node.index]}]"
        elif node.op == "sum":
            expression = f"xp.sum({args[0]}, axis={node.detail}, keepdims=True)"
        else:
            expression = f"xp.{node.op}({', '.join(args if node.detail is None else [*args, repr(node.detail)])})"
        lines.append(f"    n{node.index} = {expression}")
        spent = {arg.index for arg in node.args if last_use.get(arg.index) == node.index} - results
        lines += [f"    del n{index}" for index in sorted(spent)]
    lines.append(f"    return {{{', '.join(f'{name!r}: n{node.index}' for name, node in program.outputs.items())}}}")
    scope: dict[str, Any] = {}
    exec("\n".join(lines), scope)
    return scope["run"]  # type: ignore[no-any-return]


class OpsRunner(Runner):
    """Runs one weight at a time. `squared_norm` and `apply` touch only their arguments, so they can be compiled."""

    kernel = "ops"

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        super().__init__(backend, batches, weights, gradients, xp)
        self.updating = [batch.task for batch in batches]
        self.measuring = [task._replace(stage=update.measure, gated=False) for task in self.updating]
        self.reads_gradients = self.updating[0].stage is not update.average
        self.positions = [position for batch in batches for position in batch.positions]
        self.slots = [entry.slots for batch in batches for entry in batch.entries]
        ends = itertools.accumulate((len(batch.positions) for batch in batches), initial=0)
        self.spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self._programs: dict[int, list[Program]] = {}

    @np.errstate(all="ignore")
    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        return self.squared_norm(self.own(gradients), self.numbers(self.measuring))

    @np.errstate(all="ignore")  # both arms of a `where` are computed, and the unused one may divide by 0
    def update(self, weights: list[Tensor], gradients: list[Any], norm: Tensor) -> None:
        own_weights = self.own(weights)
        own_gradients = (
            self.unshared(self.own(gradients), weights) if self.reads_gradients else [None] * len(self.slots)
        )
        updated = self.apply(own_weights, own_gradients, self.slots, self.numbers(self.updating), norm)
        for position, weight in zip(self.positions, updated):
            weights[position] = weight

    def own(self, values: list[Any]) -> list[Any]:
        """This runner's part of the call's list, batch after batch."""
        return [values[position] for position in self.positions]

    def unshared(self, gradients: list[Any], weights: list[Tensor]) -> list[Any]:
        """A gradient that is itself a weight must be read before any weight changes."""
        identities = set(map(id, weights))
        if identities.isdisjoint(map(id, gradients)):
            return gradients
        return [self.backend.copy(g) if id(g) in identities else g for g in gradients]

    def numbers(self, tasks: list[Task]) -> list[Sequence[Any]]:
        """The scalars of each batch for the current step."""
        if id(tasks) not in self._programs:
            self._programs[id(tasks)] = list(map(trace, tasks))
        programs = self._programs[id(tasks)]
        return [p.scalars(self.xp, batch.recipe.values, *batch.numbers) for p, batch in zip(programs, self.batches)]

    def squared_norm(self, gradients: list[Any], numbers: list[Sequence[Any]]) -> Tensor:
        terms = []
        for task, span, scalars in zip(self.measuring, self.spans, numbers):
            values = [g.values if isinstance(g, Rows | Masked) else g for g in gradients[span]]
            evaluate = self.evaluator(task, scalars, values[0], len(values))
            terms += [evaluate(i, {"gradient": self.backend.read(g)})["squared_norm"] for i, g in enumerate(values)]
        return add_up(self.backend, terms)

    def apply(
        self,
        weights: list[Tensor],
        gradients: list[Any],
        slots: list[Slots],
        numbers: list[Sequence[Any]],
        norm: Tensor,
    ) -> list[Tensor]:
        """Write the slots, and return the weights."""
        backend, updated = self.backend, []
        for task, span, scalars in zip(self.updating, self.spans, numbers):
            like, names = weights[span.start], trace(task).inputs
            evaluate = self.evaluator(task, scalars, like, span.stop - span.start)
            shared = self.shared(task, norm, like)
            for place, (weight, gradient, state) in enumerate(zip(weights[span], gradients[span], slots[span])):
                cells = state | {"weight": weight}
                arrays = shared | self.arrays(names, cells, gradient, task)
                for name, value in evaluate(place, arrays).items():
                    if task.form == "rows":
                        cells[name] = backend.scatter(cells[name], gradient.indices, value)
                    else:
                        cells[name] = backend.write(cells[name], value)
                updated.append(cells.pop("weight"))
                state.update(cells)
        return updated

    def shared(self, task: Task, norm: Tensor, like: Tensor) -> dict[str, Tensor]:
        """The inputs that are the same for every weight of a batch."""
        needed = "global_norm" in trace(task).inputs
        return {"global_norm": self.backend.scalar(norm, task.dtype, like)} if needed else {}

    def arrays(self, names: list[str], cells: Slots, gradient: Any, task: Task) -> dict[str, Tensor]:
        backend = self.backend
        if task.form == "rows":
            arrays = {name: backend.gather(cells[name], gradient.indices) for name in names if name in cells}
        else:
            arrays = {name: backend.read(cells[name]) for name in names if name in cells}
        if "gradient" in names:
            arrays["gradient"] = backend.read(gradient if task.form == "dense" else gradient.values)
        if isinstance(gradient, Masked):
            arrays["present"] = gradient.present
        return arrays

    def evaluator(self, task: Task, numbers: Sequence[Any], like: Tensor, count: int) -> Evaluate:
        backend, run = self.backend, replay(trace(task))
        scalars = [backend.scalar(number, task.dtype, like) for number in numbers]
        if self.xp is HOST:
            return lambda place, arrays: run(backend.math, arrays, scalars)
        # Under a trace each weight has its own count, so what depends on it comes as a vector.
        columns = [backend.math.unstack(x) if backend.describe(x).shape else [x] * count for x in scalars]
        return lambda place, arrays: run(backend.math, arrays, [column[place] for column in columns])
