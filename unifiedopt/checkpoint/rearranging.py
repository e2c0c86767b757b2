"""Rearranging a saved weight, and its state with it, into the layout of the weight that receives it."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.layout import KERAS, LOOSE, REVERSED, Layout
from unifiedopt.checkpoint.sides import Assignment, Described, Gather, Shape, lengths
from unifiedopt.checkpoint.snapshot import WeightRecord
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.program.slots import Slot
from unifiedopt.step.recipes import Recipe
from unifiedopt.step.recoding import without_codes

PYTREES = ("flax", "linen", "equinox")
"""Their models' names are no other framework's, so plain weights with the same names are laid out as theirs."""

MOST_AXES = 6
"""Of an array whose transposes an error message tries."""


class Rearrangement(NamedTuple):
    what: str
    """The weight, for a message."""
    apply: Callable[[Array], Array] | None
    """None if the array stays as it is."""
    axes: Shape | None = None
    """Set if `apply` transposes, and at most reorders along each axis. A rule that uses axes can follow that."""


def rearrangement(
    name: str, source: Assignment, saved: Described, wanted: Described, framework: str | None, backend: Backend
) -> Rearrangement:
    """For a weight that gets one whole array. `framework` is the one whose layers that may be laid out for."""
    what = f"weight {name!r}" + (f" (saved as {source.saved_name!r})" if source.saved_name != name else "")
    old, how = saved.shape, source.how
    if isinstance(how, Gather):
        change = _gathering(what, how, old)
    elif how is not None:
        change = _transposing(what, how)
    elif _is_foreign(saved.layout, wanted.layout, framework, backend, name * (source.saved_name == name)):
        change = _from_layouts(what, name, source.saved_name, saved, wanted, framework, backend)
    else:
        change = Rearrangement(what, None)
    new = old if change.apply is None else change.apply(np.broadcast_to(np.int8(0), old)).shape
    if new != wanted.shape:
        converted = "" if new == old else f", which is {new} in this layout"
        raise InvalidValueError(f"{what} has shape {wanted.shape}, but the checkpoint has {old}{converted}")
    if not source.reorders:
        return change

    def reorder(array: Array) -> Array:
        array = change.apply(array) if change.apply else array
        for axis, order in source.reorders:
            array = array.take(order, axis) if array.shape[axis] > 1 else array
        return array

    return Rearrangement(what, reorder, change.axes if change.apply else tuple(range(len(old))))


def rearranged(record: WeightRecord, change: Rearrangement, shape: Shape, recipe: Recipe | None) -> WeightRecord:
    """`record` for a weight of `shape`. `recipe` is how the saved weight was trained."""
    state, origin = dataclasses.replace(record.state, shape=shape, framework=None), record.origin
    if change.apply is None:
        return WeightRecord(record.value, state, origin)
    record = decoded(record)
    first_shape = tuple(record.state.shape[axis] for axis in origin.axis_order or range(len(record.state.shape)))
    declared = recipe.slots(first_shape, "float32") if recipe and recipe.rule.follows_axis_order else {}
    _check_same_arithmetic(record, change, recipe, declared)
    order = None
    if change.axes:
        order = tuple(change.axes.index(axis) for axis in origin.axis_order or range(len(shape)))
    state.slots = {
        name: _moved(array, declared.get(name, Slot()), change, record.state.shape, order or ())
        for name, array in record.state.slots.items()
    }
    origin = origin._replace(axis_order=None if order == tuple(range(len(shape))) else order, layout=None)
    return WeightRecord(None if record.value is None else change.apply(record.value), state, origin)


def _moved(array: Array, slot: Slot, change: Rearrangement, old: Shape, order: Shape) -> Array:
    """`slot` is declared for the weight's first layout, and `order` says where each axis of that goes."""
    assert change.apply

    def along(first_axis: int) -> Array:
        """Where each value along that axis comes from."""
        assert change.apply and change.axes
        axis = change.axes[order[first_axis]]
        return change.apply(np.arange(old[axis]).reshape([-1 if a == axis else 1 for a in range(len(old))])).ravel()

    if slot.over_axis is not None:
        for axis in {0, 1}.difference(slot.rotated):
            array = array.take(along(slot.over_axis), axis)
        return array
    array = change.apply(array)
    for axis in slot.rotated:  # a basis keeps its own order
        array = array.take(np.argsort(along(axis)), order[axis])
    return array


def decoded(record: WeightRecord) -> WeightRecord:
    """8-bit state shares its scales among neighbours, so it moves as floats, and is rounded again as it is loaded."""
    return dataclasses.replace(record, state=dataclasses.replace(record.state, slots=without_codes(record.state.slots)))


def permutation(before: tuple[str, ...], after: tuple[str, ...]) -> Shape | None:
    before, after = (tuple(axis.removeprefix(REVERSED) for axis in axes) for axes in (before, after))
    return tuple(map(before.index, after)) if sorted(set(before)) == sorted(before) == sorted(after) else None


