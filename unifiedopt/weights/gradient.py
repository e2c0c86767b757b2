"""`opt.gradient`: the part that is the same on every backend."""

import weakref
from collections.abc import Callable
from typing import Any

from unifiedopt.adapters.base import Backend, Derivative
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.weights import extras
from unifiedopt.weights.checks import check_loss, check_owner, check_weight, unrelated_loss
from unifiedopt.weights.pairs import Pairs, is_same_list
from unifiedopt.weights.tree import Tree, flatten

_handed_out: dict[Backend, weakref.ref[Tree]] = {}
"""The weights that last got gradients. A backward pass for other weights can reach them too, and would add to
those gradients in place."""


class Differentiator:
    """Checks the weights once, and after that only watches them."""

    def __init__(self) -> None:
        self._unchanged: Any = None
        self._last: Tree | None = None
        self.recent: Tree | None = None
        """The weights of the last call, until their gradients are applied."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Differentiator, ()

    def __call__(
        self,
        loss: Any,
        tree: Tree,
        args: tuple[Any, ...],
        has_aux: bool,
        retain_graph: bool,
        were_applied: Callable[[], bool] = bool,
    ) -> Pairs:
        """`were_applied` tells whether the backward pass has itself used gradients up."""
        backend = tree.backend()
        backend.models.resolve(tree.leaves)
        if self._unchanged is None or not self._unchanged(tree.leaves):
            _check_weights(backend, tree)
            self._unchanged = backend.watch(tree.leaves)
        if backend.in_place:  # before the forward pass, which can then reuse the memory
            earlier = _handed_out[backend]() if backend in _handed_out else None
            if earlier is not None and not is_same_list(earlier.leaves, tree.leaves):
                backend.autodiff.clear(earlier.leaves)
            backend.autodiff.clear(tree.leaves)
            self._last, _handed_out[backend] = tree, weakref.ref(tree)
        how = {"retain_graph": True} if retain_graph and backend.autodiff.frees_graph else {}
        if callable(loss):
            value, aux, gradients = _differentiate(backend, loss, tree, args, has_aux, how)
        elif args or has_aux:
            raise InvalidTypeError("extra arguments and has_aux are for a loss function; this loss is computed")
        else:
            check_loss(backend, loss)
            value, aux, gradients = loss, None, backend.autodiff.of_value(loss, tree.leaves, **how)
        if all(gradient is None for gradient in gradients) and not were_applied():
            if all(map(backend.is_frozen, tree.leaves)):
                raise InvalidValueError(f"{backend.name} marks none of the weights as trainable; see uo.variables")
            raise unrelated_loss()
        self.recent = tree
        return Pairs(tree, gradients, backend.read(value), aux)


def _check_weights(backend: Backend, tree: Tree) -> None:
    in_model = not isinstance(tree.source, (list, tuple, dict, *backend.tensor_types))
    for name, weight in zip(tree.names, tree.leaves):
        check_owner(backend, f"weight {name!r}", weight)
        # A model may hold frozen integer weights, as a quantised one does.
        if not (backend.is_frozen(weight) and (in_model or backend.is_variable(weight))):
            check_weight(backend, name, weight)


def _differentiate(
    backend: Backend, loss: Any, tree: Tree, args: tuple[Any, ...], has_aux: bool, how: dict[str, bool]
) -> Derivative:
    def objective(weights: Any, args: tuple[Any, ...]) -> tuple[Tensor, Any]:
        result = function(weights, *args)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise InvalidTypeError(f"with has_aux the loss must return (loss, aux), got {type(result).__name__}")
        value, aux = result if has_aux else (result, None)
        check_loss(backend, value)
        return value, extras.packed(backend, aux) if packs else aux

    def derivative(weights: list[Tensor], inputs: Any) -> Derivative:
        given_buffers, given_arrays, given_args = inputs

        def of_leaves(leaves: list[Tensor], args: tuple[Any, ...] = given_args) -> tuple[Tensor, Any]:
            if not buffers:
                return objective(tree.source if leaves is tree.leaves else tree.rebuild(leaves), args)
            with tree.lent(leaves, given_buffers) as (model, changed):
                value, aux = objective(model, args)
                return value, (aux, list(map(extras.changed, changed(), given_buffers)))

        def with_others(leaves: list[Tensor]) -> tuple[Tensor, Any]:
            # These are lent first, since the weights may be a part of one.
            with extras.lent(backend, others, given_arrays) as (models, changes):
                args = given_args
                for place, model in zip(places, models):
                    args = extras.replaced(args, place, model)
                value, aux = of_leaves(leaves, args)
                return value, (aux, changes())

        return backend.differentiate(with_others if others else of_leaves, weights, **how)

    autodiff, buffers = backend.autodiff, [] if backend.in_place else [list(own.buffers) for own in tree.members]
    places = {} if backend.in_place else dict(extras.models_among(backend, args))
    others, packs = list(places.values()), has_aux and backend.execution.compiler is not None
    lends = others or any(own.lend for own in tree.members)
    function = autodiff.traceable(autodiff.uncompiled(loss) if lends else loss)
    stage = autodiff.staged(loss, args)
    value, aux, gradients = (stage(derivative, (tree.signature(), has_aux)) if stage else derivative)(
        tree.leaves, (buffers, list(map(extras.arrays_of, others)), args)
    )
    if others:
        aux, changes = aux
        if extras.keep(others, changes):
            buffers = [list(own.buffers) for own in flatten(tree.source).members]
    if buffers:
        aux, changed = aux
        tree.keep_buffers(list(map(extras.merged, changed, buffers)))
    return value, extras.unpacked(aux) if packs else aux, gradients
