"""Which of the options in which two sides differ make them drift."""

from dataclasses import dataclass
from typing import Any

from unifiedopt.diagnosis.sides import Side
from unifiedopt.diagnosis.trials import Bench, Drift


@dataclass(frozen=True)
class Cause:
    option: str
    a: Any
    b: Any
    meaning: str
    effect: Drift
    """The drift from switching only this option, on whichever side that gives the larger one."""


def switch_each(bench: Bench, a: Side, b: Side) -> list[Cause]:
    """Every option that differs, largest effect first. One can hide another, so each is switched on both sides."""
    if a.rule.update is not b.rule.update:
        return [Cause("rule", a.rule.__name__, b.rule.__name__, "These are different algorithms.", bench.drift(a, b))]
    causes = []
    for name, option in a.rule.options.items():
        first, second = a.settings[name], b.settings[name]
        if name != "like" and first != second:
            effect = bench.drift(a, a.changed(**{name: second})) | bench.drift(b, b.changed(**{name: first}))
            causes.append(Cause(name, first, second, option.doc, effect))
    return sorted(causes, key=lambda cause: -cause.effect.worst)
