"""`mlx.nn.Module` as weights. A module is a dict, whose arrays are replaced to change it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from unifiedopt.adapters.capabilities import Members, Models
from unifiedopt.adapters.layers import Watcher
from unifiedopt.adapters.layout import Layout, Part
from unifiedopt.adapters.math import Tensor

from .example import evaluating
from .layouts import layouts

_PLAIN = frozenset({bool, int, float, str, type(None)})


class Modules(Models):
    has_layers = True

    def members(self, container: Any) -> Members | None:
        if isinstance(container, nn.Module):
            own = _Arrays(container)
            return Members(_read(own.trained), own.names, own.rebuild, own.layout, _read(own.untrained), own.lend)
        return None

    def gradients_by_name(self, gradients: Any) -> dict[str, Any] | None:
        if type(gradients) is not dict:
            return None
        named = dict(tree_flatten(gradients, is_leaf=lambda node: not isinstance(node, dict | list)))
        return named if mx.array in map(type, named.values()) else None

    def parts(self, model: Any) -> list[Part]:
        own, known = _Arrays(model), layouts(model)
        for name, _, _ in own.untrained:
            if "._" in f".{name}":  # MLX does not save private arrays, so no other framework's model needs them
                known[name] = Layout("mlx", name, "other", "private", optional=True)
        sides = (own.trained, True), (own.untrained, False)
        return [Part(name, at[key], trained, known.get(name)) for places, trained in sides for name, at, key in places]

    def evaluating(self, model: Any, watcher: Watcher) -> AbstractContextManager[tuple[Any, Any]]:
        return evaluating(model, watcher)

    def statistics(self, model: Any) -> list[Tensor]:
        return [x for x in _read(_Arrays(model).untrained) if mx.issubdtype(x.dtype, mx.floating)]


Place = tuple[str, Any, Any]
"""An array's dotted name, the dict or list that holds it, and its key there."""


def _read(places: list[Place]) -> list[Tensor]:
    return [holder[key] for _, holder, key in places]


def _setting(value: Any) -> Any:
    return value if type(value) in _PLAIN else tuple(map(_setting, value)) if type(value) is tuple else id(value)


class _Arrays:
    """Where a module holds its arrays. A layer that is used in several places counts once, under its first name."""

    def __init__(self, module: nn.Module) -> None:
        self.trained: list[Place] = []
        self.untrained: list[Place] = []
        self.layout: list[Any] = []
        """The names, and all else that a forward pass may depend on, such as whether a layer is training."""
        self._module, self._seen = module, set[int]()
        self._visit(module, module, "", "", True)

    def _visit(self, node: Any, layer: nn.Module, prefix: str, inner: str, trains: bool) -> None:
        """`inner` is the path from `layer` to `node`, by which MLX freezes the items of a list or dict."""
        self._seen.add(id(node))
        if isinstance(node, nn.Module):
            layer, inner = node, ""
            self.layout += type(node), *[_setting(x) for name, x in vars(node).items() if name != "_no_grad"]
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            name, is_trained = (
                f"{prefix}{key}",
                trains and layer.trainable_parameter_filter(layer, f"{inner}{key}", value),
            )
            if isinstance(value, mx.array):
                is_trained = is_trained and mx.issubdtype(value.dtype, mx.inexact)
                (self.trained if is_trained else self.untrained).append((name, node, key))
                self.layout += name, is_trained
            elif isinstance(value, dict | list) and id(value) not in self._seen:
                self._visit(value, layer, f"{name}.", f"{inner}{key}.", is_trained)
            else:
                self.layout += name, _setting(value)

    def names(self) -> list[str]:
        return [name for name, _, _ in self.trained]

    def rebuild(self, weights: Sequence[Tensor], buffers: Sequence[Tensor] = ()) -> nn.Module:
        for (_, holder, key), value in (*zip(self.trained, weights), *zip(self.untrained, buffers)):
            holder[key] = value
        return self._module

    @contextlib.contextmanager
    def lend(self, weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> Iterator[tuple[Any, Callable[[], Any]]]:
        before = _read(self.trained), _read(self.untrained)
        try:
            # New handles, since `self.count += 1` would change the caller's.
            yield self.rebuild(weights, list(map(mx.array, buffers))), lambda: _read(self.untrained)
        finally:
            self.rebuild(*before)
