"""A plan's numbers as formulas, for a device to evaluate without the host.

The step's own code for rates, counts and decisions runs once on symbols. All values are float64, and a truth is 1 or 0.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.errors import UnifiedOptError, UnsupportedError
from unifiedopt.program import stages
from unifiedopt.program.nodes import Level, Node
from unifiedopt.program.task import Live, Task, totals_of
from unifiedopt.program.tracer import Tracer
from unifiedopt.program.tracing import trace
from unifiedopt.rates import Rate, TensorRate
from unifiedopt.schedules import Constant, Schedule
from unifiedopt.step.counting import incremented, numbers_of
from unifiedopt.step.decision import decide
from unifiedopt.step.plan import Cohort, Plan
from unifiedopt.step.recipes import Recipe, Recipes
from unifiedopt.step.state import COUNT, Progress, State

NORM, SCALE, OVERFLOW = "norm", "scale", "overflow"
FUNCTIONS = ("sqrt", "abs", "sign", "floor", "maximum", "minimum", "exp", "expm1", "log", "cos")


class Symbols(Tracer):
    """A formula's inputs are a "setting" by its place, a scalar "tensor" by its key, or a "row" of one weight's."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in FUNCTIONS:
            raise AttributeError(f"there is no xp.{name} on the device")
        return functools.partial(self.apply, name)

    def input(self, kind: str, key: Any) -> Any:
        return self.node(kind, (), key, Level.HOST)

    def lifted(self, value: Any) -> Node:
        return value if isinstance(value, Node) else self.input("constant", float(value))

    def ceil(self, x: Any) -> Any:
        return 0.0 - self.apply("floor", 0.0 - x)

    def isfinite(self, x: Any) -> Any:
        return self.apply("abs", x) < math.inf

    def logical_and(self, a: Any, b: Any) -> Any:
        return self.where(a, b, False)


class Curve(NamedTuple):
    """The part of a rate that is built into its formula."""

    source: Any
    """A schedule, or the id of a tensor."""
    origin: int


class OfBatch(NamedTuple):
    """Formulas that are evaluated for each weight of a batch."""

    batch: Cohort
    task: Task
    scalars: list[Node]
    rows: dict[str, Node]
    """The weight's count and running numbers after the step."""


