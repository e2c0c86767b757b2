"""State in fewer bits: how values are decoded before a step and encoded after it, for any rule and engine.

Rounding to the nearest would lose every change that is smaller than half a unit, as most of Adam's v are. So a value
goes up or down at random, with the chances that keep its mean. The noise depends on the update's number alone.
"""

from collections.abc import Mapping

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.program.slots import LEVELS, scale_of

FRACTION_BITS = {"bfloat16": 7, "float16": 10}
LEAST_BINADE = {"bfloat16": 2.0**-119, "float16": 2.0**-14}
"""Smaller values are rounded to the same unit as this. For bfloat16 that keeps the unit a normal float32."""
LEAST_SCALE = 2.0**-122
REMAINDER_UNITS = 2.0**16
GOLDEN_STEP = 20251 / 2**15
"""Multiples of this fill [0, 1) evenly, so the rounding errors within a block cancel."""


def noise(xp: Namespace, like: Tensor, t: Tensor, dtype: str) -> Tensor:
    """For each value of `like`, a number in [0, 1) that is uniform, and independent of that of any other update."""
    return _modulo(xp, xp.lanes(like, dtype) * GOLDEN_STEP + _scrambled(xp, t), 1.0)


def _scrambled(xp: Namespace, t: Tensor) -> Tensor:
    """A Feistel cipher on two halves of 12 bits. Every step is exact in float32, so all backends agree."""
    left, right = _modulo(xp, xp.floor(t / 4096), 4096), _modulo(xp, t, 4096)
    for factor, offset in (2531, 1237), (1597, 3079), (3413, 811):
        mixed = xp.floor(right * _modulo(xp, right * factor + offset, 4096) / 64)
        left, right = right, _modulo(xp, left + mixed, 4096)
    return (right * 8 + xp.floor(left / 512)) / 2**15


def _modulo(xp: Namespace, x: Tensor, power_of_two: float) -> Tensor:
    return x - (xp.floor(x) if power_of_two == 1 else xp.floor(x / power_of_two) * power_of_two)


def decoded(xp: Namespace, arrays: Mapping[str, Tensor], name: str, stored: str | None, dtype: str) -> Tensor:
    """The values of the slot `name`, which is `stored` in that dtype, or as it is."""
    if stored is None:
        return arrays[name]
    code = xp.cast(arrays[name], dtype)
    if stored not in LEVELS:
        return code
    square = code * code
    return square * (square if stored == "uint8" else code * xp.abs(code)) * xp.spread(arrays[scale_of(name)], code)


def encoded(xp: Namespace, name: str, x: Tensor, stored: str | None, threshold: Tensor) -> dict[str, Tensor]:
    """The inverse of `decoded`. `threshold` is `noise`, or 0.5 for the nearest."""
    if stored is None:
        return {name: x}
    if stored not in LEVELS:
        return {name: _rounded(xp, x, stored, threshold)[0]}
    # A code c stands for c⁴ times its block's scale, which spans nine decades.
    levels = float(LEVELS[stored])
    scale = xp.maximum(xp.block_max(x) * levels**-4, LEAST_SCALE)
    size = xp.abs(x) * xp.spread(1 / scale, x)
    root = xp.sqrt(xp.sqrt(size))
    low = xp.where(root < levels - 1, xp.floor(root), levels - 1)  # NaN takes a valid code, and stays in the scale
    threshold = xp.where(root < 1, 0.0, threshold)  # nothing is rounded to 0, since a rule may divide by it
    high = low + 1
    below, above = (low * low) * (low * low), (high * high) * (high * high)
    code = xp.where(threshold * (above - below) < size - below, high, low)
    return {name: xp.cast(code if stored == "uint8" else xp.where(x < 0, -code, code), stored), scale_of(name): scale}


def split(xp: Namespace, x: Tensor, half: str) -> tuple[Tensor, Tensor]:
    """A float32 as the nearest value of `half`, and an int16 that holds the rest exactly.

    Ties go up and not to the even value, which would take one remainder more than 16 bits have.
    """
    weight, rest = _rounded(xp, x, half, 0.5)
    return weight, xp.cast(rest * REMAINDER_UNITS, "int16")


def joined(xp: Namespace, weight: Tensor, remainder: Tensor, half: str) -> Tensor:
    """The inverse of `split`. A remainder is relative to its weight, so a weight that the user has edited holds."""
    w, rest = (
        xp.cast(weight, "float32"),
        xp.cast(remainder, "float32") * (2.0 ** -FRACTION_BITS[half] / REMAINDER_UNITS),
    )
    # Just below a power of two the unit is half as large. And a bfloat16 that was set to 0 must get no unit at all.
    return w + rest * xp.binade(w + 0.5 * rest * xp.abs(w), LEAST_BINADE[half] if half == "float16" else 0.0)


def _rounded(xp: Namespace, x: Tensor, half: str, threshold: Tensor) -> tuple[Tensor, Tensor]:
    """`x` in half precision, and what that lacks in units of its last place."""
    binade, units = xp.binade(x, LEAST_BINADE[half]), 2.0 ** FRACTION_BITS[half]
    exact = x / binade * units
    whole = xp.floor(exact + threshold)
    return xp.cast(whole * (1 / units) * binade, half), exact - whole
