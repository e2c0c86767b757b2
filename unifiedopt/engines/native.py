"""The framework's own optimizer for the rule, with our clipping and decay before it where it has none."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.engines.batch import Batch, Slots
from unifiedopt.engines.ops import OpsRunner
from unifiedopt.engines.runner import Runner, Write
from unifiedopt.program import stages
from unifiedopt.program.slots import ACCUMULATED
from unifiedopt.program.stages import Hyper
from unifiedopt.program.task import Live, Task
from unifiedopt.program.tracing import trace

Together: TypeAlias = Callable[[Task, list[Slots], Slots, Sequence[Any]], dict[str, list[Tensor]]]
"""From a task, each weight's arrays, the shared ones and the scalars, to a list of each array that changes."""


class NativeKernel(ABC):
    """One of a framework's optimizers, set up for one batch of dense float32 or float64 weights.

    Its state lives in the slots that it is handed, under our names and with our meaning, so any other engine
    can take the next step. The numbers in `h` can differ in every step, but never to or from zero, `lr` aside.
    """

    name: str
    decays = True
    """Whether `step` does the weight decay. If not, it is done before."""
    rounds_hyperparameters = False
    """It takes some of them as float32, so float64 weights follow the rule to 2e-5, not to 1e-10."""
    prepare_together: Together | None = None
    """Clips all gradients with a few launches, for a kernel that `decays`. None: one gradient at a time."""

    def is_exact(self, h: Hyper) -> bool:
        """Whether the mapping holds for this step's numbers. If not, the framework's operations take the step."""
        return True

    @abstractmethod
    def step(self, weights: list[Tensor], gradients: list[Tensor], slots: list[Slots], h: Hyper) -> list[Tensor]:
        """Update the slots and return the weights. The gradients must stay as they are."""


@dataclass(frozen=True)
class Native:
    """The engine of a backend's `NativeKernel`s."""

    serves: tuple[str, ...] = ("auto",)

    def takes(self, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        task, values = batch.task, batch.numbers[0]
        plain = task.stage is stages.update and task.form == "dense" and task.stored_dtype == task.dtype
        declared = task.rule.options
        rare = {
            name
            for name, value in values.items()
            if name in declared and not declared[name].native and value != declared[name].default
        }
        rare |= values.keys() - declared.keys() - {"adapts"}  # what a checkpoint or a model adds
        plain = plain and not task.is_complex and rare <= backend.native_options
        h = task._replace(averages=False).hyper(*batch.numbers)
        kernel = backend.native(h, [weight]) if plain and not traced else None
        # float64 is chosen for its precision, so only engine="native" gives some of that up.
        return kernel is not None and not (
            kernel.rounds_hyperparameters and task.dtype == "float64" and "auto" in self.serves
        )

    def __call__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> Runner:
        return NativeRunner(backend, batches, weights, gradients, xp)


class NativeRunner(OpsRunner):
    """Runs a single batch."""

    engine = "native"

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        super().__init__(backend, batches, weights, gradients, xp)
        self._native: NativeKernel = backend.native(batches[0].hyper(), self.own(weights))
        self.kernel, self.rounds_hyperparameters = self._native.name, self._native.rounds_hyperparameters
        self._preparing = [_preparation(batches[0].task, self._native)]
        self._prepares = bool(trace(self._preparing[0]).outputs)

    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, in_turn: bool) -> Write:
        h, backend = self.batches[0].hyper(), self.backend
        if in_turn or not self._native.is_exact(h):
            return super().prepare(weights, gradients, norm, in_turn)
        own, own_gradients = self.own(weights), self.unshared(self.own(gradients), weights)
        before = self._before_the_rule(own, own_gradients, norm) if self._prepares else []

        def write() -> None:
            for place, changed in enumerate(before):
                own_gradients[place] = changed.get("gradient", own_gradients[place])
                if "weight" in changed:
                    own[place] = backend.write(own[place], changed["weight"])
            self.hand_back(weights, self._native.step(own, own_gradients, self.slots, h))
            for slots in self.slots if h.accumulate_steps > 1 else ():
                slots[ACCUMULATED] = backend.write(slots[ACCUMULATED], backend.math.zeros_like(slots[ACCUMULATED]))

        return write

    def _before_the_rule(self, weights: list[Tensor], gradients: list[Tensor], norm: Tensor) -> list[Slots]:
        tasks, numbers = self._preparing, self.numbers(self._preparing)
        if not self._native.prepare_together:
            results = self.results(tasks, weights, gradients, self.slots, numbers, norm, range(len(weights)))
            return [changed for _, changed in results]
        cells = [slots | {"weight": weight} for slots, weight in zip(self.slots, weights)]
        names = self.used(tasks[0], cells[0])
        inputs = [self.arrays(names, own, gradient, tasks[0]) for own, gradient in zip(cells, gradients)]
        changed = self._native.prepare_together(tasks[0], inputs, self.shared(tasks[0], norm, weights[0]), numbers[0])
        return [{"gradient": gradient} for gradient in changed["gradient"]]


def _preparation(task: Task, kernel: NativeKernel) -> Task:
    structure = dict(task.structure) | ({"weight_decay": Live.ZERO} if kernel.decays else {})
    return task._replace(stage=stages.prepare, structure=tuple(structure.items()))
