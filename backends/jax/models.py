"""Pytrees as weights: Flax NNX and Equinox modules, Linen's variables, and any other that is registered."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from unifiedopt.adapters import registry
from unifiedopt.adapters.capabilities import Members, Models
from unifiedopt.adapters.layers import Watcher
from unifiedopt.adapters.layout import Layout, Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.weights.checks import WORKING_DTYPES

from . import nnx_values
from .example import evaluating
from .layouts import layouts

WEIGHT, BUFFER, STATIC = range(3)
LINEN_COLLECTIONS = frozenset({"batch_stats", "cache", "constants", "intermediates", "perturbations"})
"""One of these beside "params" tells Linen's variables from any other dict."""


class Pytrees(Models):
    def members(self, container: Any) -> Members | None:
        if isinstance(container, dict | list | tuple) and not _is_linen(container):
            return None
        own = _Leaves(container)
        if own.nodes and own.nodes[0] is container and not own.is_variable[0] or not (own.weights or own.buffers):
            return None
        lend = own.lend if own.changes_in_place else None
        return Members(own.weights, lambda: own.names(WEIGHT), own.rebuild, own.layout, own.buffers, lend)

    def parts(self, model: Any) -> list[Part]:
        own = _Leaves(model)
        arrays = [(name, leaf, role) for name, leaf, role in zip(own.names(), own.leaves, own.roles) if role != STATIC]
        known = layouts(model, {name: tuple(leaf.shape) for name, leaf, _ in arrays})
        # No other framework could go on from a random key.
        random = {name.rpartition("/key/")[0] for name, leaf, _ in arrays if is_key(leaf)} if own.variables else set()
        for name, leaf, _ in arrays:
            if is_key(leaf) or name.rpartition("/count/")[0] in random - {""}:
                known[name] = Layout("jax", name, "random", "state", optional=True)
        return [Part(name, leaf, role == WEIGHT, known.get(name)) for name, leaf, role in arrays]

    def evaluating(self, model: Any, watcher: Watcher) -> AbstractContextManager[tuple[Any, Any]]:
        return evaluating(model, watcher)

    def statistics(self, model: Any) -> list[Tensor]:
        return [buffer for buffer in _Leaves(model).buffers if buffer.dtype.name in WORKING_DTYPES]


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_linen(container: Any) -> bool:
    return isinstance(container, Mapping) and "params" in container and not LINEN_COLLECTIONS.isdisjoint(container)


