"""The `learning_rate` message of EasyRec and the Object Detection API, as a schedule."""

from typing import Any

import numpy as np

from unifiedopt import schedules
from unifiedopt.config.proto.messages import chosen
from unifiedopt.config.section import Section


def as_stored(value: float) -> float:
    """Round to protobuf's 32-bit `float`, which matters for a factor that is applied thousands of times."""
    return float(np.float32(value)) if abs(value) <= 1 else value


def read_rate(optimizer: Section, easyrec: bool) -> Any:
    """A schedule, or a number for a constant rate."""
    kind, rate = chosen(optimizer.section("learning_rate"), "a schedule")
    if kind == "constant_learning_rate":
        return rate.build(schedules.Constant, rate["learning_rate"]).learning_rate
    if kind == "exponential_decay_learning_rate":
        return _exponential(rate, easyrec)
    if kind == "manual_step_learning_rate":
        return _manual(rate)
    if kind == "cosine_decay_learning_rate":
        return _cosine(rate, easyrec)
    if kind == "poly_decay_learning_rate":
        names = ("learning_rate_base", "total_steps", "end_learning_rate", "power")
        return rate.build(schedules.Polynomial, *(rate[name] for name in names))
    names = ("learning_rate_base", "hidden_size", "warmup_steps", "step_scaling_rate")
    return rate.build(schedules.Transformer, *(rate[name] for name in names))


def _exponential(rate: Section, easyrec: bool) -> Any:
    decay = (rate["initial_learning_rate"], rate["decay_steps"], as_stored(rate["decay_factor"]))
    options = {name: rate[name] for name in ("staircase", "min_learning_rate", "burnin_steps")}
    burnin = rate["burnin_learning_rate"]
    if burnin and options["burnin_steps"]:
        options |= {"burnin_learning_rate": burnin, "burnin": "ramp" if easyrec else "flat"}
    elif burnin and easyrec:
        raise rate.error("burnin_learning_rate", "needs burnin_steps of at least 1, got 0")
    elif burnin:
        rate.note("burnin_learning_rate", "has no effect, as burnin_steps is 0")
    return rate.build(schedules.Exponential, *decay, **options)


def _manual(rate: Section) -> Any:
    first = rate["initial_learning_rate"]
    entries = [(entry["step"], entry["learning_rate"]) for entry in rate.sections("schedule")]
    if not entries:
        raise rate.error("schedule", "needs at least one entry, got none")
    steps, values = zip(*entries)
    if steps[0] == 0:
        raise rate.error("schedule", "must start after step 0, whose rate is initial_learning_rate")
    return rate.build(schedules.ManualSteps, steps, (first, *values), rate["warmup"])


def _cosine(rate: Section, easyrec: bool) -> Any:
    peak, total = rate["learning_rate_base"], rate["total_steps"]
    start, warmup = rate["warmup_learning_rate"], rate["warmup_steps"]
    if peak < start and (warmup or easyrec):
        raise rate.error("warmup_learning_rate", f"must be at most learning_rate_base ({peak}), got {start}")
    return rate.build(schedules.Cosine, peak, total, warmup, start if warmup else 0.0, rate["hold_base_rate_steps"])
