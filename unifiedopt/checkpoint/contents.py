"""Every array in a nesting of weights and models, with the nesting as plain data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from unifiedopt.adapters.capabilities import Members
from unifiedopt.adapters.layout import LOOSE, Layout, Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.weights.checks import check_owner
from unifiedopt.weights.tree import MAX_DEPTH, Structure, Tree, distinct, places


@dataclass(eq=False)
class Item:
    name: str
    """Its name in the checkpoint."""
    live_name: str
    """Its name in a step. That can differ: a step numbers only the trained Keras layers, a checkpoint all of them."""
    tensor: Tensor
    position: int | None
    """Its index among the tree's leaves. None for a model's untrained state."""
    frozen: bool = False
    layout: Layout | None = None
    buffer: tuple[int, int] | None = None
    """Where arrays are immutable, for untrained state: the index of its model, and its own among that one's buffers."""


class Contents:
    """The arrays that a checkpoint saves or fills. A tensor that changes in place is one item, even if listed twice."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.backend = tree, tree.backend()
        self.backend.models.resolve(tree.leaves)
        self._items: dict[int, Item] = {}
        self._next = self._models = 0
        self.modules: dict[str, Any] = {}
        """The modules that have extra state, by the name of that state."""
        nesting = self._walk(tree.structure, tree.source, ())
        self.items = list(self._items.values())
        for item, name in zip(self.items, distinct(item.name for item in self.items)):
            check_owner(self.backend, f"weight {name!r}", item.tensor)
            item.name = name
        taken = set(tree.names)
        for item in self.items:
            while item.position is None and item.live_name in taken:  # untrained state must not take a weight's name
                item.live_name += "#"
            taken.add(item.live_name)
        self.structure = _named(nesting)

    def _walk(self, structure: Structure, source: Any, path: tuple[str, ...]) -> Any:
        if structure is None:
            position, self._next = self._next, self._next + 1
            name, leaf = self.tree.names[position], self.tree.leaves[position]
            is_loose = isinstance(leaf, self.backend.tensor_types) and self.backend.models.is_layer_weight(leaf)
            framework = self.backend.models.laid_out_by(leaf) or self.backend.name
            layout = Layout(framework, "", LOOSE, "") if is_loose else None
            return self._add(Item(name, name, leaf, position, layout=layout))
        kind, keys, children = structure
        if source is None:
            return None
        if type(kind) is Members:
            return self._model(kind, source, path)
        labels = range(keys) if type(keys) is int else keys
        values = source.values() if isinstance(source, Mapping) else source
        nodes = [
            self._walk(children[index] if children else None, value, (*path, str(key)))
            for index, (key, value) in enumerate(zip(labels, values))
        ]
        if type(keys) is int:
            return {"tuple" if issubclass(kind, tuple) else "list": nodes}
        return {"dict": [[key if type(key) is int else str(key), node] for key, node in zip(keys, nodes)]}

    def _model(self, members: Members, model: Any, path: tuple[str, ...]) -> Any:
        first, self._next = self._next, self._next + len(members.weights)
        index, self._models = self._models, self._models + 1
        parts = self.backend.models.parts(model)
        if parts is None:
            parts = [Part(name, weight, True) for name, weight in zip(members.names(), members.weights)]
        # An immutable array can be both a weight and a buffer.
        sources = [part.tensor if part.trained or self.backend.in_place else None for part in parts]
        positions = [
            place if place is None else first + place for place in places(sources, self.tree.leaves[first : self._next])
        ]
        buffers = iter(range(len(members.buffers)))
        nodes = []
        for part, position in zip(parts, positions):
            name = "/".join((*path, part.name))
            if part.is_extra_state:
                self.modules[name] = part.tensor
                continue
            layout = part.layout and part.layout.within(path)
            live_name = name if position is None else self.tree.names[position]
            item = Item(name, live_name, part.tensor, position, not part.trained, layout)
            item.buffer = (index, next(buffers)) if members.buffers and position is None else None
            nodes.append([part.name, self._add(item)])
        return _by_path(nodes) if type(model) is dict else {"dict": nodes}

    def arrays(self, new: Mapping[Item, Tensor]) -> tuple[list[Tensor], list[list[Tensor]]]:
        """Where arrays are immutable: the tree's leaves and each model's buffers, with these in place of the old."""
        leaves, buffers = list(self.tree.leaves), [list(members.buffers) for members in self.tree.members]
        for item, array in new.items():
            if item.position is not None:
                leaves[item.position] = array
            elif item.buffer:
                buffers[item.buffer[0]][item.buffer[1]] = array
        return leaves, buffers

    def _add(self, item: Item) -> Item:
        return self._items.setdefault(id(item.tensor if self.backend.in_place else item), item)


def _by_path(nodes: list[list[Any]]) -> Any:
    """A model that is a nest of dicts comes back as one."""
    inner: dict[str, Any] = {}
    for name, item in nodes:
        key, is_deeper, rest = name.partition("/")
        inner[key] = [*inner.get(key, []), [rest, item]] if is_deeper else item
    return {"dict": [[key, _by_path(node) if type(node) is list else node] for key, node in inner.items()]}


def _named(node: Any) -> Any:
    if isinstance(node, Item) or node is None:
        return node and node.name
    ((kind, children),) = node.items()
    return {kind: [[c[0], _named(c[1])] if kind == "dict" else _named(c) for c in children]}


def nested(structure: Any, leaf: Callable[[str], Tensor | None], depth: int = 0) -> Any:
    """The nesting that `Contents.structure` describes. A dict leaves out a name for which `leaf` gives None."""
    match structure:
        case _ if depth > MAX_DEPTH + 1:
            pass
        case None:
            return None
        case str():
            return leaf(structure)
        case {"list": list(nodes)}:
            return [nested(node, leaf, depth + 1) for node in nodes]
        case {"tuple": list(nodes)}:
            return tuple(nested(node, leaf, depth + 1) for node in nodes)
        case {"dict": list(pairs)} if all(type(p) is list and len(p) == 2 and type(p[0]) in (str, int) for p in pairs):
            values = [(key, node, nested(node, leaf, depth + 1)) for key, node in pairs]
            return {key: value for key, node, value in values if value is not None or node is None}
    raise InvalidValueError("the checkpoint is damaged: its structure is not a nesting of weights")
