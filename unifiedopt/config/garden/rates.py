"""Model Garden's `learning_rate` and `warmup` sections, as a schedule."""

from typing import Any

from unifiedopt import schedules
from unifiedopt.config.section import Section


def read_rate(kind: str, rate: Section) -> Any:
    """A schedule, or a number for a constant rate."""
    if kind == "constant":
        return rate.build(schedules.Constant, rate["learning_rate"]).learning_rate
    if kind == "power_with_offset":
        return _power_with_offset(rate)
    schedule = _curve(kind, rate)
    offset = rate["offset"] if "offset" in rate.schema else 0
    return rate.build(schedules.Offset, schedule, offset, hold=False) if offset else schedule


def with_warmup(kind: str, warmup: Section, rate: Any) -> Any:
    steps = warmup["warmup_steps"]
    if kind == "linear":
        return warmup.build(schedules.Warmup, rate, steps, warmup["warmup_learning_rate"])
    return warmup.build(schedules.Warmup, rate, steps, power=warmup["power"], skip_zero=True)


def with_time_decay(optimizer: Section, rate: Any) -> Any:
    """Legacy Keras's `decay` argument."""
    if not (decay := optimizer["decay"]):
        return rate
    if not isinstance(rate, schedules.Schedule):
        return optimizer.build(schedules.InverseTime, rate, 1, decay)
    return schedules.Product([rate, optimizer.build(schedules.InverseTime, 1, 1, decay)])


def _curve(kind: str, rate: Section) -> Any:
    if kind == "stepwise":
        return rate.build(schedules.ManualSteps, rate["boundaries"], rate["values"], switch="after")
    if kind == "step_cosine_with_offset":
        rate.note("values", "ends on its last value here; upstream gives NaN from the last boundary on")
        return rate.build(schedules.CosineSteps, rate["boundaries"], rate["values"])
    first = rate["initial_learning_rate"]
    if kind == "exponential":
        decay = (rate["decay_steps"], rate["decay_rate"], bool(rate["staircase"]))
        return rate.build(schedules.Exponential, first, *decay)
    if kind == "polynomial":
        names = ("decay_steps", "end_learning_rate", "power", "cycle")
        return rate.build(schedules.Polynomial, first, *(rate[name] for name in names))
    if kind == "cosine":
        return rate.build(schedules.Cosine, first, rate["decay_steps"], final_fraction=rate["alpha"])
    power = rate["power"]
    if kind == "power_linear":
        total, fraction = rate["total_decay_steps"], rate["linear_decay_fraction"]
        if total and fraction:
            return rate.build(schedules.Power, first, power, total_steps=total, linear_decay_fraction=fraction)
    return rate.build(schedules.Power, first, power)


def _power_with_offset(rate: Section) -> Any:
    first, power = rate["initial_learning_rate"], rate["power"]
    offset, ceiling = rate["offset"], rate["pre_offset_learning_rate"]
    decay = rate.build(schedules.Offset, rate.build(schedules.Power, first, power, ceiling), offset)
    if offset < 0:
        return decay
    # The step at the offset itself still has the early rate.
    return rate.build(schedules.Join, [ceiling, decay], [offset + 1], restart=False)
