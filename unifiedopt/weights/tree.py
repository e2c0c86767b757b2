"""Any nesting of weights as a flat list, with what it takes to name them and put them back."""

import contextlib
import copy
import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.capabilities import Members
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError

Structure: TypeAlias = "tuple[Any, Any, tuple[Structure, ...] | None] | None"
"""None for a tensor. Else (kind, keys, children): `kind` is a container type or `Members`, `keys` is a tuple
for a mapping and a length otherwise, and `children` is None when they are all tensors."""

Buffers: TypeAlias = Sequence[Sequence[Tensor]]
"""Those of each model in a tree."""

MAX_DEPTH = 100
MODEL_KEY = "params"
"""A plain dict with this key may be a model, as Flax Linen's variables are."""
_TENSOR_TYPES = registry.owners.keys()
_CONTAINER_OWNERS: dict[type, Backend] = {}
HOLDERS: dict[type, Callable[[Any], Tensor]] = {}
"""Types that stand for the one weight inside them, as a Keras variable on torch does, and how to get that."""


class Tree:
    """The weights of one call."""

    def __init__(self, source: Any, leaves: list[Tensor], structure: Structure, names: Sequence[str] | None = None):
        self.source, self.leaves, self.structure = source, leaves, structure
        self.given_names = None if names is None else tuple(names)
        self.weight_count = len(leaves)

    @functools.cached_property
    def names(self) -> Sequence[str]:
        """One distinct name for each weight."""
        return self.given_names or distinct(self._labels() or [name for name, _ in self.paths()])

    def paths(self) -> Iterator[tuple[str, bool]]:
        """Each weight's key path, and whether a position in a sequence is part of it."""
        return iter([("weight", False)]) if self.structure is None else _paths(self.structure, "", False)

    def _labels(self) -> list[str] | None:
        flat = self.structure is not None and self.structure[0] in (list, tuple) and self.structure[2] is None
        return self.backend().models.label(list(self.source)) if flat else None

    def backend(self) -> Backend:
        """The backend of the first weight. `checks.check_weight` makes sure that the others share it."""
        found = registry.owners[type(self.leaves[0])]
        chosen = registry.selected()
        if chosen is not None and chosen != found.name:
            raise InvalidTypeError(
                f"the selected backend is {chosen}, but the weights belong to {found.name}; make them with "
                f"uo.variables, or set {registry.VARIABLE}={found.name}"
            )
        return found

    def models(self) -> list[Any]:
        """For each weight, the model that it came in, or None."""
        return list(_models(self.structure))

    @functools.cached_property
    def members(self) -> list[Members]:
        """Those of each model in the nesting."""
        return [members for _, members in _owners(self.structure, "")]

    @functools.cached_property
    def owners(self) -> list[tuple[str, Any]]:
        """The models in the nesting, each after the start of its weights' names."""
        return [(prefix, members.model) for prefix, members in _owners(self.structure, "")]

    def signature(self) -> Any:
        """`structure` without its arrays, which a cache must not keep alive."""
        return _signature(self.structure) if self.members else self.structure

    def holds_model(self) -> bool:
        return any(model is not None for model in self.models())

    def rebuild(self, leaves: Sequence[Any], buffers: Buffers | None = None) -> Any:
        """The same nesting around new weights. Models that change in place get them."""
        own = iter(buffers or ())

        def model(members: Members, values: list[Any]) -> Any:
            new = next(own, None)
            return members.rebuild(values, new) if new else members.rebuild(values)

        return _rebuild(self.structure, self.source, iter(leaves), model)

    def nested(self, values: Sequence[Any], of_buffer: Callable[[Tensor], Any] = lambda buffer: None) -> Any:
        """The same nesting around any values. A model that changes in place becomes a dict by name."""

        def model(members: Members, own: list[Any]) -> Any:
            if members.layout is None or members.lend:
                return dict(zip(members.names(), own))
            return members.rebuild(own, list(map(of_buffer, members.buffers)))

        return _rebuild(self.structure, self.source, iter(values), model)

    @contextlib.contextmanager
    def lent(self, leaves: Sequence[Any], buffers: Buffers) -> Iterator[tuple[Any, Callable[[], Buffers]]]:
        """The nesting around arrays that may be traced, and a function that gives the buffers after a forward pass."""
        own, readers = iter(buffers), []

        def model(members: Members, values: list[Any]) -> Any:
            given = list(next(own))
            if members.lend is None:
                readers.append(given.copy)
                return members.rebuild(values, given) if given else members.rebuild(values)
            lent, changed = stack.enter_context(members.lend(values, given))
            readers.append(changed)
            return lent

        with contextlib.ExitStack() as stack:
            yield _rebuild(self.structure, self.source, iter(leaves), model), lambda: [read() for read in readers]

    def keep_buffers(self, buffers: Buffers) -> None:
        """Give the models that change in place what a forward pass has made of their buffers."""
        for members, new in zip(self.members, buffers):
            if members.lend and new:
                members.rebuild(members.weights, new)
                members.buffers = new

    def flatten_gradients(self, gradients: Any) -> list[Any]:
        """One gradient for each weight, from a nesting like the weights' or, for a model, a list."""
        flat: list[Any] = []
        _flatten_like(self.structure, gradients, flat, ())
        return flat


