"""What every schedule shares: calling, printing, argument checks and the plain-data form."""

import abc
import dataclasses
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from unifiedopt.adapters.math import HOST
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError


class Schedule(abc.ABC):
    """A learning rate as a function of the step. The first update is step 0."""

    @abc.abstractmethod
    def rate(self, xp: Any, step: Any) -> Any:
        """The formula, on a float `step` of the array library `xp`.

        It runs under traces, so it never branches on `step`, and both arms of a `where` are computable at
        every step, the negative ones that `Offset` can produce included.
        """

    def __call__(self, step: Any) -> Any:
        """The rate as a float for one step, or as a NumPy array for a list or array of steps."""
        if type(step) is int and step >= 0:
            return self.rate(HOST, float(step))
        steps = _as_steps(step)
        if steps.ndim == 0:
            return float(self.rate(HOST, float(steps)))
        return self.rate(np, steps) + np.zeros_like(steps)

    def __post_init__(self) -> None:
        for field in self._fields():
            for check in filter(callable, getattr(field.type, "__metadata__", ())):
                value = check(f"{type(self).__name__}: {field.name}", getattr(self, field.name))
                object.__setattr__(self, field.name, value)
        if conflict := next(self._conflicts(), None):
            raise InvalidValueError(f"{type(self).__name__}: {conflict}")

    def _conflicts(self) -> Iterator[str]:
        """A message for each way in which the arguments, valid one by one, do not fit together."""
        yield from ()

    def _fields(self) -> tuple["dataclasses.Field[Any]", ...]:
        return dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()

    def arguments(self) -> dict[str, Any]:
        """The arguments that make this schedule, without those at their default."""
        values = ((field, getattr(self, field.name)) for field in self._fields())
        return {field.name: value for field, value in values if value != field.default}

    def __repr__(self) -> str:
        shown = (
            f"{name}={list(value) if isinstance(value, tuple) else value!r}" for name, value in self.arguments().items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def to_config(self) -> dict[str, Any]:
        """Every argument as JSON-ready data; `schedules.from_config` reverses it."""
        if not type(self).__module__.startswith(f"{__package__}."):
            raise UnsupportedError(
                f"the schedule {type(self).__name__} is Python code, which a config cannot hold; "
                "compose the rate from unifiedopt.schedules"
            )
        arguments = {field.name: _plain(getattr(self, field.name)) for field in self._fields()}
        return {"type": type(self).__name__, **arguments}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.to_config() if isinstance(value, Schedule) else value


def _as_steps(step: Any) -> Any:
    wrong_type = f"step must be a number or an array of numbers (not a traced value), got {reprlib.repr(step)}"
    try:
        steps = np.asarray(step)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InvalidTypeError(wrong_type) from error
    if steps.dtype.kind not in "iuf":
        raise InvalidTypeError(wrong_type)
    if not (np.isfinite(steps) & (steps >= 0)).all():
        raise InvalidValueError(f"step must be finite and at least 0, got {reprlib.repr(step)}")
    return steps.astype(np.float64)
