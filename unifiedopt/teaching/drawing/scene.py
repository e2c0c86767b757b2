"""The decisions that the page and the pictures share: colours, ranges of the axes and contour levels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.teaching.problems.base import Problem, Surface, Window, inside
from unifiedopt.teaching.race.calm import calmed
from unifiedopt.teaching.race.standings import Standing, find_twins, rank
from unifiedopt.teaching.race.tuning import Result
from unifiedopt.teaching.variants import show_value

# Okabe and Ito's colour-blind-safe palette; its yellow is too faint for a line, so Tol's wine stands in.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255")
SHAPES = ("circle", "square", "triangle-up", "diamond", "triangle-down", "pentagon", "star", "hexagon")
DASHES = ("solid", "dash", "dot")
VALLEY, PEAK = "#ffffff", "#c9ced6"
GRID_SIZE, LEVELS = 400, 14
CALM_NOTE = "Where the best rate gives a wild path, the best calm one is drawn. The ranking is of the best rates (○)."

Range = tuple[float, float]


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str
    dash: str
    weight: float  # scales the line and the marker
    layer: int  # paths are drawn from the lowest layer up


@dataclass(frozen=True)
class Contours:
    x: Array
    y: Array
    bands: Array  # [y, x]: the loss, on a scale where levels[i] is i
    levels: Array
    window: Window


@dataclass(frozen=True)
class Scene:
    problem: Problem
    results: Sequence[Result]  # each with the run that is drawn
    ranking: Sequence[Standing]
    styles: Sequence[Style]
    method: str
    contours: Contours | None
    log_loss: bool
    curve_range: Range  # of the loss, in the drawn runs
    sweep_range: Range  # of the final loss, over the rates

    def standing(self, result: Result) -> Standing:
        return next(standing for standing in self.ranking if standing.label == result.label)

    def caption(self, result: Result) -> str:
        """The label, with the rate and the fate of the drawn run, and its rank if the picture does not show that."""
        run, rate, standing = result.chosen, show_value(result.chosen.rate), self.standing(result)
        noun = "factor" if result.competitor.finds_step_size else "rate"
        text = result.label if f"lr={rate}" in result.label else f"{result.label}, {noun} {rate}"
        if run.diverged_at is not None:
            return f"{text}: diverged at step {run.diverged_at}"
        if standing.learning_rate != run.rate:
            return f"{text} (#{standing.rank} at {show_value(standing.learning_rate)})"
        return f"{text} (#{standing.rank})" if self.is_calmed else text

    @property
    def is_calmed(self) -> bool:
        return any(self.standing(result).learning_rate != result.chosen.rate for result in self.results)


def arrange(problem: Problem, ranked: Sequence[Result], method: str, calm: bool) -> Scene:
    results = [calmed(problem, result) if calm else result for result in ranked]
    if any(result.chosen is not best.chosen for result, best in zip(results, ranked)):
        method = f"{method} {CALM_NOTE}"
    curves = np.concatenate([result.chosen.losses.ravel() for result in results])
    finals = np.concatenate([run.final_losses for result in results for run in result.runs])
    start = float(results[0].chosen.curve[0])
    log_loss = bool(problem.log_loss and start > 0 and not (curves < 0).any() and not (finals < 0).any())
    # Past these bounds lie solved runs and blow-ups, which would squeeze the rest into a line.
    floor = problem.target / 100 if problem.target else start * 1e-16
    bounds = (min(floor, start / 10), start * 1e3) if log_loss else (-np.inf, start + 3 * abs(start) + 1)
    sweep_bounds = (bounds[0], min(bounds[1], start * 10)) if log_loss else bounds
    headroom = 0.06 * min(len(results), 8) * bool(np.isnan(finals).any())  # for the crosses of diverged runs
    return Scene(
        problem=problem,
        results=results,
        ranking=rank(problem, ranked),
        styles=_styles(results, find_twins(problem, results)),
        method=method,
        contours=_contours(problem, results) if isinstance(problem, Surface) else None,
        log_loss=log_loss,
        curve_range=_range(np.append(curves, start), bounds, log_loss),
        sweep_range=_range(np.append(finals, start), sweep_bounds, log_loss, headroom),
    )


def visible_path(path: Array, window: Window) -> Array:
    """NaN in place of the jumps from outside the window to outside it, which would cross out the other paths."""
    near = np.convolve(inside(window, *path.T), np.ones(3))[1:-1] > 0
    return np.where(near[:, None], path, np.nan)


def _styles(results: Sequence[Result], twins: list[int]) -> list[Style]:
    """Long paths lie under short ones, and a line that later ones cover is wider, so that all of them show."""
    lengths = [np.nansum(np.abs(np.diff(results[twin].chosen.tracked[0], axis=0))) for twin in twins]
    order = sorted(range(len(twins)), key=lambda index: -lengths[index])
    return [
        Style(
            colour=COLOURS[index % len(COLOURS)],
            marker=SHAPES[(index + index // len(COLOURS)) % len(SHAPES)],
            dash=DASHES[index // len(COLOURS)],
            weight=1 + 1.5 * min(twins[index + 1 :].count(twin), 5),
            layer=order.index(index),
        )
        for index, twin in enumerate(twins)
    ]


def _range(values: Array, bounds: Range, log: bool, headroom: float = 0.0) -> Range:
    kept = np.clip(values[np.isfinite(values)], *bounds)
    low, high = np.log10([kept.min(), kept.max()]) if log else (kept.min(), kept.max())
    margin = 0.05 * (high - low) or 0.5
    low, high = float(low - margin), float(high + margin + headroom * (high - low))
    return (10**low, 10**high) if log else (low, high)


def _frame_paths(problem: Surface, results: Sequence[Result]) -> Window:
    """A window around the start, the known minima and the runs that went downhill."""
    runs = [result.chosen for result in results if result.chosen.final_loss <= result.chosen.curve[0]]
    points = np.concatenate([[problem.start, *problem.minima], *(run.tracked.reshape(-1, 2) for run in runs)])
    low, high = points.min(axis=0), points.max(axis=0)
    size = (high - low).max() or 8 * max(1.0, np.abs(points).max())
    reach = np.maximum(high - low, size / 2) * 0.65
    (left, bottom), (right, top) = (low + high) / 2 - reach, (low + high) / 2 + reach
    return float(left), float(right), float(bottom), float(top)


def _contours(problem: Surface, results: Sequence[Result]) -> Contours:
    window = problem.window or _frame_paths(problem, results)
    x, y = np.linspace(*window[:2], GRID_SIZE), np.linspace(*window[2:], GRID_SIZE)
    with registry.use_backend(results[0].competitor.backend), np.errstate(all="ignore"):
        heights = problem.heights(*(axis.ravel() for axis in np.meshgrid(x, y))).reshape(len(y), len(x))
    # Levels by the area that they enclose are evenly spaced on the screen, however steep the function.
    known = np.append(heights[np.isfinite(heights)], results[0].chosen.curve[0])
    levels = np.unique(np.quantile(known, np.linspace(0, 1, LEVELS + 1) ** 2))
    levels = levels if len(levels) > 1 else levels + np.array([0, 1])
    bands = np.interp(heights, levels, np.arange(len(levels)))
    return Contours(x, y, bands, levels, window)
