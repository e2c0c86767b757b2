"""The kinds of argument that schedules take. An argument's annotation carries its check."""

import reprlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, TypeAlias

import numpy as np

from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.options import NON_NEGATIVE, POSITIVE, Check, Number, flag

MAX_STEP = 2**63  # configs write "never" as the largest 64-bit integer


def _steps(wanted: str, least: int) -> Check:
    """A number of steps, which may be written as a float such as 1e6."""
    check = Number(wanted, lambda value: least <= value <= MAX_STEP and value.is_integer())
    return lambda label, value: int(check(label, value))


finite = Number("a finite number", lambda value: True)
shift = _steps("a whole number", -MAX_STEP)
count = _steps("a whole number >= 0", 0)
length = _steps("a whole number >= 1", 1)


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


NonNegative: TypeAlias = Annotated[float, NON_NEGATIVE]
Positive: TypeAlias = Annotated[float, POSITIVE]
Count: TypeAlias = Annotated[int, count]
Length: TypeAlias = Annotated[int, length]
Flag: TypeAlias = Annotated[bool, flag]
Boundaries: TypeAlias = Annotated[Sequence[int], boundaries]
