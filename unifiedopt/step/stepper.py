"""One call of `apply_gradients`, from flat weights and gradients to updated weights."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step import restore
from unifiedopt.step.clock import Clock
from unifiedopt.step.recipes import Recipes
from unifiedopt.step.state import Saved, State
from unifiedopt.weights.tree import Tree

if TYPE_CHECKING:
    from unifiedopt.step.accumulation import Accumulator
    from unifiedopt.step.plan import Plan

PLANS_KEPT = 8


class Stepper:
    """Holds all that changes during training: the state, the clock, and the plans made so far."""

    def __init__(self, recipes: Recipes) -> None:
        self.recipes = recipes
        self.state = State()
        self.clock = Clock()
        self.averages_are_in = False
        self._turn = threading.RLock()  # a plan has one set of address tables, so threads take turns
        self.forget_plans()

    def forget_plans(self) -> None:
        """Call this after changing the state or the clock from outside."""
        self.plan: Plan | None = None
        self._others: list[Plan] = []
        self._accumulator: Accumulator | None = None
        settings = self.recipes.optimizer
        self._window: int = settings.accumulate_steps
        self._skips: bool = settings.skip_nonfinite
        self.measures = self._skips or settings.track_global_norm or settings.global_clip_norm is not None

    def install(self, tree: Tree | None, saved: Mapping[str, Saved], progress: restore.Progress) -> None:
        """Replace all state by `saved`, which is keyed by the names of `tree`, or refuse and change nothing.

        A weight that `saved` leaves out starts afresh. With no tree, the state waits for its weights.
        """
        restore.prepare(self, tree, saved, progress)()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"plan": None, "_others": [], "_accumulator": None, "_turn": None}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved, _turn=threading.RLock())

    def settings_changed(self, option: str) -> None:
        if option == "accumulate_steps" and self.recipes.optimizer.accumulate_steps != self._window:
            if int(self.clock.pending):
                raise UnsupportedError("accumulate_steps can change only right after an update")
            self.forget_plans()
        if not (option == "learning_rate" and self.recipes.follow_constant_rate()):
            still_good = self.recipes.refresh()
            if not still_good or self.plan is None:
                self.forget_plans()
        self.clock.settings_changed(option, self.recipes)

    def apply(self, tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
        """Returns the new weights where arrays are immutable and an update was made, and None otherwise."""
        if self.averages_are_in:
            raise UnsupportedError("the weights hold their averages here; apply gradients outside opt.averaged(...)")
        return tree.backend().run_step(self, tree, gradients)

    def step(self, tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
        with self._turn:
            if self._window == 1:
                return self.update(tree, gradients, True)
            if self._accumulator is None:
                from unifiedopt.step.accumulation import Accumulator  # it is an optimizer, so it needs this module

                self._accumulator = Accumulator(self, self._window)
            return self._accumulator.step(tree, gradients)

    def update(self, tree: Tree, gradients: list[Any], gate: Tensor) -> list[Tensor] | None:
        clock, state, plan = self.clock, self.state, self.plan
        if plan is None or clock.traced or not plan.matches(tree, gradients):
            plan = self._plan_for(tree, gradients)
        in_place = plan.backend.in_place
        continued = None if in_place or clock.traced else state.lineage.check(tree)
        weights = tree.leaves if in_place else list(tree.leaves)
        gradients = plan.prepare(weights, gradients)
        plan.read_rates(clock)
        if plan is not self.plan:
            self._switch_to(plan, tree, gradients)

        xp = clock.xp
        norm: Tensor = None
        if clock.traced:
            gate = clock.skip_unless(plan.in_range(clock), gate)
        if self.measures:
            norm = plan.measure(weights, gradients)
            clock.note_norm(norm, gate)
        if self._skips:
            gate = clock.skip_unless(xp.isfinite(norm if clock.traced else float(norm)), gate)
        if gate is False:
            return None
        plan.run(weights, gradients, norm, gate, clock)
        clock.step = clock.step + 1 if gate is True else xp.where(gate, clock.step + 1, clock.step)
        if in_place:
            return None
        if not clock.traced:
            state.lineage.note(tree, weights, continued)
        return weights

    def _plan_for(self, tree: Tree, gradients: list[Any]) -> "Plan":
        from unifiedopt.step.plan import Plan  # the engines are slow to import, and most commands make no step

        if not self.clock.traced:
            for plan in self._others:
                if plan.matches(tree, gradients) and plan.can_resume():
                    return plan
        return Plan(tree, gradients, self.recipes, self.state, self.clock)

    def _switch_to(self, plan: "Plan", tree: Tree, gradients: list[Any]) -> None:
        if not plan.committed:
            self.recipes.warn_of_unused_patterns([entry.name for entry in self.state.find(tree)])
        if self.plan and not self.clock.traced:
            self.plan.suspend()
            self._others = [self.plan, *(other for other in self._others if other is not plan)][:PLANS_KEPT]
        self.plan = None
        if not plan.committed:
            plan.commit(tree.leaves, gradients, self.state, self.clock)
        self.plan = plan
        self.state.recent = tree.leaves if plan.backend.in_place else ()
