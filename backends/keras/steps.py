"""What the bridge asks of the framework that Keras runs on."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from unifiedopt.adapters.math import Tensor
from unifiedopt.step.state import COUNT, Entry
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

BUILT = "a Keras optimizer that is built"


def column_name(name: str) -> str:
    return "counts" if name == COUNT else name


class Steps(ABC):
    """The steps of one bridge, and their state as Keras variables. Each `keras_support` has a subclass of this name.

    The variables are the state itself or views of it, never copies. The methods as they stand here are for a state
    that counts in cells.
    """

    outside_trace: ClassVar[Callable[[], contextlib.AbstractContextManager[Any]]] = contextlib.nullcontext

    def __init__(self, stepper: Stepper, tree: Tree) -> None:
        self.stepper, self.tree, self.backend = stepper, tree, tree.backend()

    @staticmethod
    def new_rate(optimizer: Any) -> Tensor:
        """The `learning_rate` variable of a Keras optimizer, as wide as the framework can make it."""
        return optimizer.add_variable((), "zeros", "float64", "only_first_replica", name="learning_rate")

    @abstractmethod
    def start(self, trained: list[Entry]) -> None:
        """Bring the counts into the form that the steps need, and set `stepper.traced_settings`."""

    def new_cell(self, value: float) -> Tensor:
        """A number that the steps read anew each time."""
        return self.backend.execution.counter(value)

    def counter(self, name: str) -> Tensor:
        """A field of `Progress`, as something that has `assign`."""
        return getattr(self.stepper.state.counters, name)

    def slot(self, entry: Entry, name: str) -> Tensor:
        """A slot, as something that has `assign`."""
        return entry.slots[name]

    @abstractmethod
    def column(self, entries: Sequence[Entry], name: str) -> Tensor:
        """The counts of these weights, or one of their running numbers, in this order, as one Keras variable."""

    def give_rows(self, trained: list[Entry]) -> None:
        self.stepper.state.give_rows(trained, self.stepper.recipes.running_names(trained, steady=False))

    @abstractmethod
    def variable(self, cell: Tensor, name: str) -> Tensor:
        """The result of `counter` or `slot` as a Keras variable."""

    def runner(self, step: Callable[[list[Any]], None], own: list[Tensor]) -> Callable[[list[Any]], None]:
        """`step` as Keras's trainer can call it. `own` are the optimizer's variables."""
        return step
