"""The errors and the warning that unifiedopt raises. Each error is also the fitting built-in."""

import sys
import warnings


class UnifiedOptError(Exception):
    """Base of every error that unifiedopt raises on purpose."""

    ag_pass_through = True  # TensorFlow's AutoGraph would raise another class in its place


class InvalidValueError(UnifiedOptError, ValueError):
    """An argument is of the right kind, but its value, shape or structure cannot be used."""


class InvalidTypeError(UnifiedOptError, TypeError):
    """An argument is of the wrong kind, or is not one that the call takes."""


class RowIndexError(InvalidValueError, IndexError):
    """A sparse gradient names a row that its weight does not have."""


class MissingDependencyError(UnifiedOptError, ImportError):
    """A framework or an optional package is needed and cannot be imported."""


class FileAccessError(UnifiedOptError, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileAccessError, FileNotFoundError):
    """A file, or the folder that is to hold it, does not exist."""


class UnsupportedError(UnifiedOptError, RuntimeError):
    """The call cannot give the right result in this set-up."""


class UnifiedOptWarning(UserWarning):
    """The call works, but probably not as its author meant."""


def warn(message: str) -> None:
    """Warn, and point at the user's line."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("unifiedopt"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UnifiedOptWarning, stacklevel=level)
