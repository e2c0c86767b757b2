"""Picking weights by name."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from unifiedopt.errors import InvalidTypeError, InvalidValueError

Pattern: TypeAlias = str | Callable[[str], bool]
"""A regular expression that is searched for in a weight's name, or a predicate of that name."""

Patterns: TypeAlias = Pattern | Sequence[Pattern]


class Names(frozenset[str]):
    """The pattern of exactly these names, for a trainer's groups. `exactly` is the form that can be stored."""

    def __call__(self, name: str) -> bool:
        return name in self


def check_patterns(name: str, value: Any) -> tuple[Pattern, ...]:
    """One pattern or several, as a tuple. A bare string is one pattern, never a list of letters."""
    if value is None:
        return ()
    patterns = tuple(value) if isinstance(value, list | tuple | set | frozenset) and not callable(value) else (value,)
    return tuple(_check_pattern(name, pattern) for pattern in patterns)


def _check_pattern(name: str, pattern: Any) -> Pattern:
    if isinstance(pattern, re.Pattern):
        return pattern.pattern if pattern.flags == re.UNICODE else pattern.search  # type: ignore[return-value]
    if isinstance(pattern, str):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidValueError(f"{name}: {pattern!r} is not a regular expression ({error})") from None
        return pattern
    if callable(pattern):
        return pattern  # type: ignore[no-any-return]
    raise InvalidTypeError(
        f"{name} takes regular expressions or predicates of a weight's name, got {type(pattern).__name__}"
    )


def matches(patterns: Sequence[Pattern], name: str) -> bool:
    return any(re.search(pattern, name) if isinstance(pattern, str) else pattern(name) for pattern in patterns)


def exactly(names: Iterable[str]) -> str:
    """The pattern that matches these names and no other."""
    return f"^({'|'.join(map(re.escape, names))})$"
