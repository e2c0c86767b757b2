"""Moving the counts of eager steps to their device, so that a decision to skip does not wait for it.

They stay there while each call is like the last. Anything else brings them back, so nothing is refused for this.
"""

from typing import Any

from unifiedopt.engines.loops.runner import Kernels
from unifiedopt.errors import UnsupportedError
from unifiedopt.step import replacement
from unifiedopt.step.plan import Plan
from unifiedopt.step.statistics import with_statistics
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

RETURNS_ALLOWED = 3
"""Each return to the host waits, and needs a new plan. After this many the counts stay there."""


def place_counts(stepper: Stepper, tree: Tree, gradients: list[Any]) -> None:
    state, recipes, execution = stepper.state, stepper.recipes, tree.backend().execution
    if stepper.on_change or not (execution.counts_on_device(tree) or (state.traced and execution.numbers)):
        return
    whole = with_statistics(recipes, tree)
    gradients = gradients + [None] * (len(whole.leaves) - len(gradients))
    if state.traced:
        if stepper.plans and stepper.plans[0].matches(whole, gradients):
            return
        stepper.returns += bool(stepper.plans)
        execution.settle(stepper)
    decides = recipes.skips or stepper.scaling
    if not decides or stepper.returns >= RETURNS_ALLOWED or state.counters.pending:
        return
    if execution.counts_on_device(tree) and not _has_moved(stepper, whole, gradients):
        stepper.returns = RETURNS_ALLOWED
        execution.settle(stepper)


def count_on_device(stepper: Stepper, tree: Tree) -> None:
    backend, state = tree.backend(), stepper.state
    if not state.traced:
        with backend.execution.outside_trace(tree):
            replacement.free_discarded(state, stepper.find(tree))
            state.count_in_cells(backend)
        stepper.forget_plans()


def _has_moved(stepper: Stepper, tree: Tree, gradients: list[Any]) -> bool:
    """Only generated kernels are as fast with these counts as with the host's."""
    count_on_device(stepper, tree)
    try:
        plan = Plan(tree, stepper.find(tree), gradients, stepper, stepper.stage)
    except UnsupportedError:
        return False
    return all(isinstance(batch.engine, Kernels) for batch in plan.batches)
