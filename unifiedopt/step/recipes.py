"""From an optimizer's options, groups and patterns to what applies to one named weight."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from unifiedopt.adapters.layout import Layout
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.errors import InvalidTypeError, UnsupportedError, warn
from unifiedopt.groups import Group, first_match
from unifiedopt.patterns import Pattern, matches
from unifiedopt.rates import LearningRate, check_rate_value, depends_on_name
from unifiedopt.schedules import Schedule
from unifiedopt.step.update import Hyper
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import listed

if TYPE_CHECKING:
    from unifiedopt.optimizer import Optimizer

Shape: TypeAlias = tuple[int, ...] | None

PATTERN_OPTIONS = ("include_in_weight_decay", "exclude_from_weight_decay", "exclude_from_layer_adaptation", "lazy")
RESOLVED_HERE = frozenset({*PATTERN_OPTIONS, "learning_rate", "schedule_origin", "like", "groups"})


class Live(enum.Enum):
    """Stands for a number that can change without a new kernel, as long as it stays on its side of zero."""

    ZERO = False
    NONZERO = True


@dataclass(eq=False)
class Rate:
    """The learning rate of one group."""

    source: LearningRate
    multiplier: float
    origin: int
    by_name: bool

    def at(self, xp: Namespace, step: Tensor, name: str | None = None) -> Tensor:
        source: Any = self.source
        if type(source) is float:
            return source * self.multiplier
        step = step + self.origin
        if xp is not HOST:
            if not isinstance(source, Schedule):
                raise UnsupportedError(
                    "a learning_rate that is a Python function cannot follow the step under a trace; "
                    "use a uo.schedules object"
                )
            return source.rate(xp, step * 1.0) * self.multiplier
        if self.by_name and name is None:
            raise InvalidTypeError("this learning rate depends on the weight, so its name is needed too")
        value = source(name, step) if self.by_name else source(step)
        return check_rate_value("the value of learning_rate", value) * self.multiplier


class Origin(NamedTuple):
    """What a loaded weight was in the run that saved it, so that it is still trained as it was there."""

    name: str | None = None
    """The name that patterns and rates see."""
    axis_order: tuple[int, ...] | None = None
    """Where each of its former axes is now, for a rule that `uses_shape`."""
    frozen: bool = False
    layout: Layout | None = None
    """Kept for the next checkpoint while the weight is not part of a model."""


NO_ORIGIN = Origin()


class Choice(NamedTuple):
    """All that a weight's name decides."""

    group: int
    decays: bool
    adapts: bool
    lazy: bool
    rate_name: str | None
    axis_order: tuple[int, ...] | None = None


@dataclass(eq=False)
class Recipe:
    """How some weights are updated. It is changed in place when only numbers change, so plans stay valid."""

    choice: Choice
    rule: type["Optimizer"]
    rate: Rate
    values: dict[str, Any]
    structure: tuple[tuple[str, Any], ...]
    """`values`, with `Live` in place of each number that the kernel does not depend on."""

    def slots(self, shape: Shape, stored_dtype: str) -> dict[str, tuple[float | None, Shape]]:
        """The initial value and the shape of each slot of one weight. None stands for the weight's own."""
        dtype = WORKING_DTYPES[stored_dtype]
        declared = self.rule.slots(Hyper(**self.values, shape=shape, dtype=dtype))
        slots: dict[str, tuple[float | None, Shape]] = {name: (s.initial, s.shape) for name, s in declared.items()}
        if stored_dtype != dtype:
            slots["master"] = 0.0, None  # it does not round to the weight, so the first update resets it
        if self.values["ema_decay"] is not None:
            slots["average"] = None if self.values["ema_init"] == "weights" else 0.0, None
        if self.values["accumulate_steps"] > 1:
            slots["accumulated"] = 0.0, None
        return slots


