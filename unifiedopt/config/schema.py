"""The fields that a section may hold, and the check of a tree against them."""

import contextlib
import dataclasses
import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

from unifiedopt.config.syntax.document import Node
from unifiedopt.errors import InvalidValueError, unknown
from unifiedopt.patterns import check_patterns

REQUIRED: Any = object()
Schema = Mapping[str, "Field"]


@dataclasses.dataclass(frozen=True)
class Kind:
    """A kind of scalar. `convert` gives its plain value, or None for a value of another kind."""

    wanted: str
    convert: Callable[[Any], Any]


def _number(value: Any) -> float | None:
    # Strings count: protobuf's JSON quotes 64-bit integers, and PyYAML leaves 1e-4 a string.
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value) if math.isfinite(float(value)) else None
    return None


def _whole(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and number.is_integer() else None


def _pattern(value: Any) -> str | None:
    with contextlib.suppress(InvalidValueError):
        return value if isinstance(value, str) and check_patterns("pattern", value) else None
    return None


NUMBER = Kind("a finite number", _number)
WHOLE = Kind("a whole number", _whole)
FLAG = Kind("true or false", lambda value: bool(value) if isinstance(value, int) and value in (0, 1) else None)
TEXT = Kind("a string", lambda value: value if isinstance(value, str) else None)
PATTERN = Kind("a regular expression", _pattern)
KIND_OF_DEFAULT = {float: NUMBER, int: WHOLE, bool: FLAG, str: TEXT}


@dataclasses.dataclass(frozen=True)
class Field:
    """A scalar or a section. Of the fields marked `alternative`, a protobuf message holds only one."""

    kind: Kind | Schema
    default: Any = None
    repeated: bool = False
    alternative: bool = False
    nullable: bool = False  # null may switch off a default


REQUIRED_NUMBER, REQUIRED_WHOLE = Field(NUMBER, REQUIRED), Field(WHOLE, REQUIRED)
OPTIONAL_NUMBER, OPTIONAL_PATTERNS = Field(NUMBER), Field(PATTERN, repeated=True)


def schema(**fields: Any) -> dict[str, Field]:
    """Fields from a shorthand: a default stands for a scalar of its type, a mapping for a section."""

    def field(value: Any) -> Field:
        if isinstance(value, Field):
            return value
        return Field(value) if isinstance(value, Mapping) else Field(KIND_OF_DEFAULT[type(value)], value)

    return {name: field(value) for name, value in fields.items()}


def shown(value: Any) -> str:
    return "null" if value is None else reprlib.repr(value) if isinstance(value, list) else repr(value)[:80]


def require_known(what: str, name: str, node: Node, valid: Collection[str]) -> None:
    if name not in valid:
        raise node.place.error(unknown(what, name, valid))


def require_section(path: str, node: Node) -> None:
    if not node.is_section:
        raise node.place.error(f"{path} must be a section of named fields, got {shown(node.value)}")


def scalar(path: str, node: Node, kind: Kind) -> Any:
    value = kind.convert(node.value)
    if value is None:
        raise node.place.error(f"{path} must be {kind.wanted}, got {shown(node.value)}")
    return value
