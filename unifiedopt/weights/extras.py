"""What a loss takes and gives beside its weights: other models among its arguments, and `aux`."""

import contextlib
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.capabilities import Members
from unifiedopt.adapters.math import Tensor
from unifiedopt.weights.tree import MAX_DEPTH

PLAIN = frozenset({bool, int, float, str, type(None)})
Changes = list[list[Tensor | None]]
"""For each model, its weights and buffers after a forward pass, with None for those that are as they were."""


def fields(node: Any) -> dict[str, Any] | None:
    """The attributes of a dataclass or a `SimpleNamespace`."""
    if isinstance(node, type) or not (dataclasses.is_dataclass(node) or type(node) is SimpleNamespace):
        return None
    declared = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return {one.name: getattr(node, one.name) for one in declared if hasattr(node, one.name)} | getattr(
        node, "__dict__", {}
    )


def assemble(kind: Any, keys: Any, values: list[Any]) -> Any:
    """A list, tuple or dict of this kind, or an object with these `fields`."""
    if issubclass(kind, list | tuple):
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    if issubclass(kind, dict):
        return kind(zip(keys, values))
    record = kind.__new__(kind)
    for key, value in zip(keys, values):
        object.__setattr__(record, key, value)  # it may be frozen
    return record


def _items(node: Any) -> dict[Any, Any] | None:
    kind = type(node)
    if kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return dict(enumerate(node))
    return node if kind is dict or kind is OrderedDict else None


def packed(backend: Backend, aux: Any) -> dict[Any, list[Any]]:
    """`aux` as a transformation can return it: its arrays, under a key that puts the rest back around them.

    A key passes through a trace as it is, and stays with the program that was traced for it.
    """
    arrays: list[Any] = []

    def builder(node: Any, depth: int) -> Callable[[Iterator[Any]], Any]:
        if type(node) in PLAIN:
            return functools.partial(_constant, node)
        items = _items(node)
        if items is None and (found := fields(node)) is not None and not isinstance(node, dict):
            items = None if backend.models.members(node) else found
        if items is None or depth == MAX_DEPTH:  # an array, or a container of the framework's own
            arrays.append(node)
            return next
        return functools.partial(_built, type(node), tuple(items), [builder(x, depth + 1) for x in items.values()])

    return {builder(aux, 0): arrays}


def _constant(value: Any, arrays: Iterator[Any]) -> Any:
    return value


def _built(kind: Any, keys: Any, builders: list[Any], arrays: Iterator[Any]) -> Any:
    return assemble(kind, keys, [build(arrays) for build in builders])


def unpacked(aux: dict[Any, list[Any]]) -> Any:
    [(build, arrays)] = aux.items()
    return build(iter(arrays))


def models_among(backend: Backend, node: Any, place: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Members]]:
    """The place and members of each model in the arguments that changes in place although its arrays do not."""
    if type(node) in PLAIN or type(node) in registry.owners or len(place) == MAX_DEPTH:
        return
    if (items := _items(node)) is not None:
        for key, item in items.items():
            yield from models_among(backend, item, (*place, key))
    elif (members := backend.models.members(node)) and members.lend and members.buffers:
        members.model = node
        yield place, members


def replaced(node: Any, place: Sequence[Any], value: Any) -> Any:
    if not place:
        return value
    items = dict(_items(node) or {})
    items[place[0]] = replaced(items[place[0]], place[1:], value)
    return assemble(type(node), items, list(items.values()))


def arrays_of(members: Members) -> list[Tensor]:
    return [*members.weights, *members.buffers]


def changed(new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor | None]:
    """None for each array that is as it was. A program would return a copy of it."""
    return [None if after is before else after for after, before in zip(new, old)]


def merged(changes: Sequence[Tensor | None], old: Sequence[Tensor]) -> list[Tensor]:
    return [before if after is None else after for after, before in zip(changes, old)]


@contextlib.contextmanager
def lent(
    backend: Backend, models: Sequence[Members], arrays: Sequence[Sequence[Tensor]]
) -> Iterator[tuple[list[Any], Callable[[], Changes]]]:
    """The models around arrays that may be traced, and a function that gives what a forward pass has changed."""
    stand_ins: dict[int, tuple[Any, Callable[[], Any]]] = {}

    def changes() -> Changes:
        result: Changes = []
        for members, before in zip(models, arrays):
            model, buffers = stand_ins[id(members.model)]
            weights = before[: len(members.weights)]
            if (now := backend.models.members(model)) and len(now.weights) == len(weights):
                weights = now.weights
            result.append(changed([*weights, *buffers()], before))
        return result

    with contextlib.ExitStack() as stack:
        for members, own in zip(models, arrays):
            if members.lend and id(members.model) not in stand_ins:
                count = len(members.weights)
                stand_ins[id(members.model)] = stack.enter_context(members.lend(own[:count], own[count:]))
        yield [stand_ins[id(members.model)][0] for members in models], changes


def keep(models: Sequence[Members], changes: Changes) -> bool:
    """True if any model has changed. So may have the weights' model, if it shares a random stream with that."""
    has_changed = False
    for members, own in zip(models, changes):
        if any(new is not None for new in own):
            arrays = merged(own, arrays_of(members))
            members.rebuild(arrays[: len(members.weights)], arrays[len(members.weights) :])
            has_changed = True
    return has_changed
