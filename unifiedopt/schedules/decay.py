"""Schedules that are one curve."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from unifiedopt.options import NON_NEGATIVE, Number, one_of, optional
from unifiedopt.schedules import checks, curves
from unifiedopt.schedules.base import Schedule
from unifiedopt.schedules.checks import Count, Flag, Length, NonNegative, Positive


@dataclass(frozen=True, repr=False)
class Constant(Schedule):
    """The same rate at every step."""

    learning_rate: NonNegative

    def rate(self, xp: Any, step: Any) -> Any:
        return self.learning_rate + 0.0 * step


@dataclass(frozen=True, repr=False)
class Exponential(Schedule):
    """Multiplies the rate by `decay_rate` every `decay_steps`, smoothly or as a `staircase`.

    The decay starts after `burnin_steps`. Until then the rate is `burnin_learning_rate` (`burnin="flat"`), or
    climbs from it (`"ramp"`); None stands for `learning_rate`. `min_learning_rate` is a floor throughout.
    """

    learning_rate: NonNegative
    decay_steps: Length
    decay_rate: NonNegative
    staircase: Flag = False
    min_learning_rate: NonNegative = 0.0
    burnin_steps: Count = 0
    burnin_learning_rate: Annotated[float | None, optional(NON_NEGATIVE)] = None
    burnin: Annotated[str, one_of("flat", "ramp")] = "flat"

    def _conflicts(self) -> Iterator[str]:
        if self.burnin_learning_rate is not None and not self.burnin_steps:
            yield f"burnin_learning_rate={self.burnin_learning_rate} needs burnin_steps of at least 1, got 0"

    def rate(self, xp: Any, step: Any) -> Any:
        start, period = float(self.burnin_steps), float(self.decay_steps)
        elapsed = curves.periods(xp, step - start, period, self.staircase)
        rate = self.learning_rate * curves.geometric(xp, self.decay_rate, elapsed)
        if start:
            early = self.learning_rate if self.burnin_learning_rate is None else self.burnin_learning_rate
            if self.burnin == "ramp":
                early = curves.ramp(xp, step, start, early, self.learning_rate)
            rate = xp.where(step < start, early, rate)
        return xp.maximum(rate, self.min_learning_rate) if self.min_learning_rate else rate


@dataclass(frozen=True, repr=False)
class Cosine(Schedule):
    """A linear warm-up, a hold, then half a cosine down to `final_fraction` of the rate at `total_steps`."""

    learning_rate: NonNegative
    total_steps: Length
    warmup_steps: Count = 0
    warmup_learning_rate: NonNegative = 0.0
    hold_steps: Count = 0
    final_fraction: NonNegative = 0.0
    rebound: Flag = False
    """Follow the cosine up again after `total_steps`, as torch and Paddle do."""

    def _conflicts(self) -> Iterator[str]:
        if self.warmup_steps > self.total_steps:
            yield f"warmup_steps must be at most total_steps ({self.total_steps}), got {self.warmup_steps}"

    def rate(self, xp: Any, step: Any) -> Any:
        start, end = float(self.warmup_steps + self.hold_steps), float(self.total_steps)
        if end > start:
            elapsed = xp.maximum(step - start, 0.0) if start else step
            progress = elapsed / (end - start)
            height = curves.half_cosine(xp, progress if self.rebound else xp.minimum(progress, 1.0))
        else:
            height = xp.where(step > end, 0.0, 1.0)
        rate = self.learning_rate * curves.down_to(self.final_fraction, height)
        warmup = float(self.warmup_steps)
        return curves.after_ramp(xp, step, warmup, self.warmup_learning_rate, self.learning_rate, rate)


@dataclass(frozen=True, repr=False)
class Polynomial(Schedule):
    """Reaches `end_learning_rate` at `decay_steps`, or with `cycle` at each next multiple of it."""

    learning_rate: NonNegative
    decay_steps: Length
    end_learning_rate: NonNegative = 0.0
    power: NonNegative = 1.0
    cycle: Flag = False

    def rate(self, xp: Any, step: Any) -> Any:
        end = float(self.decay_steps)
        if self.cycle:
            end = end * xp.maximum(0.0 - curves.whole_periods(xp, 0.0 - step, end), 1.0)
        height = curves.raised(xp, xp.maximum(end - step, 0.0) / end, self.power)
        return self.end_learning_rate + (self.learning_rate - self.end_learning_rate) * height


@dataclass(frozen=True, repr=False)
class Transformer(Schedule):
    """A linear rise for `warmup_steps`, then the inverse square root of the step, all over √hidden_size."""

    learning_rate: NonNegative
    hidden_size: Length
    warmup_steps: Length
    step_scaling_rate: Annotated[float, Number("a number from 1e-12 to 1e12", lambda x: 1e-12 <= x <= 1e12)] = 1.0

    def rate(self, xp: Any, step: Any) -> Any:
        scaled = self.step_scaling_rate * xp.maximum(step, 0.0) + 1.0
        rising = scaled * math.pow(self.step_scaling_rate * self.warmup_steps, -1.5)
        return self.learning_rate / math.sqrt(self.hidden_size) * xp.minimum(rising, 1.0 / xp.sqrt(scaled))


@dataclass(frozen=True, repr=False)
class InverseTime(Schedule):
    """learning_rate / (1 + decay_rate · step / decay_steps); `staircase` rounds the quotient down."""

    learning_rate: NonNegative
    decay_steps: Length
    decay_rate: NonNegative
    staircase: Flag = False

    def rate(self, xp: Any, step: Any) -> Any:
        elapsed = curves.periods(xp, xp.maximum(step, 0.0), float(self.decay_steps), self.staircase)
        return self.learning_rate / (1.0 + self.decay_rate * elapsed)


@dataclass(frozen=True, repr=False)
class Power(Schedule):
    """learning_rate · max(step, 1) ** power, at most `max_learning_rate`.

    With `total_steps`, it also fades linearly to 0 over the last `linear_decay_fraction` of them.
    """

    learning_rate: NonNegative
    power: Annotated[float, checks.finite] = -0.5
    max_learning_rate: Annotated[float | None, optional(NON_NEGATIVE)] = None
    total_steps: Annotated[int | None, optional(checks.length)] = None
    linear_decay_fraction: Positive = 0.1

    def _conflicts(self) -> Iterator[str]:
        if self.total_steps is None and self.linear_decay_fraction != Power.linear_decay_fraction:
            yield f"linear_decay_fraction={self.linear_decay_fraction} needs total_steps, got None"

    def rate(self, xp: Any, step: Any) -> Any:
        rate = self.learning_rate * curves.raised(xp, xp.maximum(step, 1.0), self.power)
        if self.total_steps is not None:
            end = float(self.total_steps)
            rate = rate * curves.remaining(xp, step, end, end * self.linear_decay_fraction)
        return rate if self.max_learning_rate is None else xp.minimum(rate, self.max_learning_rate)
