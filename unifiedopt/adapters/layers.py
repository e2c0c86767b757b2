"""The walk over a model's layers that gives each array its layout, for any framework."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from unifiedopt.adapters.layout import (
    CHANNELS,
    REVERSED,
    REVERSED_SPACE,
    SPACE,
    VECTOR,
    Composite,
    Flow,
    Kind,
    Layout,
    known,
)

Watcher: TypeAlias = Callable[[str, Any, Callable[[], Any]], Any]
"""Takes a layer's path, the arguments of its call, and a function that makes the call. Returns the call's result."""

PROJECTIONS = {"query": "q|query", "key": "k|key", "value": "v|value", "output": "o|out|output|attention_output|proj"}
"""How the four linear layers of attention are called, as in `q_proj`, `wq` or `to_q`."""
_WATCHING = threading.RLock()
"""Two threads would put each other's replacements back as the originals."""


@dataclass(eq=False)
class Node:
    """A layer in its model."""

    layer: Any
    kind: Kind
    path: str
    sequence: str
    children: dict[str, "Node"] = field(default_factory=dict)
    layouts: dict[str, Layout] = field(default_factory=dict)
    """Of its own arrays, by their names."""
    is_repeat: bool = False
    """The model has listed this layer before."""

    def name(self, own: str) -> str:
        """The dotted name of one of its arrays."""
        return joined(self.path, own)

    def __iter__(self) -> Iterator["Node"]:
        """Each layer once, depth first."""
        if not self.is_repeat:
            yield self
            for child in self.children.values():
                yield from child


@dataclass(frozen=True)
class Layers:
    """How to read the layers of one framework."""

    framework: str
    kind: Callable[[Any], Kind]
    children: Callable[[Any], Iterable[tuple[str, Any]]]
    """With their names, in the order that the layer's `Flow` speaks of."""
    ranks: Callable[[Any], Mapping[str, int]]
    """The number of axes of each of a layer's own arrays."""

    def of(self, model: Any, wrappers: tuple[str, ...] = ()) -> Node:
        """`wrappers` are left out of paths: public ones at the start, private ones anywhere."""
        seen: dict[int, Any] = {}

        def visit(layer: Any, path: str, sequence: str, is_ordered: bool) -> Node:
            node = Node(layer, self.kind(layer), path, sequence, is_repeat=id(layer) in seen)
            if node.is_repeat:
                return node
            seen[id(layer)] = layer
            node.layouts = {name: self._layout(node, name, rank, len(seen)) for name, rank in self.ranks(layer).items()}
            flow = node.kind.flow
            is_ordered = flow in (Flow.CHAIN, Flow.ORDERED) or (flow is Flow.LIST and is_ordered)
            for index, (name, child) in enumerate(self.children(layer)):
                own = "" if name in wrappers and (name.startswith("_") or not path) else name
                place = re.sub(r"[^.]+", f"*{index}", own) if is_ordered else own
                node.children[name] = visit(child, joined(path, own), joined(sequence, place), flow is Flow.ORDERED)
            _mark_composites(node)
            return node

        root = visit(model, "", "", False)
        _Trail().follow(root)
        return root

    def _layout(self, node: Node, name: str, rank: int, place: int) -> Layout:
        kind, role = node.kind, node.kind.roles.get(name)
        layout = Layout(self.framework, node.path, kind.name, name, sequence=node.sequence, place=place)
        if role is None:
            return layout
        spare = max(rank - len(role.axes) + 1, 0)
        space = ("depth", "height", "width")[3 - spare :]
        meanings = {CHANNELS: ("channel",) * spare, SPACE: space, REVERSED_SPACE: [REVERSED + axis for axis in space]}
        axes = tuple(axis for meaning in role.axes for axis in meanings.get(meaning, (meaning,)))
        return layout._replace(
            role=role.name,
            axes=axes if len(axes) == rank else None,
            optional=role.optional,
            inputs=kind.data_format,
            settings=known(kind.settings),
        )


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _mark_composites(node: Node) -> None:
    for name, composite in (node.kind.composites or _attention(node)).items():
        child, _, own = name.rpartition(".")
        holder = node.children.get(child) if child else node
        if holder and own in holder.layouts and holder.layouts[own].axes:
            whole = composite._replace(layer=joined(node.path, composite.layer))
            holder.layouts[own] = holder.layouts[own]._replace(composite=whole)


