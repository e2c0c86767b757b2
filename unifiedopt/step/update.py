"""The one step: eager or traced, in place or returning new arrays, called directly or by a trainer.

It reads the numbers, measures and decides, has every runner prepare, and only then writes. Under a trace the
decisions are tensors, which the program selects by. A plan that has `numbers` leaves them to its device.
"""

from typing import Any

import numpy as np

from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.loops.runner import LoopRunner
from unifiedopt.engines.overlap import separated
from unifiedopt.engines.runner import Write, joint_norm
from unifiedopt.program import stages
from unifiedopt.program.slots import ACCUMULATED
from unifiedopt.program.stages import Hyper
from unifiedopt.step.counting import advance, read_numbers
from unifiedopt.step.decision import decide
from unifiedopt.step.plan import SPARSE, Cohort, Plan
from unifiedopt.step.recipes import RATE, Recipes
from unifiedopt.step.state import State

__all__ = ["Hyper", "read_rates", "update"]


def read_rates(plan: Plan, state: State) -> list[Tensor]:
    """The rate of each batch. A user's function may fail, so this comes before any state is made."""
    if plan.stage is stages.accumulate or plan.numbers:
        return [0.0] * len(plan.batches)
    step, rates, recipe, rate = (state.progress if state.traced else state.counters).step, [], None, None
    for batch in plan.batches:
        if batch.recipe is not recipe:
            recipe = batch.recipe
            rate = recipe.inputs.get(RATE)
            if rate is None:
                rate = recipe.rate.in_force(state.xp, step, recipe.choice.rate_name)
        rates.append(rate)
    return rates


def update(
    plan: Plan,
    recipes: Recipes,
    state: State,
    weights: list[Tensor],
    gradients: list[Any],
    rates: list[Tensor],
    unscale: float | None,
) -> None:
    """Where arrays are immutable, `weights` is filled with the new ones. `unscale` is a factor on the gradients."""
    backend, xp, window, adds = plan.backend, state.xp, recipes.window, plan.stage is stages.accumulate
    batches, runners, followers = plan.batches, plan.runners, plan.followers
    if plan.varies:
        batches, runners, followers = (
            _active(batches, gradients),
            _active(runners, gradients),
            _active(followers, gradients),
        )
    is_traced, on_device, norm = state.traced, plan.numbers, None
    if on_device:
        on_device.before_measuring()
    else:
        progress = state.progress if is_traced else state.counters
        for batch, rate in zip(plan.batches, rates):
            read_numbers(state, batch, rate, progress.step, gradients, unscale)
    measures_itself = recipes.measures and runners and runners[0].measures_itself
    if recipes.measures and not (adds or measures_itself):
        norm = joint_norm(backend, [runner.measure(weights, gradients) for runner in runners])

    # Decide.
    writes: list[Write] = []
    applies, in_turn, moved, measured = True, is_traced, [], norm
    if on_device:
        writes.append(on_device.prepare(norm))
    else:
        is_valid = True
        if is_traced:  # XLA cannot raise an error for a row out of range, so there such a call is left out
            for converter in plan.converters.values():
                is_valid = xp.logical_and(is_valid, converter.in_range)
            if norm is not None:
                measured = backend.scalar(norm, backend.describe(progress.global_norm).dtype, progress.global_norm)
        step = progress.step
        applies, closes, progress = decide(state, recipes, progress, adds, is_valid, measured)
        for batch in batches if is_traced and window > 1 else ():
            batch.numbers[0] = batch.numbers[0] | {"is_valid": is_valid, "closes": closes}
        for batch in () if applies is False else batches:
            batch.numbers[4] = counts = applies
            if batch.task.form in ("rows", "masked"):  # a lazy weight counts the updates in which it had rows
                position = batch.positions[0]
                counts = xp.logical_and(applies, plan.converters[position].has_rows(gradients[position]))
            moved.append((batch, counts))
        for batch in plan.idle:
            batch.numbers[:] = batch.recipe.values, 0.0, 1.0, step * 1.0, applies

    # Prepare.
    if applies is False and not adds:
        runners = followers = []
    else:
        if not (is_traced or (len(runners) == 1 and type(runners[0]) is LoopRunner)):  # that one looks for itself
            gradients, in_turn = separated(backend, weights, gradients, list(plan.kinds))
        followers = followers + plan.averaging
        for totals in plan.totals:
            totals.add_to_numbers(weights, gradients, measured)
        for runner in runners:
            writes.append(runner.prepare(weights, gradients, norm, in_turn or bool(plan.overlapping)))

    # Write. Nothing is left to refuse and signals are held back, so only the framework can still fail.
    if runners and runners[0].writes_at_once:
        writes.pop(0)()
    state.is_torn = not is_traced
    for write in writes:
        write()
    for runner in followers:
        runner.prepare(weights, gradients, norm, in_turn)()
    for batch, counts in moved:
        advance(state, batch, counts)
    if window > 1:
        _note_accumulated(plan, state, batches, gradients, adds or is_traced, applies is False)
    if not is_traced:
        state.counters = progress._replace(global_norm=runners[0].norm) if measures_itself else progress
    elif not on_device:
        state.progress = progress
    state.is_torn = state.is_unclaimed = False


def _active(parts: list[Any], gradients: list[Any]) -> list[Any]:
    return [part for part in parts if any(gradients[position] is not None for position in part.positions)]


def _note_accumulated(
    plan: Plan, state: State, batches: list[Cohort], gradients: list[Any], is_open: bool, is_dropped: bool
) -> None:
    backend = plan.backend
    for batch in batches:
        for position, entry in zip(batch.positions, batch.entries):
            if gradients[position] is None:
                continue
            is_sparse = plan.kinds[position] == SPARSE and entry.accumulated_kind != "dense"
            entry.accumulated_kind = None if not is_open else SPARSE if is_sparse else "dense"
            if is_dropped and not is_open:
                if isinstance(cell := entry.slots[ACCUMULATED], np.ndarray):
                    cell.fill(0)
                else:
                    entry.slots[ACCUMULATED] = backend.write(cell, backend.math.zeros_like(backend.read(cell)))
