"""The interactive page: one HTML file that holds plotly.js and every run. Its script only draws."""

import html
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from unifiedopt.display.extras import require
from unifiedopt.options import positional_options
from unifiedopt.teaching.drawing.scene import PEAK, VALLEY, Scene, Style, arrange
from unifiedopt.teaching.problems.base import Problem, Surface
from unifiedopt.teaching.race.standings import Standing, describe_method, name_winner, rank, tabulate
from unifiedopt.teaching.race.training import Run
from unifiedopt.teaching.race.tuning import RateBudget, Result
from unifiedopt.teaching.variants import describe_rule, show_value

SCRIPTS = ("axes.js", "plots.js", "cards.js", "page.js")


def render_page(problem: Problem, budget: RateBudget, results: Sequence[Result], calm: bool) -> str:
    method = describe_method(problem, budget, results)
    best, calmer = (arrange(problem, results, method, flag) for flag in (False, True))
    scene = calmer if calm else best
    # One range for all the shared rates, so that the curves move and the axis stays.
    wide = min(best.curve_range[0], best.sweep_range[0]), max(best.curve_range[1], best.sweep_range[1])
    shared = []
    for rate in budget.rates:
        fixed = [result.fixed_at(rate) for result in results]
        method = describe_method(problem, budget, fixed)
        shared.append(
            _view(replace(best, results=fixed, ranking=rank(problem, fixed), method=method, curve_range=wide))
        )
    data = {
        "steps": results[0].chosen.steps.tolist(),
        "rates": budget.rates,
        "seeds": problem.seeds,
        "lossLabel": problem.loss_label,
        "tracked": problem.tracked,
        "logLoss": scene.log_loss,
        "sweepRange": scene.sweep_range,
        "surface": _surface(scene),
        "entries": [_entry(problem, result, style) for result, style in zip(results, scene.styles)],
        "tuned": all(result.tuned or not result.competitor.shares_rates for result in results) and bool(budget.rates),
        "calm": calm,
        "views": {"best": _view(best), "calm": _view(calmer) if calmer.is_calmed else None, "shared": shared},
    }
    # With no "<" in the data, no label can end the script element that holds it.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    files = resources.files(__package__)
    return Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        title=html.escape(problem.title),
        lesson=html.escape(problem.lesson),
        style=files.joinpath("page.css").read_text("utf-8"),
        plotly=require("plotly.offline").get_plotlyjs(),
        data=text,
        checksum=zlib.crc32(text.encode()),
        script="\n".join(files.joinpath(name).read_text("utf-8") for name in SCRIPTS),
    )


def _view(scene: Scene) -> dict[str, Any]:
    """All that changes with the choice of rates. The page takes it as a whole, so its parts cannot disagree."""
    labels = [result.label for result in scene.results]
    return {
        "runs": [[run is result.chosen for run in result.runs].index(True) for result in scene.results],
        "curveRange": scene.curve_range,
        "method": scene.method,
        "winner": name_winner(scene.problem, scene.ranking),
        "table": tabulate(scene.problem, scene.ranking),
        "ranking": [
            {
                "entry": labels.index(standing.label),
                "rank": standing.rank,
                "rate": show_value(standing.learning_rate),
                "result": _result(standing),
            }
            for standing in scene.ranking
        ],
    }


def _result(standing: Standing) -> str:
    if standing.diverged_at is not None:
        return "diverged"
    return f"{standing.final_loss:.3g}" if standing.solved_at is None else f"solved at {standing.solved_at}"


def _surface(scene: Scene) -> dict[str, Any] | None:
    if scene.contours is None or not isinstance(scene.problem, Surface):
        return None
    return {  # a coarser grid, since the page redraws it at every step
        "x": _short(scene.contours.x[::3]),
        "y": _short(scene.contours.y[::3]),
        "bands": _short(scene.contours.bands[::3, ::3].round(3)),
        "levels": [f"{level:.3g}" for level in scene.contours.levels],
        "colours": [VALLEY, PEAK],
        "window": scene.contours.window,
        "start": scene.problem.start,
        "minima": scene.problem.minima,
    }


def _entry(problem: Problem, result: Result, style: Style) -> dict[str, Any]:
    competitor = result.competitor
    settings = competitor.build(1.0, 1).settings()
    own = {name: settings[name] for name in positional_options(competitor.kind) if name != "learning_rate"}
    own |= {**competitor.settings, "schedule": competitor.schedule, "backend": competitor.backend}
    equation, paper = describe_rule(competitor.kind, settings)
    finals = np.array([run.final_losses for run in result.sweep]).reshape(-1, problem.seeds)
    return {
        "label": result.label,
        "rateName": "factor" if competitor.finds_step_size else "rate",
        "sharesRates": competitor.shares_rates,
        "averaged": competitor.is_averaged,
        "style": asdict(style),
        "equation": equation,
        "paper": paper,
        "settings": ", ".join(f"{name}={show_value(value)}" for name, value in own.items()),
        "runs": [_run(run) for run in result.runs],
        "sweep": {"rates": [float(run.rate) for run in result.sweep], **_spread(finals.T)},
    }


def _run(run: Run) -> dict[str, Any]:
    frames = int(np.isfinite(run.curve).sum())
    tracked = run.tracked[:, :frames]
    on_surface = tracked.shape[2] == 2
    return {
        "rate": show_value(run.rate),
        "numericRate": None if callable(run.rate) else float(run.rate),
        "scheduled": _short(run.rates, 4) if len(set(run.rates)) > 1 else None,
        "finalLoss": _short(run.final_loss),
        "divergedAt": run.diverged_at,
        "loss": _spread(run.losses[:, :frames]),
        "paths": _short(tracked.transpose(0, 2, 1)) if on_surface else None,
        "tracked": _spread(tracked[..., 0]) if tracked.shape[2] == 1 else None,
        "state": _state(run.states[:frames]),
    }


def _state(states: Sequence[dict[str, list[float]]]) -> list[dict[str, Any]]:
    """Each slot's values by frame. Its weight is "" if there is only one."""
    slots = []
    for name in states[-1] if states else ():
        slot, _, weight = name.partition(" of ")
        values = [_short(state[name], 4) if name in state else None for state in states]
        slots.append({"slot": slot, "weight": weight, "values": values})
    return slots


def _spread(by_seed: Any) -> dict[str, Any]:
    band = {"low": by_seed.min(axis=0), "high": by_seed.max(axis=0)} if len(by_seed) > 1 else {}
    return {name: _short(values) for name, values in {"mean": by_seed.mean(axis=0), **band}.items()}


def _short(values: Any, digits: int = 6) -> Any:
    """Nested lists of numbers with few digits, and None where JSON has no number."""
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if isinstance(values, list):
        return [_short(value, digits) for value in values]
    return float(f"{values:.{digits}g}") if math.isfinite(values) else None
