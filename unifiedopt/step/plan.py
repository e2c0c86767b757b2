"""A plan checks, sorts and compiles for one list of weights and gradients. After that it is only replayed."""

import math
import operator
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Backend, Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines import choose
from unifiedopt.engines.runner import Runner, add_up
from unifiedopt.errors import InvalidValueError
from unifiedopt.step import update
from unifiedopt.step.batch import Batch, Task, picker
from unifiedopt.step.clock import Clock
from unifiedopt.step.recipes import Recipe, Recipes
from unifiedopt.step.rows import RowConverter, as_sparse
from unifiedopt.step.state import Entry, State, check_same_shape, check_slot_shape, complete
from unifiedopt.weights.checks import check_gradient, check_weight
from unifiedopt.weights.sparse import SparseRows
from unifiedopt.weights.tree import Tree


class Plan:
    """Making a plan, `prepare` and `read_rates` may refuse a call, and change nothing. `commit` comes after."""

    def __init__(self, tree: Tree, gradients: list[Any], recipes: Recipes, state: State, clock: Clock) -> None:
        self.backend = backend = tree.backend()
        self.runners: list[Runner] = []
        self.batches: list[Batch] = []
        self.committed = False
        self._settings = recipes.optimizer.settings()
        self._traced = clock.traced
        self._entries = state.find(tree)
        self._identity: Any = tree.leaves if backend.in_place else (tree.structure, tree.given_names)
        self._specs: dict[int, Spec] = {}
        self._converters: dict[int, RowConverter] = {}
        self._ties: list[tuple[int, int]] = []
        self._absent: list[int] = []
        self._sparse: list[int] = []
        self._snapshot: list[Any] = []
        self._gated = clock.traced and (
            self._settings["skip_nonfinite"]
            or self._settings["accumulate_steps"] > 1
            or any(as_sparse(backend, gradient) for gradient in gradients)
        )

        first: dict[Entry, int] = {}
        batches: dict[Any, Batch] = {}
        for position, (entry, weight, gradient) in enumerate(zip(self._entries, tree.leaves, gradients)):
            recipe = recipes.of(entry.name)
            if recipe is None:
                continue
            if gradient is None:
                self._absent.append(position)
            elif first.setdefault(entry, position) != position:
                self._ties.append((first[entry], position))
            else:
                self._place(batches, position, recipe, weight, gradient)
        self.batches = list(batches.values())
        for batch in self.batches:
            declared = batch.recipe.rule.slots(batch.hyper())
            for position, entry in zip(batch.positions, batch.entries):
                for name in declared.keys() & entry.slots.keys():
                    shape = declared[name].shape or self._specs[position].shape
                    check_slot_shape(entry.name, name, backend.describe(entry.slots[name]).shape, shape)
        self._lazy = [(b, b.positions[0]) for b in self.batches if b.task.form in ("rows", "masked")]
        self._steady = [batch for batch in self.batches if batch.task.form not in ("rows", "masked")]

        dense = [position for position in self._specs if position not in self._sparse]
        self._pick_weights, self._pick_dense = (
            picker(list(self._specs), len(gradients)),
            picker(dense, len(gradients)),
        )
        if not clock.traced:
            self._same_weights = backend.watch(self._pick_weights(tree.leaves))
            self._same_gradients = backend.watch(self._pick_dense(gradients))

    def _place(self, batches: dict[Any, Batch], position: int, recipe: Recipe, weight: Tensor, gradient: Any) -> None:
        backend, entry, values = self.backend, self._entries[position], recipe.values
        spec = self._specs[position] = check_weight(backend, entry.name, weight)
        check_same_shape(entry, spec)
        sparse = as_sparse(backend, gradient)
        if sparse:
            self._sparse.append(position)
        else:
            check_gradient(backend, entry.name, gradient, spec)

        lazy = bool(spec.shape) and (recipe.choice.lazy or (bool(sparse) and values["sparse_update"] == "lazy"))
        by_axis = lazy or recipe.rule.uses_shape
        in_memory = not self._traced and choose.in_memory(backend, values["engine"], weight, spec, by_axis)
        if lazy:
            rows_are_known = not self._traced or isinstance(sparse, SparseRows)
            can_scatter = (backend.in_place or in_memory) and not recipe.rule.uses_shape
            form = "rows" if rows_are_known and can_scatter else "masked"
        else:
            form = "masked_decay" if sparse and values["sparse_update"] == "lazy_decay" else "dense"
        if sparse or lazy:
            self._converters[position] = RowConverter(backend, entry.name, spec, form, self._traced)

        shape = spec.shape if recipe.rule.uses_shape else None
        # A lazy weight's count moves only when it has rows, so it cannot share a batch.
        count = (position,) if lazy else None if self._traced else entry.count
        key = recipe, spec.dtype, spec.device, shape, form, in_memory, count
        if key not in batches:
            averages = values["ema_decay"] is not None
            task = Task(update.update, recipe.rule, recipe.structure, spec.dtype, shape, form, averages, self._gated)
            batches[key] = Batch(task, recipe, spec.device, in_memory, [], [], [0.0, 1.0, 0.0, True])
        batches[key].positions.append(position)
        batches[key].entries.append(entry)
        if position in self._converters:
            batches[key].converted.add(position)

    def matches(self, tree: Tree, gradients: list[Any]) -> bool:
        """Whether this call is like the one that was planned for. This is all the checking that a replay needs."""
        leaves = tree.leaves
        if self.backend.in_place:
            if len(leaves) != len(self._identity) or not all(map(operator.is_, leaves, self._identity)):
                return False
        elif (tree.structure, tree.given_names) != self._identity:
            return False
        return (
            (not self._absent or all(gradients[position] is None for position in self._absent))
            and (not self._sparse or all(as_sparse(self.backend, gradients[p]) for p in self._sparse))
            and self._same_weights(self._pick_weights(leaves))
            and self._same_gradients(self._pick_dense(gradients))
        )

    def prepare(self, weights: list[Tensor], gradients: list[Any]) -> list[Any]:
        """The gradients in the forms that the runners take."""
        for first, again in self._ties:
            if gradients[again] is not None and not _equal(self.backend, gradients[first], gradients[again]):
                raise InvalidValueError(
                    f"weight {self._entries[first].name!r} is listed twice with different gradients; "
                    "list it once, with their sum"
                )
        if self._converters:
            gradients = list(gradients)
            for position, convert in self._converters.items():
                gradients[position] = convert(gradients[position], weights[position])
        return gradients

    def in_range(self, clock: Clock) -> Tensor:
        gate = True
        for converter in self._converters.values():
            gate = clock.xp.logical_and(gate, converter.in_range)
        return gate

    def read_rates(self, clock: Clock) -> None:
        recipe = rate = None
        for batch in self.batches:
            if batch.recipe is not recipe:
                recipe, rate = batch.recipe, clock.rate(batch.recipe)
            batch.numbers[0] = rate

    def commit(self, weights: list[Tensor], gradients: list[Any], state: State, clock: Clock) -> None:
        """Make the state that is missing, and choose and compile the runners."""
        backend = self.backend
        choose.check_engine(self._settings["engine"], self._traced)
        state.keep(backend, self._entries)
        for batch in self.batches:
            slots = batch.recipe.slots(batch.task.shape, batch.task.stored_dtype)
            in_numpy = choose.keeps_numpy_slots(backend, batch, gradients)
            for position, entry in zip(batch.positions, batch.entries):
                complete(backend, entry, weights[position], self._specs[position], slots, in_numpy)
        clock.enrol([self._entries[position] for position in self._specs])
        self.runners, self._followers = choose.runners(backend, self.batches, weights, gradients, clock)
        self.committed = True

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        """The global norm: a float, or a tensor that is still on its device."""
        total = add_up(self.backend, [runner.measure(weights, gradients) for runner in self.runners])
        return math.sqrt(total) if type(total) is float else self.backend.math.sqrt(total)

    def run(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, gate: Tensor, clock: Clock) -> None:
        """Update. Where arrays are immutable, `weights` is filled with the new ones."""
        step = clock.step
        for batch in self.batches:
            count = step if batch.recipe.values["step_counting"] == "shared" else clock.count(batch.entries)
            batch.numbers[1:] = count + 1.0, step * 1.0, gate
        for runner in self.runners:
            runner.update(weights, gradients, norm)
        for runner in self._followers:
            runner.update(weights, gradients, norm)
        for batch in self._steady:
            clock.advance(batch.entries, gate)
        for batch, position in self._lazy:
            has_rows = self._converters[position].has_rows(gradients[position])
            clock.advance(batch.entries, clock.xp.logical_and(gate, has_rows))

    def suspend(self) -> None:
        """Another plan is about to run, and may share weights with this one."""
        self._snapshot = self._cells()

    def can_resume(self) -> bool:
        cells = self._cells()
        return (
            len(cells) == len(self._snapshot)
            and all(map(operator.is_, cells, self._snapshot))
            and all(len({entry.count for entry in batch.entries}) == 1 for batch in self.batches)
        )

    def _cells(self) -> list[Any]:
        return [
            cell
            for batch in self.batches
            for entry in batch.entries
            for name, cell in entry.slots.items()
            if name != "accumulated"
        ]


def _equal(backend: Backend, a: Any, b: Any) -> bool:
    def parts(gradient: Any) -> list[Any]:
        sparse = as_sparse(backend, gradient)
        fields = [sparse.indices, sparse.values] if isinstance(sparse, SparseRows) else [gradient]
        return [backend.to_numpy(x) if isinstance(x, backend.tensor_types) else np.asarray(x) for x in fields]

    return a is b or all(np.array_equal(x, y, equal_nan=True) for x, y in zip(parts(a), parts(b)))
