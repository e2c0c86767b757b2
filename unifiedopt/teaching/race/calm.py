"""Finding a run whose path the eye can follow. The best rate is often at the edge of stability, where none can."""

import numpy as np

from unifiedopt.teaching.problems.base import Problem, Surface, inside
from unifiedopt.teaching.race.training import Run
from unifiedopt.teaching.race.tuning import Result

# A swerve is the change from one step to the next, as a share of the distance from the start to the end.
UNSEEN_SWERVE = 0.03  # smaller ones, such as the jitter of noise, do not hide a path
ALL_SWERVES = 1.0
CLIMB = 0.5  # how far the loss may rise above its start, as a share of how far it falls


def calmed(problem: Problem, result: Result) -> Result:
    """The result with its best calm run in place of the best of all. A fixed rate stays."""
    if not (result.tuned and isinstance(problem, Surface)):
        return result
    runs = [run for run in result.sweep if run.rate <= result.chosen.rate and _is_calm(problem, run)]
    return result.showing(min(runs, key=lambda run: run.merit(problem.target), default=result.chosen))


def _is_calm(problem: Surface, run: Run) -> bool:
    if run.diverged_at is not None:
        return False
    path, losses = run.tracked[0], run.curve
    distance = np.linalg.norm(path[-1] - path[0])
    swerves = np.linalg.norm(np.diff(path, 2, axis=0, prepend=path[:1]), axis=1)
    return bool(
        np.maximum(swerves - UNSEEN_SWERVE * distance, 0).sum() <= ALL_SWERVES * distance
        and losses.max() - losses[0] <= CLIMB * (losses[0] - losses.min())
        and (problem.window is None or inside(problem.window, *path.T).all())
    )
