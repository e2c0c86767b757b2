"""A batch's numbers, read from its weights' counts, and those counts moving on: on the host or under a trace."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.program.nodes import Level, Node
from unifiedopt.program.task import Live
from unifiedopt.program.tracer import Tracer
from unifiedopt.program.tracing import STEP_NUMBERS, _host_function
from unifiedopt.step.recipes import STEADY_ROUNDING, Recipe, Recipes
from unifiedopt.step.state import COUNT, Row, State

if TYPE_CHECKING:  # the engines are slow to import, and adapters need some of this
    from unifiedopt.engines.batch import Numbers
    from unifiedopt.step.plan import Cohort


def incremented(state: State, count: Tensor, condition: Tensor) -> Tensor:
    """One more, if `condition` holds."""
    if not (state.traced and state.backend):
        return count + bool(condition)
    room = count < state.backend.execution.largest_count
    return state.xp.where(state.xp.logical_and(condition, room), count + 1, count)


def read_numbers(
    state: State, batch: Cohort, rate: Tensor, step: Tensor, gradients: list[Any], unscale: float | None
) -> None:
    recipe, first = batch.recipe, batch.entries[0]
    shared = _latest(state, recipe.shared) if recipe.shared else None
    if batch.each is not None:
        made: dict[Any, Numbers] = {}
        batch.each[:] = [
            None
            if gradients[position] is None
            else made.get(key := (entry.count, *entry.running.values()))
            or made.setdefault(key, numbers_of(HOST, recipe, rate, step, entry.count, entry.running, shared))
            for position, entry in zip(batch.positions, batch.entries)
        ]
    elif first.row is None or state.backend is None:
        batch.numbers[:] = numbers_of(HOST, recipe, rate, step, first.count, first.running, shared)
    else:
        places, backend = _places(batch), state.backend
        own = places[0] if len(set(places)) == 1 else np.array(places, np.int32)
        columns = {name: backend.math.take(backend.read(cell), own) for name, cell in first.row.vectors.items()}
        batch.numbers[:] = numbers_of(state.xp, recipe, rate, step, columns.pop(COUNT), columns, shared)
    if unscale is not None:
        for numbers in filter(None, batch.each or [batch.numbers]):
            numbers[0] = numbers[0] | {"unscale": unscale}


def kept_numbers(recipe: Recipe, running: dict[str, float]) -> dict[str, float]:
    """What a trainer's state must hold beside a weight's count, from what is known of its running numbers."""
    return {name: running.get(name, recipe.running[name].initial) for name in recipe.kept}


def _latest(state: State, names: list[str]) -> dict[str, Tensor]:
    """The shared running numbers of the weight that was updated last, since others may have sat steps out."""
    stamp, backend, entries = names[-1], state.backend, state.entries.values()
    vectors = _holding(state, names) if state.traced else []
    if not (vectors and backend):
        newest: dict[str, Tensor] = {}
        for entry in entries:  # the weights of a batch hold one dict between them
            if entry.running is not newest and entry.running.get(stamp, -1.0) > newest.get(stamp, -1.0):
                newest = entry.running
        return {name: newest[name] for name in names if name in newest}
    xp = backend.math
    columns = {name: xp.concatenate([backend.read(own[name]) for own in vectors], 0) for name in names}
    place = xp.argmax(state.xp.where(columns[stamp] >= 0, columns[stamp], -1.0), 0)
    return {name: xp.take(column, place[None])[0] for name, column in columns.items()}  # torch would read a scalar


def _holding(state: State, names: list[str]) -> list[dict[str, Tensor]]:
    rows = (entry.row for entry in state.entries.values() if entry.row and names[-1] in entry.row.vectors)
    return list({id(row.vectors): row.vectors for row in rows}.values())


def spread(state: State, names: list[str]) -> None:
    """Give every weight the latest of these shared running numbers."""
    latest, backend = _latest(state, names), state.backend
    if not (vectors := _holding(state, names)):
        for entry in (entry for entry in state.entries.values() if names[-1] in entry.running):
            entry.running = entry.running | latest
    for own in vectors:
        assert backend
        own |= {n: backend.write(own[n], backend.math.zeros_like(backend.read(own[n])) + x) for n, x in latest.items()}


def tell_earlier_traces(state: State, names: list[str]) -> None:
    """A trace reads only the cells that there were when it was made, so a later one must write to those too."""
    if names and state.backend and state.backend.in_place and len(_holding(state, names)) > 1:
        spread(state, names)


def spread_all(state: State, recipes: Recipes) -> None:
    """Before the counts move into cells, as those of the weights that a trace leaves out stay behind."""
    for names in {tuple(recipe.shared) for recipe in recipes.made.values() if recipe.shared}:
        spread(state, list(names))


def numbers_of(
    xp: Any,
    recipe: Recipe,
    rate: Tensor,
    step: Tensor,
    count: Tensor,
    running: dict[str, Any],
    shared: dict[str, Any] | None = None,
) -> Numbers:
    values = recipe.values | recipe.inputs if recipe.inputs else recipe.values
    t = (step if values["step_counting"] == "shared" else count) + 1.0
    running = running | shared if shared else running
    if recipe.running and ((xp is HOST and running.keys() == recipe.all_kept) or recipe.has_settled(running)):
        values = values | running
    elif recipe.running:
        values = values | recipe.assumed_running(xp, t)
        for name in running.keys() & recipe.running.keys():
            own = running[name]  # NaN if it is not known yet
            if name in recipe.kept:
                holds = own > -math.inf  # XLA would take abs(own) >= 0 to be true
            else:  # it is of no use if the weight has missed an update that t counts
                holds = xp.logical_and(xp.abs(own - values[name]) > STEADY_ROUNDING, count + 1.0 == t)
            values[name] = xp.where(holds, own, values[name])
    return [values, rate, t, step * 1.0, True]


def advance(state: State, batch: Cohort, applied: Tensor) -> None:
    """Count the update that `read_numbers` was for, if it was `applied`."""
    first = batch.entries[0]
    if batch.each is not None:
        for entry, numbers in zip(batch.entries, batch.each):
            if numbers:
                entry.count += 1
                if batch.recipe.running or entry.running:
                    entry.running = batch.recipe.next_running(HOST, numbers)
    elif first.row is not None:
        _advance_rows(state, batch, first.row, applied)
        tell_earlier_traces(state, batch.recipe.shared)
    elif applied:
        count = first.count + 1
        for entry in batch.entries:
            entry.count = count
        if not batch.recipe.has_settled(first.running) if batch.recipe.running else first.running:
            running = batch.recipe.next_running(HOST, batch.numbers)
            for entry in batch.entries:
                entry.running = running


def _advance_rows(state: State, batch: Cohort, first: Row, applied: Tensor) -> None:
    backend, xp, vectors, places = state.backend, state.xp, first.vectors, _places(batch)
    assert backend
    source = np.full(vectors[COUNT].shape[0], -1, np.int32)
    source[places] = range(len(places))
    moves = xp.logical_and(applied, source >= 0)
    for name, value in _traced_running(xp, batch).items():
        if name in vectors:
            value = backend.math.take(value, np.maximum(source, 0)) if len(getattr(value, "shape", ())) else value
            vectors[name] = backend.write(vectors[name], xp.where(moves, value, backend.read(vectors[name])))
    vectors[COUNT] = backend.write(vectors[COUNT], incremented(state, backend.read(vectors[COUNT]), moves))


def _traced_running(xp: Any, batch: Cohort) -> dict[str, Tensor]:
    """`next_running`, by way of symbols: an option may be a tensor here, and the rule may ask whether it is 0."""
    tracer, (values, *others) = Tracer(), batch.numbers
    symbols = dict(values)
    for name, value in batch.task.structure:
        if value is Live.NONZERO and name in values:
            symbols[name] = tracer.node("option", (), name, Level.HOST)
            symbols[name].truth = True
    numbers = (tracer.node("number", (), name, Level.HOST) for name in STEP_NUMBERS)
    new = batch.recipe.next_running(tracer, [symbols, *numbers])
    formulas = {name: node for name, node in new.items() if isinstance(node, Node)}
    return new | dict(zip(formulas, _host_function(list(formulas.values()))(xp, values, *others)))


def _places(batch: Cohort) -> list[int]:
    return [entry.row.place for entry in batch.entries if entry.row]
