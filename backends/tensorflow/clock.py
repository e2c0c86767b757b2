"""Counters in variables, so that a step inside `tf.function` advances without being traced again."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Mixed, Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step.clock import COUNTERS, Clock, TracedClock
from unifiedopt.step.recipes import Rate, Recipe, Recipes
from unifiedopt.step.state import Entry

from .distributed import plain_variable


def counter(value: float) -> Tensor:
    with tf.init_scope():
        return plain_variable(float(value), tf.float64)


def _held_in_variable(name: str) -> Any:
    return property(
        lambda self: self.variables[name].read_value(),
        lambda self, value: self.variables[name].assign(tf.cast(value, tf.float64), read_value=False),
    )


class VariableClock(TracedClock):
    step, pending, skipped, global_norm = map(_held_in_variable, (*COUNTERS, "global_norm"))

    def __init__(self, backend: Backend, host: Clock, recipes: Recipes) -> None:
        super().__init__(backend, Mixed(backend.math, lambda value: tf.constant(value, tf.float64)))
        with tf.init_scope():
            norm = math.nan if host.global_norm is None else float(host.global_norm)
        self.variables = {name: counter(getattr(host, name)) for name in COUNTERS}
        self.variables["global_norm"] = counter(norm)
        self._traced_settings = _fixed_by_a_trace(recipes)
        self._rates: dict[int, tuple[Rate, Tensor]] = {}
        """For each group: what its rate was when traced, and a variable that overrides that unless it is NaN."""

    def rate(self, recipe: Recipe) -> Tensor:
        rate, group = recipe.rate, recipe.choice.group
        if group not in self._rates:
            rate.at(self.xp, self.step)  # refuses a Python function before anything is remembered
            self._rates[group] = Rate(**vars(rate)), counter(math.nan)
        traced, by_hand = self._rates[group]
        return self.xp.where(tf.math.is_nan(by_hand), traced.at(self.xp, self.step), by_hand.read_value())

    def report(self, counter: str, kind: type) -> Any:
        if not tf.executing_eagerly():
            return tf.cast(getattr(self, counter), tf.int64 if kind is int else tf.float64)
        unmeasured = counter == "global_norm" and math.isnan(self.global_norm) and not self.step + self.skipped
        return None if unmeasured else super().report(counter, kind)

    def enrol(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if isinstance(entry.count, int):
                entry.count = counter(entry.count)

    def settings_changed(self, option: str, recipes: Recipes) -> None:
        rates = [(rate, *self._rates[group]) for group, rate in enumerate(recipes.rates) if group in self._rates]
        fits = all(vars(rate) == vars(traced) or type(rate.source) is float for rate, traced, _ in rates)
        if not fits or _fixed_by_a_trace(recipes) != self._traced_settings:
            raise UnsupportedError(
                f"this change of {option} cannot reach the steps that tf.function has traced; "
                "after tracing, only a learning_rate that is a number can be set"
            )
        for rate, traced, by_hand in rates:
            by_hand.assign(math.nan if vars(rate) == vars(traced) else rate.at(self.xp, 0))


def _fixed_by_a_trace(recipes: Recipes) -> Any:
    rates = {"learning_rate", "learning_rate_multiplier"}
    optimizer = recipes.optimizer
    groups = [group.arguments() for group in optimizer.groups]
    settings = [optimizer.settings() | {"groups": None}, *groups]
    return [
        {name: repr(value) if name == "optimizer" else value for name, value in values.items() if name not in rates}
        for values in settings
    ]
