"""What a trainer's schedulers, callbacks and param groups have made of an optimizer's settings."""

import math
from typing import Any, NamedTuple

from unifiedopt.groups import Group, first_match
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.patterns import exactly
from unifiedopt.rates import Rate


class _InForce(NamedTuple):
    values: dict[str, Any]
    multiplier: float
    factor: float


def in_force(optimizer: Optimizer) -> tuple[Optimizer, list[float] | None]:
    """An optimizer whose own settings are those in force, and the factor on each group's rate, if there is a trainer.

    A factor on a schedule stays apart, so that a trainer which sets it again replaces it and does not apply it twice.
    """
    recipes = stepper_of(optimizer).recipes
    if trainer := recipes.trainer and recipes.trainer():
        trainer.sync()
    if not recipes.overlay and not any(rate.override for rate in recipes.rates):
        return optimizer, None
    sets_all = (last := recipes.rates[-1].override) is not None and not last.scales

    def settings(group: Group, rate: Rate) -> _InForce:
        values, override, value = group.resolve(optimizer)[1], rate.override, float(rate.overriding(0))
        if override and not override.scales:
            return _InForce(values | {"learning_rate": value}, override.multiplier, 1.0)
        return _InForce(values, rate.multiplier * (value if sets_all else 1), 1.0 if sets_all else value)

    own = [*optimizer.groups, Group("")]
    laid_over: list[list[tuple[Any, _InForce]]] = [[] for _ in own]
    for group, rate in zip(recipes.overlay, recipes.rates):
        if names := sorted(group.match[0]):  # type: ignore[arg-type]
            laid_over[first_match(optimizer.groups, names[0])].append((exactly(names), settings(group, rate)))
    # The first of the trainer's groups within each of ours takes the place of that.
    defaults = [
        next((one for _, one in parts if one.multiplier == 1 or group is not own[-1]), settings(group, rate))
        for group, parts, rate in zip(own, laid_over, recipes.rates[len(recipes.overlay) :])
    ]
    base = type(optimizer)(**optimizer.given | _changes(defaults[-1].values, optimizer.settings()))

    def regrouped(group: Group, match: Any, wanted: _InForce) -> tuple[Group, float]:
        if group.frozen:
            return group, 1.0
        inherited, multiplier = group.resolve(base)[1], wanted.multiplier
        changes = _changes(wanted.values, inherited)
        rate, followed = wanted.values["learning_rate"], inherited["learning_rate"]
        if followed and not (callable(rate) or callable(followed)):
            # As a multiplier, it still follows a rate that is passed to `uo.load`, or set later.
            changes.pop("learning_rate", None)
            ratio = rate * multiplier / followed
            near = group.learning_rate_multiplier, multiplier, ratio, *(math.nextafter(ratio, x) for x in (0, math.inf))
            multiplier = next((x for x in near if followed * x == rate * multiplier), ratio)
        return group.replace(match=match, learning_rate_multiplier=multiplier, **changes), wanted.factor

    groups = []
    for group, parts, default in zip(own, laid_over, defaults):
        groups += [regrouped(group, match, one) for match, one in parts if one != default and not group.frozen]
        groups += [] if group is own[-1] else [regrouped(group, group.match, default)]
    if groups:
        base.groups = [group for group, _ in groups]
    return base, [*(factor for _, factor in groups), defaults[-1].factor]


def _changes(values: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value != old[name]}
