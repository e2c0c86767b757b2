"""The fields that a section may hold, and the check of a tree against them."""

import contextlib
import dataclasses
import difflib
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from unifiedopt.config.syntax.document import Node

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
    with contextlib.suppress(re.error, OverflowError, RecursionError):
        return re.compile(value).pattern if isinstance(value, str) else None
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


def schema(**fields: Any) -> dict[str, Field]:
    """Fields from a shorthand: a default stands for a scalar of its type, a mapping for a section."""

    def field(value: Any) -> Field:
        if isinstance(value, Field):
            return value
        return Field(value) if isinstance(value, Mapping) else Field(KIND_OF_DEFAULT[type(value)], value)

    return {name: field(value) for name, value in fields.items()}


def shown(value: Any) -> str:
    return "null" if value is None else reprlib.Repr().repr(value) if isinstance(value, list) else repr(value)[:80]


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.0) -> str | None:
    spellings = {word.lower(): word for word in valid}
    close = difflib.get_close_matches(name[:100].lower(), spellings, 1, cutoff)
    return spellings[close[0]] if close else None


def unknown(what: str, name: str, node: Node, valid: Iterable[str]) -> Exception:
    return node.place.error(f"unknown {what} {shown(name)}; the nearest valid name is {nearest(name, valid)!r}")


def require_section(path: str, node: Node) -> None:
    if not node.is_section:
        raise node.place.error(f"{path} must be a section of named fields, got {shown(node.value)}")


def scalar(path: str, node: Node, kind: Kind) -> Any:
    value = kind.convert(node.value)
    if value is None:
        raise node.place.error(f"{path} must be {kind.wanted}, got {shown(node.value)}")
    return value
