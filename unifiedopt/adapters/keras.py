"""Where the Keras part is found. Keras is no backend: it runs on TensorFlow, JAX or torch."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from unifiedopt.adapters.capabilities import Interop
from unifiedopt.errors import MissingDependencyError


def interop() -> Interop:
    try:
        importlib.import_module("keras")
    except ImportError as error:
        raise MissingDependencyError(
            f"Keras cannot be imported ({error}); run pip install keras, and set KERAS_BACKEND to a framework "
            "that is installed: tensorflow, jax or torch"
        ) from error
    return Interop("unifiedopt_backends.keras")


def taking_variables(operation: Callable[..., Any]) -> Callable[..., Any]:
    """`operation`, which gets the value of each Keras variable. JAX and torch do not take one for a tensor."""

    def read(value: Any, variable: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(read(item, variable) for item in value)
        return value.value if isinstance(value, variable) else value

    @functools.wraps(operation)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if variable := getattr(sys.modules.get("keras"), "Variable", None):
            args, kwargs = read(args, variable), {name: read(value, variable) for name, value in kwargs.items()}
        return operation(*args, **kwargs)

    return wrapped
