"""`unifiedopt conform`. This process imports no framework: each backend gets one of its own."""

import argparse
import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn

from unifiedopt.adapters import registry
from unifiedopt.adapters.memory import usable_cores
from unifiedopt.cli.backends import installed_version
from unifiedopt.conformance import processes, record, reports
from unifiedopt.conformance.catalogue import CASES, FULL_STEPS, Depth
from unifiedopt.conformance.observe import COMPILED
from unifiedopt.conformance.selection import ENGINES, Selection
from unifiedopt.conformance.verdict import Verdict
from unifiedopt.display.terminal import progress_bars
from unifiedopt.errors import InvalidValueError, unknown
from unifiedopt.options import POSITIVE, POSITIVE_COUNT

TIMEOUT = 120.0
MOST_JOBS = 4
"""Each process holds a framework, and with it up to a gigabyte."""
RUN_OPTIONS = ("backends", "optimizers", "cases", "engines", "wide", "full", "setup", "jobs", "timeout")
EPILOG = """exit status: 0 if all agree; 1 if not, or if a backend is missing, crashes or hangs; 2 on misuse

examples:
  unifiedopt conform --backends torch,jax --optimizers adam,lamb --html report.html
  unifiedopt conform --backends torch --setup "import torch; torch.set_default_device('cuda')"
  unifiedopt conform --compare torch.json jax.json"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, EPILOG
    add = parser.add_argument
    add("--backends", type=_names, metavar="A,B", help="default: all that are installed")
    add("--optimizers", type=_names, metavar="X,Y", help="default: all")
    add("--cases", type=_names, metavar="C,D", help=f"of {', '.join(CASES)}")
    add("--engines", type=_names, metavar="E,F", help=f"of {', '.join(ENGINES)}, {COMPILED}")
    depth = functools.partial(parser.add_mutually_exclusive_group().add_argument, action="store_true", default=None)
    depth("--wide", help=f"every case and variant of every optimizer, the variants over {FULL_STEPS} steps")
    depth("--full", help=f"the same, with every case over {FULL_STEPS} steps and on every engine")
    add("--setup", metavar="PYTHON", help="statements that each backend's process runs first, as to pick a device")
    add("--jobs", type=int, metavar="N", help=f"backends that run at once (default: one a core, up to {MOST_JOBS})")
    add("--timeout", type=float, metavar="SECONDS", help=f"silence that counts as a hang (default: {TIMEOUT:g})")
    add("--compare", nargs="+", metavar="FILE", help="run nothing, and judge these results of --json")
    for name in reports.FORMATS:
        add(f"--{name}", type=Path, metavar="FILE", help="also write the result in this format")


def run(args: argparse.Namespace) -> int:
    outputs = {name: path for name in reports.FORMATS if (path := getattr(args, name))}
    _check_outputs(outputs, args.compare or [])
    verdict = Verdict(_read(args) if args.compare else _record(args))
    for name, path in outputs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(reports.FORMATS[name](verdict), "utf-8")
    reports.show(verdict, Console())
    return 0 if verdict.agrees else 1


def _names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if not all(names):
        raise argparse.ArgumentTypeError(f"wanted names joined by commas, got {text!r}")
    return names


def _check_outputs(outputs: dict[str, Path], inputs: list[str]) -> None:
    """Refuse an unusable output path before the run, so that a typo does not lose its result."""
    taken = {Path(name).resolve() for name in inputs}
    for name, given in outputs.items():
        path = given.resolve()
        nearest = next(place for place in (path, *path.parents) if place.exists())
        if path in taken:
            raise InvalidValueError(f"--{name} needs a file of its own, but {given} is named twice")
        if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
            raise InvalidValueError(f"--{name} needs a file that can be written, got {given}")
        taken.add(path)


def _read(args: argparse.Namespace) -> list[record.BackendRecord]:
    if given := [f"--{name}" for name in RUN_OPTIONS if getattr(args, name) is not None]:
        raise InvalidValueError(f"--compare runs nothing, so it takes no {', '.join(given)}")
    return record.read(args.compare)


def _record(args: argparse.Namespace) -> list[record.BackendRecord]:
    depth: Depth = "full" if args.full else "wide" if args.wide else "short"
    selection = Selection(args.optimizers or (), args.cases or (), args.engines or (), depth, args.setup or "")
    selection.check()
    jobs = min(usable_cores(), MOST_JOBS) if args.jobs is None else int(POSITIVE_COUNT("--jobs", args.jobs))
    timeout = TIMEOUT if args.timeout is None else POSITIVE("--timeout", args.timeout)
    backends = _backends(args.backends)
    with _progress(backends) as advance:
        return processes.record_all(backends, selection, jobs, timeout, advance)


@contextlib.contextmanager
def _progress(backends: list[str]) -> Iterator[processes.Progress]:
    """A terminal gets a bar for each backend, with what it is running. A log gets a line for each tenth."""
    name, activity = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[activity]}"))
    with progress_bars(name, BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), activity) as bars:
        say = functools.partial(bars.console.print, markup=False, highlight=False, soft_wrap=True)
        say(f"Checking {', '.join(backends)}. A first run is slower: it compiles kernels, and keeps them.")
        tasks = {name: bars.add_task(name, start=False, total=None, activity="waiting") for name in backends}
        said: dict[str, str] = {}

        def advance(so_far: record.BackendRecord, total: int | None, ended: bool) -> None:
            backend, count = so_far.backend, len(so_far.runs)
            share = f"{count * 10 // total * 10}%" if total else "starting"
            state = "stopped" if so_far.failure else "done" if ended else share
            bars.start_task(tasks[backend])
            running = state if ended or not total else " ".join(so_far.stopped_at or ())
            bars.update(tasks[backend], completed=count, total=total, activity=running)
            if bars.disable and state not in (said.get(backend), "0%", "100%"):
                said[backend] = state
                say(f"{backend}: {state}")

        yield advance


def _backends(names: tuple[str, ...] | None) -> list[str]:
    known = registry.entry_points()
    if names is None:
        return [name for name in known if installed_version(name)]
    for name in names:
        if registry.ALIASES.get(name, name) not in known:
            raise InvalidValueError(unknown("backend", name, known))
    return list(dict.fromkeys(map(registry.canonical, names)))
