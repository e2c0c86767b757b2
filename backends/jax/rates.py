"""optax schedules as ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unifiedopt import schedules
from unifiedopt.adapters.math import HOST
from unifiedopt.errors import UnifiedOptError
from unifiedopt.schedules import Schedule

from .stages import opened


@dataclass(frozen=True, repr=False)
class OptaxSchedule(Schedule):
    """Any function that optax takes as a schedule. It can be traced, but not saved."""

    function: Callable[[Any], Any]
    factor: float = 1.0

    def rate(self, xp: Any, step: Any) -> Any:
        if xp is HOST:
            return self.factor * float(self.function(int(step)))
        return self.factor * self.function(step.astype(int))


def schedule_from(function: Callable[[Any], Any], factor: float) -> Schedule:
    name, held = opened(function)
    if name == "scale_by_learning_rate":
        function, factor = held["learning_rate"], factor * held["m"]
    try:
        ours = _translate(function) if factor == 1 else None
    except UnifiedOptError:  # arguments that optax takes and our schedule does not
        ours = None
    return ours or OptaxSchedule(function, factor)


def _translate(function: Any) -> Schedule | None:
    def delayed(schedule: Schedule) -> Schedule:
        return schedules.Offset(schedule, s["transition_begin"]) if s["transition_begin"] else schedule

    name, s = opened(function)
    match name:
        case "constant_schedule":
            return schedules.Constant(s["value"])
        case "polynomial_schedule" | "exponential_decay" if list(s) == ["init_value"]:
            return schedules.Constant(s["init_value"])
        case "polynomial_schedule":
            return delayed(schedules.Polynomial(s["init_value"], s["transition_steps"], s["end_value"], s["power"]))
        case "cosine_decay_schedule" if s["exponent"] == 1 and s["decay_steps"] % 1 == 0:
            return schedules.Cosine(s["init_value"], int(s["decay_steps"]), final_fraction=s["alpha"])
        case "exponential_decay" if s["decay_rate"] < 1:
            floor = s["end_value"] or 0.0
            return delayed(
                schedules.Exponential(s["init_value"], s["transition_steps"], s["decay_rate"], s["staircase"], floor)
            )
        case "piecewise_constant_schedule":
            scales, values = dict(sorted((s["boundaries_and_scales"] or {}).items())), [s["init_value"]]
            for scale in scales.values():
                values.append(values[-1] * scale)
            return schedules.ManualSteps(list(scales), values)
        case "join_schedules":
            parts = [_translate(part) for part in s["schedules"]]
            return None if None in parts else schedules.Join(parts, list(s["boundaries"]))
    return None
