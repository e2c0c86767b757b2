"""An optimizer as the Python call that makes it, and the steps at which its rate is worth showing."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from unifiedopt.config.names import TensorFlowName
from unifiedopt.groups import Group
from unifiedopt.optimizer import Optimizer
from unifiedopt.schedules import Join, Offset, Product, Schedule, Warmup

INDENT = "    "
MOST_KEY_STEPS = 24
LENGTHS = ("warmup_steps", "burnin_steps", "total_steps", "first_cycle_steps")


def python_call(value: Any, indent: str = "", prefix: str = "", width: float = 100) -> str:
    """Source that makes `value` after `import unifiedopt as uo`, broken into lines where it is long."""
    if isinstance(value, list | tuple):
        opener, closer, items = "[", "]", [("", item) for item in value]
    elif call := _call(value):
        opener, closer, items = f"uo.{call[0]}(", ")", [(f"{name}=", item) for name, item in call[1].items()]
    else:
        return prefix + repr(value)
    parts = [python_call(item, indent + INDENT, name, width) for name, item in items]
    line = f"{prefix}{opener}{', '.join(parts)}{closer}"
    if len(indent + line) <= width and "\n" not in line:
        return line
    return "".join([prefix, opener, *(f"\n{indent}{INDENT}{part}," for part in parts), "\n", indent, closer])


def _call(value: Any) -> tuple[str, dict[str, Any]] | None:
    name = type(value).__name__
    if isinstance(value, Optimizer):
        return name, value.given
    if isinstance(value, Group):
        return name, value.arguments()
    if isinstance(value, Schedule):
        return f"schedules.{name}", value.arguments()
    if isinstance(value, TensorFlowName):
        return f"config.{name}", dataclasses.asdict(value)
    return None


def key_steps(rates: list[Any], planned: int | None) -> list[int]:
    """The first steps, those where a phase ends and their neighbours, and the middle and end of the run."""
    turns = sorted({step for rate in rates for step in _turns(rate) if step > 0})
    last = planned or (turns[-1] if turns else 0)
    near = sorted({step + shift for step in turns for shift in (-1, 0, 1)})
    shown = near if len(near) <= MOST_KEY_STEPS else turns[:MOST_KEY_STEPS]
    return sorted({0, min(last, 1), last // 2, last, *shown})


def _turns(rate: Any) -> Iterator[int]:
    if isinstance(rate, Warmup):
        yield from (rate.steps, *_turns(rate.schedule))
    elif isinstance(rate, Offset):
        yield from (rate.steps + step for step in (0, *_turns(rate.schedule)))
    elif isinstance(rate, Join):
        for start, schedule in zip((0, *rate.boundaries), rate.schedules):
            yield from (start, *(step + start * rate.restart for step in _turns(schedule)))
    elif isinstance(rate, Product):
        yield from (step for schedule in rate.schedules for step in _turns(schedule))
    else:
        value = {name: getattr(rate, name, None) or 0 for name in (*LENGTHS, "hold_steps", "decay_steps")}
        yield from (*(value[name] for name in LENGTHS), *getattr(rate, "boundaries", ()))
        yield value["warmup_steps"] + value["hold_steps"]
        # With total_steps, the decay is the last part of them.
        total, decay = value["total_steps"], value["decay_steps"]
        yield total - decay if total else value["burnin_steps"] + decay
