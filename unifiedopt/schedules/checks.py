"""Checks of schedule arguments. Each takes a label and a value, and returns the value in its plain form."""

import math
import numbers
import reprlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from unifiedopt.errors import InvalidTypeError, InvalidValueError

Check = Callable[[str, Any], Any]
MAX_STEP = 2**63  # every whole number that a config's 64-bit "never" can hold


def number(wanted: str, accepts: Callable[[float], bool], whole: bool = False) -> Check:
    def check(label: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise InvalidTypeError(f"{label} must be {wanted}, got {reprlib.repr(value)}")
        try:
            plain = float(value)
        except OverflowError:
            raise InvalidValueError(f"{label} must be {wanted}, got one too large for a float") from None
        if not math.isfinite(plain) or not accepts(plain) or (whole and not plain.is_integer()):
            raise InvalidValueError(f"{label} must be {wanted}, got {reprlib.repr(value)}")
        return int(math.floor(value)) if whole else plain

    return check


finite = number("a finite number", lambda value: True)
non_negative = number("a finite number of at least 0", lambda value: value >= 0)
positive = number("a finite number above 0", lambda value: value > 0)
fraction = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
shift = number("a whole number", lambda value: abs(value) <= MAX_STEP, whole=True)
count = number("a whole number of at least 0", lambda value: 0 <= value <= MAX_STEP, whole=True)
length = number("a whole number of at least 1", lambda value: 1 <= value <= MAX_STEP, whole=True)


def flag(label: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidTypeError(f"{label} must be True or False, got {reprlib.repr(value)}")
    return bool(value)


def one_of(*choices: str) -> Check:
    def check(label: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            wanted = ", ".join(map(repr, choices))
            raise InvalidValueError(f"{label} must be one of {wanted}, got {reprlib.repr(value)}")
        return value

    return check


def optional(check: Check) -> Check:
    return lambda label, value: None if value is None else check(label, value)


def each(check: Check) -> Check:
    def check_all(label: str, values: Any) -> tuple[Any, ...]:
        if isinstance(values, np.ndarray):
            values = values.tolist()
        if isinstance(values, str | bytes) or not isinstance(values, Sequence):
            raise InvalidTypeError(f"{label} must be a list, got {reprlib.repr(values)}")
        return tuple(check(f"{label}[{index}]", value) for index, value in enumerate(values))

    return check_all


def boundaries(label: str, values: Any) -> tuple[int, ...]:
    steps: tuple[int, ...] = each(count)(label, values)
    if any(later <= earlier for earlier, later in pairwise(steps)):
        raise InvalidValueError(f"{label} must increase, got {reprlib.repr(list(steps))}")
    return steps
