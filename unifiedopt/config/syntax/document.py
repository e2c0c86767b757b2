"""The tree that every format is parsed into, and the limits on its size."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unifiedopt.errors import InvalidValueError

MAX_BYTES = 4 * 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 64
LONGEST_NUMBER = 100


class Place(NamedTuple):
    """A file, or a name for data that came from no file, and a line in it."""

    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"

    def error(self, message: str) -> InvalidValueError:
        return InvalidValueError(f"{self}: {message}")


@dataclass(frozen=True)
class Entries:
    """A mapping's (name, node) pairs in order. A name may repeat."""

    pairs: tuple[tuple[str, "Node"], ...] = ()

    def __repr__(self) -> str:
        return "a section"


@dataclass(frozen=True)
class Node:
    """`Entries`, a list of nodes or a scalar, with the place of its name."""

    value: Any
    place: Place

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def is_section(self) -> bool:
        return isinstance(self.value, Entries)

    @property
    def pairs(self) -> tuple[tuple[str, "Node"], ...]:
        return self.value.pairs if isinstance(self.value, Entries) else ()

    @property
    def fields(self) -> dict[str, "Node"]:
        """The entries by name; the last of a repeated name wins."""
        return dict(self.pairs)

    def find(self, *path: str) -> "Node | None":
        if not path:
            return self
        child = self.fields.get(path[0])
        return None if child is None else child.find(*path[1:])

    def plain(self) -> Any:
        if self.is_section:
            return {name: node.plain() for name, node in self.pairs}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value


def section_node(fields: Mapping[str, Node], place: Place) -> Node:
    return Node(Entries(tuple(fields.items())), place)


def nested(by_path: Mapping[str, Any]) -> dict[str, Any]:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    tree: dict[str, Any] = {}
    for path, value in by_path.items():
        *parents, name = path.split(".")
        level = tree
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = value
    return tree


class SizeBudget:
    """Counts values as they are read, so that an oversized config is refused part-way."""

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, place: Place, depth: int, values: int = 1) -> None:
        self.spent += values
        if depth > MAX_DEPTH:
            raise too_deep(place)
        if self.spent > MAX_VALUES:
            raise place.error(f"a config may hold at most {MAX_VALUES:,} values, aliases expanded")


def too_deep(place: Place) -> InvalidValueError:
    return place.error(f"a config may be nested at most {MAX_DEPTH} levels deep")


def not_valid(language: str, problem: str, text: str, place: Place) -> InvalidValueError:
    """A syntax error that quotes the line, since a parser's own message does not show a tab or a stray character."""
    line = text.split("\n")[place.line - 1 : place.line] if place.line else []
    return place.error(f"not valid {language}: {problem}" + "".join(f", in {each[:80]!r}" for each in line if each))


def from_data(data: Any, source: str, places: Iterator[Place] | None = None) -> Node:
    """The tree of Python mappings, lists and scalars. `places` gives the place of each name, in reading order."""
    budget, places = SizeBudget(), places or itertools.repeat(Place(source))

    def build(value: Any, place: Place, depth: int) -> Node:
        budget.spend(place, depth)
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, Mapping | Entries):
            pairs = value.pairs if isinstance(value, Entries) else value.items()
            value = Entries(tuple((str(name), build(item, next(places), depth + 1)) for name, item in pairs))
        elif isinstance(value, list | tuple):
            value = [build(item, place, depth + 1) for item in value]
        return Node(value, place)

    return build(data, Place(source), 0)
