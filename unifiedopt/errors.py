"""The errors and the warning that unifiedopt raises, and their shared wording. Each error is also a built-in."""

import reprlib
import sys
import warnings
from collections.abc import Collection, Iterable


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


class RuleError(InvalidTypeError, AttributeError):
    """A rule's formula uses something that cannot be compiled for every backend."""


class UnifiedOptWarning(UserWarning):
    """The call works, but probably not as its author meant."""


def nearest(name: object, valid: Iterable[str], similarity: float = 0.6) -> str | None:
    """The valid name that `name` is probably a slip for. Letter case does not count."""
    import difflib

    spellings = {word.lower(): word for word in valid}
    written = str(name)[:100].lower()
    close = difflib.get_close_matches(written, spellings, cutoff=similarity)
    # difflib counts a swap of two letters as two slips, and so would take "adma" for "adamax".
    return spellings[min(close, key=lambda word: sorted(word) != sorted(written))] if close else None


def unknown(what: str, name: object, valid: Collection[str]) -> str:
    """The message for a name that is not one of `valid`."""
    close = nearest(name, valid)
    advice = f"did you mean {close!r}?" if close else f"choose from {', '.join(valid)}"
    return f"unknown {what} {repr(name[:80]) if isinstance(name, str) else reprlib.repr(name)}; {advice}"


def warn(message: str) -> None:
    """Warn, and point at the user's line."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("unifiedopt"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UnifiedOptWarning, stacklevel=level)
