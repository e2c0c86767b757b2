"""State that trainers look for in a param group, such as Prodigy's `d` and schedule-free's `train_mode`."""

import operator
from typing import Any, NamedTuple

from unifiedopt.interop.link import Link
from unifiedopt.interop.takeover import authors
from unifiedopt.step.modes import EVALUATING, FOLLOWING, TRAINING
from unifiedopt.step.recipes import Recipe
from unifiedopt.step.state import Entry

from .spelling import Base, ParamGroup

FOLLOWS = "follows_model"
"""It is out of training mode only because its model is."""
_COUNT = operator.attrgetter("count")


class Numbers(NamedTuple):
    """Those of one param group."""

    group: ParamGroup
    base: Base
    recipe: Recipe
    entries: list[Entry]

    @staticmethod
    def are_shown(base: Base) -> bool:
        return bool(base.rule.evaluation) or base.rule.sums_over_weights()

    @classmethod
    def of(cls, link: Link, group: ParamGroup, base: Base, name: str) -> "Numbers | None":
        if group["params"] and cls.are_shown(base) and (recipe := link.stepper.recipes.of(name)):
            return cls(group, base, recipe, link.enrol(group["params"]))
        return None

    def read(self, link: Link) -> dict[str, Any]:
        """This runs after every step, unless that counts on a device."""
        state, recipe, shown = link.stepper.state, self.recipe, dict[str, Any]()
        if recipe.shared:
            *names, stamp = recipe.shared
            if state.traced:
                newest = link.optimizer.running_numbers()
            else:
                newest = max((e.running for e in state.entries.values()), key=lambda own: own.get(stamp, -1.0))
            shown = {name: float(newest.get(name, recipe.running[name].initial)) for name in names}
            if self.base.native is authors.PRODIGY:
                shown["k"] = int(shown.pop("updates"))
        if link.follower:
            shown |= of_mode(link.follower.modes.mode)
        if self.base.native in authors.SCHEDULE_FREE:
            entries: list[Any] = [state.saved(e) for e in self.entries if e.spec] if state.traced else self.entries
            oldest = max(entries, key=_COUNT, default=Entry(""))
            rate = dict.__getitem__(self.group, "lr")  # a tensor stays one, since reading it may wait
            shown |= authors.progress_of(oldest.running, oldest.count, rate, recipe.values)
        return shown


def of_mode(mode: str) -> dict[str, bool]:
    return {authors.TRAIN_MODE: mode == TRAINING, FOLLOWS: mode == FOLLOWING}


def saved_mode(groups: list[ParamGroup]) -> str:
    group = next((group for group in groups if not group.get(authors.TRAIN_MODE, True)), None)
    return TRAINING if group is None else FOLLOWING if group.get(FOLLOWS) else EVALUATING
