"""YAML. Only plain scalars are ever constructed, so a tag can run no code."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import yaml

from unifiedopt.config.syntax.document import LONGEST_NUMBER, Entries, Node, Place, SizeBudget, not_valid, too_deep

STANDARD = "tag:yaml.org,2002:"
SCALARS = {STANDARD + kind for kind in ("null", "bool", "int", "float")}
LISTS = {STANDARD + kind for kind in ("seq", "python/tuple", "python/list")}
SafeLoader: Any = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


class _Loader(SafeLoader):  # type: ignore[misc]
    """Reads 1e-4 and 1.0e6 as numbers, which YAML 1.1 does not."""


_Loader.add_implicit_resolver(
    STANDARD + "float", re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)[eE][-+]?\d++$"), list("-+.0123456789")
)


@dataclass(frozen=True)
class Unread:
    """Stands for a tagged value. That is an error only where the value is needed."""

    tag: str

    def __repr__(self) -> str:
        return f"a value tagged {self.tag.replace(STANDARD, '!!')}"


def parse(text: str, source: str) -> Node:
    try:
        _check_size(text, source)
        root = yaml.compose(text, _Loader)
        return Node(Entries(), Place(source)) if root is None else _Builder().build(root, Place(source), 0)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise not_valid("YAML", problem, text, Place(source, line)) from None
    except yaml.YAMLError as error:
        raise Place(source).error(f"not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise too_deep(Place(source)) from None


def _check_size(text: str, source: str) -> None:
    """Measures the document, aliases expanded, from its events: before anything recursive sees it."""
    budget, sizes = SizeBudget(), dict[str, int]()
    open_nodes: list[tuple[str, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = budget.spent - before
        elif isinstance(event, yaml.NodeEvent):
            anchor = event.anchor or ""
            place = Place(source, event.start_mark.line + 1 if event.start_mark else None)
            is_alias = isinstance(event, yaml.AliasEvent)
            if is_alias and any(anchor == name for name, _ in open_nodes):
                raise place.error(f"the alias *{anchor} is inside its own anchor, so it is nested without end")
            if isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append((anchor, budget.spent))
            budget.spend(place, len(open_nodes), sizes.get(anchor, 1) if is_alias else 1)


class _Builder:
    def __init__(self) -> None:
        self.constructor, self.budget = yaml.constructor.SafeConstructor(), SizeBudget()

    def build(self, node: Any, place: Place, depth: int) -> Node:
        self.budget.spend(place, depth)

        def child(item: Any, at: Any) -> Node:
            return self.build(item, Place(place.source, at.start_mark.line + 1), depth + 1)

        if isinstance(node, yaml.ScalarNode):
            return Node(self._scalar(node), place)
        if isinstance(node, yaml.SequenceNode) and node.tag in LISTS:
            return Node([child(item, item) for item in node.value], place)
        if isinstance(node, yaml.MappingNode) and node.tag == STANDARD + "map":
            self.constructor.flatten_mapping(node)
            # In YAML a repeated name replaces the earlier one whole.
            pairs = {_name(key): child(item, key) for key, item in node.value}
            return Node(Entries(tuple(pairs.items())), place)
        return Node(Unread(node.tag), place)

    def _scalar(self, node: Any) -> Any:
        if node.tag == STANDARD + "str":
            return node.value
        if node.tag in SCALARS and len(node.value) <= LONGEST_NUMBER:
            with contextlib.suppress(ValueError, LookupError):
                return self.constructor.yaml_constructors[node.tag](self.constructor, node)
        return Unread(node.tag)


def _name(key: Any) -> str:
    return key.value if isinstance(key, yaml.ScalarNode) else "(not a name)"