def flatten(weights: Any) -> Tree:
    if type(weights) not in (list, dict) and isinstance(weights, Iterator):
        weights = list(weights)
        if weights and all(type(item) is tuple and len(item) == 2 and type(item[0]) is str for item in weights):
            # model.named_parameters(). Those of several models, chained, repeat names.
            weights = dict(zip(distinct(name for name, _ in weights), (weight for _, weight in weights)))
    leaves: list[Tensor] = []
    models: list[Members] = []
    structure = _flatten(weights, leaves, models, ())
    if not leaves:
        raise InvalidValueError(
            "there are no weights; a generator such as model.parameters() can be used only once, "
            "and a Keras model must be built first"
        )
    tree = Tree(weights, leaves, structure)
    tree.members = models
    return tree


def unwrapped(value: Any) -> Any:
    """The weight that `value` stands for, if it is one of `HOLDERS`."""
    return HOLDERS[type(value)](value) if type(value) in HOLDERS else value


def flat_tree(leaves: list[Tensor], names: Sequence[str] | None = None) -> Tree:
    """A plain list of weights, optionally under other names than their positions."""
    tree = flatten(leaves)
    if len(tree.leaves) != len(leaves) or tree.structure != (list, len(leaves), None):
        raise InvalidTypeError("each weight of a pair must be one tensor")
    return Tree(leaves, tree.leaves, tree.structure, names)


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with `#2`, `#3`, … after those that repeat."""
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return result


def places(wanted: Iterable[Tensor], among: Iterable[Tensor]) -> list[int | None]:
    """The index of each wanted array. An immutable one can be several weights, and those are matched in order."""
    free: defaultdict[int, deque[int]] = defaultdict(deque)
    for place, array in enumerate(among):
        free[id(array)].append(place)
    return [own.popleft() if (own := free[id(array)]) else None for array in wanted]


def listed(names: Sequence[str], most: int = 6) -> str:
    """Some names, for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more or "none"


def _models(structure: Structure) -> Iterator[Any]:
    kind, keys, children = structure or (None, 1, None)
    if children is None:
        model = kind.model if type(kind) is Members else None
        yield from itertools.repeat(model, len(keys) if type(keys) is tuple else keys)
    for child in children or ():
        yield from _models(child)


def _signature(structure: Structure) -> Structure:
    if structure is None:
        return None
    kind, keys, children = structure
    bare = Members([], list, list, kind.layout) if type(kind) is Members else kind
    return bare, keys, children and tuple(map(_signature, children))


def _owners(structure: Structure, prefix: str) -> Iterator[tuple[str, Members]]:
    kind, keys, children = structure or (None, 1, None)
    if type(kind) is Members:
        yield prefix, kind
    for key, child in zip(_labels(keys), children or ()):
        yield from _owners(child, f"{prefix}{key}/")


def without_wrappers(name: str, wrappers: Sequence[str]) -> str:
    """A dotted name without the parts that wrappers add: public ones at its start, private ones anywhere."""
    *path, last = name.split(".")
    inner = itertools.dropwhile(lambda part: part in wrappers, path)
    return ".".join([*(part for part in inner if not (part in wrappers and part.startswith("_"))), last])


def _flatten(node: Any, leaves: list[Tensor], models: list[Members], path: tuple[Any, ...]) -> Structure:
    kind = type(node)
    keys: Any
    if kind is list or kind is tuple:
        keys, values = len(node), node
    elif kind is dict and MODEL_KEY not in node:
        keys, values = tuple(node), node.values()
    elif kind in _TENSOR_TYPES or (kind not in _CONTAINER_OWNERS and kind not in HOLDERS and registry.owner(node)):
        leaves.append(node)
        return None
    elif kind in HOLDERS:
        return _flatten(HOLDERS[kind](node), leaves, models, path)
    elif node is None and path:
        return kind, 0, None
    elif members := _members(node):
        if not set(map(type, members.weights)) <= _TENSOR_TYPES:
            for name, weight in zip(members.names(), members.weights):
                _flatten(weight, [], [], (*path, name))
        members.model = node
        models.append(members)
        leaves += members.weights
        return members, len(members.weights), None
    elif isinstance(node, Mapping):
        keys, values = tuple(node), node.values()
    elif isinstance(node, list | tuple):
        keys, values = getattr(node, "_fields", len(node)), node
    elif isinstance(node, type({}.values())):
        kind, keys, values = list, len(node), node
    else:
        problem = "a set has no order" if isinstance(node, Set) else f"got {kind.__name__}"
        raise InvalidTypeError(
            f"{_at('weights', path)} must be a tensor, a model, or a list, tuple or dict of them; {problem}"
        )
    if set(map(type, values)) <= _TENSOR_TYPES:
        leaves.extend(values)  # not +=, which TensorFlow's list wrapper turns into a new list
        return kind, keys, None
    if len(path) == MAX_DEPTH:
        raise InvalidValueError(f"the weights are nested more than {MAX_DEPTH} deep, or contain themselves")
    children = tuple([_flatten(value, leaves, models, (*path, key)) for key, value in zip(_labels(keys), values)])
    return kind, keys, children if any(children) else None


