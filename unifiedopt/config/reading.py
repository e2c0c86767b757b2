"""What an importer is asked, and what it gives back."""

from dataclasses import dataclass, field
from typing import Any

from unifiedopt.config.schema import WHOLE
from unifiedopt.config.section import ReadingRecord
from unifiedopt.config.syntax.document import Node
from unifiedopt.groups import Group
from unifiedopt.optimizer import Optimizer
from unifiedopt.patterns import Patterns, check_patterns


@dataclass
class Request:
    """The caller's side. An importer removes from `options` the arguments that only it understands."""

    like: str | None
    options: dict[str, Any]
    base: Node | None = None
    record: ReadingRecord = field(default_factory=ReadingRecord)

    def frozen_groups(self, from_file: Patterns = ()) -> list[Group]:
        """The group that the caller's `frozen=` asks for, or else the file's patterns."""
        patterns = check_patterns("frozen", self.options.pop("frozen", from_file))
        return [Group(patterns, frozen=True)] if patterns else []


@dataclass(frozen=True)
class Reading:
    """An optimizer, and how it was understood. `kinds` has upstream's name for each optimizer block."""

    system: str
    kinds: list[str]
    optimizer: Optimizer
    record: ReadingRecord
    planned_steps: int | None = None


def planned_steps(node: Node | None, *names: str) -> int | None:
    """The length of the run, if the file says. It serves display only, so a bad value is no error."""
    found = (node.find(name) for name in names if node)
    steps = next((WHOLE.convert(child.value) for child in found if child), None)
    return steps if steps and 0 < steps < 2**53 else None
