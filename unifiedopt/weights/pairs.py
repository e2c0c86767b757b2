"""(weight, gradient) pairs: ours, and those that users zip together."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.weights.sparse import SparseRows, densified
from unifiedopt.weights.tree import HOLDERS, Tree, flat_tree, unwrapped

TWO_ARGUMENTS = "call apply_gradients(gradients, weights)"


class Pairs(Sequence[tuple[Tensor, Tensor]]):
    """The (weight, gradient) pairs of one loss. The gradient of a weight that the loss does not use is None."""

    def __init__(self, tree: Tree, flat_gradients: list[Any], loss: Tensor, aux: Any = None) -> None:
        self.tree, self.flat_gradients = tree, flat_gradients
        self.loss = loss
        self.aux = aux

    @property
    def names(self) -> list[str]:
        return list(self.tree.names)

    @property
    def gradients(self) -> Any:
        """The gradients, nested as the weights are. A model's come as a dict by name."""
        return self.tree.nested(self.flat_gradients)

    def map(self, function: Callable[[Tensor], Tensor], sparse: bool = False) -> "Pairs":
        """The same pairs, with `function` applied to each gradient that is not None.

        It gets dense tensors, and so means the same on every backend. With `sparse`, sparse ones stay as they are.
        """
        backend, mapped = self.tree.backend(), {}
        for weight, gradient in self:
            key = id(weight), id(gradient)  # tied weights share one
            if gradient is not None and key not in mapped:
                mapped[key] = function(gradient if sparse else densified(backend, gradient, weight.shape))
        return Pairs(self.tree, [mapped.get((id(w), id(g))) for w, g in self], self.loss, self.aux)

    def __len__(self) -> int:
        return len(self.flat_gradients)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.tree.leaves, self.flat_gradients)

    @overload
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]: ...
    @overload
    def __getitem__(self, index: slice) -> list[tuple[Tensor, Tensor]]: ...
    def __getitem__(self, index: Any) -> Any:
        weights, gradients = self.tree.leaves[index], self.flat_gradients[index]
        return list(zip(weights, gradients)) if isinstance(index, slice) else (weights, gradients)

    def __repr__(self) -> str:
        return f"<Pairs of {len(self)} weights, loss={self.loss!r}>"


def check_argument_order(weights: Tree, gradients: list[Any], advice: str = TWO_ARGUMENTS) -> None:
    backend = weights.backend()

    def has_variables(values: list[Any]) -> bool:
        return any(isinstance(v, backend.tensor_types) and backend.is_variable(v) for v in map(unwrapped, values))

    if has_variables(gradients) and not has_variables(weights.leaves):
        raise InvalidValueError(f"the gradients are trainable variables and the weights are not; {advice}")


def split_pairs(
    pairs: Any, differentiated: Tree | None, recent: list[int], known_names: Callable[[], dict[int, str]]
) -> tuple[Tree, list[Any]]:
    """The weights and gradients of pairs in either order.

    `differentiated` is what `gradient` last saw, and `recent` the ids of the last step's weights.
    """
    firsts, seconds = columns(pairs)
    for weights, gradients in ((firsts, seconds), (seconds, firsts)):
        leaves = list(map(unwrapped, weights)) if HOLDERS else weights
        if differentiated and is_same_list(leaves, differentiated.leaves):
            return differentiated, gradients
        if list(map(id, leaves)) == recent:
            return flat_tree(weights), gradients
    names = dict(zip(map(id, differentiated.leaves), differentiated.names)) if differentiated else {}
    names = known_names() | names

    def is_weight(value: Any) -> bool:
        backend = registry.owner(value)
        return id(value) in names or type(value) in HOLDERS or (backend is not None and backend.is_variable(value))

    def is_gradient(value: Any) -> bool:
        backend = registry.owner(value)
        return value is None or isinstance(value, SparseRows) or bool(backend and backend.sparse_rows(value))

    weight_first = {
        first_is
        for a, b in zip(firsts, seconds)
        if (first_is := is_weight(a) or is_gradient(b)) != (is_weight(b) or is_gradient(a))
    }
    if len(weight_first) != 1:
        problem = "the pairs are not all in one order" if weight_first else "either member could be the weight"
        raise InvalidValueError(f"cannot tell weights from gradients, as {problem}; {TWO_ARGUMENTS}")
    weights, gradients = (firsts, seconds) if weight_first.pop() else (seconds, firsts)
    ids = [id(unwrapped(weight)) for weight in weights]
    return flat_tree(weights, [names[key] for key in ids] if names.keys() >= set(ids) else None), gradients


def columns(pairs: Any) -> tuple[list[Any], list[Any]]:
    """The first members of the pairs, and the second."""
    is_collection = isinstance(pairs, Iterable) and not isinstance(pairs, Mapping | str)
    items = list(pairs) if is_collection and (type(pairs) in (list, zip) or not registry.owner(pairs)) else [None]
    if not items:
        raise InvalidValueError("there are no pairs to apply; an iterator such as zip(...) can be used only once")
    if not {tuple, list}.issuperset(map(type, items)) or set(map(len, items)) != {2}:  # type: ignore[arg-type]
        raise InvalidTypeError(f"one argument must be (weight, gradient) pairs; for gradients alone, {TWO_ARGUMENTS}")
    firsts, seconds = map(list, zip(*items))
    return _gradients_alone(firsts, seconds), _gradients_alone(seconds, firsts)


def _gradients_alone(column: list[Any], weights: list[Any]) -> list[Any]:
    """TensorLayerX's trainers zip what `gradient` returns with the weights, so a gradient comes in its own pair."""
    if type(column[0]) is not tuple or any(type(pair) is not tuple or len(pair) != 2 for pair in column):
        return column
    if not is_same_list([weight for weight, _ in column], list(map(unwrapped, weights))):
        raise InvalidValueError(
            "the result of gradient() is zipped with other weights than it is for, or with them in another order; "
            "it holds its weights, so pass it to apply_gradients as it is"
        )
    return [gradient for _, gradient in column]


def is_same_list(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
