"""The value and state of a weight that is split from a saved array, or merged from several."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.checkpoint.rearranging import check_not_lazy, decoded
from unifiedopt.checkpoint.sides import Gather, Shape, Term, is_sum
from unifiedopt.checkpoint.snapshot import WeightRecord
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.program import stages
from unifiedopt.program.slots import AVERAGE, MASTER, STAGE_SLOTS, Slot
from unifiedopt.program.task import Task
from unifiedopt.program.tracing import WHOLE_SUMS, trace
from unifiedopt.step.recipes import Recipe, Recipes


def value_of(name: str, gather: Gather, shape: Shape, records: Mapping[str, WeightRecord]) -> Array | None:
    if (new := gather.terms[0].places.shape) != shape:
        old = " and ".join(str(records[term.saved_name].state.shape) for term in gather.terms)
        raise InvalidValueError(f"weight {name!r} has shape {shape}, but the checkpoint has {old}, which gives {new}")
    values = [(term, value) for term in gather.terms if (value := records[term.saved_name].value) is not None]
    if len({value.dtype for _, value in values}) > 1:
        raise InvalidTypeError(f"the saved arrays for weight {name!r} have different dtypes")
    return _summed(values) if values else None


def regrouped(
    name: str, gather: Gather, shape: Shape, records: Mapping[str, WeightRecord], recipes: Recipes
) -> tuple[WeightRecord, list[str]]:
    """The record, and the ways in which its training differs from what it would have been."""
    sources = [(term, decoded(records[term.saved_name])) for term in gather.terms]
    sources.sort(key=lambda source: (source[1].origin.frozen, -source[1].state.count))  # the first one's state counts
    trained = [(record, recipes.of(record.origin.name or term.saved_name)) for term, record in sources]
    first, recipe = trained[0]
    if not first.origin.frozen:
        check_not_lazy(f"weight {name!r}", recipe)
    in_floats = recipe and dataclasses.replace(recipe, values=recipe.values | {"state_bits": 32})
    declared = in_floats.slots(shape, "float32") if in_floats else {}
    own = {slot: array.shape == r.state.shape for _, r in sources for slot, array in r.state.slots.items()}
    of_rule = own.keys() - STAGE_SLOTS
    starts_anew = not all(own.values()) or any(declared.get(slot, Slot()).shape for slot in of_rule)
    starts_anew |= bool(recipe and recipe.rule.uses_shape and of_rule and of_rule != declared.keys() - STAGE_SLOTS)
    slots = {
        slot: _slot(slot, declared.get(slot, Slot()), sources) for slot in own if not (starts_anew and slot in of_rule)
    }
    kind = next(filter(None, (record.state.accumulated_kind for _, record in sources)), None)
    state = dataclasses.replace(first.state, shape=shape, slots=slots, accumulated_kind=kind, framework=None)
    if starts_anew:
        state.count, state.running = 0, {}
    notes = [gather.note] if gather.note else []
    if recipe and not first.origin.frozen:
        is_reshaped = len(sources) == 1 and gather.terms[0].places.size == np.prod(first.state.shape)
        notes += _changes(recipe, is_reshaped, starts_anew)
        if not is_sum(gather.terms) and len({(r.origin.frozen, r.state.count, id(one)) for r, one in trained}) > 1:
            notes.append("are merged from arrays that had different settings or counts, and go on as one of them did")
    matrix = first.origin.matrix  # a model that receives the weight knows its axes better
    matrix = matrix and matrix._replace(axes=matrix.axes and "o".ljust(len(shape), "i") * (len(shape) > 1))
    origin = first.origin._replace(axis_order=None, layout=None, matrix=matrix)
    return WeightRecord(value_of(name, gather, shape, records), state, origin), notes


def _changes(recipe: Recipe, is_reshaped: bool, starts_anew: bool) -> Iterator[str]:
    rule = recipe.rule.__name__
    if recipe.rule.uses_shape:
        yield (
            f"are split, merged or reshaped, and {rule} works along their axes"
            + "; its state starts anew" * starts_anew
        )
    elif not is_reshaped and _takes_norms(recipe):
        yield f"are split or merged, and with these settings {rule} takes the norm of each weight"


def _takes_norms(recipe: Recipe) -> bool:
    structure = tuple((name, False if name == "track_norms" else value) for name, value in recipe.structure)
    task = Task(stages.update, recipe.rule, structure, "float32", "float32", None, "dense", False, False)
    return not trace(task).operations.isdisjoint(WHOLE_SUMS)


def _slot(name: str, declared: Slot, sources: list[tuple[Term, WeightRecord]]) -> Array:
    """A slot that follows the weight is added up as the weight is. One that follows the gradient is not: two biases
    that are added have the same gradient."""
    dtype = next(record.state.slots[name].dtype for _, record in sources if name in record.state.slots)
    is_remainder = dtype == np.int16  # what a master has beyond the half-precision weight, which rounding a sum changes
    if is_remainder and is_sum([term for term, _ in sources]):
        return np.zeros(sources[0][0].places.shape, dtype)
    if name in (MASTER, AVERAGE) or declared.initial is None:
        arrays = ((term, one.state.slots.get(name, None if is_remainder else one.value)) for term, one in sources)
        return _summed((term, array.astype(dtype)) for term, array in arrays if array is not None)
    found = np.full(sources[0][0].places.shape, declared.initial, dtype)
    for term, record in reversed(sources):
        if name in record.state.slots:
            found = np.where(term.places >= 0, record.state.slots[name].reshape(-1)[term.places], found)
    return found


def _summed(arrays: Iterable[tuple[Term, Array]]) -> Array:
    total: Any = None
    for term, array in arrays:
        total = np.zeros(term.places.shape, array.dtype) if total is None else total
        if term.gives_value:
            total = np.where(term.places >= 0, total + array.reshape(-1)[term.places], total)
    return np.asarray(total)
