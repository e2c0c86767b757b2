"""Schedulers that change a rate from outside, as torch's and Paddle's do, as functions of the step."""

import math
from collections.abc import Callable

from unifiedopt.errors import UnifiedOptError
from unifiedopt.interop.takeover.spelling import cannot_carry
from unifiedopt.rates import LearningRate
from unifiedopt.schedules import Schedule

STEPS_COMPARED = 100
"""In the last phase of a scheduler. Each earlier one is compared whole."""
MOST_COMPARED = 200_000
"""This many take a few seconds."""


class Replay:
    """The rates of a private copy of a scheduler, which is advanced as far as is asked for."""

    def __init__(self, name: str, start: int, rates: list[float], advance: Callable[[], list[float]]) -> None:
        self.name, self.start, self._advance = name, start, advance
        self._rates = [rates]

    def rates(self, step: int) -> list[float]:
        """One for each group. A scheduler cannot run backwards, so steps before the start get its rates."""
        while len(self._rates) <= step - self.start:
            self._rates.append(self._advance())
        return self._rates[max(step - self.start, 0)]


class Replayed:
    """One group's rate."""

    def __init__(self, replay: Replay, group: int) -> None:
        self._replay, self._group = replay, group

    def __call__(self, step: int) -> float:
        return self._replay.rates(step)[self._group]

    def __repr__(self) -> str:
        return f"<replay of {self._replay.name}>"


def portable_rate(
    replay: Replay, group: int, translate: Callable[[], Schedule | None], end: float = math.inf, last_phase: int = 0
) -> LearningRate:
    """Our schedule if it gives the scheduler's coming rates, since that one can be saved and traced.

    Comparing also catches a scheduler that shares its optimizer with another, or whose rate was edited.
    `end` is the first step that the scheduler has no rate for, and `last_phase` the first of its last part.
    """
    replayed = Replayed(replay, group)
    try:
        schedule = translate()
    except UnifiedOptError:  # arguments that the framework takes and our schedule does not
        return replayed
    steps = range(replay.start, int(min(max(replay.start, last_phase) + STEPS_COMPARED, end)))
    if schedule is None or len(steps) > MOST_COMPARED:
        return replayed
    same = all(math.isclose(schedule(step), replayed(step), rel_tol=1e-9, abs_tol=1e-15) for step in steps)
    return schedule if same else replayed


def check_in_step(name: str, advanced: int, updates: int | None) -> None:
    if updates is not None and advanced != updates:
        raise cannot_carry(
            name,
            f"it is at step {advanced} and its optimizer at {updates}, so it does not advance once for each update; "
            "pass the rate by update as learning_rate=",
        )


def follows_a_metric(name: str) -> UnifiedOptError:
    return cannot_carry(name, "it follows a metric; pass learning_rate=, and set opt.learning_rate as you go")
