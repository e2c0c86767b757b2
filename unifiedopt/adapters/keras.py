"""Where the Keras part is found. Keras is no backend: it runs on TensorFlow, JAX or torch."""

import importlib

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
