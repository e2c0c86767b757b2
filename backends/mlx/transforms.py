"""MLX's lazy graph and its transformations: what can be evaluated, and whether it can be compiled."""

import functools
from typing import Any

import mlx.core as mx

from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor


def evaluate(arrays: Any) -> bool:
    """Compute the arrays in any nesting. False if they are placeholders of `mx.compile` or `mx.vmap`."""
    try:
        mx.eval(arrays)
    except (ValueError, RuntimeError):
        if not is_transforming():
            raise
        return False
    return True


def is_transforming() -> bool:
    """MLX has no call for this, but it refuses to evaluate a placeholder with another error in a transformation."""
    try:
        mx.async_eval(_placeholder())
    except RuntimeError:
        return False
    except ValueError:
        pass
    return True


@functools.cache
def _placeholder() -> Tensor:
    """It is carried out by an exception, since a transformation that ends would unmark it."""

    def interrupt(x: Tensor) -> None:
        raise LookupError(x)

    try:
        mx.vmap(interrupt)(mx.zeros(1))
    except LookupError as error:
        return error.args[0]


@functools.cache
def can_compile() -> bool:
    """On the CPU, MLX calls the system's g++. Without one, `mx.compile` leaves a function as it is."""

    def trial() -> Any:
        result, is_traced = mx.compile(lambda x: (x * x + x, is_transforming()))(mx.ones(2))
        return (is_traced and result.tolist() == [2, 2]) or None

    return bool(attempt("mx.compile", trial))
