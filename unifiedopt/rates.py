"""The forms that `learning_rate` can take."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from unifiedopt.errors import InvalidTypeError
from unifiedopt.options import NON_NEGATIVE, Number
from unifiedopt.schedules import Schedule

LearningRate: TypeAlias = float | Schedule | Callable[[int], float] | Callable[[str, int], float]

_check_constant = Number("a finite number >= 0, a schedule or a function of the step", lambda x: x >= 0)


def check_learning_rate(name: str, value: Any) -> Any:
    if not callable(value):
        return _check_constant(name, value)
    if hasattr(value, "parameters") or hasattr(value, "trainable_variables"):
        raise InvalidTypeError(f"{name} got a model; pass the weights to gradient() and apply_gradients() instead")
    if isinstance(value, type):
        raise InvalidTypeError(f"{name} got the class {value.__name__}; call it to make a schedule")
    if not isinstance(value, Schedule) and not (_accepts(value, 1) or _accepts(value, 2)):
        raise InvalidTypeError(f"{name} must be a function of (step) or of (weight name, step), got {value!r}")
    return value


def check_rate_value(name: str, value: Any) -> float:
    """What a function returned. The frameworks' own schedules return scalar tensors."""
    is_scalar_tensor = type(value) is not float and hasattr(value, "shape") and tuple(value.shape) == ()
    return NON_NEGATIVE(name, float(value) if is_scalar_tensor else value)


def depends_on_name(rate: LearningRate) -> bool:
    return callable(rate) and not isinstance(rate, Schedule) and not _accepts(rate, 1)


def _accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # a built-in that does not tell, such as a list's __getitem__
        return arguments == 1
    return True
