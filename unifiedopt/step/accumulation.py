"""`accumulate_steps`. Adding up gradients is itself an optimizer step, so it gets every check and engine."""

from typing import TYPE_CHECKING, Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.optimizer import Optimizer
from unifiedopt.step.clock import Clock
from unifiedopt.step.rows import as_sparse
from unifiedopt.step.state import Entry, check_same_shape, follow_weight
from unifiedopt.weights.checks import WORKING_DTYPES, check_weight
from unifiedopt.weights.sparse import DenseRows, SparseRows
from unifiedopt.weights.tree import Tree, flat_tree

if TYPE_CHECKING:
    from unifiedopt.step.stepper import Stepper


class Sum(Optimizer, enrol=False):
    """Its weights are the running means, and its rate is one over the number of gradients in a mean."""

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        return w + h.lr * g


class UncountedClock(Clock):
    """`Sum` reads no count, so under a trace it needs no cells for them, and keeps no tensor of that trace."""

    step = skipped = property(lambda self: 0, lambda self, value: None)

    def advance(self, entries: Any, gate: Tensor) -> None:
        pass


class Accumulator:
    def __init__(self, stepper: "Stepper", window: int) -> None:
        self._stepper, self._window = stepper, window
        self._sum = Sum(1 / window, engine=stepper.recipes.optimizer.engine, sparse_update="lazy")._stepper
        self._sum.clock = UncountedClock()
        self._sum.clock.traced, self._sum.clock.xp = stepper.clock.traced, stepper.clock.xp
        self._frozen: dict[str, bool] = {}
        self._traced_weights: set[Entry] = set()

    def step(self, tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
        stepper, clock, backend = self._stepper, self._stepper.clock, tree.backend()
        entries = stepper.state.find(tree)
        if not (backend.in_place or clock.traced):
            stepper.state.lineage.check(tree)
        due = clock.pending + 1 >= self._window
        if due is not False:  # a rate that is refused must not leave this call's gradients in the means
            for recipe in {stepper.recipes.of(entry.name) for entry in entries} - {None}:
                clock.rate(recipe)  # type: ignore[arg-type]
        if clock.traced:
            fed = {entry for entry, gradient in zip(entries, gradients) if gradient is not None}
            self._check_same_weights(fed)
        elif due:
            tree, entries, gradients = self._with_those_left_out(tree, entries, gradients)
        added = clock.skip_unless(self._add(tree, gradients, entries), True)
        stepper.state.keep(backend, entries)
        if clock.traced:
            self._traced_weights = fed
        pending, due = clock.pending, clock.xp.logical_and(due, added)
        clock.pending = clock.xp.where(due, pending * 0, clock.xp.where(added, pending + 1, pending))
        if due is False:
            return None

        def mean(entry: Entry) -> Any:
            value = backend.read(entry.slots["accumulated"])
            return DenseRows(value) if entry.accumulated_kind == "sparse" else value

        means = {entry: mean(entry) for entry in entries if entry.accumulated_kind}
        updated = stepper.update(tree, [means.get(entry) for entry in entries], due)
        for entry in means:
            cell = entry.slots["accumulated"]
            value = backend.read(cell)
            entry.slots["accumulated"] = backend.write(cell, clock.xp.where(due, backend.math.zeros_like(value), value))
            if not clock.traced:
                entry.accumulated_kind = None
        return updated

    def _check_same_weights(self, fed: set[Entry]) -> None:
        """Any trace may close the window, and it cannot apply the means of weights that it has not seen."""
        if self._traced_weights and fed != self._traced_weights:
            raise UnsupportedError("once traced, accumulate_steps needs gradients for the same weights in every call")

    def _with_those_left_out(
        self, tree: Tree, entries: list[Entry], gradients: list[Any]
    ) -> tuple[Tree, list[Entry], list[Any]]:
        """The call that closes a window also updates the weights that only its earlier calls listed."""
        listed = set(entries)
        left = [e for e in self._stepper.state.entries.values() if e.accumulated_kind and e not in listed]
        if not left:
            return tree, entries, gradients
        if not tree.backend().in_place:
            raise InvalidValueError(
                f"weight {left[0].name!r} has accumulated gradients, so this call must return its update; "
                "list it, with None as its gradient"
            )
        whole = flat_tree([*tree.leaves, *(e.weight for e in left)], [*tree.names, *(e.name for e in left)])
        return whole, entries + left, [*gradients, *[None] * len(left)]

    def _add(self, tree: Tree, gradients: list[Any], entries: list[Entry]) -> Tensor:
        """Returns the gate of the addition: under a trace, a row out of range stops it without an error."""
        backend = tree.backend()
        cells: dict[Entry, Tensor] = {}
        live, addends = [], []
        for entry, weight, gradient in zip(entries, tree.leaves, gradients):
            if entry.name not in self._frozen:
                self._frozen[entry.name] = self._stepper.recipes.of(entry.name) is None
            if gradient is None or self._frozen[entry.name]:
                continue
            spec = check_weight(backend, entry.name, weight)
            check_same_shape(entry, spec)
            dtype = WORKING_DTYPES[spec.dtype]
            if entry not in cells:
                if entry.spec not in (None, spec):
                    follow_weight(backend, entry, weight, spec)
                cell = entry.slots.get("accumulated")
                cells[entry] = backend.new_slot(weight, 0.0, dtype, spec.shape) if cell is None else cell
            live.append((entry, spec, bool(as_sparse(backend, gradient))))
            addends.append(gradient if spec.dtype == dtype else self._widened(tree, gradient, spec.dtype))
        if not live:
            return True
        sums = flat_tree([cells[entry] for entry, _, _ in live], [entry.name for entry, _, _ in live])
        for (entry, spec, sparse), cell in zip(live, self._sum.update(sums, addends, True) or sums.leaves):
            entry.spec, entry.slots["accumulated"] = spec, cell
            entry.accumulated_kind = "sparse" if sparse and entry.accumulated_kind != "dense" else "dense"
        return self._sum.plan.in_range(self._sum.clock) if self._sum.plan else True

    @staticmethod
    def _widened(tree: Tree, gradient: Any, half: str) -> Any:
        """A half-precision gradient as float32. Anything else stays as it is, for the checks to judge."""
        backend = tree.backend()
        sparse = as_sparse(backend, gradient)
        values = sparse.values if sparse else gradient
        if not isinstance(values, backend.tensor_types) or backend.describe(values).dtype != half:
            return gradient
        values = backend.math.cast(backend.read(values), "float32")
        return SparseRows(sparse.indices, values, height=sparse.height) if isinstance(sparse, SparseRows) else values
