"""Runs the trials of `diff`, and rewrites the two tables of differences.md."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unifiedopt.diagnosis.causes import switch_each
from unifiedopt.diagnosis.report import figure, shown
from unifiedopt.diagnosis.sides import Side
from unifiedopt.diagnosis.trials import Bench
from unifiedopt.display.plain import markdown
from unifiedopt.interop.takeover.natives import NATIVES, has_default_rate, natives_of
from unifiedopt.optimizer import RULES, Optimizer

PAGE = Path(__file__).with_name("differences.md")
CASES: list[tuple[str, dict[str, Any]]] = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.9, "weight_decay": 0.01}),
    ("adagrad", {}),
    ("adadelta", {}),
    ("rmsprop", {}),
    ("rmsprop", {"momentum": 0.9}),
    ("adam", {}),
    ("adam", {"amsgrad": True}),
    ("adam", {"weight_decay": 0.01}),
    *((name, {}) for name in ("adamw", "adamax", "nadam", "radam", "lamb", "lars", "lion", "adafactor", "muon")),
]
AGAINST_AUTHORS: list[tuple[str, dict[str, Any]]] = [
    ("schedulefreesgd", {}),
    ("schedulefreesgd", {"warmup_steps": 10}),
    ("schedulefreeadamw", {}),
    ("schedulefreeadamw", {"warmup_steps": 10}),
    ("schedulefreeadamw", {"weight_decay": 0.01}),
    ("prodigy", {}),
    ("ademamix", {}),
]
"""torch lacks these rules, so the first side is their authors' formula, which is ours."""


def frameworks_with(rule: type[Optimizer]) -> list[str]:
    return [like for like, natives in NATIVES.items() if any(native.rule is rule for native in natives.values())]


def with_equal_numbers(rule: type[Optimizer], given: dict[str, Any]) -> list[Side]:
    """Each framework's formula, with the numbers that the first has by default."""
    likes = frameworks_with(rule)
    first = Side(rule, rule.resolved({"like": likes[0], **given})).in_float32().settings
    sides = []
    for like in likes:
        natives = natives_of(like, rule)
        settable = {option for native in natives for a in native.arguments.values() for option in a.options}
        if like == "mlx" and not given.keys() <= settable:  # the others can be given these options in some way
            continue
        numbers = {name: value for name, value in first.items() if isinstance(value, float) and name in settable}
        sides.append(Side(rule, rule.resolved({"like": like, **numbers, **given})))
    return sides


def formulas() -> str:
    rows, compared = [], [(given, with_equal_numbers(RULES[name], given)) for name, given in CASES]
    for name, given in AGAINST_AUTHORS:
        rule = RULES[name]
        compared.append(
            (given, [Side(rule, rule(like=like, **given).settings()) for like in (None, *rule.conventions)])
        )
    for given, (first, *others) in compared:
        title = ", ".join([first.rule.__name__, *(f"`{option}={value}`" for option, value in given.items())])
        bench = Bench(first)
        for other in others:
            drift = bench.drift(first, other)
            causes = [c for c in switch_each(bench, first, other) if c.effect.worst] if drift.worst else []
            named = "<br>".join(f"`{c.option}`: {shown(c.a)} / {shown(c.b)}" for c in causes)
            pair = f"{first.framework} / {other.framework}"
            rows.append([title, pair, figure(drift.ordinary), figure(drift.worst), named])
            title = ""
    return markdown(["Optimizer", "Frameworks", "Ordinary", "Worst", "Causes, largest first"], rows)


def defaults() -> str:
    return markdown(["Optimizer", "Option", *NATIVES], list(_differing_defaults()))


def _differing_defaults() -> Iterator[list[str]]:
    for rule in (RULES[name] for name in dict(CASES)):
        values = {like: rule.resolved({"like": like}) for like in frameworks_with(rule)}
        title = rule.__name__
        for option in rule.options:
            seen = {
                like: v[option]
                for like, v in values.items()
                if option != "learning_rate" or has_default_rate(like, rule)
            }
            seen = {like: value for like, value in seen.items() if value is not None}
            if len(set(seen.values())) > 1 and any(isinstance(value, float) for value in seen.values()):
                yield [title, f"`{option}`", *(shown(seen[like]) if like in seen else "" for like in NATIVES)]
                title = ""


def page() -> str:
    """The page as it is, with each table that starts with the column Optimizer made anew."""
    tables = iter([formulas(), defaults()])
    return re.sub(r"(?m)^\| Optimizer .*(\n\|.*)*", lambda _: next(tables), PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
