"""Name patterns that were written for TensorFlow variables, whose names end in ":0"."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from unifiedopt.errors import InvalidTypeError
from unifiedopt.patterns import Pattern, check_patterns

EVERY_NAME = "^"
PLAIN_TEXT = re.compile(r"(?!0$)\^?[\w/-]+")


@dataclass(frozen=True, repr=False)
class TensorFlowName:
    """A predicate that searches `pattern` in a weight's name followed by ":0". A config can hold it."""

    pattern: str

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            raise InvalidTypeError(f"pattern must be a regular expression, got {self.pattern!r}")
        check_patterns("pattern", self.pattern)

    def __call__(self, name: str) -> bool:
        return re.search(self.pattern, name.removesuffix(":0") + ":0") is not None

    def __repr__(self) -> str:
        return f"TensorFlowName({self.pattern!r})"


def tensorflow_patterns(patterns: Iterable[str]) -> list[Pattern]:
    """Plain text matches the same with or without the suffix, so it stays as it is."""
    return [pattern if PLAIN_TEXT.fullmatch(pattern) else TensorFlowName(pattern) for pattern in patterns]
