"""The forms that `learning_rate` can take."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from unifiedopt.errors import InvalidTypeError
from unifiedopt.options import Number
from unifiedopt.schedules import Schedule

LearningRate: TypeAlias = float | Schedule | Callable[[int], float] | Callable[[str, int], float]

check_rate_value = Number("a finite number >= 0", lambda x: x >= 0)
_check_constant = Number("a finite number >= 0, a schedule or a function of the step", lambda x: x >= 0)


def check_learning_rate(name: str, value: Any) -> Any:
    if not callable(value):
        return _check_constant(name, value)
    if not isinstance(value, Schedule) and not (_accepts(value, 1) or _accepts(value, 2)):
        raise InvalidTypeError(
            f"{name} must be a function of (step) or of (weight name, step), got {value!r}"
        )
    return value


def depends_on_name(rate: LearningRate) -> bool:
    return callable(rate) and not isinstance(rate, Schedule) and not _accepts(rate, 1)


def _accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True
