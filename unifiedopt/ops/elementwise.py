"""Functions of each value by itself."""

from collections.abc import Callable
from typing import Any

from unifiedopt.adapters.math import Math, Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, unknown
from unifiedopt.ops.arguments import as_tensor
from unifiedopt.ops.dispatch import DTYPES, FLOATS, INEXACT, NUMBERS, backend_of, call, dtype_of


def _floating(name: str) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        return call(name, x, floating=True)

    function.__name__ = function.__qualname__ = name
    return function


exp, log, sqrt, tanh, sin, cos = map(_floating, ("exp", "log", "sqrt", "tanh", "sin", "cos"))


def cast(x: Tensor, dtype: Any) -> Tensor:
    """`dtype` is a name such as "float32", or the dtype of a tensor. Gradients pass between floats only."""
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]
    name = name.lower().removesuffix("_")
    if name not in DTYPES:
        raise InvalidValueError(unknown("dtype", name, DTYPES))
    backend = backend_of(x)
    held = backend.math.held_as(name)
    if held != name and name in INEXACT:
        raise InvalidTypeError(f"{backend.name} is not set up for {name}; cast to {held}")
    return x if held == dtype_of(x) else backend.math.cast(x if held in INEXACT else stop_gradient(x), held)


def stop_gradient(x: Tensor) -> Tensor:
    """The value of `x`, as a constant."""
    backend = backend_of(x)
    return getattr(backend.math, "stop_gradient", backend.copy)(x)


def equal(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Unlike `==`, this takes two dtypes on every backend."""
    return call(lambda xp, a, b: xp.equal(a, b), a, b, rounds=False)


def where(condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    """At least one of `a` and `b` is a tensor."""
    condition = cast(as_tensor(condition, b if type(a) in NUMBERS else a), "bool")
    return call(lambda xp, a, b: xp.where(condition, a, b), a, b)


def maximum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """At a tie each side gets half of the gradient."""
    return call(lambda xp, a, b: xp.where(a > b, a, xp.where(a < b, b, _tied(xp, a, b))), a, b)


def minimum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """At a tie each side gets half of the gradient."""
    return call(lambda xp, a, b: xp.where(a < b, a, xp.where(a > b, b, _tied(xp, a, b))), a, b)


def _tied(xp: Math, a: Tensor, b: Tensor) -> Tensor:
    """Also what a NaN selects, so it must depend on both."""
    like = b if type(a) in NUMBERS else a
    if dtype_of(like) not in INEXACT:
        return a
    half = xp.constant(0.5, like)
    return half * a + half * b


def relu(x: Tensor) -> Tensor:
    """The gradient at 0 is 0."""
    return call("relu", x) if dtype_of(x) in INEXACT else call(Math.relu, x)


def abs(x: Tensor) -> Tensor:
    """The gradient at 0 is 0."""
    dtype = dtype_of(x)
    if dtype in FLOATS:
        return call(lambda xp, x: xp.relu(x) + xp.relu(-x), x)
    return x if dtype.startswith(("uint", "bool")) else call("abs", x)


def square(x: Tensor) -> Tensor:
    return call(lambda xp, x: x * x, x)


def power(x: Tensor | float, exponent: Tensor | float) -> Tensor:
    """Both gradients of 0 to the power 0 are 0."""

    def at_zeros(xp: Math, x: Tensor, y: Tensor) -> Tensor:
        """1 to the power 0 has the same value, and no NaN in its gradients."""
        like = y if type(x) in NUMBERS else x
        zero = xp.constant(0.0, like)
        return xp.power(x + cast(xp.logical_and(xp.equal(x, zero), xp.equal(y, zero)), dtype_of(like)), y)

    never_zeros = any(type(value) in NUMBERS and value != 0 for value in (x, exponent))
    return call((lambda xp, x, y: xp.power(x, y)) if never_zeros else at_zeros, x, exponent, floating=True)


def softplus(x: Tensor) -> Tensor:
    return call(lambda xp, x: xp.relu(x) + xp.log1p(xp.exp(xp.where(x > 0, -x, x))), x, floating=True)


def sigmoid(x: Tensor) -> Tensor:
    return call(lambda xp, x: xp.exp(-softplus(-x)), x, floating=True)


def gelu(x: Tensor) -> Tensor:
    """The tanh form."""
    return call("gelu", x, floating=True)
