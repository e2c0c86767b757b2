"""`compare`: check the arguments, then tune and run every entry."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.data import tensor
from unifiedopt.display.terminal import progress_bars
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnifiedOptError
from unifiedopt.options import NON_NEGATIVE, POSITIVE, Number, flag
from unifiedopt.teaching.outcome import Comparison, check_destination
from unifiedopt.teaching.problems.base import Problem, Surface
from unifiedopt.teaching.problems.custom import check_start, find_problem
from unifiedopt.teaching.race.entries import Competitor, Entry, resolve_all
from unifiedopt.teaching.race.tuning import RateBudget, tune

MAX_ENTRIES, MAX_RATES, MAX_SEEDS, MAX_STEPS = 24, 50, 50, 100_000
NOISY_SEEDS = 5

Destination = str | os.PathLike[str]


def compare(
    *entries: Any,
    problem: str | Callable[..., Any] = "rosenbrock",
    start: Any = None,
    steps: int | None = None,
    learning_rate: Any = None,
    rates: Sequence[float] | None = None,
    seeds: int | None = None,
    noise: float | None = None,
    backend: str | None = None,
    title: str | None = None,
    calm: bool = True,
    out: Destination | Sequence[Destination] = (),
    progress: bool = True,
) -> Comparison:
    """Run optimizers on a problem, each at its own best rate. A notebook shows the result as a page.

    Args:
        entries: texts such as "adam:beta_1=0.8,like=keras,backend=torch", `Entry` objects or optimizers;
            or one list of them; or one dict from label to entry. None gives the problem's own selection.
        problem: a name in `PROBLEMS`, a formula in x and y, "file.py:function", or a function of
            (x, y) or (weights) written with operators and `uo.ops`.
        start: the first point. Your own function needs one.
        steps: updates in each run.
        learning_rate: fixes the rate of the entries that give none, in place of tuning.
        rates: the rates to try, in place of the two-round search. An empty list runs fixed rates only.
        seeds: repeats of each run, on a problem that draws random numbers.
        noise: standard deviation of Gaussian noise on the gradients of a function of x and y.
        backend: for the entries that name none.
        title: replaces the problem's title and its line of explanation.
        calm: draw a tuned entry at a lower rate where its best one gives a wild path. The ranking stays the same.
        out: files to write: .html, .png, .svg, .pdf, .gif or .csv.
        progress: show a progress bar, in a terminal.
    """
    destinations = [out] if isinstance(out, str | os.PathLike) else list(out)
    for destination in destinations:
        check_destination(destination)
    calm = flag("calm", calm)
    task = _adjust(find_problem(problem, start), steps, seeds, noise, title)
    rates = _check_rates(rates)
    competitors = _number_repeats(resolve_all(_collect(entries, task), task, learning_rate, backend, bool(rates)))
    budget = RateBudget.of(task, rates if any(each.shares_rates for each in competitors) else ())
    for competitor in competitors:
        if competitor.fixed_rate is None and not budget.rates:
            raise InvalidValueError(f"there are no rates to try, so {competitor.label} needs a learning_rate")
    backends = list(dict.fromkeys(competitor.backend for competitor in competitors))
    task = replace(task, dtype="float64" if all(map(_holds_float64, backends)) else "float32")
    for name in backends:
        with registry.use_backend(name):
            check_start(task)
    runs = sum(map(budget.runs_for, competitors))
    with progress_bars(wanted=progress) as bars:
        results = tune(task, competitors, budget, partial(bars.advance, bars.add_task(f"{runs} runs", total=runs)))
    comparison = Comparison(task, budget, results, calm)
    for destination in destinations:
        comparison.save(destination)
    return comparison


def _collect(given: Sequence[Any], problem: Problem) -> list[Entry]:
    chosen = given[0] if len(given) == 1 and isinstance(given[0], list | tuple | Mapping) else given
    if len(chosen) > MAX_ENTRIES:
        raise InvalidValueError(f"a comparison can have {MAX_ENTRIES} entries, got {len(chosen)}")
    if given and not chosen:
        raise InvalidValueError("entries is empty; name an optimizer, or leave it out for the problem's own")
    if isinstance(chosen, Mapping):
        return [Entry.of(entry).labelled(label) for label, entry in chosen.items()]
    return [Entry.of(entry) for entry in chosen or problem.suggested]


def _number_repeats(competitors: list[Competitor]) -> list[Competitor]:
    numbered: dict[str, Competitor] = {}
    for competitor in competitors:
        label, count = competitor.label, 1
        while label in numbered:
            count += 1
            label = f"{competitor.label} #{count}"
        numbered[label] = replace(competitor, label=label)
    return list(numbered.values())


def _adjust(problem: Problem, steps: Any, seeds: Any, noise: Any, title: Any) -> Problem:
    if noise is not None:
        if not isinstance(problem, Surface):
            raise InvalidValueError(f"noise applies to functions of x and y, and {problem.title!r} is not one")
        noise = NON_NEGATIVE("noise", noise)
        problem = replace(problem, noise=noise, seeds=NOISY_SEEDS if noise else 1)
        problem = replace(problem, target=None) if noise else problem  # luck would decide which run stays below it
    if steps is not None:
        problem = replace(problem, steps=_count("steps", steps, MAX_STEPS))
    if seeds is not None:
        if _count("seeds", seeds, MAX_SEEDS) > problem.seeds == 1:
            raise InvalidValueError(f"seeds={seeds} would repeat one run: this problem has no noise")
        problem = replace(problem, seeds=int(seeds))
    if title is not None:
        if not isinstance(title, str):
            raise InvalidTypeError(f"title must be text, got {title!r}")
        problem = replace(problem, title=title, lesson="")
    return problem


def _count(name: str, value: Any, limit: int) -> int:
    return int(Number(f"a whole number from 1 to {limit}", lambda x: 1 <= x <= limit, whole=True)(name, value))


def _check_rates(rates: Any) -> Sequence[float] | None:
    if rates is None:
        return None
    if not isinstance(rates, list | tuple | np.ndarray):
        raise InvalidTypeError(f"rates must be a list of numbers, got {rates!r}")
    if len(rates) > MAX_RATES:
        raise InvalidValueError(f"rates can hold {MAX_RATES} numbers, got {len(rates)}")
    return [POSITIVE(f"rates[{index}]", rate) for index, rate in enumerate(rates)]


def _holds_float64(backend: str) -> bool:
    """False for JAX without its 64-bit mode, which is the user's to switch on."""
    with registry.use_backend(backend):
        try:
            tensor(np.zeros(1))
        except UnifiedOptError:
            return False
    return True
