"""Whether a call updates the weights, and the counters after it: in numbers, tensors or symbols alike."""

from unifiedopt.adapters.math import Tensor
from unifiedopt.step.counting import incremented
from unifiedopt.step.recipes import Recipes
from unifiedopt.step.state import Progress, State

_new = tuple.__new__  # three times as fast as a named tuple's constructor


def decide(
    state: State, recipes: Recipes, progress: Progress, adds: bool, is_valid: Tensor, norm: Tensor
) -> tuple[Tensor, Tensor, Progress]:
    """Whether the update applies, whether the call closes its accumulation window, and the next counters.

    A call that `adds` is known to only accumulate. One that is not valid is left out, and its window goes on.
    """
    xp, window, (step, pending, skipped, last_norm) = state.xp, recipes.window, progress
    closes = pending + 1 >= window if state.traced and window > 1 else not adds
    applies = is_due = closes if is_valid is True else xp.logical_and(is_valid, closes)
    if norm is not None:
        last_norm = xp.where(is_due, norm, last_norm)
        if recipes.skips:
            applies = xp.logical_and(is_due, xp.isfinite(norm if state.traced else float(norm)))
    if applies is not is_due or is_valid is not True:
        dropped = xp.where(is_valid, incremented(state, skipped, closes), incremented(state, skipped, True))
        skipped = xp.where(applies, skipped, dropped)
    if window > 1:
        pending = xp.where(is_due, pending * 0, incremented(state, pending, is_valid))
    step = incremented(state, step, applies) if state.traced else step + applies
    return applies, closes, _new(Progress, (step, pending, skipped, last_norm))
