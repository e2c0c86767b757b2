"""Keras 3, on whichever of TensorFlow, JAX and torch it runs. Importing this package does not import Keras.

What is particular to a framework is in that framework's package, as `keras_support`.
"""

import importlib
import importlib.util
import re
import sys
from typing import Any

from unifiedopt.errors import UnsupportedError

FRAMEWORKS = ("tensorflow", "jax", "torch")
OLDEST = (3, 10)


def support(framework: str) -> Any:
    """The framework's `keras_support`. It has `MODELS` and `Steps`.

    Importing it teaches the adapter Keras's variables, and Keras our optimizer.
    """
    if framework not in FRAMEWORKS:
        raise UnsupportedError(f"Keras must run on TensorFlow, JAX or torch, and it runs on {framework}")
    return importlib.import_module(f"..{framework}.keras_support", __name__)


def support_when_imported(framework: str) -> None:
    """For an adapter whose users may never import Keras: set it up once they have, if it runs on this framework."""
    if "keras" in sys.modules:
        _set_up(framework)
    else:
        sys.meta_path.insert(0, _AfterImport(framework))


def _set_up(framework: str) -> None:
    """A Keras that is too old must not keep the framework's own models from training."""
    keras = sys.modules["keras"]
    version = tuple(map(int, re.findall(r"\d+", getattr(keras, "__version__", ""))))
    if version >= OLDEST and keras.backend.backend() == framework:
        support(framework)


class _AfterImport:
    """Keras must know our optimizer before `load_model`, which may come before any call of ours."""

    def __init__(self, framework: str) -> None:
        self._framework, self._is_searching = framework, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "keras" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.origin is not None:
            execute = spec.loader.exec_module

            def execute_and_set_up(module: Any) -> None:
                execute(module)
                if module.__name__ == "keras":  # a loader may serve other modules too
                    _set_up(self._framework)

            spec.loader.exec_module = execute_and_set_up
        return spec
