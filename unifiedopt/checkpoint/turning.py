"""Rearranging a saved weight, and its state with it, into the layout of the weight that receives it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.adapters.layout import Layout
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


def turned(record: Record, source: Source, item: Item, shape: Shape, framework: str, recipe: Recipe | None) -> Record:
    """`record` as `item`, of `shape` and `framework`, needs it. `recipe` is how it has been trained."""
    what = f"weight {item.name!r}" + (f" (saved as {source.name!r})" if source.name != item.name else "")
    old = record.state.shape
    if source.turn is None:
        turn = _from_layouts(what, record, item, shape, framework)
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


def _from_layouts(what: str, record: Record, item: Item, shape: Shape, framework: str) -> Turn | None:
    saved, wanted, old = record.origin.layout, item.layout, record.state.shape
    if wanted is None or record.state.framework in (None, framework) or len(old) < 2:
        return None
    if saved is None or saved.axes is None or wanted.axes is None or _atoms(saved) != _atoms(wanted):
        why = "it was not saved as part of a model" if saved is None else "their layers' types do not tell"
        raise InvalidValueError(
            f"{what} comes from {record.state.framework}, and may be laid out differently in {framework}, but "
            f"{why}; give its axes, as in uo.load(..., mapping={{{item.name!r}: (saved name, (1, 0))}})"
        )
    if caveat := saved.caveat or wanted.caveat:
        warn(f"{what} {caveat}. Give it in mapping=, with a function that rearranges it or with its plain axes")
    return _between(saved.axes, old, wanted.axes, shape)


def _atoms(layout: Layout) -> list[str]:
    return sorted("*".join(layout.axes or ()).split("*"))


def _between(saved: tuple[str, ...], old: Shape, wanted: tuple[str, ...], new: Shape) -> Turn | None:
    """None where the shapes cannot be those of one array, which the caller reports."""
    if len(saved) != len(old) or len(wanted) != len(new):
        return None
    if sorted(saved) == sorted(wanted):
        return _transpose(tuple(map(saved.index, wanted)))
    # A merged axis is split at the lengths that its parts have on the other side.
    lengths = dict(zip(wanted, new)) | dict(zip(saved, old))
    before, after = "*".join(saved).split("*"), "*".join(wanted).split("*")
    if not all(atom in lengths for atom in before):
        return None
    merged = [tuple(math.prod(lengths[a] for a in axis.split("*")) for axis in axes) for axes in (saved, wanted)]
    if merged[0] != old:
        return None
    split, order = [lengths[atom] for atom in before], tuple(map(before.index, after))
    return Turn(lambda array: array.reshape(split).transpose(order).reshape(merged[1]))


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