class Recipes:
    overlay: Sequence[Group] = ()
    """Groups that come before the optimizer's own: those of a framework's trainer, through a bridge."""

    def __init__(self, optimizer: "Optimizer") -> None:
        self.optimizer = optimizer
        self.rates: list[Rate] = []
        """One for each group, then that of the other weights."""
        self.origins: dict[str, Origin] = {}
        self._recipes: dict[Choice, Recipe] = {}
        self._selection: Any = None
        self._warned: list[Pattern] = []
        self.refresh()

    def refresh(self) -> bool:
        """Follow a change of the options. True if every recipe handed out so far is still good."""
        optimizer = self.optimizer
        self._groups: Sequence[Group] = (*self.overlay, *optimizer.groups)
        self._resolved = [group.resolve(optimizer) for group in self._groups]
        self._resolved.append((type(optimizer), optimizer.settings()))
        multipliers = [*(group.learning_rate_multiplier for group in self._groups), 1.0]
        rates = [
            Rate(v["learning_rate"], multiplier, v["schedule_origin"], depends_on_name(v["learning_rate"]))
            for (_, v), multiplier in zip(self._resolved, multipliers)
        ]
        selection = (
            [(group.match, group.frozen) for group in self._groups],
            [(rule, [values.get(name) for name in PATTERN_OPTIONS]) for rule, values in self._resolved],
            [rate.by_name for rate in rates],
        )
        fresh = (
            {choice: self._make(choice, rates) for choice in self._recipes} if selection == self._selection else None
        )
        if fresh is None or any(fresh[choice].structure != old.structure for choice, old in self._recipes.items()):
            self._selection, self.rates, self._recipes = selection, rates, {}
            return False
        for old_rate, rate in zip(self.rates, rates):
            vars(old_rate).update(vars(rate))
        for choice, recipe in self._recipes.items():
            recipe.values = fresh[choice].values
        return True

    def follow_constant_rate(self) -> bool:
        """A shortcut for `refresh`, for schedulers that set a plain rate before every step."""
        rate, value = self.rates[-1], self.optimizer.learning_rate
        if self._groups or rate.by_name or type(value) is not float:
            return False
        rate.source = value
        return True

    def follow_numbers(self, group: int, options: Mapping[str, float]) -> bool:
        """A shortcut for `refresh`, for schedulers that cycle the momentum or decay of a group of the overlay.

        False, with nothing changed, unless each option that differs is `Live.NONZERO` and stays so.
        """
        rule, settings = self._resolved[group]
        changes = {}
        for name, value in options.items():
            if name not in settings:
                return False
            if value != settings[name]:
                declared = rule.options[name]
                is_live = type(settings[name]) is float and not (declared.static or declared.spans_groups)
                if not (is_live and value and settings[name]) or name in ("learning_rate", "gradient_scale"):
                    return False
                changes[name] = declared.check(name, value)
        settings.update(changes)
        self._groups[group]._options.update(changes)
        for choice, recipe in self._recipes.items():
            if choice.group == group:  # a weight that is spared the decay keeps its 0
                recipe.values = recipe.values | {name: value for name, value in changes.items() if recipe.values[name]}
        return True

    def of(self, name: str) -> Recipe | None:
        """None for a frozen weight."""
        origin, name = self.origins.get(name, NO_ORIGIN), self.known_as(name)
        group = first_match(self._groups, name)
        if origin.frozen or (group < len(self._groups) and self._groups[group].frozen):
            return None
        values = self._resolved[group][1]
        include, exclude, lazy = (
            values["include_in_weight_decay"],
            values["exclude_from_weight_decay"],
            values["lazy"],
        )
        choice = Choice(
            group,
            decays=matches(include, name) or (not matches(exclude, name) if exclude else not include),
            adapts=not matches(values.get("exclude_from_layer_adaptation", ()), name),
            lazy=lazy if isinstance(lazy, bool) else matches(lazy, name),
            rate_name=name if self.rates[group].by_name else None,
            axis_order=origin.axis_order if self._resolved[group][0].uses_shape else None,
        )
        if choice not in self._recipes:
            self._recipes[choice] = self._make(choice, self.rates)
        return self._recipes[choice]

    def known_as(self, name: str) -> str:
        return self.origins.get(name, NO_ORIGIN).name or name

    def slot_names(self) -> list[str]:
        """Every slot that a full-precision weight can get, whatever its group and shape."""
        choices = [Choice(group, True, True, False, None) for group in range(len(self._resolved))]
        recipes = [self._make(choice, self.rates) for choice in choices]
        shapes = (1,), (2**20, 2**20)
        return sorted({name for recipe in recipes for shape in shapes for name in recipe.slots(shape, "float32")})

    def warn_of_unused_patterns(self, names: Sequence[str]) -> None:
        names = list(map(self.known_as, names))
        for where, pattern in self._patterns():
            if pattern not in self._warned:
                self._warned.append(pattern)
                if not any(matches([pattern], name) for name in names):
                    warn(f"{where}: {pattern!r} matches no weight; their names are {listed(names)}")

    def _patterns(self) -> Iterator[tuple[str, Pattern]]:
        yield from (("groups", pattern) for group in self.optimizer.groups for pattern in group.match)
        for _, values in self._resolved:
            for name in PATTERN_OPTIONS:
                if isinstance(values.get(name), tuple):
                    yield from ((name, pattern) for pattern in values[name])

    def _make(self, choice: Choice, rates: list[Rate]) -> Recipe:
        rule, settings = self._resolved[choice.group]
        values = {name: value for name, value in settings.items() if name not in RESOLVED_HERE}
        if not choice.decays:
            values |= {name: 0.0 for name in values if name.endswith("weight_decay")}
        if values["gradient_scale"] == 1:
            values["gradient_scale"] = None
        if values["sparse_update"] == "lazy_with_momentum":
            values["sparse_update"] = "lazy" if values["momentum"] else "dense"
        values["adapts"] = choice.adapts and (values.get("always_adapt", True) or values["weight_decay"] > 0)
        if choice.axis_order:
            values["axis_order"] = choice.axis_order
        structure = tuple(
            (name, Live(value != 0) if type(value) is float and not rule.options[name].static else value)
            for name, value in values.items()
        )
        return Recipe(choice, rule, rates[choice.group], values, structure)
