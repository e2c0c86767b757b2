"""Reading the weights to evaluate with, and swapping them in: moving averages, or those that a rule computes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import Mixed, Tensor
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.program import stages
from unifiedopt.program.slots import AVERAGE
from unifiedopt.step import interrupts
from unifiedopt.step.state import Entry
from unifiedopt.step.statistics import with_statistics
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import Tree


def averages(stepper: Stepper) -> dict[str, Tensor]:
    _require_averaging(stepper)
    if stepper.recipes.optimizer.ema_decay is None:
        raise UnsupportedError("the averages are computed from the weights, so read them in opt.averaged(weights)")
    backend = stepper.state.backend
    return {
        name: backend.copy(entry.slots[AVERAGE])
        for name, entry in stepper.state.by_name().items()
        if backend and AVERAGE in entry.slots
    } | {
        name: registry.current().tensor(saved.slots[AVERAGE])
        for name, saved in stepper.state.waiting.items()
        if AVERAGE in saved.slots
    }


@contextlib.contextmanager
def swapped_in(stepper: Stepper, tree: Tree) -> Iterator[Any]:
    """A weight that has had no update has no average, and stays as it is."""
    _require_averaging(stepper)
    backend, state = tree.backend(), stepper.state
    backend.models.resolve(tree.leaves)
    tree = with_statistics(stepper.recipes, tree)
    entries = stepper.find(tree)
    if state.entries and set(state.entries.values()).isdisjoint(entries):
        raise InvalidValueError("this optimizer has trained none of these weights, so it has no averages of them")

    def average(entry: Entry, weight: Tensor) -> Tensor:
        return weight if stepper.averages_are_in and AVERAGE not in entry.slots else average_of(stepper, entry, weight)

    def averaged() -> Any:
        return tree.rebuild([average(e, w) if has_average(stepper, e) else w for e, w in zip(entries, tree.leaves)])

    if not (backend.in_place or any(members.lend for members in tree.members)):
        yield averaged()
        return
    undo = contextlib.ExitStack()
    try:
        with stepper.turns.taken(), interrupts.held():
            if backend.execution.numbers:
                backend.execution.settle(stepper)
            if backend.in_place and state.traced and not backend.execution.is_tracing():
                undo.callback(_undo_traced_steps, stepper, *_copy_of_run(stepper))
            if backend.in_place:
                for entry, weight in dict(zip(entries, tree.leaves)).items():
                    if has_average(stepper, entry):
                        undo.callback(backend.write, weight, backend.copy(weight))
                        backend.write(weight, average(entry, weight))
            else:
                undo.callback(tree.rebuild, tree.leaves)
            result = tree.source if backend.in_place else averaged()
            undo.callback(setattr, stepper, "averages_are_in", stepper.averages_are_in)
            stepper.averages_are_in = True
        yield result
    finally:
        with stepper.turns.taken(), interrupts.held():
            undo.close()


def has_average(stepper: Stepper, entry: Entry) -> bool:
    if AVERAGE in entry.slots or not entry.slots:
        return bool(entry.slots)
    return bool((recipe := stepper.recipes.of(entry.name)) and recipe.rule.evaluation)


def average_of(stepper: Stepper, entry: Entry, weight: Tensor) -> Tensor:
    """For an entry that `has_average`, whose weight holds its trained value."""
    backend, recipe = stepper.state.backend, stepper.recipes.of(entry.name)
    assert backend
    shape, stored, _ = backend.describe(weight)
    if AVERAGE in entry.slots or not recipe:
        return backend.math.cast(backend.copy(entry.slots[AVERAGE]), stored)
    dtype = WORKING_DTYPES[stored]
    xp = Mixed(backend.math, lambda number: backend.scalar(number, dtype, weight))
    arrays = {name: backend.read(cell) for name, cell in (entry.slots | {"weight": weight}).items()}
    h = stages.Hyper(**recipe.values, rule=recipe.rule, shape=shape, dtype=dtype, stored_dtype=stored)
    return backend.math.cast(stages.evaluation_weight(xp, arrays, h), stored)


def _copy_of_run(stepper: Stepper) -> tuple[Any, list[tuple[Any, Tensor]]]:
    """A step that is already traced runs no Python, so it cannot be refused, only undone afterwards.

    TensorFlow makes these copies only once a variable is written to.
    """
    state = stepper.state
    vectors = {id(cell): cell for e in state.entries.values() if e.row for cell in e.row.vectors.values()}
    cells = [cell for e in state.entries.values() if e.row for cell in (e.weight, *e.slots.values())]
    assert state.backend
    return state.host_progress()[:3], [(c, state.backend.copy(c)) for c in (*state.counters, *vectors.values(), *cells)]


def _undo_traced_steps(stepper: Stepper, counts: Any, copies: list[tuple[Any, Tensor]]) -> None:
    if (backend := stepper.state.backend) and stepper.state.host_progress()[:3] != counts:
        for cell, value in copies:
            backend.write(cell, value)
        raise UnsupportedError(
            "a traced step ran while the weights held their averages, and has been undone; "
            "train outside opt.averaged(...)"
        )


def _require_averaging(stepper: Stepper) -> None:
    if stepper.recipes.optimizer.ema_decay is None and not any(rule.evaluation for rule in stepper.recipes.rules()):
        raise UnsupportedError("this optimizer keeps no moving averages; give it an ema_decay")