def _attention(node: Node) -> dict[str, Composite]:
    """Attention is known by the names of its four linear layers, in the frameworks' own and in most others."""
    linear = [name for name, child in node.children.items() if child.kind.name == "linear"]
    found = {}
    for projection, names in PROJECTIONS.items() if len(linear) >= len(PROJECTIONS) else ():
        pattern = rf"(?i)(w_?|to_|linear_)?({names})(_(proj|projection|linear|dense))?"
        matches = [name for name in linear if re.fullmatch(pattern, name)]
        if len(matches) != 1:
            return {}
        for own, layout in node.children[matches[0]].layouts.items():
            if layout.role in ("kernel", "bias"):
                blocks = (f"{projection} {layout.role}",)
                found[f"{matches[0]}.{own}"] = Composite("", "attention", blocks, known(node.kind.settings))
    return found


class _Trail:
    """Follows a value through chains of known layers, to tell each linear layer what it reads and what it makes."""

    def __init__(self) -> None:
        self.lose()

    def lose(self) -> None:
        self._map = self._vector = ""  # the value's order as a feature map, or else as a vector
        self._maker: Node | None = None  # the linear layer that it comes from

    def follow(self, node: Node) -> None:
        kind, flow = node.kind, node.kind.flow
        if flow is Flow.CHAIN and not node.is_repeat:
            for child in node.children.values():
                self.follow(child)
        elif kind.name.endswith("conv"):
            if self._maker and self._map:
                _mark(self._maker, outputs=kind.data_format)
            self._map, self._vector, self._maker = kind.data_format, "", None
        elif kind.name == "linear":
            if self._maker and self._vector:
                _mark(self._maker, outputs=VECTOR)
            _mark(node, inputs=self._vector)
            self._map, self._vector, self._maker = "", VECTOR, node
        elif flow is Flow.FLATTENS and self._map and not self._maker and kind.data_format in ("", self._map):
            self._map, self._vector = "", self._map
        elif flow is Flow.UNFLATTENS and self._maker and self._vector:
            self._map, self._vector = "either", ""
        elif not (flow is Flow.KEEPS or (flow is Flow.KEEPS_CHANNELS and self._map)):
            for child in node.children.values():
                self.lose()
                self.follow(child)
            self.lose()


def _mark(node: Node, **fields: Any) -> None:
    node.layouts = {name: one._replace(**fields) if one.role == "kernel" else one for name, one in node.layouts.items()}


@contextlib.contextmanager
def watched(layers: Iterable[tuple[str, Any]], watcher: Watcher) -> Iterator[None]:
    """In this block, each call of these layers goes through `watcher`. Few frameworks have hooks, so their classes
    get another `__call__`, which passes the calls of all other layers straight on."""
    paths: dict[int, str] = {}
    originals: dict[Any, Any] = {}

    def replacement(owner: type, original: Any) -> Any:
        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            def run() -> Any:
                return original.__get__(layer, type(layer))(*args, **kwargs)

            is_watched = type(layer) is owner and id(layer) in paths
            return watcher(paths[id(layer)], (args, kwargs), run) if is_watched else run()

        call.__wrapped__ = original  # type: ignore[attr-defined]  # some containers read their layers' signatures
        return call

    with _WATCHING, contextlib.ExitStack() as stack:
        for path, layer in layers:
            if callable(layer):
                paths.setdefault(id(layer), path)
                originals[type(layer)] = type(layer).__call__
        for owner, original in originals.items():
            if "__call__" in vars(owner):
                stack.callback(type.__setattr__, owner, "__call__", vars(owner)["__call__"])
            else:
                stack.callback(type.__delattr__, owner, "__call__")
            type.__setattr__(owner, "__call__", replacement(owner, original))
        yield
