"""Fast paths rest on interfaces that nobody promises to keep, so each is tried before a step depends on it."""

from collections.abc import Callable
from typing import TypeVar

from unifiedopt.errors import warn

Result = TypeVar("Result")
_failed: set[str] = set()


def attempt(what: str, trial: Callable[[], Result]) -> Result | None:
    """The result of `trial`, or None if it fails or gives None. `what` then warns once, and is not tried again."""
    if what in _failed:
        return None
    try:
        result, reason = trial(), "it gave a wrong result"
    except MemoryError:
        raise
    except Exception as error:  # an interface that has changed can fail in any way
        result, reason = None, f"{type(error).__name__}: {str(error)[:200]}"
    if result is None:
        _failed.add(what)
        warn(f"{what} cannot be used here, so steps take a slower way to the same result ({reason})")
    return result
