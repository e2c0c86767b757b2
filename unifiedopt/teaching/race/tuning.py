"""Choosing each competitor's rate, on the same budget."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unifiedopt.teaching.problems.base import Problem
from unifiedopt.teaching.race.entries import Competitor
from unifiedopt.teaching.race.training import Run, Trial, train

FINE_POWERS = (-1 / 3, -1 / 6, 1 / 6, 1 / 3)  # the second round tries the best rate times 10 to these powers


@dataclass(frozen=True)
class RateBudget:
    """The rates that every competitor gets, and whether a second round looks around its best one."""

    rates: tuple[float, ...]
    refined: bool

    @classmethod
    def of(cls, problem: Problem, rates: Sequence[float] | None) -> "RateBudget":
        if rates is not None:
            return cls(tuple(sorted({float(rate) for rate in rates})), refined=False)
        low, high = problem.decades
        return cls(tuple(_rounded(10 ** (half / 2)) for half in range(2 * low, 2 * high + 1)), refined=True)

    def first_round(self, competitor: Competitor) -> list[Any]:
        """A fixed rate comes first. The others are still run, for the plot of loss against rate."""
        fixed = [] if competitor.fixed_rate is None else [competitor.fixed_rate]
        return [*fixed, *(rate for rate in self.rates if competitor.shares_rates and rate not in fixed)]

    def refines(self, competitor: Competitor) -> bool:
        return self.refined and competitor.fixed_rate is None

    def runs_for(self, competitor: Competitor) -> int:
        return len(self.first_round(competitor)) + len(FINE_POWERS) * self.refines(competitor)

    def around(self, best: float) -> list[float]:
        """The rates of the second round. If `best` is at an end of the range, they all lie on its inner side."""
        powers = np.array(FINE_POWERS)
        if best in (self.rates[0], self.rates[-1]):
            powers = np.linspace(0, 0.5 if best == self.rates[0] else -0.5, len(powers) + 2)[1:-1]
        return [_rounded(best * 10**power) for power in powers]


@dataclass(frozen=True)
class Result:
    """All the runs of one entry, and the one that stands for it."""

    competitor: Competitor
    runs: list[Run]
    chosen: Run

    @property
    def label(self) -> str:
        return self.competitor.label

    @property
    def tuned(self) -> bool:
        return self.competitor.fixed_rate is None

    @property
    def sweep(self) -> list[Run]:
        """The runs whose rate is a positive number, lowest first. Empty if it has no place among the others' rates."""
        if not self.competitor.shares_rates:
            return []
        numeric = [run for run in self.runs if isinstance(run.rate, numbers.Real) and float(run.rate) > 0]
        return sorted(numeric, key=lambda run: run.rate)

    def at(self, rate: Any) -> Run:
        return next(run for run in self.runs if run.rate == rate)

    def showing(self, run: Run) -> "Result":
        return replace(self, chosen=run)

    def fixed_at(self, rate: float) -> "Result":
        """What this would be if the entry had asked for that rate."""
        if not self.competitor.shares_rates:
            return self
        return Result(replace(self.competitor, fixed_rate=rate), self.runs, self.at(rate))


def tune(
    problem: Problem, competitors: Sequence[Competitor], budget: RateBudget, advance: Callable[[float], None]
) -> list[Result]:
    runs: dict[str, list[Run]] = {competitor.label: [] for competitor in competitors}

    def play(trials: list[Trial]) -> None:
        for (competitor, _), run in zip(trials, train(problem, trials, advance)):
            runs[competitor.label].append(run)

    def choose(competitor: Competitor) -> Run:
        own = runs[competitor.label]
        return own[0] if competitor.fixed_rate is not None else min(own, key=lambda run: run.merit(problem.target))

    play([(each, rate) for each in competitors for rate in budget.first_round(each)])
    play([(each, rate) for each in filter(budget.refines, competitors) for rate in budget.around(choose(each).rate)])
    return [Result(each, runs[each.label], choose(each)) for each in competitors]


def _rounded(rate: float) -> float:
    """To two digits, so that the rate in the table repeats the run exactly."""
    return float(f"{rate:.2g}")
