"""Which of an optimizer's numbers a compiled step is passed, and which are built into it."""

from collections.abc import Iterator, Sequence
from typing import Any

from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.program.task import Live
from unifiedopt.schedules import Schedule
from unifiedopt.step.recipes import RATE, Recipe, Recipes


class Inputs:
    """A schedule is built in, and any other rate is passed. An option is built in until it has changed once."""

    def __init__(self, recipes: Recipes, names: Sequence[str], earlier: "Inputs | None") -> None:
        own = [recipes.of(name) for name in names]
        self._recipes = list(dict.fromkeys([*filter(None, own), recipes.of_no_group()]))
        self._all, self._made, self._origins = recipes, recipes.made, recipes.origins
        self._choices = [recipe and recipe.choice for recipe in own]
        self._first: dict[Any, float] = earlier._first if earlier else {}
        self._changed: set[Any] = earlier._changed if earlier else set()
        self.passed: list[tuple[Recipe, str]] = []
        self.key: Any = None
        """Equal for two settings that one program can serve."""
        self.calls_functions = False

    def are_current(self) -> bool:
        return self._made is self._all.made and self._origins is self._all.origins

    def refresh(self) -> None:
        """Follow a change of the settings' numbers."""
        recipes, self.passed, built_in = self._all, [], []
        for recipe in self._recipes:
            rate = recipe.rate
            if isinstance(rate.source, Schedule):
                built_in.append((rate.settings, rate.override))
            else:
                self.passed.append((recipe, RATE))
            for name in _live_options(recipe):
                option, value = (recipe.choice, name), recipe.values[name]
                if option in self._changed or self._first.setdefault(option, value) != value:
                    self._changed.add(option)
                    self.passed.append((recipe, name))
                else:
                    built_in.append(value)
        self.calls_functions = recipes.calls_functions or any(rate.override for rate in recipes.rates)
        formulas = [(recipe.rule, recipe.structure) for recipe in self._recipes]
        passed = [(recipe.choice, name) for recipe, name in self.passed]
        self.key = self._choices, formulas, built_in, passed, recipes.averages

    def values(self, step: Tensor) -> list[float]:
        """`step` is read, which waits for a device, only for a rate that is a Python function."""
        step = int(step) if self.calls_functions else 0
        return [
            float(recipe.rate.in_force(HOST, step, recipe.choice.rate_name)) if name is RATE else recipe.values[name]
            for recipe, name in self.passed
        ]


def _live_options(recipe: Recipe) -> Iterator[str]:
    return (name for name, value in recipe.structure if value is Live.NONZERO and name in recipe.values)
