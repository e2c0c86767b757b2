"""Giving an optimizer state that was made elsewhere: by a checkpoint, or by a framework's own optimizer."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from unifiedopt.adapters.base import Backend, dtype_name
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.step.recipes import Recipe
from unifiedopt.step.state import Entry, Saved, State, check_slot_shape, restored_entry
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import Tree

if TYPE_CHECKING:
    from unifiedopt.step.stepper import Stepper

WEIGHT_SHAPED = ("master", "average", "accumulated")
ZEROS = 0.0, None
"""Stands in for a slot that `Recipe.slots` does not list."""


class Progress(NamedTuple):
    """The counters of a `Clock`."""

    step: int = 0
    pending: int = 0
    skipped: int = 0
    global_norm: float | None = None


def prepare(
    stepper: "Stepper", tree: Tree | None, saved: Mapping[str, Saved], progress: Progress
) -> Callable[[], None]:
    """Check and convert everything, and return the function that puts it in place and cannot be refused."""
    if stepper.averages_are_in:
        raise UnsupportedError("the weights hold their averages here; load state outside opt.averaged(...)")
    if progress.pending >= (window := stepper.recipes.optimizer.accumulate_steps):
        raise InvalidValueError(
            f"the state has accumulated {progress.pending} gradients, too many for accumulate_steps={window}"
        )
    saved = {name: one for name, one in saved.items() if one.count or one.slots}
    for name, one in saved.items():
        _check_slots(name, one, stepper.recipes.of(name))
    fresh = State()
    fresh.waiting = saved
    if tree is not None:
        if stepper.clock.traced:
            stepper.state.find(tree)  # refuses another framework's weights
        fresh.keep(tree.backend(), fresh.find(tree))
    if stepper.clock.traced:
        _check_traced(stepper, fresh)
    return functools.partial(_commit, stepper, fresh, progress)


def _check_slots(name: str, saved: Saved, recipe: Recipe | None) -> None:
    for slot, array in saved.slots.items():
        if (dtype := dtype_name(array.dtype)) not in WORKING_DTYPES:
            raise InvalidValueError(f"slot {slot!r} of weight {name!r} must hold floats, got {array.dtype}")
        declared = recipe.slots(saved.shape, dtype) if recipe else {}
        if slot in declared or slot in WEIGHT_SHAPED:
            check_slot_shape(name, slot, array.shape, declared.get(slot, ZEROS)[1] or saved.shape)
    if saved.accumulated_kind and "accumulated" not in saved.slots:
        raise InvalidValueError(f"weight {name!r} has accumulated gradients, but the slot 'accumulated' is missing")


def _check_traced(stepper: "Stepper", fresh: State) -> None:
    if fresh.waiting:
        raise UnsupportedError("this optimizer's step is traced, so state can be loaded only with its weights")
    for key, new in fresh.entries.items():
        old = stepper.state.entries.get(key)
        if old and old.slots and new.accumulated_kind and not old.accumulated_kind:
            raise UnsupportedError(
                f"the state has accumulated gradients for {new.name!r}, which the traced step would never apply; "
                "load it into an optimizer that has not been traced"
            )


def _commit(stepper: "Stepper", fresh: State, progress: Progress) -> None:
    clock, state = stepper.clock, stepper.state
    if clock.traced and state.backend:
        for key, entry in state.entries.items():
            new = fresh.entries.get(key) or restored_entry(state.backend, entry.name, entry.weight, None)
            clock.set_count(entry, new.count)
            _refill(state.backend, entry, new, stepper.recipes.of(entry.name))
        fresh.entries |= state.entries
    vars(state).update(vars(fresh))
    clock.step, clock.pending, clock.skipped = progress[:3]
    clock.global_norm = float("nan") if clock.traced and progress.global_norm is None else progress.global_norm
    stepper.forget_plans()


def _refill(backend: Backend, entry: Entry, new: Entry, recipe: Recipe | None) -> None:
    """Traced steps hold on to their cells, so these get the new values, or their first ones."""
    for name, cell in entry.slots.items():
        value: Tensor = new.slots.get(name)
        if value is None:
            shape, dtype, _ = backend.describe(cell)
            value = backend.new_slot(entry.weight, _first_value(name, entry, recipe), dtype, shape)
        new.slots[name] = backend.write(cell, backend.read(value))
    entry.name, entry.slots, entry.spec = new.name, new.slots, entry.spec or new.spec
    entry.accumulated_kind = entry.accumulated_kind or new.accumulated_kind


def _first_value(slot: str, entry: Entry, recipe: Recipe | None) -> float | None:
    declared = recipe.slots(entry.spec.shape, entry.spec.dtype) if recipe and entry.spec else {}
    return declared.get(slot, ZEROS)[0]
