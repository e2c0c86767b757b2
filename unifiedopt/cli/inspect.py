"""`unifiedopt inspect`: what is understood from a config file."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unifiedopt.config import read_config
from unifiedopt.config.describe import key_steps, python_call
from unifiedopt.config.reading import Reading
from unifiedopt.config.syntax.document import Place, nested
from unifiedopt.config.systems import ALL_LIKES
from unifiedopt.display.extras import require
from unifiedopt.display.plain import aligned
from unifiedopt.errors import InvalidValueError
from unifiedopt.optimizer import Optimizer
from unifiedopt.schedules import Product

CHART_ROWS, CHART_COLUMNS = 12, 64
IMAGE_POINTS = 2000
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
STEPS_WITHOUT_A_LENGTH = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="an EasyRec, Object Detection, Model Garden or unifiedopt config")
    parser.add_argument("--like", choices=ALL_LIKES, help="the Object Detection builder, or the system of a bare block")
    parser.add_argument("--base", metavar="FILE", help="the values that a Model Garden file leaves out")
    parser.add_argument("--frozen", nargs="*", metavar="PATTERN", help="weights to freeze, in place of the config's")
    parser.add_argument("--json", action="store_true", help="print unifiedopt's own format instead")
    parser.add_argument(
        "--plot",
        nargs="?",
        const="",
        metavar="IMAGE",
        help=f"draw the schedule in the terminal, or into IMAGE ({', '.join(IMAGE_SUFFIXES)})",
    )


def run(args: argparse.Namespace) -> int:
    if args.plot and Path(args.plot).suffix.lower() not in IMAGE_SUFFIXES:
        raise InvalidValueError(f"--plot takes a {', '.join(IMAGE_SUFFIXES)} file, got {args.plot!r}")
    options = {} if args.frozen is None else {"frozen": args.frozen}
    reading = read_config(args.file, args.like, args.base, **options)
    for message in reading.record.warnings:
        print(f"warning: {message}", file=sys.stderr)
    rates = _rates(reading)
    steps = key_steps([rate.learning_rate for rate in rates.values()], reading.planned_steps)
    last = reading.planned_steps or steps[-1] or STEPS_WITHOUT_A_LENGTH
    if args.plot:
        _draw(rates, last, args.plot)
    if args.json:
        print(json.dumps(reading.optimizer.to_config(), indent=2))
    else:
        print(*_report(reading, args.file, rates, steps), sep="\n")
    if args.plot == "":
        for label, rate in rates.items():
            print("", label, *_chart(rate, last), sep="\n", file=sys.stderr if args.json else sys.stdout)
    return 0


def _rates(reading: Reading) -> dict[str, Optimizer]:
    """The optimizer, and one for each group that trains at another rate."""
    optimizer = reading.optimizer
    rates = {type(optimizer).__name__: optimizer}
    for index, group in enumerate(optimizer.groups):
        rule, settings = group.resolve(optimizer)
        own = rule(settings["learning_rate"], schedule_origin=settings["schedule_origin"])
        if (factor := group.learning_rate_multiplier) != 1:
            own.learning_rate = Product([own.learning_rate, factor])
        if _course(own) not in map(_course, rates.values()):
            rates[f"{rule.__name__} (groups[{index}])"] = own
    return rates


def _course(rate: Optimizer) -> tuple[Any, ...]:
    return type(rate), rate.learning_rate, rate.schedule_origin if callable(rate.learning_rate) else 0


def _report(reading: Reading, file: str, rates: dict[str, Optimizer], steps: list[int]) -> Iterator[str]:
    yield f"System:    {reading.system}"
    yield f"Optimizer: {', '.join(reading.kinds)}"
    yield from ("", "Values", *aligned(list(_value_rows(nested(reading.record.values), file))))
    if reading.record.notes:
        yield from ("", "Notes", *(f"  {note}" for note in reading.record.notes))
    yield from ("", "Python", *(f"  {line}" for line in python_call(reading.optimizer).splitlines()))
    rows = [(str(step), *(f"{rate.learning_rate_at(step):.6g}" for rate in rates.values())) for step in steps]
    yield from ("", "Learning rate", *aligned([("step", *rates), *rows]))


def _value_rows(tree: dict[str, Any], file: str, indent: str = "") -> Iterator[tuple[str, ...]]:
    for name, entry in tree.items():
        if isinstance(entry, dict):
            yield (indent + name, "", "")
            yield from _value_rows(entry, file, indent + "  ")
        else:
            yield (indent + name, _origin(entry[1], file), repr(entry[0]))


def _origin(place: Place | None, file: str) -> str:
    return "default" if place is None else f"{'file' if place.source == file else 'base'}, line {place.line}"


def _curve(rate: Optimizer, last: int, points: int) -> tuple[list[int], list[float]]:
    steps = [round(step) for step in np.linspace(0, float(last), points)]
    return steps, [rate.learning_rate_at(step) for step in steps]


def _chart(rate: Optimizer, last: int) -> Iterator[str]:
    _, values = _curve(rate, last, CHART_COLUMNS)
    top = max(values)
    heights = [round(value / (top or 1) * (CHART_ROWS - 1)) for value in values]
    labels = {CHART_ROWS - 1: f"{top:.3g}", 0: "0"}
    for row in reversed(range(CHART_ROWS)):
        marks = "".join("*" if height == row else " " for height in heights)
        yield f"{labels.get(row, ''):>10} |{marks}".rstrip()
    yield f"{'':>10} +{'-' * CHART_COLUMNS}"
    yield f"{'step':>10}  0{last:>{CHART_COLUMNS - 1}}"


def _draw(rates: dict[str, Optimizer], last: int, path: str) -> None:
    figure = require("matplotlib.figure").Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, rate in rates.items():
        axes.plot(*_curve(rate, last, IMAGE_POINTS), label=label)
    axes.set(xlabel="step", ylabel="learning rate", ylim=(0, None))
    axes.legend()
    figure.savefig(path)