class _Leaves:
    """A pytree's leaves, each a weight, a buffer, or no array at all. An NNX variable that is shared counts once."""

    def __init__(self, container: Any) -> None:
        nnx = self._nnx = sys.modules.get("flax.nnx")
        variable = nnx.Variable if nnx else ()
        self._is_leaf = (lambda node: isinstance(node, variable)) if nnx else None
        self._container, self._graph, self._pytree = container, None, container
        found, self._outer = jax.tree_util.tree_flatten(container, self._is_leaf)
        if nnx and any(isinstance(node, nnx.Module) for node in found):  # it is no pytree, and splitting it is slow
            self._graph, self._pytree = nnx.split(container)
            found, self._outer = jax.tree_util.tree_flatten(self._pytree, self._is_leaf)

        first: dict[int, int] = {}
        self._firsts = tuple(
            first.setdefault(id(node), place) if isinstance(node, variable) else place
            for place, node in enumerate(found)
        )
        self.nodes = [node for place, node in enumerate(found) if self._firsts[place] == place]
        self.is_variable = [isinstance(node, variable) for node in self.nodes]
        self.variables = list(itertools.compress(self.nodes, self.is_variable))
        self.changes_in_place = bool(nnx and self.variables and not isinstance(container, nnx.State | nnx.Variable))
        values = [nnx_values.read(node) if is_own else node for node, is_own in zip(self.nodes, self.is_variable)]
        self.leaves, self._inner = jax.tree_util.tree_flatten(values)
        self.roles = self._roles()
        self.weights, buffers, static = ([x for x, r in zip(self.leaves, self.roles) if r == role] for role in range(3))
        self.buffers = [jnp.asarray(x) if isinstance(x, int | float) else x for x in buffers]
        kinds = tuple(map(type, self.variables))
        self.layout = self._outer, self._inner, self._graph, self._firsts, kinds, tuple(self.roles), tuple(static)

    def _roles(self) -> list[int]:
        nnx, container = self._nnx, self._container
        if not (nnx and self.variables):
            equinox = sys.modules.get("equinox")
            least = BUFFER if equinox and isinstance(container, equinox.nn.State) else WEIGHT
            roles = [max(_role(leaf), least) for leaf in self.leaves]
            if _is_linen(container):
                paths = jax.tree_util.tree_flatten_with_path(container)[0]
                roles = [r if path[0].key == "params" else max(r, BUFFER) for r, (path, _) in zip(roles, paths)]
            return roles
        # Within NNX only a `Param` is trained.
        least = BUFFER if isinstance(container, nnx.Module | nnx.State) else WEIGHT
        leaves, roles = iter(self.leaves), []
        for node, is_variable, own in zip(self.nodes, self.is_variable, self._inner.children()):
            for leaf in itertools.islice(leaves, own.num_leaves):
                if not is_variable:
                    roles.append(max(_role(leaf), least))
                else:  # a `Param` that holds no array must be refused, and not left untrained
                    roles.append(WEIGHT if isinstance(node, nnx.Param) and _role(leaf) != BUFFER else BUFFER)
        return roles

    def names(self, role: int | None = None) -> list[str]:
        paths = jax.tree_util.tree_flatten_with_path(self._pytree, self._is_leaf)[0]
        names = [
            jax.tree_util.keystr((*path, *inner), simple=True, separator="/")
            for place, (path, node) in enumerate(paths)
            if self._firsts[place] == place
            for inner, _ in jax.tree_util.tree_flatten_with_path(node)[0]
        ]
        return [name for name, own in zip(names, self.roles) if role in (None, own)]

    def rebuild(self, weights: Sequence[Tensor], buffers: Sequence[Tensor] | None = None) -> Any:
        values = self._values(weights, self.buffers if buffers is None else buffers)
        if not (self.changes_in_place and (nnx := self._nnx)):
            return self._copy(values)
        has_other_news = False
        for node, is_variable, value in zip(self.nodes, self.is_variable, values):
            if not is_variable:
                has_other_news |= value is not node
            elif value is not nnx_values.read(node) and (buffers is not None or isinstance(node, nnx.Param)):
                nnx_values.write(node, value)
        if has_other_news and not isinstance(self._container, nnx.Module):
            return self._joined([n if is_own else v for n, is_own, v in zip(self.nodes, self.is_variable, values)])
        if has_other_news:
            nnx.update(self._container, nnx.state(self._copy(values)))
        return self._container

    @contextlib.contextmanager
    def lend(self, weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> Iterator[tuple[Any, Callable[[], Any]]]:
        """NNX lets a variable change only in the trace that made it, so the loss gets a copy."""
        model = self._copy(self._values(weights, buffers))
        before = _Leaves(model)

        def changed() -> list[Tensor]:
            after = _Leaves(model)
            by_name = dict(zip(after.names(BUFFER), after.buffers)) if after.layout != before.layout else None
            if by_name is not None and not by_name.keys() >= set(before.names(BUFFER)):
                raise UnsupportedError("the loss has removed variables from its model")
            return after.buffers if by_name is None else [by_name[name] for name in before.names(BUFFER)]

        yield model, changed

    def _values(self, weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> list[Any]:
        sources = iter(weights), iter(buffers)
        leaves = [leaf if role == STATIC else next(sources[role]) for leaf, role in zip(self.leaves, self.roles)]
        return self._inner.unflatten(leaves)  # type: ignore[no-any-return]

    def _copy(self, values: list[Any]) -> Any:
        nodes = zip(self.nodes, self.is_variable, values)
        return self._joined([nnx_values.replaced(node, value) if is_own else value for node, is_own, value in nodes])

    def _joined(self, nodes: list[Any]) -> Any:
        by_place = dict(zip(dict.fromkeys(self._firsts), nodes))
        pytree = self._outer.unflatten(map(by_place.get, self._firsts))
        return self._nnx.merge(self._graph, pytree) if self._nnx and self._graph else pytree


def _role(leaf: Any) -> int:
    if type(leaf) not in registry.owners and (callable(leaf) or not registry.owner(leaf)):
        return STATIC
    return BUFFER if getattr(leaf.dtype, "kind", "f") in "biu" or is_key(leaf) else WEIGHT