def _members(node: Any) -> Members | None:
    known = _CONTAINER_OWNERS.get(type(node))
    for backend in [known] if known else registry.in_use():
        if members := backend.models.members(node):
            if type(node) is not dict:
                _CONTAINER_OWNERS[type(node)] = backend
            return members
    return None


def _flatten_like(structure: Structure, node: Any, flat: list[Any], path: tuple[Any, ...]) -> None:
    if structure is None:
        flat.append(node)
        return
    kind, keys, children = structure
    if node is None and (path or not keys):
        flat += [None] * sum(1 for _ in _paths(structure, "", False))
        return
    if type(kind) is Members:
        owner = _CONTAINER_OWNERS.get(type(kind.model))
        if owner and (named := owner.models.gradients_by_name(node)):
            node = named
        elif type(node) is not list and (members := _members(node)) and members.layout is not None:
            node = members.weights if members == kind else dict(zip(members.names(), members.weights))
        keys = tuple(kind.names()) if isinstance(node, Mapping) else keys
    if type(keys) is tuple and (type(node) is dict or isinstance(node, Mapping)):
        values: Any = node.values() if tuple(node) == keys else _by_key(node, keys, path)
    else:
        values = node if type(node) is list else _in_order(node, kind, path)
        wanted = keys if type(keys) is int else len(keys)
        if len(values) != wanted or (type(keys) is tuple and not issubclass(kind, tuple)):
            shape = f"{wanted} items" if type(keys) is int else f"a dict with the keys {list(keys)}"
            raise InvalidValueError(
                f"{_at('gradients', path)} must match the weights: wanted {shape}, got {len(values)} items in order"
            )
    if children is None:
        flat += values
    else:
        for key, child, value in zip(_labels(keys), children, values):
            _flatten_like(child, value, flat, (*path, key))


def _by_key(node: Mapping[Any, Any], keys: tuple[Any, ...], path: tuple[Any, ...]) -> list[Any]:
    if node.keys() != set(keys):
        missing, extra = [key for key in keys if key not in node], [key for key in node if key not in keys]
        raise InvalidValueError(
            f"{_at('gradients', path)} must match the weights: missing keys {missing}, unknown keys {extra}"
        )
    return [node[key] for key in keys]


def _in_order(node: Any, kind: Any, path: tuple[Any, ...]) -> list[Any]:
    if not isinstance(node, list | tuple | Iterator | type({}.values())):
        wanted = "list" if type(kind) is Members else kind.__name__
        raise InvalidValueError(
            f"{_at('gradients', path)} must match the weights: wanted a {wanted}, got {type(node).__name__}"
        )
    return list(node)


def _rebuild(structure: Structure, source: Any, leaves: Iterator[Any], model: Callable[[Members, Any], Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    if children is not None:
        parts = source.values() if isinstance(source, Mapping) else source
        leaves = iter([_rebuild(child, part, leaves, model) for child, part in zip(children, parts)])
    if kind is dict:
        return dict(zip(keys, leaves))
    values = list(itertools.islice(leaves, keys if type(keys) is int else len(keys)))
    if kind is list or source is None:
        return None if source is None else values
    if type(kind) is Members:
        return model(kind, values)
    if isinstance(source, dict):
        rebuilt = copy.copy(source)
        rebuilt.update(zip(keys, values))
        return rebuilt
    if isinstance(source, Mapping):
        return kind(dict(zip(keys, values)))
    return kind(*values) if type(keys) is tuple else kind(values)


def _paths(structure: Structure, prefix: str, positional: bool) -> Iterator[tuple[str, bool]]:
    if structure is None:
        yield prefix[:-1], positional
        return
    kind, keys, children = structure
    is_model = type(kind) is Members
    positional = positional or (type(keys) is int and not is_model)
    for index, key in enumerate(kind.names() if is_model else _labels(keys)):
        yield from _paths(children[index] if children else None, f"{prefix}{key}/", positional)


def _labels(keys: Any) -> Iterable[Any]:
    return range(keys) if type(keys) is int else keys


def _at(what: str, path: tuple[Any, ...]) -> str:
    return what + "".join(f"[{key!r}]" for key in path)
