"""The forms that `learning_rate` can take, and the rate that is in force."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.errors import InvalidTypeError, UnsupportedError
from unifiedopt.options import NO_WEIGHTS, NON_NEGATIVE, Number
from unifiedopt.schedules import Constant, Schedule

LearningRate: TypeAlias = float | Schedule | Callable[[int], float] | Callable[[str, int], float]

_check_constant = Number("a finite number >= 0, a schedule or a function of the step", lambda x: x >= 0)


class Override(NamedTuple):
    """What a trainer has made of a rate. Every bridge sets its rates through this, and leaves the settings alone."""

    value: Tensor | Callable[[Tensor], Tensor]
    """A number, or a function of the step, which may be traced."""
    scales: bool
    """True: a factor on the rate. False: it replaces the rate, after `multiplier`."""
    multiplier: float = 1.0


@dataclass(eq=False)
class Rate:
    """The learning rate of one group."""

    source: LearningRate
    multiplier: float
    origin: int
    by_name: bool
    override: Override | None = None
    in_trace: Callable[[Tensor], Tensor] | None = None
    """Where a step is traced once and for all: `at`, times any constant factor, as it will be when the step runs."""

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.source, self.multiplier, self.origin, self.by_name

    def __getstate__(self) -> dict[str, Any]:
        """A copy is tied to no trace, and no trainer."""
        override = self.override and self.override._replace(value=float(self.overriding(0)))
        return vars(self) | {"override": override, "in_trace": None}

    def at(self, xp: Namespace, step: Tensor, name: str | None = None) -> Tensor:
        """As the settings give it."""
        source: Any = self.source
        if not callable(source):
            return source * self.multiplier
        step = step + self.origin
        if xp is not HOST:
            if not isinstance(source, Schedule):
                raise UnsupportedError(
                    "a learning_rate that is a Python function cannot follow the step under a trace; "
                    "use a uo.schedules object"
                )
            return source.rate(xp, step * 1.0) * self.multiplier
        if self.by_name and name is None:
            raise InvalidTypeError("this learning rate depends on the weight, so its name is needed too")
        value = source(name, step) if self.by_name else source(step)
        return check_rate_value("the value of learning_rate", value) * self.multiplier

    def in_force(self, xp: Namespace, step: Tensor, name: str | None = None) -> Tensor:
        override = self.override
        if override and not override.scales:
            return self.overriding(step) * override.multiplier
        if self.in_trace and xp is not HOST:
            return self.in_trace(step) * (self.overriding(step) if override and callable(override.value) else 1.0)
        return self.at(xp, step, name) * self.overriding(step) if override else self.at(xp, step, name)

    def overriding(self, step: Tensor) -> Tensor:
        value = self.override.value if self.override else 1.0
        return value(step + self.origin) if callable(value) else value


class TensorRate(Schedule):
    """A tensor that the user changes in place. It is read in every step, and stored as its present value."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def rate(self, xp: Namespace, step: Tensor) -> Tensor:
        backend = registry.owners[type(self.tensor)]
        if xp is HOST or xp is np or not backend.execution.is_tracing():
            return NON_NEGATIVE("the tensor learning_rate", backend.peek(self.tensor).item())
        return backend.math.reshape(backend.scalar(backend.read(self.tensor), "float64", step), ())

    def __repr__(self) -> str:
        return f"<tensor of {self(0)}>"

    def to_config(self) -> dict[str, Any]:
        return Constant(self(0)).to_config()


def check_learning_rate(name: str, value: Any) -> Any:
    if hasattr(value, "shape") and not isinstance(value, np.generic) and (backend := registry.owner(value)):
        if math.prod(value.shape) != 1:
            raise InvalidTypeError(f"{name} must be a single number, got shape {tuple(value.shape)}; {NO_WEIGHTS}")
        if backend.in_place and not backend.execution.is_tracing():
            (rate := TensorRate(value))(0)
            return rate
    if not callable(value):
        return _check_constant(name, value)
    if hasattr(value, "parameters") or hasattr(value, "trainable_variables"):
        raise InvalidTypeError(f"{name} got a model; {NO_WEIGHTS}")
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
