"""Reads a section's values, and records for each where it came from."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from unifiedopt.config.schema import REQUIRED, Kind, Schema, require_known, require_section, scalar, shown
from unifiedopt.config.syntax.document import Node, Place, section_node
from unifiedopt.errors import InvalidTypeError, InvalidValueError, nearest, unknown

LIKELY_TYPO = 0.88  # the similarity from which a name counts as misspelt; no real field is this close to another


@dataclass
class ReadingRecord:
    """What was read: each value with its place (None for a default), and what the user should know."""

    values: dict[str, tuple[Any, Place | None]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def refuse_typos(node: Node, known: Schema) -> None:
    """For a section whose unknown fields are skipped: refuses those that look misspelt, or one level too high."""
    homes = {inner: name for name, spec in known.items() if not isinstance(spec.kind, Kind) for inner in spec.kind}
    for name, child in node.fields.items():
        if name in known:
            continue
        if name in homes:
            raise child.place.error(f"{shown(name)} belongs inside {homes[name]}")
        if close := nearest(name, [valid for valid in known if abs(len(valid) - len(name)) <= 3], LIKELY_TYPO):
            raise child.place.error(unknown("field", name, [close]))


@contextlib.contextmanager
def errors_at(place: Place, path: str) -> Iterator[None]:
    """Adds the place in the config to the complaint of a schedule or an optimizer."""
    try:
        yield
    except (InvalidValueError, InvalidTypeError) as error:
        raise place.error(f"{path}: {error}") from None


class Section:
    def __init__(self, node: Node, schema: Schema, path: str, record: ReadingRecord) -> None:
        require_section(path or "the config", node)
        self.fields, self.place = node.fields, node.place
        self.schema, self.path, self.record = schema, path, record

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def __contains__(self, name: str) -> bool:
        return name in self.fields and self.fields[name].value is not None

    def __getitem__(self, name: str) -> Any:
        spec, path = self.schema[name], self.path_of(name)
        node = self.fields.get(name)
        assert isinstance(spec.kind, Kind)
        if node is None or (node.value is None and spec.default in (None, REQUIRED)):
            if spec.default is REQUIRED:
                raise self.place.error(f"{path} is required")
            value = spec.default
        elif node.value is None and spec.nullable:
            value = None
        elif not spec.repeated:
            value = scalar(path, node, spec.kind)
        elif isinstance(node.value, list):
            value = [scalar(f"{path}[{index}]", item, spec.kind) for index, item in enumerate(node.value)]
        else:
            raise node.place.error(f"{path} must be a list, got {shown(node.value)}")
        self.record.values[path] = (value, None if node is None else node.place)
        return value

    def section(self, name: str) -> "Section":
        """The section of that name; an absent one is empty."""
        node = self.fields[name] if name in self else section_node({}, self.place)
        return self._child(name, node, self.path_of(name))

    def sections(self, name: str) -> list["Section"]:
        nodes = self.fields[name].value if name in self else []
        return [self._child(name, node, f"{self.path_of(name)}[{index}]") for index, node in enumerate(nodes)]

    def _child(self, name: str, node: Node, path: str) -> "Section":
        schema = self.schema[name].kind
        assert not isinstance(schema, Kind)
        return Section(node, schema, path, self.record)

    def refuse_unknown_fields(self) -> None:
        """In this section and every one inside it."""
        for name, node in self.fields.items():
            require_known("field", name, node, self.schema)
            if name in self and not isinstance(self.schema[name].kind, Kind):
                self.section(name).refuse_unknown_fields()

    def missing(self) -> list[str]:
        required = (name for name, spec in self.schema.items() if spec.default is REQUIRED)
        return [self.path_of(name) for name in required if name not in self]

    def error(self, name: str, problem: str) -> InvalidValueError:
        return self._place_of(name).error(f"{self.path_of(name)} {problem}")

    def note(self, name: str, remark: str) -> None:
        self.record.notes.append(f"{self.path_of(name)} {remark}")

    def warn(self, name: str, remark: str) -> None:
        self.record.warnings.append(f"{self._place_of(name)}: {self.path_of(name)} {remark}")

    def build(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls `kind`; a complaint about the arguments is reported at this section."""
        with errors_at(self.place, self.path):
            return kind(*args, **kwargs)

    def _place_of(self, name: str) -> Place:
        return self.fields[name].place if name in self.fields else self.place
