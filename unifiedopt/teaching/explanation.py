"""`explain`: one optimizer's equation, source, options, conventions and first steps."""

import ast
import inspect
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from unifiedopt.adapters.base import Array
from unifiedopt.display.terminal import plain_text, ruled_table
from unifiedopt.errors import InvalidValueError
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.teaching.race.entries import Entry
from unifiedopt.teaching.variants import describe_rule, find_optimizer, show_value
from unifiedopt.teaching.worked import STEPS, example, example_settings, work_out

SYMBOLS = "w is the weight, g its gradient, η the learning rate, and t = 1, 2, … counts the steps."
ARGUMENTS = "xp is the array library, s the state, and h the options, with the rate h.lr and the count h.t."
HOOKS = "rate", "totals", "advance", "evaluation"
"""What a rule may define beside `update`."""


def explain(optimizer: Any, /, **settings: Any) -> "Explanation":
    """Explain an optimizer, given as for `compare`. Print the result, or let a notebook show it."""
    entry = Entry.of(optimizer)
    extra = Entry(entry.optimizer, **settings)
    for name in ("label", "backend", "schedule"):
        if getattr(entry, name) or getattr(extra, name):
            raise InvalidValueError(f"{name} is a setting of compare, and means nothing to explain")
    title, kind, implied = find_optimizer(entry.optimizer)
    settings = implied | entry.settings | extra.settings
    if settings.pop("engine", "reference") != "reference":
        raise InvalidValueError("explain reads its numbers from the reference engine; leave out engine")
    return Explanation(title, kind, settings)


class Explanation:
    """What `explain` returns. `steps` holds the worked example, as a dict of arrays for each step."""

    def __init__(self, title: str, kind: type[Optimizer], given: dict[str, Any]) -> None:
        self.title, self.kind = title, kind
        self.settings = kind(**given).settings()
        self.equation, self.paper = describe_rule(kind, self.settings)
        hooks = [getattr(kind, name) for name in HOOKS if getattr(kind, name) is not getattr(Optimizer, name)]
        self.source = "\n".join(map(_source, _with_helpers([kind.update, *hooks])))
        self._given = example_settings(kind) | given
        self.steps = work_out(kind, self._given)

    def __rich__(self) -> Group:
        loss = example(self.kind)[0]
        numbers = [f"{name} = {show_value(self._given[name])}" for name in example_settings(self.kind)]
        sections: dict[str, list[RenderableType]] = {
            "Equation": [Text(self.equation), Text(SYMBOLS, "dim")],
            "Paper": [Text(self.paper)],
            "Source": [Text(ARGUMENTS, "dim"), Syntax(self.source, "python", theme="ansi_light", word_wrap=True)],
            "Hyperparameters": [self._options()],
            "State": [Text(self._state())],
            "How the frameworks differ": self._conventions(),
            "The first three steps": [
                Text(f"On the loss {loss}, with {' and '.join(numbers).replace('learning_rate', 'η')}."),
                self._worked(),
            ],
        }
        parts: list[RenderableType] = [Text.assemble((self.title, "bold"), ": ", self._summary())]
        for heading, body in sections.items():
            parts += [Text(f"\n{heading}", "bold underline"), Padding(Group(*body), (0, 0, 0, 2), expand=False)]
        return Group(*parts)

    def __repr__(self) -> str:
        return plain_text(self)

    def _summary(self) -> str:
        if self.title != self.kind.__name__:
            return f"{self.kind.__name__} with {self.title.lower()}=True."
        return inspect.getdoc(self.kind) or ""

    def _options(self) -> Table:
        rows = [
            [name, show_value(self.settings[name]), option.doc]
            for name, option in self.kind.options.items()
            if option is not Optimizer.options.get(name) or name in self._given
        ]
        return _table(["option", "value", "meaning"], rows)

    def _state(self) -> str:
        last, recipe = self.steps[-1], stepper_of(self.kind(**self._given)).recipes.of("w")
        slots, running = (recipe.slots(last["w"].shape, "float64"), recipe.running) if recipe else ({}, {})

        def size(name: str) -> str:
            if name in running:
                return "one number for all weights" if running[name].shared else "one number for each weight"
            if (axis := slots[name].over_axis) is not None:
                return f"an n × n matrix for each weight, where n is the length of its axis {axis}"
            is_whole = last[name].shape == last["w"].shape
            return f"one array for each weight, {'as large as the weight' if is_whole else 'smaller'}"

        lines = [f"{name}: {size(name)}" for name in last if name in slots or name in running]
        return "\n".join(lines) or "None with these settings."

    def _conventions(self) -> list[RenderableType]:
        """What each `like=` changes, and where that takes the example."""
        if not self.kind.conventions:
            return [Text("None of those that like= names has this optimizer.")]
        defaults = self.kind.resolved({})
        given = {name: value for name, value in self._given.items() if name != "like"}
        rows = []
        meanings: dict[str, str] = {}
        for like in (None, *self.kind.conventions):
            values = self.kind.resolved({"like": like})
            changed = [name for name in defaults if name != "like" and values[name] != defaults[name]]
            meanings |= {name: self.kind.options[name].doc for name in changed if name in Optimizer.options}
            changes = ", ".join(f"{name}={show_value(values[name])}" for name in changed)
            reached = work_out(self.kind, given | {"like": like})[-1]["new w"]
            rows.append([like or "(none)", changes or "nothing", _numbers(reached, 8)])
        meanings.pop("learning_rate", None)
        table = _table(["like=", "changes", f"w after the {STEPS} steps below"], rows)
        return [table, *(Text(f"{name}: {doc}", "dim") for name, doc in meanings.items())]

    def _worked(self) -> Table:
        names = list(dict.fromkeys(name for step in self.steps for name in step))
        rows = [[name, *(_numbers(step[name], 4) if name in step else "" for step in self.steps)] for name in names]
        return _table(["", *(f"t = {t}" for t in range(1, STEPS + 1))], rows)


def _with_helpers(functions: list[Any]) -> list[Any]:
    """Some functions, then the functions of the rules that they call."""
    found = list(functions)
    for function in found:
        for node in ast.walk(ast.parse(_source(function))):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                helper = function.__globals__.get(node.func.id)
                if inspect.isfunction(helper) and helper not in found:
                    found.append(helper)
    return found


def _source(function: Any) -> str:
    return textwrap.dedent(inspect.getsource(function)).removeprefix("@staticmethod\n")


def _numbers(values: Array, digits: int) -> str:
    rows = np.reshape(values, (-1, np.atleast_1d(values).shape[-1]))  # a stack shows as one matrix below another
    return "\n".join(" ".join(f"{value + 0.0: .{digits}g}".ljust(digits + 4) for value in row) for row in rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    return ruled_table(header, rows, show_edge=False, pad_edge=False)
