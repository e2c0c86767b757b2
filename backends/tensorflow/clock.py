"""Counters in variables, so that a step inside `tf.function` advances without being traced again."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Mixed, Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step.clock import COUNTERS, Clock, TracedClock
from unifiedopt.step.recipes import Rate, Recipe, Recipes
from unifiedopt.step.state import Entry

from .distributed import plain_variable


def counter(value: float | list[int]) -> Tensor:
    with tf.init_scope():
        return plain_variable(np.array(value, np.float64))


@dataclass(eq=False)
class Count:
    """One weight's updates. A variable for each weight would slow every call, and double the time to compile."""

    vector: Tensor
    place: int

    def __int__(self) -> int:
        return int(self.vector.numpy()[self.place])


def count_vectors(entries: Sequence[Entry]) -> list[Tensor]:
    return list({id(entry.count.vector): entry.count.vector for entry in entries}.values())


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
        if new := [entry for entry in entries if isinstance(entry.count, int)]:
            vector = counter([entry.count for entry in new])
            for place, entry in enumerate(new):
                entry.count = Count(vector, place)

    def count(self, entries: Sequence[Entry]) -> Tensor:
        vectors = count_vectors(entries)
        starts = dict(zip(map(id, vectors), itertools.accumulate((v.shape[0] for v in vectors), initial=0)))
        counts = tf.concat([vector.read_value() for vector in vectors], 0)
        return tf.gather(counts, [starts[id(entry.count.vector)] + entry.count.place for entry in entries])

    def advance(self, entries: Sequence[Entry], gate: Tensor) -> None:
        for vector in count_vectors(entries):
            moves = np.zeros(vector.shape)
            moves[[entry.count.place for entry in entries if entry.count.vector is vector]] = 1
            vector.assign_add(moves * tf.cast(gate, tf.float64), read_value=False)

    def set_count(self, entry: Entry, count: int) -> None:
        if isinstance(entry.count, int):
            entry.count = count
        else:
            entry.count.vector.assign(tf.tensor_scatter_nd_update(entry.count.vector, [[entry.count.place]], [count]))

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
