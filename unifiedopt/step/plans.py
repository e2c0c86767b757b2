"""The plans that an optimizer has made, and one call's way through them."""

from typing import Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.program import stages
from unifiedopt.step import interrupts, replacement
from unifiedopt.step.accumulation import closing_call
from unifiedopt.step.decision import decide
from unifiedopt.step.loan import lend_to_runner
from unifiedopt.step.placement import place_counts
from unifiedopt.step.plan import Plan, identity
from unifiedopt.step.recipes import check_engine
from unifiedopt.step.statistics import with_statistics
from unifiedopt.step.stepper import Stepper
from unifiedopt.step.update import read_rates, update
from unifiedopt.weights.tree import Tree

PLANS_KEPT = 8
PATTERNS_KEPT = 3
"""Once the same weights have had more sets of None gradients than this, one plan serves every set."""


def step(stepper: Stepper, tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
    """`Stepper.step`, once it holds the lock and the signals. All that can refuse comes before `_switch_to`."""
    state, recipes, stage = stepper.state, stepper.recipes, stepper.stage
    if recipes.skips or stepper.scaling or state.traced:
        place_counts(stepper, tree, gradients)
    if stepper.scaling and not state.traced and float(stepper.scaling[1]):
        state.counters = decide(state, recipes, state.counters, False, False, None)[-1]
        return None
    if recipes.window > 1 and (state.traced or state.counters.pending + 1 >= recipes.window):
        tree, gradients = _closing(stepper, tree, gradients)
    elif recipes.window > 1:
        stage = stages.accumulate
    if recipes.averages and stage is not stages.accumulate:
        tree = with_statistics(recipes, tree)
        gradients = gradients + [None] * (len(tree.leaves) - len(gradients))

    latest = stepper.plans[0] if stepper.plans else None
    plan: Any = latest
    if plan is None or plan.stage is not stage or not plan.matches(tree, gradients):
        with tree.backend().execution.outside_trace(tree):
            plan = _plan_for(stepper, tree, gradients, stage)
    in_place = plan.backend.in_place
    if not (in_place or state.traced):
        state.history.check(tree, plan.names, plan.has_slots)
    weights = tree.leaves if in_place else list(tree.leaves)
    converted, rates = plan.convert(weights, gradients), read_rates(plan, state)
    if plan is not latest:
        with plan.backend.execution.outside_trace(tree):
            _switch_to(stepper, plan, tree, gradients)
        plan.backend.execution.planned(tree)
        if state.traced and recipes.window > 1:  # a trace must read the accumulator even if that is new
            converted = plan.convert(weights, gradients)
    if recipes.calls_functions:
        interrupts.hold()  # one of them may have stepped another optimizer, which released the signals
    unscale = 1 / float(stepper.scaling[0]) if stepper.scaling and plan.scaled and not plan.numbers else None
    if plan.runners and plan.runners[0].borrows and not state.end_loan:
        lend_to_runner(stepper, plan)
    update(plan, recipes, state, weights, converted, rates, unscale)
    if stage is not stages.accumulate:
        stepper.plan = plan
    if not (in_place or state.traced):
        state.history.note(plan.names, tree.leaves, weights)
    return None if in_place else weights


def _closing(stepper: Stepper, tree: Tree, gradients: list[Any]) -> tuple[Tree, list[Any]]:
    key = identity(tree)
    entries = next((plan.entries for plan in stepper.plans if plan.identity == key), None) or stepper.find(tree)
    if stepper.state.traced:
        _check_same_weights(stepper, {entry.name for entry, g in zip(entries, gradients) if g is not None})
    return closing_call(stepper.state, tree, entries, gradients)


def _plan_for(stepper: Stepper, tree: Tree, gradients: list[Any], stage: stages.Stage) -> Plan:
    if stepper.state.end_loan:
        stepper.state.end_loan()
    key = identity(tree)
    alike = [plan for plan in stepper.plans if plan.stage is stage and plan.identity == key]
    for plan in alike:
        if plan is not stepper.plans[0] and plan.matches(tree, gradients) and plan.counts_agree():
            return plan  # type: ignore[no-any-return]
    varies = any(plan.varies for plan in alike) or len({tuple(plan.kinds) for plan in alike}) >= PATTERNS_KEPT
    entries = stepper.find(tree)
    replacement.check_claimed(stepper.state, entries)
    if stepper.state.traced:
        check_engine(stepper.recipes)
    has_ties = len(set(entries)) < len(entries)
    plan = Plan(tree, entries, gradients, stepper, stage, varies and not (has_ties or stepper.state.traced))
    stepper.recipes.check_patterns(plan.names)
    return plan


def _switch_to(stepper: Stepper, plan: Plan, tree: Tree, gradients: list[Any]) -> None:
    state, others = stepper.state, [other for other in stepper.plans if other is not plan]
    if len(others) == len(stepper.plans):  # it is new
        stepper.plans, stepper.buckets, stepper.continues_elsewhere = [], None, None
        has_new_cells = plan.commit(tree.leaves, gradients, state)
        has_freed = plan.backend.in_place and replacement.free_discarded(state, plan.entries)
        if has_new_cells or has_freed:
            others = []
        elif plan.varies:
            others = [other for other in others if (other.stage, other.identity) != (plan.stage, plan.identity)]
    stepper.plans = [] if state.traced and not plan.numbers else [plan, *others[: PLANS_KEPT - 1]]


def _check_same_weights(stepper: Stepper, names: set[str]) -> None:
    """Any trace may close the window, and it cannot apply the means of weights that it has not seen."""
    names = set(filter(stepper.recipes.of, names))
    if stepper.traced_names and names != stepper.traced_names:
        raise UnsupportedError("once traced, accumulate_steps needs gradients for the same weights in every call")
    stepper.traced_names |= names
