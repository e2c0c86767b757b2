"""Why two frameworks' optimizers drift apart."""

from dataclasses import replace
from typing import Any

from unifiedopt import rules
from unifiedopt.diagnosis import sides
from unifiedopt.diagnosis.causes import Cause, switch_each
from unifiedopt.diagnosis.matching import Match, nearest
from unifiedopt.diagnosis.report import Difference
from unifiedopt.diagnosis.sides import Side
from unifiedopt.diagnosis.trials import Bench, Drift
from unifiedopt.errors import InvalidTypeError

__all__ = ["Cause", "Difference", "Drift", "Match", "Side", "diff"]


def diff(*subjects: Any, **settings: Any) -> Difference:
    """How far two optimizers drift apart, which options cause it, and how to make the second match the first.

    `diff("rmsprop", "torch", "keras", momentum=0.9)` compares two frameworks' conventions and imports neither.
    `diff(a, b)` compares the settings of two live optimizers, native or ours, and changes neither.
    """
    words = [isinstance(subject, str) for subject in subjects]
    if words == [True] * 3:
        frameworks = [sides.framework_named(name) for name in subjects[1:]]
        return _explain(*sides.named(rules.find(subjects[0]), frameworks, settings))
    if words != [False] * 2:
        came = ", ".join(type(subject).__name__ for subject in subjects)
        raise InvalidTypeError(
            f"diff takes three names (optimizer, framework, framework) or two optimizers, got ({came})"
        )
    if settings:
        raise InvalidTypeError(f"live optimizers bring their own settings, so diff takes no {next(iter(settings))}")
    pairs = sides.pair_up(*map(sides.live, subjects))
    results = [replace(_explain(a, b), weights=tuple(names) if len(pairs) > 1 else ()) for (a, b), names in pairs]
    worst, *others = sorted(results, key=lambda result: -result.drift.worst)
    return replace(worst, others=tuple(others))


def _explain(a: Side, b: Side) -> Difference:
    bench = Bench(a, b)
    drift, differing = bench.drift(a, b), switch_each(bench, a, b)
    # Between sides that agree, options that cancel each other are no causes.
    causes = tuple(cause for cause in differing if drift.worst and cause.effect.worst)
    dormant = tuple(cause for cause in differing if cause not in causes)
    match = nearest(bench, a, b.framework) if drift.worst else None
    reverse = nearest(bench, b, a.framework) if drift.worst and not (match and match.exact) else None
    return Difference(
        a, b, bench.steps, bench.stride, drift, causes, dormant, match, reverse if reverse and reverse.exact else None
    )
