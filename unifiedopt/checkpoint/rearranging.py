"""Rearranging a saved weight, and its state with it, into the layout of the weight that receives it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.layout import LOOSE, Layout
from unifiedopt.checkpoint.contents import Item
from unifiedopt.checkpoint.pairing import Assignment
from unifiedopt.checkpoint.snapshot import Snapshot, WeightRecord
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.step.recipes import Recipe

Shape = tuple[int, ...]


class Rearrangement(NamedTuple):
    apply: Callable[[Array], Array]
    axes: Shape | None = None
    """Set if `apply` is a plain `transpose(axes)`, the only change that a rule working along axes can follow."""


def rearranged(
    record: WeightRecord, source: Assignment, item: Item, shape: Shape, backend: Backend, recipe: Recipe | None
) -> WeightRecord:
    """`record` in the layout of `item`, which has `shape`. `recipe` is how the saved weight was trained."""
    what = f"weight {item.name!r}" + (f" (saved as {source.saved_name!r})" if source.saved_name != item.name else "")
    old = record.state.shape
    if source.how is None:
        change = _from_layouts(what, record, item, shape, backend)
    else:
        change = _from_mapping(what, source.how, old)
    new = old if change is None else change.apply(np.broadcast_to(np.int8(0), old)).shape
    if new != shape:
        converted = "" if new == old else f", which is {new} in this layout"
        raise InvalidValueError(f"{what} has shape {shape}, but the checkpoint has {old}{converted}")
    state, origin = dataclasses.replace(record.state, shape=shape, framework=None), record.origin
    if change is None or change.axes == tuple(range(len(old))):
        return WeightRecord(record.value, state, origin)

    _check_same_arithmetic(what, record, change, recipe)
    order = None
    if change.axes:
        order = tuple(change.axes.index(axis) for axis in origin.axis_order or range(len(old)))
    state.slots = {name: change.apply(slot) for name, slot in state.slots.items()}
    origin = origin._replace(axis_order=None if order == tuple(range(len(old))) else order, layout=None)
    return WeightRecord(None if record.value is None else change.apply(record.value), state, origin)


def check_caveats(snapshot: Snapshot, items: list[Item], sources: Mapping[str, Assignment]) -> None:
    """Refuse the arrays that their layouts alone may rearrange wrongly, and give the mappings that would settle it."""
    problems, plain, reordered = [], {}, []
    for item in (item for item in items if item.name in sources and sources[item.name].how is None):
        name = sources[item.name].saved_name
        saved, wanted, shape = snapshot.records[name].origin.layout, item.layout, snapshot.records[name].state.shape
        if saved and wanted and saved.framework != wanted.framework and (caveat := saved.caveat or wanted.caveat):
            problems.append(f"weight {item.name!r} {caveat}")
            plain[item.name] = name, _permutation(saved.axes or (), wanted.axes or ()) or tuple(range(len(shape)))
            reordered.append(f"{item.name!r}: ({name!r}, {_reordering(saved, wanted, shape)})")
    if problems:
        raise InvalidValueError(
            f"{problems[0]}. To reorder the inputs, give uo.load mapping={{{', '.join(reordered)}}}; or, if both "
            f"models flatten in the same order, mapping={plain}"
        )


def _reordering(saved: Layout, wanted: Layout, shape: Shape) -> str:
    """The source of a function that reorders the inputs from a flattened feature map. Capitals are for the user."""
    channels = saved.channels or wanted.channels or "CHANNELS"
    split = f"-1, {channels}" if saved.caveat else f"{channels}, -1"  # only the Keras side has the caveat
    if saved.kind != "linear":
        return f"lambda a: a.reshape({split}).T.ravel()" if len(shape) == 1 else "FUNCTION"
    first, last = (".T" if layout.axes == ("out", "in") else "" for layout in (saved, wanted))
    outputs = shape[0 if first else -1]
    return f"lambda a: a{first}.reshape({split}, {outputs}).swapaxes(0, 1).reshape(-1, {outputs}){last}"


def _permutation(before: tuple[str, ...], after: tuple[str, ...]) -> Shape | None:
    return tuple(map(before.index, after)) if sorted(set(before)) == sorted(before) == sorted(after) else None


def _transpose(axes: Shape) -> Rearrangement:
    return Rearrangement(lambda array: array.transpose(axes), axes)


def _from_layouts(what: str, record: WeightRecord, item: Item, shape: Shape, backend: Backend) -> Rearrangement | None:
    saved, wanted, old = record.origin.layout, item.layout, record.state.shape
    source = saved.framework if saved else record.state.framework
    is_foreign = backend.models.has_layers and source not in (None, backend.name)
    if not (is_foreign and (wanted or (saved and not saved.carried))) or max(len(old), len(shape)) < 2:
        return None
    if not (saved and wanted and saved.axes and wanted.axes and saved.kind == wanted.kind):
        in_models = saved and wanted and LOOSE not in (saved.kind, wanted.kind)
        remedy = "the types of its layers do not tell how, so" if in_models else "save and load whole models, or"
        raise InvalidValueError(
            f"{what} comes from {source}, and may be laid out differently in {backend.name}; {remedy} "
            f"give its axes, as in uo.load(..., mapping={{{item.name!r}: (saved name, (1, 0))}})"
        )
    before, after = _lengths(saved.axes, old), _lengths(wanted.axes, shape)
    if before != after:
        raise InvalidValueError(
            f"{what} has shape {shape}, with the axes {', '.join(wanted.axes)}; "
            f"but the checkpoint has {old}, with the axes {', '.join(saved.axes)}"
        )
    if axes := _permutation(saved.axes, wanted.axes):
        return _transpose(axes)
    if (saved.axes, old) == (wanted.axes, shape):
        return None
    order = tuple(map(list(before).index, after))
    return Rearrangement(lambda array: array.reshape(tuple(before.values())).transpose(order).reshape(shape))


def _lengths(axes: tuple[str, ...], shape: Shape) -> dict[str, int]:
    """The length of each named axis, without those of length 1, which one framework may have and another lack."""
    lengths: dict[str, int] = {}
    for axis, length in zip(axes, shape):
        lengths[axis] = lengths.get(axis, 1) * length
    return {axis: length for axis, length in lengths.items() if length != 1}


def _from_mapping(what: str, given: Any, shape: Shape) -> Rearrangement:
    if callable(given):
        places = np.arange(math.prod(shape)).reshape(shape)
        moved = np.asarray(given(places))
        if not np.array_equal(np.sort(moved, axis=None), np.arange(places.size)):
            raise InvalidValueError(
                f"the function for {what} must only move the values about, as reshape and transpose do"
            )
        return Rearrangement(lambda array: array.reshape(-1)[moved.astype(np.intp, copy=False)])
    if not isinstance(given, list | tuple) or not all(type(axis) is int for axis in given):
        raise InvalidTypeError(f"mapping must give {what} an order of axes or a function, got {given!r}")
    if sorted(given) != list(range(len(shape))):
        raise InvalidValueError(f"the axes for {what} must list each of its {len(shape)} axes once, got {given}")
    return _transpose(tuple(given))


def _check_same_arithmetic(what: str, record: WeightRecord, change: Rearrangement, recipe: Recipe | None) -> None:
    shape, slots = record.state.shape, record.state.slots.values()
    fits = all(slot.ndim == len(shape) if change.axes else slot.shape == shape for slot in slots)
    trained = recipe if not record.origin.frozen else None
    if not fits or (trained and trained.rule.uses_shape and not (change.axes and trained.rule.follows_axis_order)):
        raise UnsupportedError(
            f"{what} must be rearranged, and {recipe.rule.__name__ if recipe else 'its rule'} works along its axes "
            "in a way that cannot follow; the run would not be the same"
        )
    if trained and trained.choice.lazy and not (change.axes and change.axes[0] == 0):
        raise UnsupportedError(
            f"{what} is lazy, and in this layout it has other rows, so the run would not be the same; "
            "pass lazy= to uo.load, with only the embedding tables"
        )
