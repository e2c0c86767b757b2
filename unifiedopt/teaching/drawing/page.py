"""The interactive page: one HTML file that holds plotly.js and every run. Its script only draws."""

import html
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from unifiedopt.display.extras import require
from unifiedopt.options import positional_options
from unifiedopt.teaching.drawing.scene import PEAK, VALLEY, Scene, Style, path_end
from unifiedopt.teaching.problems.base import Surface
from unifiedopt.teaching.race.training import Run
from unifiedopt.teaching.race.tuning import Result
from unifiedopt.teaching.variants import describe_rule, show_value


def render_page(scene: Scene, rates: Sequence[float], table: list[list[str]]) -> str:
    problem = scene.problem
    data = {
        "steps": scene.results[0].chosen.steps.tolist(),
        "rates": list(rates),
        "seeds": problem.seeds,
        "lossLabel": problem.loss_label,
        "tracked": problem.tracked,
        "logLoss": scene.log_loss,
        "curveRange": scene.curve_range,
        "sweepRange": scene.sweep_range,
        "surface": _surface(scene),
        "entries": [_entry(scene, result, style, rates) for result, style in zip(scene.results, scene.styles)],
        "table": table,
    }
    files = resources.files(__package__)
    return Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        title=html.escape(problem.title),
        lesson=html.escape(problem.lesson),
        method=html.escape(scene.method),
        style=files.joinpath("page.css").read_text("utf-8"),
        plotly=require("plotly.offline").get_plotlyjs(),
        # With no "<" in the data, no label can end the script element that holds it.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script="\n".join(files.joinpath(name).read_text("utf-8") for name in ("plots.js", "page.js")),
    )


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


def _entry(scene: Scene, result: Result, style: Style, rates: Sequence[float]) -> dict[str, Any]:
    competitor = result.competitor
    settings = competitor.build(1.0, 1).settings()
    own = {name: settings[name] for name in positional_options(competitor.kind) if name != "learning_rate"}
    own |= {**competitor.settings, "schedule": competitor.schedule, "backend": competitor.backend}
    equation, paper = describe_rule(competitor.kind, settings)
    finals = np.array([run.final_losses for run in result.sweep]).reshape(-1, scene.problem.seeds)
    return {
        "label": result.label,
        "style": asdict(style),
        "equation": equation,
        "paper": paper,
        "settings": ", ".join(f"{name}={show_value(value)}" for name, value in own.items()),
        "chosen": _run(scene, result.chosen),
        "runs": [_run(scene, result.at(rate)) for rate in rates],
        "sweep": {"rates": [float(run.rate) for run in result.sweep], **_spread(finals.T)},
    }


def _run(scene: Scene, run: Run) -> dict[str, Any]:
    frames = int(np.isfinite(run.curve).sum())
    tracked = run.tracked[:, :frames]
    on_surface = tracked.shape[2] == 2
    return {
        "rate": show_value(run.rate),
        "numericRate": None if callable(run.rate) else float(run.rate),
        "finalLoss": _short(run.final_loss),
        "divergedAt": run.diverged_at,
        "loss": _spread(run.losses[:, :frames]),
        "paths": _short(tracked.transpose(0, 2, 1)) if on_surface else None,
        "pathEnd": path_end(run, scene.contours.window) if scene.contours else None,
        "tracked": _spread(tracked[..., 0]) if tracked.shape[2] == 1 else None,
        "state": {
            name: [_short(state[name], 4) if name in state else None for state in run.states[:frames]]
            for name in (run.states[-1] if run.states else ())
        },
    }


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
