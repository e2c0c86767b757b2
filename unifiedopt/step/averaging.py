"""Reading the moving averages, and swapping them in."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.weights.tree import Tree

if TYPE_CHECKING:
    from unifiedopt.step.stepper import Stepper


def averages(stepper: "Stepper") -> dict[str, Tensor]:
    _require_averaging(stepper)
    backend = stepper.state.backend
    return {
        name: backend.copy(entry.slots["average"])
        for name, entry in stepper.state.by_name().items()
        if backend and "average" in entry.slots
    } | {
        name: registry.current().tensor(saved.slots["average"])
        for name, saved in stepper.state.waiting.items()
        if "average" in saved.slots
    }


@contextlib.contextmanager
def swapped_in(stepper: "Stepper", tree: Tree) -> Iterator[Any]:
    """A weight that has had no update has no average, and stays as it is."""
    _require_averaging(stepper)
    backend = tree.backend()
    backend.resolve(tree.leaves)
    entries = stepper.state.find(tree)
    if stepper.state.entries and set(stepper.state.entries.values()).isdisjoint(entries):
        raise InvalidValueError("this optimizer has trained none of these weights, so it has no averages of them")
    weights = list(tree.leaves)
    with contextlib.ExitStack() as restore:  # unwinds in reverse, so a tied weight ends as it began
        restore.callback(setattr, stepper, "averages_are_in", stepper.averages_are_in)
        stepper.averages_are_in = backend.in_place
        for position, (entry, weight) in enumerate(zip(entries, tree.leaves)):
            if "average" in entry.slots:
                if backend.in_place:
                    restore.callback(backend.write, weight, backend.copy(weight))
                average = backend.math.cast(backend.copy(entry.slots["average"]), backend.describe(weight).dtype)
                weights[position] = backend.write(weight, average)
        yield tree.source if backend.in_place else tree.rebuild(weights)


def _require_averaging(stepper: "Stepper") -> None:
    if stepper.recipes.optimizer.ema_decay is None:
        raise UnsupportedError("this optimizer keeps no moving averages; give it an ema_decay")
