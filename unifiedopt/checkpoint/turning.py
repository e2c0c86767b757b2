"""Rearranging a saved weight, and its state with it, into the layout of the weight that receives it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.layout import LOOSE
from unifiedopt.checkpoint.contents import Item
from unifiedopt.checkpoint.pairing import Source
from unifiedopt.checkpoint.snapshot import Record
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError, warn
from unifiedopt.step.recipes import Recipe

Shape = tuple[int, ...]


class Turn(NamedTuple):
    apply: Callable[[Array], Array]
    axes: Shape | None = None
    """Set if it is `transpose(axes)` and nothing else."""


def turned(record: Record, source: Source, item: Item, shape: Shape, backend: Backend, recipe: Recipe | None) -> Record:
    """`record` as `item`, which has `shape`, needs it. `recipe` is how it has been trained."""
    what = f"weight {item.name!r}" + (f" (saved as {source.name!r})" if source.name != item.name else "")
    old = record.state.shape
    if source.turn is None:
        turn = _from_layouts(what, record, item, shape, backend)
    else:
        turn = _from_mapping(what, source.turn, old)
    new = old if turn is None else turn.apply(np.broadcast_to(np.int8(0), old)).shape
    if new != shape:
        turning = "" if new == old else f", which is {new} in this layout"
        raise InvalidValueError(f"{what} has shape {shape}, but the checkpoint has {old}{turning}")
    state, origin = dataclasses.replace(record.state, shape=shape, framework=None), record.origin
    if turn is None or turn.axes == tuple(range(len(old))):
        return Record(record.value, state, origin)

    _check_same_arithmetic(what, record, turn, recipe)
    order = None
    if turn.axes:
        order = tuple(turn.axes.index(axis) for axis in origin.axis_order or range(len(old)))
    state.slots = {name: turn.apply(slot) for name, slot in state.slots.items()}
    origin = origin._replace(axis_order=None if order == tuple(range(len(old))) else order, layout=None)
    return Record(None if record.value is None else turn.apply(record.value), state, origin)


def _transpose(axes: Shape) -> Turn:
    return Turn(lambda array: array.transpose(axes), axes)


def _from_layouts(what: str, record: Record, item: Item, shape: Shape, backend: Backend) -> Turn | None:
    saved, wanted, old = record.origin.layout, item.layout, record.state.shape
    source = saved.framework if saved else record.state.framework
    is_foreign = backend.has_layers and source not in (None, backend.name)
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
    if caveat := saved.caveat or wanted.caveat:
        warn(f"{what} {caveat}. Put it in mapping=, with a function that rearranges it or with its plain axes")
    if sorted(set(saved.axes)) == sorted(saved.axes) == sorted(wanted.axes):
        return _transpose(tuple(map(saved.axes.index, wanted.axes)))
    if (saved.axes, old) == (wanted.axes, shape):
        return None
    order = tuple(map(list(before).index, after))
    return Turn(lambda array: array.reshape(tuple(before.values())).transpose(order).reshape(shape))


def _lengths(axes: tuple[str, ...], shape: Shape) -> dict[str, int]:
    """The length of each meaning. One of length 1 may be left out of a layout, so it is left out here."""
    lengths: dict[str, int] = {}
    for axis, length in zip(axes, shape):
        lengths[axis] = lengths.get(axis, 1) * length
    return {axis: length for axis, length in lengths.items() if length != 1}


def _from_mapping(what: str, given: Any, shape: Shape) -> Turn:
    if callable(given):
        places = np.arange(math.prod(shape)).reshape(shape)
        moved = np.asarray(given(places))
        if not np.array_equal(np.sort(moved, axis=None), np.arange(places.size)):
            raise InvalidValueError(
                f"the function for {what} must only move the values about, as reshape and transpose do"
            )
        return Turn(lambda array: array.reshape(-1)[moved.astype(np.intp, copy=False)])
    if not isinstance(given, list | tuple) or not all(type(axis) is int for axis in given):
        raise InvalidTypeError(f"mapping must give {what} an order of axes or a function, got {given!r}")
    if sorted(given) != list(range(len(shape))):
        raise InvalidValueError(f"the axes for {what} must list each of its {len(shape)} axes once, got {given}")
    return _transpose(tuple(given))


def _check_same_arithmetic(what: str, record: Record, turn: Turn, recipe: Recipe | None) -> None:
    shape, slots = record.state.shape, record.state.slots.values()
    fits = all(slot.ndim == len(shape) if turn.axes else slot.shape == shape for slot in slots)
    trained = recipe if not record.origin.frozen else None
    if not fits or (trained and trained.rule.uses_shape and not (turn.axes and trained.rule.follows_axis_order)):
        raise UnsupportedError(
            f"{what} must be rearranged, and {recipe.rule.__name__ if recipe else 'its rule'} works along its axes "
            "in a way that cannot follow; the run would not be the same"
        )
    if trained and trained.choice.lazy and not (turn.axes and turn.axes[0] == 0):
        raise UnsupportedError(
            f"{what} is lazy, and in this layout it has other rows, so the run would not be the same; "
            "pass lazy= to uo.load, with only the embedding tables"
        )
