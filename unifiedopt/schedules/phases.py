"""Schedules that go through several phases or cycles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from unifiedopt.options import NON_NEGATIVE, UP_TO_ONE, Number, one_of
from unifiedopt.schedules import checks
from unifiedopt.schedules.base import Schedule
from unifiedopt.schedules.checks import Boundaries, Count, Flag, Length, NonNegative, Positive
from unifiedopt.schedules.curves import after_ramp, down_to, geometric, half_cosine, ramp, remaining, whole_periods


@dataclass(frozen=True, repr=False)
class ManualSteps(Schedule):
    """`values[0]` at first, and the next value from each boundary on.

    With `switch="after"` the step at a boundary keeps the old value, as in Keras. With `warmup` the rate
    climbs linearly from `values[0]` to `values[1]` until the first boundary.
    """

    boundaries: Boundaries
    values: Annotated[Sequence[float], checks.each(NON_NEGATIVE)]
    warmup: Flag = False
    switch: Annotated[str, one_of("at", "after")] = "at"

    def _conflicts(self) -> Iterator[str]:
        if len(self.values) != len(self.boundaries) + 1:
            yield f"values must have one more entry than boundaries ({len(self.boundaries)}), got {len(self.values)}"
        if self.warmup and not any(self.boundaries[:1]):
            yield f"warmup needs a first boundary of at least 1, got boundaries={list(self.boundaries[:1])}"

    def rate(self, xp: Any, step: Any) -> Any:
        rate = self.values[0] + 0.0 * step
        if self.warmup:
            first = float(self.boundaries[0])
            rate = ramp(xp, xp.minimum(step, first), first, self.values[0], self.values[1])
        at = self.switch == "at"
        for index, boundary in enumerate(self.boundaries, 1):
            rate = xp.where(step >= float(boundary) if at else step > float(boundary), self.values[index], rate)
        return rate


@dataclass(frozen=True, repr=False)
class CosineSteps(Schedule):
    """Half a cosine from each value to the next between neighbouring boundaries; the last value then holds.

    The first curve is measured from step 0, as in Model Garden, so the first boundary is normally 0.
    """

    boundaries: Boundaries
    values: Annotated[Sequence[float], checks.each(NON_NEGATIVE)]

    def _conflicts(self) -> Iterator[str]:
        if not self.values or len(self.values) != len(self.boundaries):
            counts = f"{len(self.boundaries)} and {len(self.values)}"
            yield f"boundaries and values must have the same number of entries, at least 1, got {counts}"

    def rate(self, xp: Any, step: Any) -> Any:
        rate = self.values[-1] + 0.0 * step
        for index in range(len(self.values) - 1, 0, -1):
            start, end = float(self.boundaries[index - 1]), float(self.boundaries[index])
            height = half_cosine(xp, (step - start if index > 1 else step) / (end - start))
            target = self.values[index]
            rate = xp.where(step < end, target + (self.values[index - 1] - target) * height, rate)
        return rate


@dataclass(frozen=True, repr=False)
class CosineRestarts(Schedule):
    """Half cosines down to `final_fraction` of the rate, each starting again from a peak (SGDR).

    Each cycle is `length_multiplier` times as long as the last, and rises `peak_multiplier` times as high.
    """

    learning_rate: NonNegative
    first_cycle_steps: Length
    length_multiplier: Annotated[float, Number("a number from 1 to 1e6", lambda value: 1 <= value <= 1e6)] = 1.0
    peak_multiplier: NonNegative = 1.0
    final_fraction: NonNegative = 0.0

    def rate(self, xp: Any, step: Any) -> Any:
        step, first, growth = xp.maximum(step, 0.0), float(self.first_cycle_steps), self.length_multiplier
        if growth == 1.0:
            cycle = whole_periods(xp, step, first)
            progress = (step - cycle * first) / first
        else:
            nearest = xp.floor(xp.log(1.0 + step * ((growth - 1.0) / first)) / math.log(growth) + 0.5)
            # The slack keeps a restart that falls on a whole step there when float32 rounds its position up.
            slack = xp.minimum(step * 1e-6, 0.25)
            cycle = xp.where(self._start(xp, nearest) > step + slack, nearest - 1.0, nearest)
            progress = (step - self._start(xp, cycle)) / (first * xp.power(growth, cycle))
        height = geometric(xp, self.peak_multiplier, cycle) * half_cosine(xp, progress)
        return self.learning_rate * down_to(self.final_fraction, height)

    def _start(self, xp: Any, cycle: Any) -> Any:
        growth = self.length_multiplier
        # expm1 keeps the digits of a multiplier near 1; a power is the more exact for the others.
        grown = xp.expm1(cycle * math.log(growth)) if growth < 1.5 else xp.power(growth, cycle) - 1.0
        return grown * (self.first_cycle_steps / (growth - 1.0))


@dataclass(frozen=True, repr=False)
class OneCycle(Schedule):
    """Rises from `learning_rate / div_factor` to `learning_rate`, then falls, as torch's OneCycleLR does.

    The last step, `total_steps - 1`, has the starting rate over `final_div_factor`, and that rate then holds.
    With `three_phase` the fall first mirrors the rise.
    """

    learning_rate: NonNegative
    total_steps: Length
    warmup_fraction: Annotated[float, UP_TO_ONE] = 0.3
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4
    shape: Annotated[str, one_of("cosine", "linear")] = "cosine"
    three_phase: Flag = False

    def _conflicts(self) -> Iterator[str]:
        if self.three_phase and self.warmup_fraction > 0.5:
            yield f"with three_phase, warmup_fraction must be at most 0.5, got {self.warmup_fraction}"

    def rate(self, xp: Any, step: Any) -> Any:
        low = self.learning_rate / self.div_factor
        peak = self.warmup_fraction * self.total_steps - 1.0
        knots = [(peak, self.learning_rate), (self.total_steps - 1.0, low / self.final_div_factor)]
        if self.three_phase:
            knots.insert(1, (2.0 * peak, low))
        rate, start, origin = low + 0.0 * step, 0.0, low
        for end, target in knots:
            height = 0.0
            if end > start:
                height = remaining(xp, step, end, end - start)
                if self.shape == "cosine":
                    height = half_cosine(xp, 1.0 - height)
            rate = xp.where(step >= start, target + (origin - target) * height, rate)
            start, origin = end, target
        return rate


@dataclass(frozen=True, repr=False)
class WarmupStableDecay(Schedule):
    """A linear warm-up, a constant rate, then a fall to `final_fraction` of it over the last `decay_steps`.

    The `shape` of the fall is "linear", "cosine" or "sqrt" (1 − √progress).
    """

    learning_rate: NonNegative
    total_steps: Length
    warmup_steps: Count
    decay_steps: Length
    shape: Annotated[str, one_of("linear", "cosine", "sqrt")] = "linear"
    warmup_learning_rate: NonNegative = 0.0
    final_fraction: NonNegative = 0.0

    def _conflicts(self) -> Iterator[str]:
        if self.warmup_steps + self.decay_steps > self.total_steps:
            given = f"{self.warmup_steps} + {self.decay_steps}"
            yield f"warmup_steps + decay_steps must be at most total_steps ({self.total_steps}), got {given}"

    def rate(self, xp: Any, step: Any) -> Any:
        span, end = float(self.decay_steps), float(self.total_steps)
        if self.shape == "linear":
            height = remaining(xp, step, end, span)
        else:
            progress = xp.where(step < end, xp.maximum(step - (end - span), 0.0) / span, 1.0)
            height = half_cosine(xp, progress) if self.shape == "cosine" else 1.0 - xp.sqrt(progress)
        rate = self.learning_rate * down_to(self.final_fraction, height)
        return after_ramp(xp, step, float(self.warmup_steps), self.warmup_learning_rate, self.learning_rate, rate)