def check_not_lazy(what: str, recipe: Recipe | None) -> None:
    if recipe and recipe.choice.lazy:
        raise UnsupportedError(
            f"{what} is lazy, and in this layout it has other rows, so the run would not be the same; "
            "pass lazy= to uo.load, with only the embedding tables"
        )


def _transposing(what: str, axes: Shape) -> Rearrangement:
    return Rearrangement(what, None if list(axes) == sorted(axes) else lambda array: array.transpose(axes), axes)


def _gathering(what: str, gather: Gather, shape: Shape) -> Rearrangement:
    def apply(array: Array) -> Array:
        moved: Array = np.broadcast_to(array, shape).reshape(-1)[gather.terms[0].places]
        # A slot that holds a sum along an axis stays one.
        return moved[tuple(slice(array.shape[axis]) for axis in gather.axes or ())]

    return Rearrangement(what, apply, gather.axes)


def _is_foreign(
    saved: Layout | None, wanted: Layout | None, framework: str | None, backend: Backend, same_name: str
) -> bool:
    """`same_name` is the weight's name if it was saved under it. Some names can come from one framework only."""
    source = saved.framework if saved else framework
    if not wanted:
        is_own = not saved or saved.carried or (same_name and source in PYTREES)
        return not is_own and backend.models.has_layers and source != backend.name
    if same_name and (not saved or saved.kind == LOOSE):
        is_keras = (
            same_name.endswith("kernel") and "/" in same_name if wanted.kind == LOOSE else wanted.framework == KERAS
        )
        return not is_keras and source not in (None, wanted.framework)
    return source not in (None, wanted.framework)


def _from_layouts(
    what: str, name: str, saved_name: str, saved: Described, wanted: Described, framework: str | None, backend: Backend
) -> Rearrangement:
    (theirs, old, _), (ours, shape, _) = saved, wanted
    if max(len(old), len(shape)) < 2:
        return Rearrangement(what, None)
    if not (theirs and ours and theirs.axes and ours.axes and theirs.kind == ours.kind):
        in_models = theirs and ours and LOOSE not in (theirs.kind, ours.kind)
        remedy = "the types of its layers do not tell how, so" if in_models else "save and load whole models, or"
        orders = itertools.permutations(range(len(old))) if len(old) <= MOST_AXES else ()
        fitting = [axes for axes in orders if tuple(old[axis] for axis in axes) == shape]
        distinct = {tuple(axis for axis in axes if old[axis] > 1): axes for axes in reversed(fitting)}
        mappings = [f"mapping={{{name!r}: ({saved_name!r}, {axes})}}" for axes in sorted(distinct.values())[:2]]
        raise InvalidValueError(
            f"{what} comes from {theirs.framework if theirs else framework}, and may be laid out differently in "
            f"{ours.framework if ours else backend.name}; {remedy} give its axes to uo.load, as in "
            + (" or ".join(mappings) or f"mapping={{{name!r}: ({saved_name!r}, FUNCTION)}}")
        )
    before, after = lengths(theirs.axes, old), lengths(ours.axes, shape)
    if before != after:
        raise InvalidValueError(
            f"{what} has shape {shape}, with the axes {', '.join(ours.axes)}; "
            f"but the checkpoint has {old}, with the axes {', '.join(theirs.axes)}"
        )
    flips = {axis.removeprefix(REVERSED) for axis in set(theirs.axes) ^ set(ours.axes) if axis.startswith(REVERSED)}
    flipped = [index for index, axis in enumerate(ours.axes) if axis.removeprefix(REVERSED) in flips]
    if axes := permutation(theirs.axes, ours.axes):
        plain = _transposing(what, axes)
        return plain._replace(apply=lambda array: np.flip(array.transpose(axes), tuple(flipped))) if flipped else plain
    if (theirs.axes, old) == (ours.axes, shape):
        return Rearrangement(what, None)
    order = tuple(map(list(before).index, after))
    return Rearrangement(what, lambda array: array.reshape(tuple(before.values())).transpose(order).reshape(shape))


def _check_same_arithmetic(
    record: WeightRecord, change: Rearrangement, recipe: Recipe | None, declared: dict[str, Slot]
) -> None:
    shape = record.state.shape
    slots = [array for name, array in record.state.slots.items() if declared.get(name, Slot()).over_axis is None]
    fits = all(slot.ndim == len(shape) if change.axes else slot.shape == shape for slot in slots)
    trained = recipe if not record.origin.frozen else None
    if not fits or (trained and trained.rule.uses_shape and not (change.axes and trained.rule.follows_axis_order)):
        raise UnsupportedError(
            f"{change.what} must be rearranged, and {recipe.rule.__name__ if recipe else 'its rule'} works along its "
            "axes in a way that cannot follow; the run would not be the same"
        )
    if not (change.axes and change.axes[0] == 0):
        check_not_lazy(change.what, trained)
