"""The result of a comparison, and the forms that it can take."""

import csv
import html
import importlib.util
import io
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.text import Text

from unifiedopt.display.extras import require
from unifiedopt.display.terminal import plain_text, ruled_table
from unifiedopt.errors import InvalidValueError
from unifiedopt.teaching.drawing.page import render_page
from unifiedopt.teaching.drawing.scene import arrange
from unifiedopt.teaching.problems.base import Problem
from unifiedopt.teaching.race.standings import describe_method, rank, tabulate
from unifiedopt.teaching.race.tuning import RateBudget, Result
from unifiedopt.teaching.variants import show_value

# The package that each format needs.
FORMATS = {".html": "plotly", **dict.fromkeys([".png", ".svg", ".pdf", ".gif"], "matplotlib"), ".csv": "csv"}


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse a file that could not be written, before the runs that would fill it."""
    file = Path(path)
    if file.suffix.lower() not in FORMATS:
        raise InvalidValueError(f"out must end in one of {', '.join(FORMATS)}, got {str(file)!r}")
    if file.is_dir() or not file.parent.is_dir():
        raise InvalidValueError(f"out must be a file in a folder that exists, got {str(file)!r}")
    require(FORMATS[file.suffix.lower()])


class Comparison:
    """What `compare` returns.

    Attributes:
        ranking: a `Standing` for each entry, best first.
        results: each entry's runs, by label, in the order given.
        method: how the rates were chosen and the runs ranked.
    """

    def __init__(self, problem: Problem, budget: RateBudget, results: Sequence[Result], calm: bool = True) -> None:
        self.problem, self.budget, self.calm = problem, budget, calm
        self.results = {result.label: result for result in results}
        self.ranking = rank(problem, results)
        self.method = describe_method(problem, budget, results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write .html, .png, .svg, .pdf, .gif or .csv, by the ending of the name."""
        check_destination(path)
        suffix = Path(path).suffix.lower()
        if suffix in (".html", ".csv"):
            content = (self.html() if suffix == ".html" else self.csv()).encode()
        else:
            content = self._picture().encode(suffix[1:])
        Path(path).write_bytes(content)

    def html(self) -> str:
        """The interactive page, which needs no other file and no network."""
        return render_page(self.problem, self.budget, list(self.results.values()), self.calm)

    def figure(self) -> Any:
        """The still picture, as a matplotlib figure."""
        return self._picture().figure

    def csv(self) -> str:
        """A row for each entry, seed and recorded step of the ranked runs; a last row marks a divergence."""
        text = io.StringIO()
        writer = csv.writer(text)
        tracked = [name.split(" (")[0].replace(" ", "_") for name in self.problem.tracked]
        writer.writerow(["label", "backend", "learning_rate", "seed", "step", "diverged", "loss", *tracked])
        for result in self.results.values():
            run = result.chosen
            rate = show_value(run.rate) if callable(run.rate) else run.rate
            # A spreadsheet would run a cell that starts like a formula.
            label = f"'{result.label}" if result.label.lstrip().startswith(tuple("=+-@")) else result.label
            for seed in range(self.problem.seeds):
                for step, loss, rest in zip(run.steps, run.losses[seed], run.tracked[seed]):
                    start = [label, result.competitor.backend, rate, seed, step]
                    if math.isnan(loss):
                        writer.writerow([*start, 1, *[""] * (1 + len(rest))])
                        break
                    writer.writerow([*start, 0, loss, *rest])
        return text.getvalue()

    def _picture(self) -> Any:
        require("matplotlib")
        from unifiedopt.teaching.drawing.figures import Picture

        return Picture(arrange(self.problem, list(self.results.values()), self.method, self.calm))

    def __rich__(self) -> Group:
        header, *rows = tabulate(self.problem, self.ranking)
        styles = ["" if standing.diverged_at is None else "red" for standing in self.ranking]
        table = ruled_table(header, rows, row_styles=styles)
        lesson = [Text(self.problem.lesson)] if self.problem.lesson else []
        return Group(Text(self.problem.title, "bold"), *lesson, table, Text(self.method, "dim"))

    def __repr__(self) -> str:
        return plain_text(self)

    def _repr_html_(self) -> str | None:
        if importlib.util.find_spec("plotly") is None:
            return None  # the notebook then shows the table
        # A frame keeps the page's scripts, styles and ids apart from the notebook's.
        return (
            f'<iframe srcdoc="{html.escape(self.html())}" title="Comparison of optimizers" '
            'sandbox="allow-scripts allow-downloads" style="width:100%;height:720px;border:0"></iframe>'
        )

    def _repr_png_(self) -> bytes | None:
        """For viewers that run no scripts."""
        return self._picture().encode("png") if importlib.util.find_spec("matplotlib") else None