class Formulas:
    def __init__(self, plan: Plan, recipes: Recipes, scaled: bool | None) -> None:
        """`scaled` is `Stepper.scaled`."""
        self.tensors: dict[Any, Tensor] = {}
        """The rates that are tensors, by their keys."""
        self.measuring: list[OfBatch] = []
        """What is needed before the global norm."""
        self.summing: list[OfBatch] = []
        """What is needed before the rules' totals."""
        self.updating: list[OfBatch] = []
        self._xp, self._all, self._made = Symbols(), recipes, recipes.made
        self._names: dict[Recipe, list[str]] = {}
        for batch in plan.batches:
            self._names.setdefault(batch.recipe, []).extend(entry.name for entry in batch.entries)
        for batch in plan.idle:
            self._names.setdefault(batch.recipe, [])
        self._first, self._origins = list(self._names), recipes.origins
        self._recipes = self._first
        self._fixed = [(r.rule, r.structure, _curve(r.rate) if self._names[r] else None) for r in self._first]
        self._spans = recipes.window, recipes.skips, recipes.measures, recipes.averages
        self._seen: Any = None
        self._settings: list[float] | None = None
        try:
            self.progress = self._write(plan, scaled)
            """The counters after the step."""
        except UnifiedOptError:
            raise
        except (AttributeError, TypeError) as error:
            raise UnsupportedError(f"this rate or rule cannot be computed on the device: {error}") from error

    def _write(self, plan: Plan, scaled: bool | None) -> Progress:
        xp, state, recipes = self._xp, State(), self._all
        state.backend, state.traced, state.xp = plan.backend, True, xp
        before = Progress(*(xp.input("tensor", name) for name in Progress._fields))
        is_valid = True if scaled is None else xp.input("tensor", OVERFLOW) == 0
        norm = xp.input("tensor", NORM) if recipes.measures and plan.batches else None
        applies, closes, after = decide(state, recipes, before, False, is_valid, norm)
        flags = {"is_valid": is_valid, "closes": closes, "unscale": 1 / xp.input("tensor", SCALE)}

        settings = (xp.input("setting", place) for place in range(len(self.settings() or ())))
        symbolic = {}
        for recipe, (_, _, curve) in zip(self._first, self._fixed):
            rate, factor = next(settings), next(settings)
            options = {name: next(settings) for name in _live_options(recipe)}
            for option in options.values():
                option.truth = True
            if curve:
                rate = xp.where(xp.isfinite(rate), rate, self._along(recipe.rate, curve, before.step) * factor)
            symbolic[recipe] = dataclasses.replace(recipe, values=recipe.values | options | flags), rate

        def of_batch(batch: Cohort, task: Task, numbers: list[Any], rows: dict[str, Node]) -> OfBatch:
            scalars = trace(task).scalars(xp, *numbers[:4], applies)
            return OfBatch(batch, task, list(map(xp.lifted, scalars)), rows)

        for batch in plan.batches:
            recipe, rate = symbolic[batch.recipe]
            totals = {name: xp.input("tensor", total_key(batch, name)) for name in batch.task.total_names}
            for total in totals.values():
                total.truth = True
            recipe = dataclasses.replace(recipe, values=recipe.values | totals)
            count, running = xp.input("row", COUNT), {name: xp.input("row", name) for name in recipe.running}
            if recipe.values["step_counting"] == "shared":
                numbers = numbers_of(xp, recipe, rate, before.step, count, running)
            else:  # no update is missed, so the long steady formula is of no use. Only a new number is unknown
                first = batch.recipe.assumed_running(HOST, 1.0)
                known = recipe.values | {n: xp.where(xp.isfinite(x), x, first[n]) for n, x in running.items()}
                plain = dataclasses.replace(recipe, values=known, running={})
                numbers = numbers_of(xp, plain, rate, before.step, count, {})
            rows = {
                n: xp.lifted(xp.where(applies, new, running[n])) for n, new in recipe.next_running(xp, numbers).items()
            }
            rows[COUNT] = incremented(state, count, applies)
            self.updating.append(of_batch(batch, batch.task, numbers, rows))
            if norm is not None and trace(task := batch.task._replace(stage=stages.measure)).scalar_nodes:
                self.measuring.append(of_batch(batch, task, numbers, {}))
            if totals:  # the rows are read, and stay as they are
                numbers = [numbers[0] | {"global_norm": norm}, *numbers[1:]]
                self.summing.append(of_batch(batch, totals_of(batch.task), numbers, running | {COUNT: count}))
        for batch in plan.idle:
            self.updating.append(of_batch(batch, batch.task, [symbolic[batch.recipe][0].values, 0, 1, before.step], {}))
        return after

    def _along(self, rate: Rate, curve: Curve, step: Any) -> Any:
        if isinstance(curve.source, Schedule):
            return curve.source.rate(self._xp, step + curve.origin)
        key = f"rate{len(self.tensors)}"
        self.tensors[key] = _source(rate).tensor
        return self._xp.input("tensor", key)

    def settings(self) -> list[float] | None:
        """The present values of the "setting" inputs: the same list until one changes. None if a formula has."""
        recipes = self._all
        if recipes.made is not self._made or recipes.origins is not self._origins:
            if not self._find_recipes():
                return None
            self._made, self._origins, self._seen = recipes.made, recipes.origins, None
        seen = [(recipe.values, recipe.rate.settings, recipe.rate.override) for recipe in self._recipes]
        if seen != self._seen:
            self._seen, self._settings = seen, self._read_settings()
        return self._settings

    def _find_recipes(self) -> bool:
        recipes, found = self._all, []
        for first, names in self._names.items():
            own = set(map(recipes.of, names)) or {recipes.of_no_group()}
            if len(own) > 1 or (recipe := own.pop()) is None:
                return False
            # One that only averages may be a group's, which shares the options that the average reads.
            found.append(recipe if names or recipe.structure == first.structure else first)
        self._recipes = found
        return self._spans == (recipes.window, recipes.skips, recipes.measures, recipes.averages)

    def _read_settings(self) -> list[float] | None:
        settings: list[float] = []
        for recipe, names, (rule, structure, built_in) in zip(self._recipes, self._names.values(), self._fixed):
            rate, override = recipe.rate, recipe.rate.override
            curve = _curve(rate) if names else None
            if (recipe.rule, recipe.structure) != (rule, structure) or curve not in (None, built_in):
                return None
            if curve is None:
                settings += float(rate.in_force(HOST, 0)) if names else 0.0, 1.0
            elif override and not override.scales:
                settings += math.nan, override.multiplier
            else:
                settings += math.nan, rate.multiplier * rate.overriding(0)
            settings += (recipe.values[name] for name in _live_options(recipe))
        return settings


def total_key(batch: Cohort, name: str) -> str:
    return f"total_{batch.task.rule.__name__}_{name}"


def function_rate() -> UnsupportedError:
    return UnsupportedError(
        "a learning_rate that is a Python function cannot follow the step in a CUDA graph; "
        "use a uo.schedules object, or set the rate between replays"
    )


def _live_options(recipe: Recipe) -> list[str]:
    return [name for name, value in recipe.structure if value is Live.NONZERO and name in recipe.values]


def _source(rate: Rate) -> Any:
    return rate.override.value if rate.override and not rate.override.scales else rate.source


def _curve(rate: Rate) -> Curve | None:
    """None for a rate that is a number."""
    source, override = _source(rate), rate.override
    is_function = callable(source) and not isinstance(source, Schedule)
    if is_function or (override and override.scales and callable(override.value)):
        raise function_rate()
    if isinstance(source, TensorRate):
        return Curve(id(source.tensor), 0)
    return Curve(source, rate.origin) if callable(source) and not isinstance(source, Constant) else None
