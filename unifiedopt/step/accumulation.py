"""Which weights the last call of an accumulation window updates. `program.stages` has the arithmetic."""

from typing import Any

from unifiedopt.errors import InvalidValueError
from unifiedopt.step.rows import RowConverter, as_sparse
from unifiedopt.step.state import Entry, State
from unifiedopt.weights.checks import check_weight
from unifiedopt.weights.sparse import DenseRows
from unifiedopt.weights.tree import Tree, flat_tree


def closing_call(state: State, tree: Tree, entries: list[Entry], gradients: list[Any]) -> tuple[Tree, list[Any]]:
    """The call, with a gradient for every weight that has had one in this window: sparse only if they all were."""
    backend, listed, gradients = tree.backend(), set(entries), list(gradients)
    others = () if state.traced or state.is_in_backward else state.entries.values()
    left = [e for e in others if e.accumulated_kind and e not in listed]
    if left and not backend.in_place:
        raise InvalidValueError(
            f"weight {left[0].name!r} has accumulated gradients, so this call must return its update; "
            "list it, with None as its gradient"
        )
    if left:
        owners, tree = (
            tree.owners,
            flat_tree([*tree.leaves, *(e.weight for e in left)], [*tree.names, *(e.name for e in left)]),
        )
        tree.owners = owners
        entries, gradients = entries + left, gradients + [None] * len(left)
    given = {entry for entry, gradient in zip(entries, gradients) if gradient is not None}
    for position, (entry, weight, gradient) in enumerate(zip(entries, tree.leaves, gradients)):
        if entry.accumulated_kind and entry not in given:
            given.add(entry)
            zeros = backend.math.zeros_like(backend.read(weight))
            gradients[position] = DenseRows(zeros) if entry.accumulated_kind == "sparse" else zeros
        elif entry.accumulated_kind == "dense" and as_sparse(backend, gradient) and not state.traced:
            spec = check_weight(backend, entry.name, weight)
            gradients[position] = RowConverter(backend, entry.name, spec, "dense", False)(gradient, weight)
    return tree, gradients
