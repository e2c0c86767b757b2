"""From an optimizer's options, groups and patterns to what applies to one named weight."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from unifiedopt.adapters.layout import Layout, Matrix
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError, warn
from unifiedopt.groups import Group, Optimizer, first_match
from unifiedopt.options import is_same, is_traced
from unifiedopt.patterns import Pattern, matches
from unifiedopt.program.slots import RESERVED, Running, Slot, as_stored, rule_slots, stage_slots
from unifiedopt.program.stages import Hyper
from unifiedopt.program.task import Live
from unifiedopt.rates import Rate, depends_on_name
from unifiedopt.schedules import Schedule
from unifiedopt.weights.checks import REAL_DTYPES, WORKING_DTYPES
from unifiedopt.weights.tree import listed

Shape: TypeAlias = tuple[int, ...] | None

PATTERN_OPTIONS = ("include_in_weight_decay", "exclude_from_weight_decay", "exclude_from_layer_adaptation", "lazy")
AVERAGED_BY = {None: "model", "tf1": "updated"}
RATE = "learning_rate"
STEADY_ROUNDING = 1e-13
"""A running number this close to its steady value is taken as that, so it need not be stored."""
RESOLVED_HERE = frozenset({*PATTERN_OPTIONS, "learning_rate", "schedule_origin", "like", "groups", "maximize"})


class Origin(NamedTuple):
    """What a loaded weight was in the run that saved it, so that it is still trained as it was there."""

    name: str | None = None
    """The name that patterns and rates see."""
    axis_order: tuple[int, ...] | None = None
    """Where each of its former axes is now, for a rule that `uses_shape`."""
    frozen: bool = False
    layout: Layout | None = None
    """Kept for the next checkpoint while the weight is not part of a model."""
    multiplier: float = 1.0
    """A trainer's factor on its rate, which the loaded settings hold already."""
    matrix: Matrix | None = None
    """What its model made of it when its state began, loaded or not. Its axes are in their former order too."""


NO_ORIGIN = Origin()


class Choice(NamedTuple):
    """All that a weight's name decides."""

    group: int
    decays: bool
    adapts: bool
    lazy: bool
    rate_name: str | None
    axis_order: tuple[int, ...] | None = None
    route: tuple[tuple[str, Any], ...] = ()
    """What the rule's `route` adds to `h`."""


@dataclasses.dataclass(eq=False)
class Recipe:
    """How some weights are updated. It is changed in place when only numbers change, so plans stay valid."""

    choice: Choice
    rule: type[Optimizer]
    rate: Rate
    values: dict[str, Any]
    structure: tuple[tuple[str, Any], ...]
    """`values`, with `Live` in place of each number that the kernel does not depend on."""
    running: dict[str, Running]
    inputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """While `opt.compile` traces: what stands for some of `values`, and for the rate, under the key `RATE`."""

    def slots(self, shape: Shape, stored_dtype: str) -> dict[str, Slot]:
        """Every slot of a weight of this shape and dtype."""
        dtypes = {"dtype": WORKING_DTYPES[stored_dtype], "stored_dtype": stored_dtype}
        h = Hyper(**_decidable(self.values), shape=shape, **dtypes)
        if stored_dtype in REAL_DTYPES and h.state_bits < 32:
            raise InvalidTypeError("state_bits is for real weights; give the complex ones a group with state_bits=32")
        slots = dict(rule_slots(self.rule, h))
        for name, slot in slots.items():
            initial = slot.initial.tensor if isinstance(slot.initial, _Traced) else slot.initial
            is_pair = stored_dtype in REAL_DTYPES and initial is not None
            slots[name] = dataclasses.replace(slot, initial=initial * (1 + 1j) if is_pair else initial)
        return as_stored(slots, h.state_bits) | stage_slots(h)

    def assumed_running(self, xp: Namespace, t: Tensor) -> dict[str, Tensor]:
        """What stands in before update `t` for the running numbers that a weight does not have."""
        h = SimpleNamespace(**self.values | self.inputs, t=t)
        return {name: one.steady(xp, h) if one.steady else one.initial for name, one in self.running.items()}

    def departures(self, running: Mapping[str, float], t: float, beyond: float = STEADY_ROUNDING) -> dict[str, float]:
        """Those of a weight's running numbers that must be stored, since steady options would not have given them."""
        steady = self.assumed_running(HOST, t) if running else {}
        return {n: x for n, x in running.items() if n in self.kept or abs(x - steady.get(n, x)) > beyond}

    @functools.cached_property
    def kept(self) -> list[str]:
        """The running numbers that do not follow from the count."""
        return [name for name, one in self.running.items() if not one.steady]

    @functools.cached_property
    def all_kept(self) -> frozenset[str] | None:
        """The running numbers, unless one of them follows from the count."""
        return frozenset(self.kept) if len(self.kept) == len(self.running) else None

    @functools.cached_property
    def shared(self) -> list[str]:
        """Each weight has a copy of these, as of its last update. The last one is the step of that update."""
        return [name for name, one in self.running.items() if one.shared]

    def has_settled(self, running: Mapping[str, Any]) -> bool:
        for name, one in self.running.items():
            if type(value := running.get(name)) is not float or not value < one.negligible:
                return False
        return True

    def next_running(self, xp: Namespace, numbers: Sequence[Any]) -> dict[str, Tensor]:
        """After the update that these numbers were for."""
        if not self.running:
            return {}
        values, lr, t, step, _ = numbers
        h = SimpleNamespace(lr=lr, t=t)
        vars(h).update(values)  # faster than passing them by keyword, and this runs in every step
        h.lr = self.rule.rate(xp, h)
        return self.rule.advance(xp, h) | ({self.shared[-1]: step + 1} if self.shared else {})  # type: ignore[no-any-return]


