"""Reading the weights to evaluate with, and swapping them in: moving averages, or those that a rule computes."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import Mixed, Tensor
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.program import stages
from unifiedopt.program.slots import AVERAGE
from unifiedopt.step import interrupts
from unifiedopt.step.recipes import Recipes
from unifiedopt.step.state import COUNT, Entry, check_same_shape, complete
from unifiedopt.step.statistics import with_statistics
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import Tree


def averages(stepper: Stepper) -> dict[str, Tensor]:
    require_averaging(stepper.recipes)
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
    require_averaging(stepper.recipes)
    if stepper.continues_elsewhere and any(rule.evaluation for rule in stepper.recipes.rules()):
        raise UnsupportedError(f"this optimizer does not hold the state of its run: {stepper.continues_elsewhere}")
    backend, state = tree.backend(), stepper.state
    backend.models.resolve(tree.leaves)
    tree = with_statistics(stepper.recipes, tree)
    entries = stepper.find(tree)
    if state.entries and set(state.entries.values()).isdisjoint(entries):
        raise InvalidValueError("this optimizer has trained none of these weights, so it has no averages of them")

    outer, evaluated = stepper.trained_values, stepper.modes.swapped() if stepper.modes else ()
    weights = {
        entry: weight
        for entry, weight in zip(entries, tree.leaves)
        if has_average(stepper, entry) and (AVERAGE in entry.slots or not (entry in outer or id(weight) in evaluated))
        if not state.history.is_evaluated(weight)
    }

    def averaged() -> Any:
        new = {entry: average_of(stepper, entry, weight) for entry, weight in weights.items()}
        for entry in (entry for entry in new if AVERAGE not in entry.slots):
            state.history.note_evaluated(new[entry])
        return tree.rebuild([new.get(entry, weight) for entry, weight in zip(entries, tree.leaves)])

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
                trained = {entry: backend.copy(weight) for entry, weight in weights.items()}
                for entry, weight in weights.items():
                    undo.callback(backend.write, weight, trained[entry])
                    backend.write(weight, average_of(stepper, entry, trained[entry]))
            else:
                lent = [model is not None for model in tree.models()]  # plain arrays beside a model stay as they are
                trained = {e: w for e, w, is_lent in zip(entries, tree.leaves, lent) if is_lent and e in weights}
                undo.callback(tree.rebuild, tree.leaves)
            undo.callback(setattr, stepper, "trained_values", outer)
            stepper.trained_values = trained | outer
            result = tree.source if backend.in_place else averaged()
            undo.callback(setattr, stepper, "averages_are_in", stepper.averages_are_in)
            stepper.averages_are_in = True
        yield result
    finally:
        with stepper.turns.taken(), interrupts.held():
            undo.close()


def made_final(stepper: Stepper, tree: Tree) -> Any:
    """The weights with their averages for good. Their state no longer fits them."""
    backend, tree = tree.backend(), with_statistics(stepper.recipes, tree)
    weights = dict(zip(entries := stepper.find(tree), tree.leaves))
    new = {e: backend.write(w, average_of(stepper, e, w)) if has_average(stepper, e) else w for e, w in weights.items()}
    return tree.source if backend.in_place else tree.rebuild([new[entry] for entry in entries])


def has_average(stepper: Stepper, entry: Entry) -> bool:
    return AVERAGE in entry.slots or has_evaluation(stepper, entry)


def has_evaluation(stepper: Stepper, entry: Entry) -> bool:
    return bool(entry.slots and (recipe := stepper.recipes.of(entry.name)) and recipe.rule.evaluation)


def average_of(stepper: Stepper, entry: Entry, weight: Tensor) -> Tensor:
    """For an entry that `has_average`, whose weight holds its trained value."""
    if AVERAGE not in entry.slots:
        return evaluation_of(stepper, entry, weight)
    backend = stepper.state.backend
    assert backend
    return backend.math.cast(backend.copy(entry.slots[AVERAGE]), backend.describe(weight).dtype)


def evaluation_of(stepper: Stepper, entry: Entry, weight: Tensor, values: dict[str, Any] | None = None) -> Tensor:
    """For an entry that `has_evaluation`, from its trained value. `values` are earlier options of its recipe."""
    backend, recipe = stepper.state.backend, stepper.recipes.of(entry.name)
    assert backend and recipe
    shape, stored, _ = spec = backend.describe(weight)
    # The weight may have been moved or converted since its last step, and `state_bits` may have changed.
    check_same_shape(entry, spec)
    entry, dtype = dataclasses.replace(entry), WORKING_DTYPES[stored]
    complete(backend, entry, weight, spec, recipe.slots(shape, stored))
    values = (values or recipe.values) | {"state_bits": recipe.values["state_bits"]}
    xp = Mixed(backend.math, lambda number: backend.scalar(number, dtype, weight))
    arrays = {name: backend.read(cell) for name, cell in (entry.slots | {"weight": weight}).items()}
    h = stages.Hyper(**values, rule=recipe.rule, shape=shape, dtype=dtype, stored_dtype=stored)
    count = backend.math.take(backend.read(entry.row.vectors[COUNT]), entry.row.place) if entry.row else entry.count
    evaluated = backend.math.cast(stages.evaluation_weight(xp, arrays, h), stored)
    return xp.where(count > 0, evaluated, backend.copy(weight))  # before its first update, the state may be stale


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


def require_averaging(recipes: Recipes) -> None:
    if recipes.optimizer.ema_decay is None and not any(rule.evaluation for rule in recipes.rules()):
        raise UnsupportedError("this optimizer keeps no moving averages; give it an ema_decay")
