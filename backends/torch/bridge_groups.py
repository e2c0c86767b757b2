"""`param_groups` as torch's schedulers read and write them, kept in step with the optimizer behind the bridge."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch

from unifiedopt.adapters.math import HOST
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnifiedOptError, UnsupportedError
from unifiedopt.interop.link import Link, Section
from unifiedopt.patterns import Names
from unifiedopt.rates import Override, TensorRate, check_rate_value
from unifiedopt.step.recipes import NO_ORIGIN

from . import streams
from .bridge_numbers import Numbers
from .logged_rate import ScheduledGroup
from .spelling import REFUSED, Base, DropIn, ParamGroup, plain

COUNTERS = "saved_counters"
"""The key under which a param group carries the optimizer's counters into a checkpoint. Distributed checkpoints
keep only the keys of live groups and weights, so it cannot be anywhere else. They take a tuple whole, so in a state
dict a fourth item holds whatever else comes and goes."""
REFERENCE = "schedule_lr"
"""Under one of our schedules, the rate is the schedule's value times `group["lr"] / group[REFERENCE]`."""


def _rate(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise InvalidValueError(f"Tensor lr must be 1-element, got shape {tuple(value.shape)}")
        value = value.item()
    elif callable(value):
        raise InvalidTypeError("a param group's lr must be a number; give a schedule to the optimizer or to a uo.Group")
    return check_rate_value("a param group's lr", value)


class Seen:
    """One param group as it was last read."""

    __slots__ = ("base", "group", "keys", "lr", "name", "rate", "read", "size", "values", "weights")

    def __init__(self, group: ParamGroup, base: Base, name: str) -> None:
        self.group, self.base, self.name, self.size = group, base, name, len(group)
        self.keys = [key for key in group if key in base.arguments or key in (*REFUSED, *base.native.only)]
        self.read: Callable[[ParamGroup], Any] = operator.itemgetter(*self.keys, self.keys[0])  # always a tuple
        # Tensors are changed in place, so their values are kept. They compare equal to those.
        self.values = tuple(list(plain(v)) if type(v) is list else plain(v) for v in self.read(group))
        self.weights = list(group["params"])
        self.lr: Any = None
        self.rate = 0.0

    def changed_numbers(self, values: tuple[Any, ...]) -> dict[str, float] | None:
        """The options in which the result of `read` differs from the last. None unless all are plain numbers."""
        options: dict[str, float] = {}
        for key, old, new in zip(self.keys, self.values, values):
            if new is old:
                continue
            names = self.base.arguments[key].options if key in self.base.arguments else ()
            numbers = new if type(new) is tuple and len(names) > 1 else (new,)
            if len(numbers) == len(names) and all(isinstance(number, float) for number in numbers):
                options.update(zip(names, numbers))
            else:
                return None
        return options


class ParamGroups:
    is_watched = False
    """A CUDA graph has captured a step, so what is written to a group is passed on at once."""
    _is_busy = False
    _numbers: Sequence[Numbers] = ()

    def __init__(self, link: Link, drop_in: DropIn | None) -> None:
        self.link, self.drop_in = link, drop_in
        self.tree: Any = None
        self.state: Any = None
        self._groups: list[ParamGroup] = []
        self._bases: dict[int, Base] = {}
        self._seen: list[Seen] = []
        self._scheduled: list[Seen] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tree": None, "_seen": [], "_scheduled": [], "_numbers": [], "is_watched": False}

    def base(self, place: int) -> Base:
        if place not in self._bases:
            self._bases[place] = self._new_base(place)
        return self._bases[place]

    def _new_base(self, place: int) -> Base:
        rule, values = self.link.group(place).resolve(self.link.optimizer)
        return Base(rule, values, copy.copy(self.link.own_rate(place)), place, self.drop_in)

    def needs_counters(self) -> bool:
        """Whether the optimizer's own counters must be saved. torch's classes have no key for them."""
        recipes = self.link.stepper.recipes
        reads_step = (
            any(callable(rate.source) for rate in recipes.rates) or self.link.optimizer.step_counting == "shared"
        )
        return not self.drop_in or reads_step or recipes.window > 1 or recipes.skips or bool(recipes.averages)

    def are_halted(self) -> bool:
        """Whether every rate is 0."""
        return not (self._seen[0].rate or any(seen.rate for seen in self._seen))

    def strays(self, group: ParamGroup) -> dict[str, str]:
        """The keys that look like options and that no rule of this optimizer reads, each with its error."""
        bases = [self.base(place) for place in range(len(self.link.optimizer.groups) + 1)]
        problems = {key: [base.stray(key, value) for base in bases] for key, value in group.items()}
        return {key: own[-1] for key, own in problems.items() if all(own) and own[-1]}

    def fill(self, group: ParamGroup, place: int, name: str) -> None:
        """Give a new group the keys that it lacks."""
        base = self.base(place).of(group)
        if "lr" not in group:
            share = base.share(name, self.link.stepper.recipes.origins.get(name, NO_ORIGIN).matrix)
            if callable(base.rate.source):
                # A scheduler multiplies this value, so it must not be the 0 that a warm-up starts from.
                rate = self.link.rate_now(place, name) or self.link.rate_now(place, name, ahead=1) or 1.0
                group["lr"] = group.setdefault(REFERENCE, rate) * base.rate.overriding(0) * share
            else:
                rate = base.rate.in_force(HOST, 0) * share
                given = self.drop_in.defaults.get("lr") if self.drop_in else None
                group["lr"] = given if plain(given) == rate else rate  # it may be a tensor that the user changes
        for key, value in base.shown().items():
            group.setdefault(key, value)

    def follow(self, groups: list[ParamGroup]) -> None:
        """Pass on whatever has been written since the last step. This runs in every step."""
        self._groups = groups
        if not (self._has_same_weights(groups) and self._follow_numbers(groups)):
            with self._busy():
                self.read(groups)
        for index, seen in enumerate(self._seen):
            lr = seen.group.get("lr")
            if lr is not seen.lr:
                self._set_rate(index, seen, lr)
        if self.is_watched and self.link.stepper.on_change:
            self.link.stepper.on_change("a param group")

    def watch(self) -> None:
        """Before a capture."""
        if any(REFERENCE in group and isinstance(group.get("lr"), torch.Tensor) for group in self._groups):
            raise UnsupportedError("in a CUDA graph, an lr that scales a schedule must be a number, not a tensor")
        if not self.is_watched:
            self.is_watched = True
            with self._busy():
                self.read(self._groups)
            self.follow(self._groups)

    def write(self, group: ParamGroup, changes: ParamGroup) -> None:
        """Change a watched group. If the graphs cannot follow, nothing changes."""
        if self._is_busy or "params" not in group or changes.keys() <= {COUNTERS}:
            dict.update(group, changes)
            return
        self.follow(self._groups)
        before = dict(group)
        try:
            dict.update(group, changes)
            self.follow(self._groups)
        except UnifiedOptError:
            group.clear()
            dict.update(group, before)
            self.follow(self._groups)
            raise

    def refresh(self) -> None:
        """Before a rate is read. Steps that count on the device have not shown theirs, since that waits."""
        if self.link.stepper.state.traced and not (self._is_busy or streams.is_capturing()):
            if not self.link.is_current:
                self.follow(self._groups)
            self.show_schedules()

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def sync(self) -> None:
        self.follow(self._groups)
        self.state.take_back()

    def show_numbers(self) -> None:
        for numbers in self._numbers if not streams.is_capturing() else ():
            dict.update(numbers.group, numbers.read(self.link))

    def show_schedules(self) -> None:
        """After a step, put each schedule's next rate where loggers look, unless a scheduler owns that place."""
        if self._numbers:
            self.show_numbers()
        for seen in self._scheduled:
            group = seen.group
            if "initial_lr" not in group and type(lr := group.get("lr")) is float and lr:
                rate = self.link.rate_now(seen.base.place, seen.name)
                if rate:
                    seen.lr = lr / group[REFERENCE] * rate
                    dict.update(group, {"lr": seen.lr, REFERENCE: rate})

    def read(self, groups: list[ParamGroup]) -> None:
        """Check all groups and put them in force."""
        link = self.link
        if same_weights := self._has_same_weights(groups):
            located = [(section.names, section.place, s.name) for section, s in zip(link.sections, self._seen)]
        else:
            located = list(map(self._locate, groups))
        if not link.is_current:
            self._follow_settings(groups, located)
        sections, seen = [], []
        for index, (group, (names, place, name)) in enumerate(zip(groups, located)):
            base = self.base(place).of(group)
            self.fill(group, place, name)
            if problem := next(iter(self.strays(group).values()), None):
                raise InvalidTypeError(problem)
            if REFERENCE in group or self.is_watched or Numbers.are_shown(base):
                group = groups[index] = group if isinstance(group, ScheduledGroup) else ScheduledGroup(group)
                group.real_rate, group.owner = functools.partial(self._real_rate, group, place, name), self
            _rate(group["lr"])
            sections.append(Section(names, place, base.changes(group)))
            seen.append(Seen(group, base, name))
        link.lay_over(sections, self)
        link.stepper.checks_replicas = (
            not self.drop_in
        )  # torch lets replicas differ, and ZeRO gives each its own weights
        self._seen, self._scheduled = seen, [item for item in seen if REFERENCE in item.group]
        self._numbers = [n for one in seen if (n := Numbers.of(link, one.group, one.base, one.name))]
        for numbers in self._numbers:
            group, shown = cast(ScheduledGroup, numbers.group), numbers.read(link)
            group.numbers = tuple(shown)
            dict.update(group, shown)
        if not same_weights:
            self._replace_tree([weight for group in groups for weight in group["params"]])

    def _real_rate(self, group: ParamGroup, place: int, name: str) -> float:
        rate: float = group["lr"]
        return rate / group[REFERENCE] * self.link.rate_now(place, name) if REFERENCE in group else rate

    def _has_same_weights(self, groups: list[ParamGroup]) -> bool:
        if len(groups) != len(self._seen) or not self.link.is_current:
            return False
        for group, seen in zip(groups, self._seen):
            weights = group["params"]
            if len(weights) != len(seen.weights) or not all(map(operator.is_, weights, seen.weights)):
                return False
        return True

    def _follow_numbers(self, groups: list[ParamGroup]) -> bool:
        """False if anything else has changed than numbers such as those that OneCycleLR cycles."""
        for index, (group, seen) in enumerate(zip(groups, self._seen)):
            if group is not seen.group or len(group) != seen.size:
                return False
            if (values := seen.read(group)) != seen.values:
                options = seen.changed_numbers(values)
                if options is None or not self.link.stepper.recipes.follow_numbers(index, options):
                    return False
                seen.values = values
        return True

    def _set_rate(self, index: int, seen: Seen, lr: Any) -> None:
        stepper = self.link.stepper
        own = stepper.recipes.rates[index]
        if isinstance(lr, torch.Tensor) and streams.is_on_gpu(lr) and REFERENCE not in seen.group:
            own.override = Override(TensorRate(lr), False)
            if stepper.state.traced or self.is_watched:  # the device reads it
                seen.lr = lr
            else:
                seen.rate = _rate(lr)
            return
        rate = seen.rate = _rate(lr)
        own.override = (
            Override(rate / seen.group[REFERENCE], True) if REFERENCE in seen.group else Override(rate, False)
        )
        seen.lr = None if isinstance(lr, torch.Tensor) else lr  # schedulers change a tensor in place

    def _locate(self, group: ParamGroup) -> tuple[Names, int, str]:
        """The names of a group's weights, the optimizer's group that they are in, and the first name."""
        entries = self.link.enrol(group["params"])
        names = list(map(self.link.name, entries))
        places = set(map(self.link.place, entries)) or {len(self.link.optimizer.groups)}
        if len(places) > 1:
            raise UnsupportedError(
                "the weights of one param group are now in different groups of the optimizer; call as_torch again"
            )
        return Names(names), places.pop(), names[0] if names else ""

    def _follow_settings(self, groups: list[ParamGroup], located: list[tuple[Any, int, str]]) -> None:
        """Pass on options that were set on the optimizer itself, except to groups that have their own value."""
        if self.link.stepper.recipes.was_loaded_from_trainer:
            self._bases.clear()
            for group, (_, place, _) in zip(groups if self._seen else (), located):
                keeps_reference = "initial_lr" in group and callable(self.base(place).rate.source)
                for key in ("lr", *self.base(place).keys, *[REFERENCE] * (not keeps_reference)):
                    group.pop(key, None)
            return
        for place, old in self._bases.items():
            new = self._bases[place] = self._new_base(place)
            own = [group for group, (_, its_place, _) in zip(groups, located) if its_place == place]
            shown = new.shown()
            stale = {key: value for key, value in old.shown().items() if shown.get(key) != value}
            if new.rate.settings != old.rate.settings:
                stale["lr"] = None if callable(old.rate.source) else old.rate.at(HOST, 0)
            for key, value in stale.items():
                following = [g for g in own if plain(g.get(key)) == value or (key == "lr" and REFERENCE in g)]
                for group in following or own:
                    group.pop(key, None)
                    if key == "lr":
                        group.pop(REFERENCE, None)

    def _replace_tree(self, weights: list[Any]) -> None:
        stepper, present = self.link.stepper, set(map(id, weights))
        for weight in self.tree.leaves if self.tree else ():
            if id(weight) not in present:  # taken out of the groups, as when a model grows or is pruned
                stepper.state.entries.pop(id(weight), None)
                stepper.forget_plans()
        self.tree = self.link.tree(weights) if weights else None
