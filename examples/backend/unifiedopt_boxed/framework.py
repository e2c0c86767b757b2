"""The toy framework: tensors that are not NumPy arrays, their functions, and one optimizer of its own.

It knows nothing of unifiedopt. In a real backend, this is the library that you are adapting.
"""

import operator
from collections.abc import Callable
from typing import Any

import autograd
import autograd.numpy


class Box:
    """A tensor. Assigning to `value` changes it in place."""

    __array_ufunc__ = None  # so that `numpy_scalar * box` is left to the box

    def __init__(self, value: Any) -> None:
        self.value, self.used = value, False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    def astype(self, dtype: str) -> "Box":
        return Box(_unboxed(self).astype(dtype))

    def __float__(self) -> float:
        return float(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)


def _unboxed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_unboxed, value))
    if not isinstance(value, Box):
        return value
    value.used = True
    return value.value


def _boxed(function: Callable[..., Any]) -> Callable[..., Box]:
    return lambda *args, **kwargs: Box(function(*_unboxed(args), **kwargs))


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(b, a)


for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "lt", "le", "gt", "ge", "getitem"):
    setattr(Box, f"__{_name}__", _boxed(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv"):
    setattr(Box, f"__r{_name}__", _boxed(_reflected(getattr(operator, _name))))


def __getattr__(name: str) -> Callable[..., Box]:
    """`sqrt`, `where`, `matmul` and the rest of NumPy's functions, on boxes."""
    if name.startswith("_"):
        raise AttributeError(name)
    return _boxed(getattr(autograd.numpy, name))


def gradients(function: Callable[[list[Box]], Box], boxes: list[Box]) -> list[Box | None]:
    """None for a box that `function` does not compute with."""
    traced: list[Box] = []

    def on_values(values: Any) -> Any:
        traced.extend(Box(value) for value in values)
        return _unboxed(function(traced))

    found = autograd.grad(on_values)([box.value for box in boxes])
    return [Box(gradient) if box.used else None for gradient, box in zip(found, traced)]


def descend(weight: Box, gradient: Box, rate: float) -> None:
    weight.value = weight.value - rate * gradient.value
