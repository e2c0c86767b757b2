"""The one check and conversion of state that comes from a checkpoint, a trainer or a framework's own optimizer."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.program.slots import ACCUMULATED, LEVELS, MASTER, STAGE_SLOTS, Slot, scale_of
from unifiedopt.step.recipes import Recipe, Recipes
from unifiedopt.step.recoding import dtype_of, recoded, stored_as
from unifiedopt.step.state import COUNT, Entry, Saved, State, check_slot_shape
from unifiedopt.weights.checks import WORKING_DTYPES, check_weight

FLOAT32_ROUNDING = 1e-6


def check_saved(backend: Backend | None, name: str, saved: Saved, recipe: Recipe | None) -> None:
    declared = dict.fromkeys(STAGE_SLOTS, Slot()) | (recipe.slots(saved.shape, "float32") if recipe else {})
    for slot, array in saved.slots.items():
        dtype = dtype_of(backend, array)
        if dtype in LEVELS and slot not in STAGE_SLOTS and (scales := saved.slots.get(scale_of(slot))) is not None:
            check_slot_shape(name, scale_of(slot), scales.shape, Slot(per_block=True), saved.shape)
            declared[slot] = Slot()
        elif dtype not in WORKING_DTYPES and (slot, dtype) != (MASTER, "int16"):
            raise InvalidValueError(f"slot {slot!r} of weight {name!r} must hold floats, got {dtype}")
        if slot in declared:
            check_slot_shape(name, slot, array.shape, declared[slot], saved.shape)
    if saved.accumulated_kind and ACCUMULATED not in saved.slots:
        raise InvalidValueError(f"weight {name!r} has accumulated gradients, but the slot {ACCUMULATED!r} is missing")


def check_traceable(name: str, count: int, running: Mapping[str, float], recipe: Recipe | None) -> None:
    """Keras and optax keep no number that follows from the count, so they take it that no option has changed."""
    for number in recipe.departures(running, count + 1.0, FLOAT32_ROUNDING).keys() - recipe.kept if recipe else ():
        raise UnsupportedError(
            f"{number} of weight {name!r} still shows that an option changed during the run, which a traced "
            "step cannot follow; take more eager steps first"
        )


def prepared(
    state: State, recipes: Recipes, backend: Backend, changes: list[tuple[Entry, str, Tensor, Saved | None]]
) -> Callable[[], None]:
    """Check and convert, and return the function that puts all in place and cannot be refused.

    Each change is an entry, its name from now on, its weight and its new state.
    """
    new = [_restored(backend, e, name, weight, saved, recipes.of(name)) for e, name, weight, saved in changes]

    def put() -> None:
        for (entry, *_), one in zip(changes, new):
            _put(backend, entry, one, recipes.of(one.name))
        state.keep(backend, [entry for entry, *_ in changes])

    return put


def _restored(
    backend: Backend, entry: Entry, name: str, weight: Tensor, saved: Saved | None, recipe: Recipe | None
) -> Entry:
    new = Entry(name)
    if saved is not None:
        new.spec = spec = check_weight(backend, name, weight)
        if spec.shape != saved.shape:
            raise InvalidValueError(f"weight {name!r} has shape {spec.shape}, but the loaded state has {saved.shape}")
        check_saved(backend, name, saved, recipe)
        new.count, new.accumulated_kind = saved.count, saved.accumulated_kind
        new.running = (recipe.assumed_running(HOST, saved.count + 1.0) if recipe else {}) | saved.running
        declared = recipe.slots(spec.shape, spec.dtype) if recipe else {}
        for slot in list(saved.slots):
            array = saved.slots.pop(slot) if saved.disposable else saved.slots[slot]
            own = stored_as(backend, array)
            is_widened = own == "bfloat16" and declared.get(slot, Slot()).dtype != own and recipe is not None
            dtype = own if own and not is_widened else WORKING_DTYPES[spec.dtype]
            new.slots[slot] = _cell(backend, weight, array, dtype, saved.disposable)
        new.slots = recoded(backend, weight, spec, new.slots, declared) or new.slots
    if entry.row and not entry.row.vectors.keys() >= new.running.keys():
        check_traceable(name, new.count, new.running, recipe)
    return new


def _put(backend: Backend, entry: Entry, new: Entry, recipe: Recipe | None) -> None:
    if entry.row and entry.spec:  # traced steps hold on to their cells, so each gets its new value or its first
        declared = recipe.slots(entry.spec.shape, entry.spec.dtype) if recipe else {}
        for slot in entry.slots.keys() - new.slots.keys():
            shape, dtype, _ = backend.describe(entry.slots[slot])
            new.slots[slot] = backend.new_slot(entry.weight, declared.get(slot, Slot()).start(), dtype, shape)
        vectors, place = entry.row
        for name, vector in vectors.items():
            column = backend.to_numpy(vector)
            column[place] = new.count if name == COUNT else new.running.get(name, np.nan)
            backend.assign(vector, column)
        cells = {name: backend.write(cell, backend.read(new.slots[name])) for name, cell in entry.slots.items()}
        kind = entry.accumulated_kind or new.accumulated_kind
        new = dataclasses.replace(new, spec=entry.spec, slots=new.slots | cells, running={}, accumulated_kind=kind)
    entry.spec, entry.slots, entry.accumulated_kind = new.spec, new.slots, new.accumulated_kind
    entry.name, entry.count, entry.running = new.name, new.count, new.running


def _cell(backend: Backend, weight: Tensor, array: Tensor, dtype: str, disposable: bool) -> Tensor:
    if not isinstance(array, np.ndarray):  # it may be on a device, or one worker's shard
        cell = backend.new_slot(weight, 0.0, dtype, tuple(array.shape))
        return backend.write(cell, backend.math.cast(backend.read(array), dtype))
    fits = disposable and type(array) is np.ndarray and array.dtype == dtype and array.shape == tuple(weight.shape)
    adopted = backend.memory.adopt(array, weight) if fits and backend.memory else None
    return backend.new_slot(weight, array, dtype, array.shape) if adopted is None else adopted
