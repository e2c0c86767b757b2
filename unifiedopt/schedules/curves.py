"""Pieces of formula that several schedules use. Counts enter as floats: JAX refuses integers past 32 bits."""

import math
from typing import Any

LARGEST_LOG = 80.0  # e**80 is finite in float32


def whole_periods(xp: Any, step: Any, period: float) -> Any:
    """floor(step / period), exact even where the division is rounded or done by a reciprocal."""
    nearest = xp.floor(step / period + 0.5)
    return xp.where(nearest * period > step, nearest - 1.0, nearest)


def periods(xp: Any, step: Any, period: float, staircase: bool) -> Any:
    return whole_periods(xp, step, period) if staircase else step / period


def down_to(fraction: float, height: Any) -> Any:
    """A `height` that falls from 1 to 0, made to end on `fraction`."""
    return fraction + (1.0 - fraction) * height


def half_cosine(xp: Any, progress: Any) -> Any:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return 0.5 + 0.5 * xp.cos(math.pi * progress)


def remaining(xp: Any, step: Any, end: float, span: float) -> Any:
    """1 until `span` steps before `end`, then a straight line to exactly 0 at `end`."""
    return xp.minimum(xp.maximum(end - step, 0.0) / span, 1.0)


def ramp(xp: Any, step: Any, steps: float, start: float, end: float) -> Any:
    """The straight line from `start` at step 0 to `end` at `steps`."""
    return start + (end - start) * (xp.maximum(step, 0.0) / steps)


def after_ramp(xp: Any, step: Any, steps: float, start: float, end: float, later: Any) -> Any:
    """`ramp` for the first `steps` steps, if there are any, and then `later`."""
    return xp.where(step < steps, ramp(xp, step, steps, start, end), later) if steps else later


def geometric(xp: Any, base: float, exponent: Any) -> Any:
    """base ** exponent for a constant base, held below overflow."""
    if base < 1.0:
        exponent = xp.maximum(exponent, LARGEST_LOG / math.log(base) if base else 0.0)
    elif base > 1.0:
        exponent = xp.minimum(exponent, LARGEST_LOG / math.log(base))
    return xp.power(base, exponent)


def raised(xp: Any, base: Any, exponent: float) -> Any:
    """base ** exponent for a constant exponent, held below overflow."""
    if exponent == 1.0:
        return base
    if exponent > 1.0:
        base = xp.minimum(base, math.exp(LARGEST_LOG / exponent))
    return xp.power(base, exponent)
