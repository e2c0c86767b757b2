"""Importing the packages of the `plot` extra."""

import importlib
from types import ModuleType

from unifiedopt.errors import MissingDependencyError


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f'{module} cannot be imported ({error}); in a clone of unifiedopt, run: pip install ".[plot]"'
        ) from error
