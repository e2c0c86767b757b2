"""The variants of a rule, found from its options and conventions, so that a new rule needs no entry here.

They are the plain formula and each convention, both as they come and with their optional parts switched on, and
then as few more as it takes to try every value of every option *where it makes a difference*. Whether it does is
measured, since one option often hides another: `nesterov` does nothing without `momentum`.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

from unifiedopt.conformance import settings
from unifiedopt.conformance.case import GradientSource
from unifiedopt.conformance.observe import Snapshot, errors
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import Choice, Number, flag

SHAPES = (GradientSource().shape, (3, 4), (4, 2, 3), (5,))
PROBE_STEPS = 12
VISIBLE = 1e-3
"""The least error that counts as a difference: ten times the bound of float32."""
SEARCH_LIMIT = 32
UNSPOKEN = ("bias_correction", "dampens_first_step", "relative_decay", "other_ranks")
"""A case does not spell out their defaults, so that its digest stays that of records which lack these options."""
FED_BACK_DECAY = 0.05
"""The share of a strong L2 decay for a rule that is not made for one. Fed back through Muon's orthogonalisation,
all of it would magnify rounding a hundredfold, on any engine."""

Point: TypeAlias = dict[str, Any]
"""A value for each axis: the options that choose among formulas, "decays" and "shape". It may also hold `like`."""


@dataclass(frozen=True)
class Variant:
    name: str
    options: dict[str, Any]
    shape: tuple[int, ...]


def variants(rule: type[Optimizer], most: int | None = None) -> tuple[Variant, ...]:
    """The plain formula comes first. The later ones take many runs to find, so `most` saves time."""
    space = _space_of(rule)
    points = itertools.islice(space.points(), most)
    return tuple(Variant(space.name(point), space.options(point), point["shape"]) for point in points)


def axes(rule: type[Optimizer]) -> dict[str, list[Any]]:
    """The values that are tried for each of the rule's own options that has more than one."""
    found: dict[str, list[Any]] = {}
    numbers, second = settings.telling_numbers(rule), settings.second_values(rule)
    for name, declared in settings.own_options(rule).items():
        if name in rule.common_options:  # the variants of a case are groups of one optimizer
            continue
        check = declared.check
        conventional = [declared.default, *(c[name] for c in rule.conventions.values() if name in c)]
        if name in second:
            found[name] = [declared.default, second[name]]
        elif isinstance(check, Choice) or check is flag:
            found[name] = list(check.words) if isinstance(check, Choice) else [False, True]
        elif declared.static or (isinstance(check, Number) and check.whole):
            if len(set(conventional)) == 1 and name in numbers:
                conventional.append(numbers[name])
            found[name] = list(dict.fromkeys(conventional))
        elif name in numbers and _zero_is_special(rule, name, numbers):
            found[name] = [numbers[name], 0.0]
    return {name: values for name, values in found.items() if len(values) > 1}


def _zero_is_special(rule: type[Optimizer], name: str, numbers: dict[str, float]) -> bool:
    """Whether 0 turns a part of the rule off: it removes a slot, or is a default that no slot starts from."""
    on, off = (
        rule.slots(SimpleNamespace(**rule.resolved(numbers | change), shape=SHAPES[0])) for change in ({}, {name: 0.0})
    )
    return on.keys() != off.keys() or (on == off and rule.options[name].default == 0)


@settings.once_a_rule
def _space_of(rule: type[Optimizer]) -> "_Space":
    return _Space(rule)


