"""`param_groups` as torch's schedulers read and write them, kept in step with the optimizer behind the bridge."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from unifiedopt.adapters.math import HOST
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.interop.link import Link, Section
from unifiedopt.patterns import Names
from unifiedopt.rates import Override, Rate, check_rate_value

ParamGroup = dict[str, Any]

SPELLINGS = (
    ("betas", ("beta_1", "beta_2")),
    ("eps", ("epsilon",)),
    ("eps", ("epsilon_1", "epsilon_2")),
    ("alpha", ("rho", "centered")),
    ("beta2_decay", ("beta_2_decay",)),
    ("d", ("clip_threshold",)),
)
"""torch's key for some of our options, where a rule has them all. Only RMSprop calls rho alpha."""
REFUSED = {
    "dampening": "there is no such option",
    "lr_decay": "use uo.schedules.InverseTime",
    "adjust_lr_fn": "use step_scale",
    "ns_coefficients": "there is no such option",
    "differentiable": "the step is not differentiable",
    "capturable": "the step cannot be captured in a graph",
    "frozen": "give the optimizer a frozen uo.Group, or leave these weights out",
}
WATCHED = frozenset({*REFUSED, "decoupled_weight_decay"})
REFERENCE = "schedule_lr"
"""Under one of our schedules, the rate is the schedule's value times `group["lr"] / group[REFERENCE]`."""


class Base(NamedTuple):
    """What the optimizer's own settings give one of its groups."""

    keys: dict[str, tuple[str, ...]]
    """The options that each key of a param group stands for."""
    values: dict[str, Any]
    rate: Rate
    place: int

    def shown(self) -> ParamGroup:
        """The keys besides "lr" that every param group has."""
        values = {key: tuple(self.values[name] for name in names) for key, names in self.keys.items()}
        return {key: value if len(value) > 1 else value[0] for key, value in values.items()}

    def changes(self, group: ParamGroup) -> dict[str, Any]:
        """The options that `group` sets differently."""
        for key, advice in REFUSED.items():
            if group.get(key):
                raise UnsupportedError(f"a param group has {key}={group[key]!r}; {advice}")
        spellings = {name: key for key, names in self.keys.items() for name in names}
        spellings |= {"learning_rate": "lr", "learning_rate_multiplier": "lr"}
        options: dict[str, Any] = {}
        for key, value in group.items():
            if spellings.get(key, key) != key:
                raise InvalidTypeError(f"in a param group, {key} is written {spellings[key]}")
            names = self.keys.get(key, (key,))
            if names[0] not in self.values:
                continue  # torch lets a group carry any other key
            value = _plain(value)
            if len(names) > 1 and not (isinstance(value, tuple) and len(value) == len(names)):
                raise InvalidValueError(f"{key} must be ({', '.join(names)}), got {value!r}")
            options.update(zip(names, value if len(names) > 1 else [value]))
        if options.get("epsilon_1", 0) is None:
            options["epsilon_1"] = "machine"
        if "decoupled_weight_decay" in group:
            options["weight_decay_mode"] = "decoupled" if group["decoupled_weight_decay"] else "l2"
        return {name: value for name, value in options.items() if value != self.values[name]}


