"""The framework's own optimizer for the rule, with our clipping and decay before it where it has none."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.engines.ops import OpsRunner, Slots
from unifiedopt.engines.program import trace
from unifiedopt.step import update
from unifiedopt.step.batch import Batch, Task
from unifiedopt.step.recipes import Live
from unifiedopt.step.update import Hyper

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
    is_fused = False
    """It passes over memory once."""
    prepare_together: Together | None = None
    """Clips all gradients with a few launches, for a kernel that `decays`. None: one gradient at a time."""

    def is_exact(self, h: Hyper) -> bool:
        """Whether the mapping holds for this step's numbers. If not, the framework's operations take the step."""
        return True

    @abstractmethod
    def step(self, weights: list[Tensor], gradients: list[Tensor], slots: list[Slots], h: Hyper) -> list[Tensor]:
        """Update the slots and return the weights. The gradients must stay as they are."""


class NativeRunner(OpsRunner):
    """Runs a single batch."""

    engine = "native"

    @classmethod
    def create(
        cls, backend: Backend, batch: Batch, weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> "NativeRunner | None":
        """None where the framework has no optimizer that computes this batch's rule."""
        task = batch.task._replace(averages=False)
        if task.form != "dense" or task.stored_dtype != task.dtype or batch.recipe.choice.axis_order:
            return None
        runner = cls(backend, [dataclasses.replace(batch, task=task)], weights, gradients, xp)
        kernel = backend.native(batch.hyper(), runner.own(weights))
        if kernel is None:
            return None
        if kernel.rounds_hyperparameters and task.dtype == "float64" and batch.recipe.values["engine"] == "auto":
            return None  # float64 is chosen for its precision, so only engine="native" gives some of that up
        structure = _changed(task.structure, weight_decay=Live.ZERO) if kernel.decays else task.structure
        runner._preparing = [task._replace(stage=update.prepare, structure=structure)]
        runner._prepares = bool(trace(runner._preparing[0]).outputs)
        runner._native, runner.kernel = kernel, kernel.name
        runner.rounds_hyperparameters = kernel.rounds_hyperparameters
        return runner

    _native: NativeKernel
    _preparing: list[Task]
    _prepares: bool

    @property
    def is_one_pass(self) -> bool:
        return self._native.is_fused and not self._prepares

    def update(self, weights: list[Tensor], gradients: list[Any], norm: Tensor) -> None:
        h = self.batches[0].hyper()
        if not self._native.is_exact(h):
            super().update(weights, gradients, norm)
            return
        own_weights, own_gradients = self.own(weights), self.unshared(self.own(gradients), weights)
        if self._prepares:
            self._prepare(own_weights, own_gradients, norm)
        for position, weight in zip(self.positions, self._native.step(own_weights, own_gradients, self.slots, h)):
            weights[position] = weight

    def _prepare(self, weights: list[Tensor], gradients: list[Tensor], norm: Tensor) -> None:
        backend, task = self.backend, self._preparing[0]
        names, numbers = trace(task).inputs, self.numbers(self._preparing)[0]
        shared = self.shared(task, norm, weights[0])
        inputs = [self.arrays(names, {"weight": w}, g, task) for w, g in zip(weights, gradients)]
        if self._native.prepare_together:
            gradients[:] = self._native.prepare_together(task, inputs, shared, numbers)["gradient"]
            return
        evaluate = self.evaluator(task, numbers, weights[0], len(weights))
        for place, (weight, arrays) in enumerate(zip(weights, inputs)):
            changed = evaluate(place, shared | arrays)
            gradients[place] = changed.get("gradient", gradients[place])
            if "weight" in changed:
                weights[place] = backend.write(weight, changed["weight"])


def _changed(structure: tuple[tuple[str, Any], ...], **changes: Any) -> tuple[tuple[str, Any], ...]:
    return tuple((dict(structure) | changes).items())