class _Space:
    def __init__(self, rule: type[Optimizer]) -> None:
        self.rule, self._option_axes = rule, axes(rule)
        self.axes: dict[str, list[Any]] = self._option_axes | {
            "shape": list(SHAPES if rule.uses_shape else SHAPES[:1]),
            "decays": [True, False],
        }
        self._numbers, self._rate = settings.telling_numbers(rule), settings.telling_rate(rule)
        self._outcomes: dict[str, Snapshot] = {}

    def points(self) -> Iterator[Point]:
        points: list[Point] = []
        for point in self.conventional():
            if all(self.differ(point, other) for other in points):
                points.append(point)
                yield point
        untried = [(axis, value) for axis, values in self.axes.items() for value in values if axis != "decays"]
        for point in points:
            untried = self.still_untried(untried, point)
        while untried:
            if found := self.search(untried):
                yield found
            untried = self.still_untried(untried, found) if found else untried[1:]

    def start(self, like: str | None) -> Point:
        """The point at which every axis has its default under `like`."""
        defaults = self.rule.resolved({"like": like})
        point = {
            axis: defaults[axis] if defaults[axis] in values else values[0]
            for axis, values in self._option_axes.items()
        }
        return point | {"shape": SHAPES[0], "decays": True, "like": like}

    def conventional(self) -> Iterator[Point]:
        """Each convention, then each with its positional options switched on, since native kernels have those too."""
        starts = [self.start(like) for like in (None, *self.rule.conventions)]
        switches = {
            axis: next(filter(None, values))
            for axis, values in self._option_axes.items()
            if not (self.rule.options[axis].kw_only or self.rule.options[axis].default)
        }
        yield from starts
        yield from (start | switches for start in starts)

    def options(self, point: Point) -> dict[str, Any]:
        like = {"like": point["like"]} if point.get("like") else {}
        mode = self.rule.resolved(like)["weight_decay_mode"]
        decay = settings.strong_decay(mode, self._rate) if point["decays"] else 0.0
        if mode == "l2" != self.rule.options["weight_decay_mode"].default:
            decay *= FED_BACK_DECAY
        defaults = self.rule.resolved(like)
        chosen = {
            axis: point[axis] for axis in self._option_axes if axis not in UNSPOKEN or point[axis] != defaults[axis]
        }
        return like | self._numbers | chosen | {"learning_rate": settings.changing(self._rate), "weight_decay": decay}

    def name(self, point: Point) -> str:
        start = self.start(point.get("like")) | {"like": None}
        changed = {axis: point[axis] for axis in ("like", *self.axes) if point.get(axis) != start[axis]}
        return ",".join(f"{axis}={value}".replace(" ", "") for axis, value in changed.items()) or "plain"

    def differ(self, a: Point, b: Point) -> bool:
        return max(errors(self._outcome(a), self._outcome(b)).values()) > VISIBLE

    def tries(self, point: Point, axis: str, value: Any) -> bool:
        others = [other for other in self.axes[axis] if other != value]
        return point[axis] == value and (not others or any(self.differ(point, point | {axis: x}) for x in others))

    def still_untried(self, untried: list[tuple[str, Any]], point: Point) -> list[tuple[str, Any]]:
        return [(axis, value) for axis, value in untried if not self.tries(point, axis, value)]

    def search(self, untried: list[tuple[str, Any]]) -> Point | None:
        """A point that tries the first of `untried`, and holds as many of the others as it can."""
        (wanted, value), plain = untried[0], self.start(None)
        preferred = {
            axis: sorted(values, key=lambda x: ((axis, x) not in untried, x != plain[axis]))
            for axis, values in self.axes.items()
        } | {wanted: [value]}
        ranks = sorted(itertools.product(*(range(len(values)) for values in preferred.values())), key=sum)
        points = ({axis: preferred[axis][i] for axis, i in zip(preferred, rank)} for rank in ranks[:SEARCH_LIMIT])
        return next((point for point in points if self.tries(point, wanted, value)), None)

    def _outcome(self, point: Point) -> Snapshot:
        """A cached run at `point`. It drops `like`, whose effects on decay and sparse gradients other cases try."""
        key = repr([point[axis] for axis in self.axes])
        if key not in self._outcomes:
            options = self.options(point | {"like": None})
            self._outcomes[key] = settings.outcome(self.rule, options, point["shape"], PROBE_STEPS)
        return self._outcomes[key]
