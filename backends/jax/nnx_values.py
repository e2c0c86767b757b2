"""The values in Flax NNX's variables, which its releases reach in different ways."""

import sys
from typing import Any


def _has_methods(variable: Any) -> bool:
    """Before Flax 0.12.1, the value is an attribute."""
    return hasattr(type(variable), "get_raw_value")


def read(variable: Any) -> Any:
    return variable.get_raw_value() if _has_methods(variable) else variable.raw_value


def write(variable: Any, value: Any) -> None:
    if _has_methods(variable):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


def replaced(variable: Any, value: Any) -> Any:
    """A new variable, which the current trace may change."""
    return variable.replace(value) if _has_methods(variable) else variable.replace(value).copy()


def pure(tree: Any) -> Any:
    """With its value in place of each variable."""
    nnx = sys.modules["flax.nnx"]
    return (getattr(nnx, "as_pure", None) or nnx.pure)(tree)
