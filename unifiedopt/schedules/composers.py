"""Schedules made of other schedules. Wherever one is wanted, a number stands for a constant rate."""

import numbers
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from unifiedopt.errors import InvalidTypeError
from unifiedopt.options import NON_NEGATIVE
from unifiedopt.schedules import checks
from unifiedopt.schedules.base import Schedule
from unifiedopt.schedules.checks import Boundaries, Count, Flag, NonNegative
from unifiedopt.schedules.curves import raised
from unifiedopt.schedules.decay import Constant


def _schedule(label: str, value: Any) -> Schedule:
    if isinstance(value, Schedule):
        return value
    if not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{label} must be a schedule or a number, got {reprlib.repr(value)}")
    return Constant(NON_NEGATIVE(label, value))


@dataclass(frozen=True, repr=False)
class Warmup(Schedule):
    """Replaces the first `steps` steps of `schedule` by a climb from `start_learning_rate` to its rate there.

    The climb follows (step / steps) ** power; `skip_zero` gives step 0 the rate of step 1. To delay the
    schedule instead of covering its start, wrap it in `Offset` first.
    """

    schedule: Annotated[Any, _schedule]
    steps: Count
    start_learning_rate: NonNegative = 0.0
    power: NonNegative = 1.0
    skip_zero: Flag = False

    @cached_property
    def _climb(self) -> float:
        return float(self.schedule(self.steps)) - self.start_learning_rate

    def rate(self, xp: Any, step: Any) -> Any:
        later, steps = self.schedule.rate(xp, step), float(self.steps)
        if not steps:
            return later
        height = raised(xp, xp.maximum(step, 1.0 if self.skip_zero else 0.0) / steps, self.power)
        return xp.where(step < steps, self.start_learning_rate + self._climb * height, later)


@dataclass(frozen=True, repr=False)
class Offset(Schedule):
    """Starts `schedule` `steps` later, or if `steps` is negative, that far in.

    Until it starts, its first rate holds; `hold=False` extends its formula backwards, as Model Garden does.
    """

    schedule: Annotated[Any, _schedule]
    steps: Annotated[int, checks.shift]
    hold: Flag = True

    def rate(self, xp: Any, step: Any) -> Any:
        step = step - float(self.steps)
        return self.schedule.rate(xp, xp.maximum(step, 0.0) if self.hold else step)


@dataclass(frozen=True, repr=False)
class Join(Schedule):
    """The next schedule takes over at each boundary, counting from 0 again unless `restart=False`."""

    schedules: Annotated[Sequence[Any], checks.each(_schedule)]
    boundaries: Boundaries
    restart: Flag = True

    def _conflicts(self) -> Iterator[str]:
        if len(self.schedules) != (count := len(self.boundaries)) + 1:
            yield f"schedules must have one more entry than boundaries ({count}), got {len(self.schedules)}"

    def rate(self, xp: Any, step: Any) -> Any:
        rate = self.schedules[0].rate(xp, step)
        for schedule, boundary in zip(self.schedules[1:], map(float, self.boundaries)):
            own_step = xp.maximum(step - boundary, 0.0) if self.restart else step
            rate = xp.where(step < boundary, rate, schedule.rate(xp, own_step))
        return rate


@dataclass(frozen=True, repr=False)
class Product(Schedule):
    """The product of the rates of `schedules` at the same step."""

    schedules: Annotated[Sequence[Any], checks.each(_schedule)]

    def _conflicts(self) -> Iterator[str]:
        if not self.schedules:
            yield "schedules must have at least one entry, got none"

    def rate(self, xp: Any, step: Any) -> Any:
        rate = self.schedules[0].rate(xp, step)
        for schedule in self.schedules[1:]:
            rate = rate * schedule.rate(xp, step)
        return rate