class _Traced(float):
    """Stands for a traced option where a rule asks whether it is 0: it may not be."""

    tensor: Tensor


def _decidable(values: Mapping[str, Any]) -> dict[str, Any]:
    decidable = dict(values)
    for name in filter(lambda name: is_traced(values[name]), values):
        decidable[name] = _Traced(1.0)
        decidable[name].tensor = values[name]
    return decidable


def _by_name(rule: type[Optimizer]) -> list[str]:
    """The options that pick weights by their names."""
    return [*PATTERN_OPTIONS, *(name for name, option in rule.options.items() if option.routes)]


def _check_agreement(resolved: list[tuple[type[Optimizer], dict[str, Any]]]) -> None:
    for rule, values in resolved:
        first = next(own for other, own in resolved if other is rule)
        if name := next((name for name in rule.common_options if not is_same(values[name], first[name])), None):
            raise InvalidValueError(f"all weights share {rule.__name__}'s estimate, so all groups need the same {name}")


def _decisive(rule: type[Optimizer], values: Mapping[str, Any]) -> list[str]:
    static = [name for name, option in rule.options.items() if option.static]
    return static if values.get("always_adapt", True) else [*static, "weight_decay"]


class Recipes:
    overlay: Sequence[Group] = ()
    """Groups that come before the optimizer's own: those of a framework's trainer, through a bridge."""
    trainer: Callable[[], Any] | None = None
    """A weak reference to the bridge whose `sync()` brings `overlay` and the rates' overrides up to date."""
    was_loaded_from_trainer = False
    """The settings come from a checkpoint that holds a trainer's changes, so a live bridge takes them over."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.rates: list[Rate] = []
        """One for each group, then that of the other weights."""
        self.origins: dict[str, Origin] = {}
        self.made: dict[Choice, Recipe] = {}
        """Replaced by a new dict when those that were handed out are no longer good."""
        self._selection: Any = None
        self._checked: list[Pattern] = []
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trainer": None}

    def follow(self, option: str) -> bool:
        """Follow a change of this option. True if every recipe handed out so far is still good."""
        if option == "learning_rate":  # the user's own choice ends a trainer's
            for rate in self.rates:
                rate.override = None
            # A shortcut for schedulers that set a plain rate before every step.
            if not self.groups and not rate.by_name and type(self.optimizer.learning_rate) is float:
                rate.source = self.optimizer.learning_rate
                return True
        return self.refresh()

    def refresh(self) -> bool:
        optimizer = self.optimizer
        self.groups: Sequence[Group] = (*self.overlay, *optimizer.groups)
        self._resolved = [group.resolve(optimizer) for group in self.groups]
        self._resolved.append((type(optimizer), optimizer.settings()))
        _check_agreement(self._resolved[: len(self.overlay)])  # a trainer's groups hold all its weights
        _check_agreement(self._resolved[len(self.overlay) :])
        self.window: int = optimizer.accumulate_steps
        self.skips: bool = optimizer.skip_nonfinite
        self.averages: str | None = (
            None if optimizer.ema_decay is None else optimizer.ema_covers or AVERAGED_BY.get(optimizer.like, "weights")
        )
        """What the moving average covers, if there is one."""
        self.measures = self.skips or optimizer.track_global_norm or optimizer.global_clip_norm is not None
        multipliers = [*(group.learning_rate_multiplier for group in self.groups), 1.0]
        rates = [
            Rate(v["learning_rate"], multiplier, v["schedule_origin"], depends_on_name(v["learning_rate"]))
            for (_, v), multiplier in zip(self._resolved, multipliers)
        ]
        self.calls_functions = any(callable(r.source) and not isinstance(r.source, Schedule) for r in rates)
        selection = (
            [(group.match, group.frozen) for group in self.groups],
            [(rule, [values.get(name) for name in _by_name(rule)]) for rule, values in self._resolved],
            [rate.by_name for rate in rates],
            self.averages,
        )
        # Recipes, trainers and traces hold on to the old objects. The optimizer's own groups are the last.
        kept = self.rates if len(rates) == len(self.rates) else self.rates[-1 - len(optimizer.groups) :]
        for old, new in zip(reversed(kept), reversed(rates)):
            old.source, old.multiplier, old.origin, old.by_name = new.settings
        self.rates = rates[: len(rates) - len(kept)] + kept
        fresh = {choice: self._make(choice) for choice in self.made} if selection == self._selection else None
        if fresh is None or any(fresh[choice].structure != old.structure for choice, old in self.made.items()):
            self._selection, self.made = selection, {}
            return False
        for choice, recipe in self.made.items():
            recipe.values = fresh[choice].values
        return True

    def follow_numbers(self, group: int, options: Mapping[str, float]) -> bool:
        """A shortcut for `refresh`, for schedulers that cycle the momentum or decay of a group of the overlay.

        False, with nothing changed, unless each option that differs is `Live.NONZERO` and stays so.
        """
        if self.groups[group].frozen:
            return True
        rule, settings = self._resolved[group]
        changes = {}
        for name, value in options.items():
            if name not in settings:
                return False
            if value != settings[name]:
                declared = rule.options[name]
                is_live = type(settings[name]) is float and not (declared.static or declared.spans_groups)
                is_live = is_live and name not in rule.common_options
                if not (is_live and value and settings[name]) or name in ("learning_rate", "gradient_scale"):
                    return False
                changes[name] = declared.check(name, value)
        settings.update(changes)
        self.groups[group]._options.update(changes)
        for choice, recipe in self.made.items():
            if choice.group == group:  # a weight that is spared the decay keeps its 0
                recipe.values = recipe.values | {name: value for name, value in changes.items() if recipe.values[name]}
        return True

    def of(self, name: str) -> Recipe | None:
        """None for a frozen weight."""
        origin, name = self.origins.get(name, NO_ORIGIN), self.known_as(name)
        group = first_match(self.groups, name)
        if origin.frozen or (group < len(self.groups) and self.groups[group].frozen):
            return None
        rule, values = self._resolved[group]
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
            axis_order=origin.axis_order if rule.uses_shape else None,
            route=tuple(rule.route(name, origin.matrix, values).items()),
        )
        return self._kept(choice)

    def of_no_group(self) -> Recipe:
        """For the options that span all groups."""
        return self._kept(Choice(len(self.groups), True, True, False, None))

    def _kept(self, choice: Choice) -> Recipe:
        if choice not in self.made:
            self.made[choice] = self._make(choice)
        return self.made[choice]

    def trainer_multiplier(self, name: str) -> float:
        """All that trainers, now and before a save, have multiplied this weight's rate by."""
        known, earlier = self.known_as(name), self.origins.get(name, NO_ORIGIN).multiplier
        laid, own = first_match(self.overlay, known), first_match(self.optimizer.groups, known)
        if laid == len(self.overlay) or not (base := self.rates[len(self.overlay) + own].multiplier):
            return earlier
        return earlier * self.rates[laid].multiplier / base

    def known_as(self, name: str) -> str:
        return self.origins.get(name, NO_ORIGIN).name or name

    def running_names(self, entries: Sequence[Any], steady: bool = True) -> list[str]:
        """Without `steady`, only those that do not follow from the count."""
        recipes = filter(None, (self.of(entry.name) for entry in entries))
        return sorted({name for recipe in recipes for name in (recipe.running if steady else recipe.kept)})

    def rules(self) -> list[type[Optimizer]]:
        return [rule for rule, _ in self._resolved]

    def decisive_options(self) -> set[str]:
        """The options whose number decides the formula, so that they cannot be traced."""
        return {name for rule, values in self._resolved for name in _decisive(rule, values)}

    def slot_names(self) -> list[str]:
        """Every slot that a full-precision weight can get, whatever its group and shape."""
        choices = [Choice(group, True, True, False, None) for group in range(len(self._resolved))]
        recipes = [self._make(choice) for choice in choices]
        shapes = (1,), (2**20, 2**20)
        return sorted({name for recipe in recipes for shape in shapes for name in recipe.slots(shape, "float32")})

    def check_patterns(self, names: Sequence[str]) -> None:
        """Each pattern is checked once, against the first weights that it meets."""
        for where, pattern in self._patterns():
            if pattern in self._checked:
                continue
            known = list(map(self.known_as, names))
            if not any(matches([pattern], name) for name in known):
                problem = f"{where}: {pattern!r} matches no weight; their names are {listed(known)}"
                if all(re.fullmatch(r"[\d/#]+", name) for name in known):
                    raise InvalidValueError(
                        f"{problem}. A list only numbers its weights: pass the model, its named_parameters() or a dict"
                    )
                warn(problem)
            self._checked.append(pattern)

    def _patterns(self) -> Iterator[tuple[str, Pattern]]:
        yield from (("groups", pattern) for group in self.optimizer.groups for pattern in group.match)
        for rule, values in self._resolved:
            for name in _by_name(rule):
                if isinstance(values.get(name), tuple):  # of patterns, or of pairs of a pattern and a value
                    yield from ((name, item[0] if isinstance(item, tuple) else item) for item in values[name])

    def _make(self, choice: Choice) -> Recipe:
        rule, settings = self._resolved[choice.group]
        values = {
            name: value
            for name, value in settings.items()
            if name not in RESOLVED_HERE and not rule.options[name].routes
        }
        if not choice.decays:
            values |= {name: 0.0 for name in values if name.endswith("weight_decay")}
        scale = -values["gradient_scale"] if settings["maximize"] else values["gradient_scale"]
        values["gradient_scale"] = None if is_same(scale, 1) else scale
        if name := next((name for name in _decisive(rule, values) if is_traced(values[name])), None):
            raise UnsupportedError(f"with these options {name} decides the formula, so it cannot be a traced value")
        h = SimpleNamespace(**_decidable(values))
        if values["sparse_update"] == "lazy_with_momentum":
            values["sparse_update"] = "lazy" if h.momentum else "dense"
        values["adapts"] = choice.adapts and (values.get("always_adapt", True) or h.weight_decay > 0)
        if choice.axis_order:
            values["axis_order"] = choice.axis_order
        values |= choice.route
        structure = tuple(
            (name, Live(value != 0) if isinstance(value, float) and not rule.options[name].static else value)
            for name, value in _decidable(values).items()
        )
        running = rule.running(h)
        if shared := [name for name, one in running.items() if one.shared]:
            running = running | {f"{shared[0]}_step": Running(shared=True)}
        if taken := [name for name in (*running, *rule.totals(h)) if name in values or name in RESERVED]:
            raise InvalidValueError(f"{rule.__name__} cannot call a running number or a total {taken[0]!r}")
        structure += tuple((name, Live.NONZERO) for name in (*running, *rule.totals(h)))
        return Recipe(choice, rule, self.rates[choice.group], values, structure, running)


def check_engine(recipes: Recipes) -> None:
    if recipes.optimizer.engine == "reference":
        raise UnsupportedError("engine='reference' runs on NumPy, so it cannot be traced; use engine='auto'")