def _base(link: Link, place: int) -> Base:
    group = link.group(place)
    rule, values = group.resolve(link.optimizer)
    names = [name for name, option in rule.options.items() if not option.kw_only or name == "weight_decay"]
    keys: dict[str, tuple[str, ...]] = {name: (name,) for name in names if name != "learning_rate"}
    for key, needed in SPELLINGS:
        if keys.keys() >= set(needed):
            keys[key] = tuple(keys.pop(name)[0] for name in needed if name != "centered")
    return Base(keys, values, copy.copy(link.own_rate(place)), place)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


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

    __slots__ = ("base", "group", "keys", "lr", "name", "read", "size", "values", "weights")

    def __init__(self, group: ParamGroup, base: Base, name: str) -> None:
        self.group, self.base, self.name, self.size = group, base, name, len(group)
        self.keys = [key for key in group if key in base.keys or key in base.values or key in WATCHED]
        self.read: Callable[[ParamGroup], Any] = operator.itemgetter(*self.keys, self.keys[0])  # always a tuple
        # Tensors are changed in place, so their values are kept. They compare equal to those.
        self.values = tuple(list(_plain(v)) if type(v) is list else _plain(v) for v in self.read(group))
        self.weights = list(group["params"])
        self.lr: Any = None

    def changed_numbers(self, values: tuple[Any, ...]) -> dict[str, float] | None:
        """The options in which the result of `read` differs from the last. None unless all are plain numbers."""
        options: dict[str, float] = {}
        for key, old, new in zip(self.keys, self.values, values):
            if new is old:
                continue
            names = self.base.keys.get(key, (key,))
            numbers = new if type(new) is tuple and len(names) > 1 else (new,)
            if len(numbers) == len(names) and all(isinstance(number, float) for number in numbers):
                options.update(zip(names, numbers))
            else:
                return None
        return options


class ParamGroups:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.tree: Any = None
        self.state: Any = None
        self._groups: list[ParamGroup] = []
        self._bases: dict[int, Base] = {}
        self._seen: list[Seen] = []
        self._scheduled: list[Seen] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tree": None, "_seen": [], "_scheduled": []}

    def base(self, place: int) -> Base:
        if place not in self._bases:
            self._bases[place] = _base(self.link, place)
        return self._bases[place]

    def fill(self, group: ParamGroup, place: int, name: str) -> None:
        """Give a new group the keys that it lacks."""
        base = self.base(place)
        if "lr" not in group:
            if callable(base.rate.source):
                # A scheduler multiplies this value, so it must not be the 0 that a warm-up starts from.
                rate = self.link.rate_now(place, name) or self.link.rate_now(place, name, ahead=1) or 1.0
                group["lr"] = group.setdefault(REFERENCE, rate) * base.rate.overriding(0)
            else:
                group["lr"] = base.rate.in_force(HOST, 0)
        for key, value in base.shown().items():
            group.setdefault(key, value)

    def follow(self, groups: list[ParamGroup]) -> None:
        """Pass on whatever has been written since the last step. This runs in every step."""
        self._groups = groups
        if not (self._has_same_weights(groups) and self._follow_numbers(groups)):
            self.read(groups)
        for index, seen in enumerate(self._seen):
            lr = seen.group["lr"]
            if lr is not seen.lr:
                self._set_rate(index, seen, lr)

    def sync(self) -> None:
        self.follow(self._groups)
        self.state.take_back()

    def show_schedules(self) -> None:
        """After a step, put each schedule's next rate where loggers look, unless a scheduler owns that place."""
        for seen in self._scheduled:
            group = seen.group
            if "initial_lr" not in group and type(group["lr"]) is float and group["lr"]:
                rate = self.link.rate_now(seen.base.place, seen.name)
                if rate:
                    seen.lr = group["lr"] = group["lr"] / group[REFERENCE] * rate
                    group[REFERENCE] = rate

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
        for group, (names, place, name) in zip(groups, located):
            base = self.base(place)
            self.fill(group, place, name)
            _rate(group["lr"])
            sections.append(Section(names, place, base.changes(group)))
            seen.append(Seen(group, base, name))
        link.lay_over(sections, self)
        self._seen, self._scheduled = seen, [item for item in seen if REFERENCE in item.group]
        if not same_weights:
            self._replace_tree([weight for group in groups for weight in group["params"]])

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
        rate, own = _rate(lr), self.link.stepper.recipes.rates[index]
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
            new = self._bases[place] = _base(self.link, place)
            own = [group for group, (_, its_place, _) in zip(groups, located) if its_place == place]
            shown = new.shown()
            stale = {key: value for key, value in old.shown().items() if shown.get(key) != value}
            if new.rate.settings != old.rate.settings:
                stale["lr"] = None if callable(old.rate.source) else old.rate.at(HOST, 0)
            for key, value in stale.items():
                following = [g for g in own if _plain(g.get(key)) == value or (key == "lr" and REFERENCE in g)]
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
