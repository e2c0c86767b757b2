"""Running competitors at several rates and seeds, side by side."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.data import variables
from unifiedopt.optimizer import stepper_of
from unifiedopt.step.recoding import without_codes
from unifiedopt.teaching.problems.base import Problem, tolerant
from unifiedopt.teaching.race.entries import Competitor

BLOW_UP = 1e6  # a run has diverged when its loss is this many times the size of the first (or of 1)
SHOWN_IN_FULL = 4  # larger state is recorded as its root mean square

Trial = tuple[Competitor, Any]  # and its rate


@dataclass
class Run:
    """One competitor at one rate. Arrays are indexed [seed, frame] and hold NaN from a divergence on."""

    rate: Any
    steps: Array  # the step of each frame
    losses: Array
    tracked: Array  # [seed, frame, quantity]
    states: list[dict[str, list[float]]] = field(default_factory=list)  # of the first seed, by frame
    rates: list[float] = field(default_factory=list)  # by frame: that of the last update, or of the first to come
    diverged_at: int | None = None

    @property
    def curve(self) -> Array:
        return np.asarray(self.losses.mean(axis=0))

    @property
    def _last_tenth(self) -> Array:
        return np.asarray(self.steps > 0.9 * self.steps[-1])

    @property
    def final_losses(self) -> Array:
        """By seed, the mean over the last tenth of the run; the last step alone would reward luck."""
        return np.asarray(self.losses[:, self._last_tenth].mean(axis=1))

    @property
    def final_loss(self) -> float:
        return float(self.final_losses.mean())

    def solved_at(self, target: float | None) -> int | None:
        """The step from which the loss stays at or below the target, if that covers the last tenth."""
        if target is None:
            return None
        stays = np.logical_and.accumulate(self.curve[::-1] <= target)[::-1]
        return int(self.steps[stays][0]) if stays[self._last_tenth].all() else None

    def merit(self, target: float | None) -> tuple[int, float]:
        """Sorts the best first: solved soonest, then by final loss, then diverged latest."""
        if self.diverged_at is not None:
            return 2, -self.diverged_at
        solved_at = self.solved_at(target)
        return (1, self.final_loss) if solved_at is None else (0, solved_at)


@dataclass
class _Learner:
    competitor: Competitor
    run: Run
    seed: int
    optimizer: Any
    weights: Any


def train(problem: Problem, trials: Sequence[Trial], advance: Callable[[float], None]) -> list[Run]:
    """A run for each trial. For a given seed, every run gets the same start and the same batches."""
    frames = min(problem.frames, problem.steps)
    steps = np.linspace(0, problem.steps, frames + 1).round().astype(int)
    shape = (problem.seeds, len(steps))
    runs = [
        Run(rate, steps, np.full(shape, np.nan), np.full((*shape, len(problem.tracked)), np.nan)) for _, rate in trials
    ]
    for backend in dict.fromkeys(competitor.backend for competitor, _ in trials):
        members = [(competitor, run) for (competitor, _), run in zip(trials, runs) if competitor.backend == backend]
        with registry.use_backend(backend), tolerant():
            _fill(problem, members, steps, advance)
    return runs


def _fill(
    problem: Problem, members: list[tuple[Competitor, Run]], steps: Array, advance: Callable[[float], None]
) -> None:
    randoms = [np.random.default_rng(seed) for seed in range(problem.seeds)]
    starts = [problem.initial(random) for random in randoms]
    learners = [
        _Learner(competitor, run, seed, competitor.build(run.rate, problem.steps), variables(start))
        for competitor, run in members
        for seed, start in enumerate(starts)
    ]
    learners = _record(problem, learners, 0)
    for frame in range(1, len(steps)):
        if learners:
            for step in range(steps[frame - 1], steps[frame]):
                _step(problem, learners, [problem.batch(random, step) for random in randoms])
            learners = _record(problem, learners, frame)
        advance(len(members) / (len(steps) - 1))


def _step(problem: Problem, learners: list[_Learner], batches: list[Any]) -> None:
    moved = problem.step(
        [learner.optimizer for learner in learners],
        [learner.weights for learner in learners],
        [batches[learner.seed] for learner in learners],
    )
    for learner, weights in zip(learners, moved):
        learner.weights = weights


def _record(problem: Problem, learners: list[_Learner], frame: int) -> list[_Learner]:
    """Write down one frame; gives the learners that have not diverged."""
    with ExitStack() as averages:
        rows = problem.observe([_judged_weights(learner, averages) for learner in learners])
    alive = []
    for learner, row in zip(learners, rows.tolist()):
        run, finite = learner.run, all(map(math.isfinite, row))
        if not finite or (frame and abs(row[0]) > BLOW_UP * max(1.0, abs(run.losses[learner.seed, 0]))):
            if run.diverged_at is None:
                run.diverged_at = int(run.steps[frame])
            continue
        run.losses[learner.seed, frame], run.tracked[learner.seed, frame] = row[0], row[1:]
        if learner.seed == 0:
            run.states.append(_summarise(learner.optimizer.state()) | _step_size(learner))
            run.rates.append(learner.optimizer.learning_rate_at(max(learner.optimizer.step_count - 1, 0)))
        alive.append(learner)
    return alive


def _judged_weights(learner: _Learner, averages: ExitStack) -> Any:
    if not learner.competitor.is_averaged:
        return learner.weights
    return averages.enter_context(learner.optimizer.averaged(learner.weights))


def _step_size(learner: _Learner) -> dict[str, list[float]]:
    """Prodigy's estimate, of which each weight has a copy."""
    if not (learner.competitor.finds_step_size and learner.optimizer.step_count):
        return {}
    state = stepper_of(learner.optimizer).state
    return {"d": [max(state.saved(entry).running.get("d", 0.0) for entry in state.entries.values() if entry.spec)]}


def _summarise(state: dict[str, dict[str, Array]]) -> dict[str, list[float]]:
    summary = {}
    for weight, slots in state.items():
        for slot, values in without_codes(slots).items():
            owner = "" if len(state) == 1 else f" of {weight}"
            if values.size <= SHOWN_IN_FULL:
                summary[slot + owner] = values.ravel().tolist()
            else:
                summary[f"{slot} (rms){owner}"] = [float(np.sqrt(np.mean(np.square(values.astype(float)))))]
    return summary
