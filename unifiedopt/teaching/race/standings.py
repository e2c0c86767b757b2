"""The outcome of a comparison in words: the ranking, and how the rates were chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unifiedopt.teaching.problems.base import Problem, Surface
from unifiedopt.teaching.race.entries import Competitor
from unifiedopt.teaching.race.tuning import RateBudget, Result
from unifiedopt.teaching.variants import show_value

SAME_PATH = {"float64": 1e-9, "float32": 1e-4}  # relative to the distance travelled


@dataclass(frozen=True)
class Standing:
    """One row of the ranking, for the entry's chosen run."""

    rank: int
    label: str
    learning_rate: Any
    tuned: bool
    final_loss: float  # NaN if it diverged
    spread: tuple[float, float]  # lowest and highest final loss of a seed
    solved_at: int | None
    diverged_at: int | None
    tracked: tuple[float, ...]  # at the last step, as the mean of the seeds
    notes: tuple[str, ...]


def rank(problem: Problem, results: Sequence[Result]) -> list[Standing]:
    """Best first. Entries that tie, or that lie on the same path, share a rank."""
    twins = find_twins(problem, results)
    merits = [results[twin].chosen.merit(problem.target) for twin in twins]
    standings = [
        Standing(
            rank=1 + sum(other < merit for other in merits),
            label=result.label,
            learning_rate=result.chosen.rate,
            tuned=result.tuned,
            final_loss=result.chosen.final_loss,
            spread=(float(result.chosen.final_losses.min()), float(result.chosen.final_losses.max())),
            solved_at=result.chosen.solved_at(problem.target),
            diverged_at=result.chosen.diverged_at,
            tracked=tuple(result.chosen.tracked[:, -1].mean(axis=0).tolist()),
            notes=tuple(_notes(problem, result, results[twin])),
        )
        for result, merit, twin in zip(results, merits, twins)
    ]
    return sorted(standings, key=lambda standing: standing.rank)


def find_twins(problem: Problem, results: Sequence[Result]) -> list[int]:
    """For each result, the index of the first one that lies on the same path; often its own."""
    return [
        next((i for i in range(index) if _gap(problem, result, results[i]) <= SAME_PATH[problem.dtype]), index)
        for index, result in enumerate(results)
    ]


def _gap(problem: Problem, one: Result, other: Result) -> float:
    first, second = (
        result.chosen.tracked if isinstance(problem, Surface) else result.chosen.losses for result in (one, other)
    )
    travelled = np.abs(first - first[:, :1]).max()
    return float(np.abs(first - second).max() / travelled) if travelled > 0 else np.nan


def _notes(problem: Problem, result: Result, twin: Result) -> list[str]:
    run, notes = result.chosen, []
    solved_at = run.solved_at(problem.target)
    if run.diverged_at is not None:
        notes.append(f"diverged at step {run.diverged_at}")
    elif solved_at is not None:
        notes.append(f"solved at step {solved_at}")
    elif run.final_loss > run.curve[0]:
        notes.append("ended above its start")
    if result.competitor.finds_step_size and run.diverged_at is None:
        notes += [f"found the step size {d:.2g}" for d in run.states[-1].get("d", ())]
    if twin is not result:
        notes.append(f"same path as {twin.label}, within {_gap(problem, result, twin):.0e}".replace("0e+00", "0"))
    if result.tuned and len(result.sweep) > 1 and run.diverged_at is None:
        ends = {result.sweep[0].rate: "lowest", result.sweep[-1].rate: "highest"}
        notes += [f"best at the {ends[run.rate]} rate tried"] if run.rate in ends else []
    return notes


def tabulate(problem: Problem, standings: Sequence[Standing]) -> list[list[str]]:
    """The ranking as text: a header, then a row for each entry."""
    header = ["#", "optimizer", "rate", f"final {problem.loss_label}"]
    header += ["range of seeds"] * (problem.seeds > 1) + [*problem.tracked] * (len(problem.tracked) == 1)
    rows = [[*header, "notes"]]
    for standing in standings:
        figures = [f"{standing.final_loss:.3g}"]
        figures += ["{:.3g} to {:.3g}".format(*standing.spread)] * (problem.seeds > 1)
        figures += [f"{value:.3g}" for value in standing.tracked] * (len(problem.tracked) == 1)
        figures = figures if standing.diverged_at is None else ["–"] * len(figures)
        rate = f"{show_value(standing.learning_rate)} ({'tuned' if standing.tuned else 'fixed'})"
        rows.append([str(standing.rank), standing.label, rate, *figures, "; ".join(standing.notes)])
    return rows if any(standing.notes for standing in standings) else [row[:-1] for row in rows]


def name_winner(problem: Problem, standings: Sequence[Standing]) -> str:
    best, labels = standings[0], [standing.label for standing in standings if standing.rank == 1]
    if best.diverged_at is not None:
        return "No winner: every run diverged"
    result = f"final {problem.loss_label} {best.final_loss:.3g}"
    result = result if best.solved_at is None else f"solved at step {best.solved_at}"
    if len(labels) > 1:
        return f"{' and '.join(labels) if len(labels) == 2 else f'{len(labels)} entries'} tie: {result}"
    return f"{best.label}{' wins' * (len(standings) > 1)}: {result}"


def describe_method(problem: Problem, budget: RateBudget, results: Sequence[Result]) -> str:
    """How the comparison was made, for the foot of every table and picture."""
    tuned = [result for result in results if result.tuned]
    if tuned:
        who = "Each optimizer's rate" if len(tuned) == len(results) else "Each rate that was not fixed"
        sentences = [
            f"{who} was tuned on the same budget: {budget.runs_for(tuned[0].competitor)} rates "
            f"from {budget.rates[0]:g} to {budget.rates[-1]:g}, {problem.steps} steps each."
        ]
    else:
        sentences = [f"The rates were fixed, not tuned; {problem.steps} steps each."]
    sentences.append("The final loss is the mean over the last tenth of the steps.")
    if problem.target is not None:
        sentences.append(f"Runs that stay below {problem.target:g} are solved, and rank by how soon.")
    if problem.seeds > 1:
        sentences.append(f"All share {problem.seeds} seeds: curves show the mean and bands the range.")
        if isinstance(problem, Surface):
            sentences.append("A path is the first seed's, and the small marks are where the others are.")
    sentences += _treatments(problem, [result.competitor for result in results])
    if problem.dtype != "float64":
        sentences.append(f"All runs are in {problem.dtype}.")
    return " ".join(sentences)


def _treatments(problem: Problem, competitors: Sequence[Competitor]) -> list[str]:
    """Sentences on what some entries get and others do not."""
    sentences = []
    if problem.schedule != "constant":
        exempt = " or the rule is schedule-free" * any(each.kind.evaluation for each in competitors)
        sentences.append(f"Rates follow the {problem.schedule} schedule unless a label says otherwise{exempt}.")
    if averaged := [each.label for each in competitors if each.is_averaged]:
        sentences.append(f"Judged and drawn at the averaged weights: {', '.join(averaged)}.")
    if not all(each.shares_rates for each in competitors):
        sentences.append(
            "Prodigy finds its own step size. Its rate is a factor on that, and is neither tuned nor shared."
        )
    presets: dict[str, dict[str, Any]] = {}
    for each in competitors:
        presets.setdefault(each.kind.__name__, {}).update(each.presets)
    defaults = [
        f"{name} defaults to {', '.join(f'{setting}={show_value(value)}' for setting, value in settings.items())}"
        for name, settings in presets.items()
        if settings
    ]
    return sentences + [f"On this problem, {'; '.join(defaults)}."] * bool(defaults)
