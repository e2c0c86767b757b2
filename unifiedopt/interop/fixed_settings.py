"""The settings of steps that are traced once and for all: only a rate that is a number can still change."""

import functools
import math
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.rates import Rate
from unifiedopt.step.recipes import Recipes


class FixedSettings:
    """A `Stepper.on_change` that refuses every other change. `whose` names the steps, for the message."""

    def __init__(self, recipes: Recipes, whose: str) -> None:
        self._recipes, self._fixed, self._whose = recipes, _all_but_rates(recipes), whose
        self._rates = [Rate(*rate.settings) for rate in recipes.rates]
        """As they were at the start."""

    def __call__(self, option: str) -> None:
        pairs = zip(self._recipes.rates, self._rates)
        fits = all(rate.settings == first.settings or not callable(rate.source) for rate, first in pairs)
        if not fits or _all_but_rates(self._recipes) != self._fixed:
            raise UnsupportedError(
                f"this change of {option} cannot reach {self._whose}; "
                "now only a learning_rate that is a number can be set"
            )


class TracedSettings(FixedSettings):
    """Also passes a change of a rate on to the traces, through cells."""

    def __init__(self, recipes: Recipes, whose: str, backend: Backend) -> None:
        super().__init__(recipes, whose)
        self._backend, self._cells = backend, [backend.execution.counter([math.nan, 1.0]) for _ in self._rates]
        """For each rate, the number that replaces it or else NaN, and a factor."""
        self("learning_rate")

    def __call__(self, option: str) -> None:
        super().__call__(option)
        for rate, first, cell in zip(self._recipes.rates, self._rates, self._cells):
            factor = rate.override.value if rate.override and not callable(rate.override.value) else 1.0
            by_hand = math.nan if rate.settings == first.settings else rate.at(HOST, 0)
            self._backend.assign(cell, np.array([by_hand, factor], self._backend.describe(cell).dtype))
            rate.in_trace = functools.partial(self._rate, first, cell)

    def _rate(self, first: Rate, cell: Tensor, step: Tensor) -> Tensor:
        xp, (by_hand, factor) = self._backend.execution.xp, self._backend.math.unstack(self._backend.read(cell))
        return xp.where(xp.isfinite(by_hand), by_hand, first.at(xp, step)) * factor


def _all_but_rates(recipes: Recipes) -> Any:
    rates = {"learning_rate", "learning_rate_multiplier"}
    optimizer = recipes.optimizer
    groups = [group.arguments() for group in optimizer.groups]
    settings = [optimizer.settings() | {"groups": None}, *groups]
    return [
        {name: repr(value) if name == "optimizer" else value for name, value in values.items() if name not in rates}
        for values in settings
    ]
