"""A plan checks and sorts one list of weights, and chooses their engines. After that it is only replayed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Backend, Spec, Watch
from unifiedopt.adapters.capabilities import PlanNumbers
from unifiedopt.adapters.math import HOST, Tensor, rows_fill_blocks
from unifiedopt.engines import choose
from unifiedopt.engines.batch import Batch, picker
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt.engines.loops.runner import Kernels
from unifiedopt.engines.overlap import sharing_device_memory
from unifiedopt.engines.runner import Runner
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.program import stages
from unifiedopt.program.slots import ACCUMULATED, AVERAGE, MASTER, STAGE_SLOTS, Slot, scale_of
from unifiedopt.program.task import Live, Task
from unifiedopt.step.recipes import Recipe
from unifiedopt.step.restore import check_traceable
from unifiedopt.step.rows import RowConverter, as_sparse
from unifiedopt.step.state import Entry, State, as_they_are, check_same_shape, check_slot_shape, complete
from unifiedopt.step.stepper import Stepper
from unifiedopt.step.totals import Totals
from unifiedopt.weights.checks import REAL_DTYPES, WORKING_DTYPES, check_gradient, check_weight
from unifiedopt.weights.sparse import SparseRows
from unifiedopt.weights.tree import Tree

SPARSE = "sparse"
WINDOW_FLAGS = ("is_valid", Live.NONZERO), ("closes", Live.NONZERO)


@dataclass(eq=False)
class Cohort(Batch):
    """A batch, with the settings and the state that its numbers come from."""

    recipe: Recipe = field(kw_only=True)
    declared: dict[str, Slot] = field(kw_only=True)
    entries: list[Entry] = field(default_factory=list)
    in_numpy: bool = False


class Plan:
    """Making a plan and `convert` may refuse a call, and change nothing. `commit` comes after.

    A plan holds for one set of None gradients. One that `varies` holds for any, at some cost in each step.
    It keeps no weight alive, so that a discarded one can be told and freed.
    """

    def __init__(
        self,
        tree: Tree,
        entries: list[Entry],
        gradients: list[Any],
        stepper: Stepper,
        stage: stages.Stage,
        varies: bool = False,
    ) -> None:
        self.backend = backend = tree.backend()
        recipes, state = stepper.recipes, stepper.state
        self._keeps_steady = backend.execution.keeps_steady or (stepper.is_compiling and not stepper.on_change)
        self.entries, self.stage, self.varies = entries, stage, varies
        self.names = [entry.name for entry in entries]
        self.identity = identity(tree)
        self.runners: list[Runner] = []
        self.followers: list[Runner] = []
        self.averaging: list[Runner] = []
        """Those of the moving averages that no update makes: of weights without a gradient, and of statistics."""
        self.totals: list[Totals] = []
        self.converters: dict[int, RowConverter] = {}
        self.kinds: dict[int, str] = {}
        """For each weight that is updated, the dtype of its gradient, or `SPARSE`."""
        self._traced, self._recipes = state.traced, recipes
        self._specs: dict[int, Spec] = {}
        self._ties: list[tuple[int, int]] = []
        self._absent: list[int] = []
        self._batches: dict[Any, Cohort] = {}
        self._templates: dict[Any, Cohort] = {}
        self._idle: dict[Any, Cohort] = {}
        self._averages_idle = recipes.averages not in (None, "updated") and stage is not stages.accumulate
        settings = recipes.optimizer
        self._stepper, self.scaled = stepper, stepper.scaled
        self._conditional = state.traced and (
            self.scaled is not None
            or settings.skip_nonfinite
            or settings.accumulate_steps > 1
            or any(as_sparse(backend, g) for g in gradients)
        )

        self.overlapping = sharing_device_memory(backend, tree.leaves)
        """These are updated one after the other, by the framework's operations."""
        first: dict[Entry, int] = {}
        for position, (entry, weight, gradient) in enumerate(zip(entries, tree.leaves, gradients)):
            recipe = recipes.of(entry.name)
            if recipe is None:
                continue
            if gradient is None and not (varies and entry.gradient_kind):
                self._absent.append(position)
            elif first.setdefault(entry, position) != position:
                self._ties.append((first[entry], position))
            else:
                self._place(position, recipe, weight, gradient)
        self.batches = list(self._batches.values())
        # Where any weight may sit a step out, all are averaged apart from their update.
        others = {entry: position for position, entry in enumerate(entries) if varies or entry not in first}
        for entry, position in others.items() if self._averages_idle else ():
            if entry in first or AVERAGE in entry.slots or position >= tree.weight_count:
                self._place_idle(first.get(entry, position), tree.leaves[position])
        self.idle = list(self._idle.values())

        self._sparse = [position for position, kind in self.kinds.items() if kind == SPARSE]
        dense = [position for position, kind in self.kinds.items() if kind != SPARSE]
        self._pick_weights, self._pick_dense = picker(list(self._specs), len(entries)), picker(dense, len(entries))
        self._watches: dict[int, Watch] = dict.fromkeys(dense, lambda gradients: False)
        on_device = backend.execution.numbers if state.traced else None
        self.needing_host = self._needing_host(gradients) if on_device else []
        self.numbers: PlanNumbers | None = on_device(self, stepper) if on_device else None
        if self.numbers or not state.traced:
            self._same_weights = backend.watch(self._pick_weights(tree.leaves))
            self._same_gradients = None if varies else backend.watch(self._pick_dense(gradients))

    def _place(self, position: int, recipe: Recipe, weight: Tensor, gradient: Any) -> None:
        backend, entry, values, traced = self.backend, self.entries[position], recipe.values, self._traced
        spec = self._specs[position] = check_weight(backend, entry.name, weight)
        check_same_shape(entry, spec)
        if spec.dtype in REAL_DTYPES and recipe.rule.uses_shape:
            raise InvalidTypeError(f"weight {entry.name!r} is complex, for which {recipe.rule.__name__} is not defined")
        sparse = as_sparse(backend, gradient)
        if gradient is not None and not sparse:
            check_gradient(backend, entry.name, gradient, spec)
        kind = SPARSE if sparse else str(entry.gradient_kind) if gradient is None else backend.describe(gradient).dtype
        self.kinds[position] = kind

        lazy = bool(spec.shape) and (recipe.choice.lazy or (kind == SPARSE and values["sparse_update"] == "lazy"))
        has_indices = isinstance(sparse, SparseRows) or (gradient is None and kind == SPARSE)
        if not lazy:
            forms = ["masked_decay" if kind == SPARSE and values["sparse_update"] == "lazy_decay" else "dense"]
        elif traced and not (has_indices and values["accumulate_steps"] == 1):
            forms = ["masked"]
        else:
            forms = ["rows", "masked"]
        stage = self.stage if spec.dtype == WORKING_DTYPES[spec.dtype] else stages.update
        adds = self.stage is stages.accumulate
        batch, engine = self._choose(stages.update if adds else stage, forms, recipe, spec, kind, weight, None)
        in_numpy = engine is NUMBA and backend.memory is not None and backend.memory.numpy_slots
        if adds:  # Numba's slots may be of no use to the update's engine
            without = NUMBA if engine is not NUMBA and backend.memory and backend.memory.numpy_slots else None
            forms = ["rows", "dense"] if has_indices and spec.shape else ["dense"]
            batch, engine = self._choose(self.stage, forms, recipe, spec, kind, weight, without)

        form = batch.task.form
        if entry.spec is None or entry.spec.shape == spec.shape:
            for name in batch.declared.keys() & entry.slots.keys():
                check_slot_shape(entry.name, name, entry.slots[name].shape, batch.declared[name], spec.shape)
        if traced and not (entry.row or self._keeps_steady):
            check_traceable(entry.name, entry.count, entry.running, recipe)
        each = self.varies and form == "dense" and kind != SPARSE and isinstance(engine, Kernels)
        if form == "rows" or form == "masked" or (self.varies and not each):  # its count moves apart from the others'
            count: Any = position
        elif traced:
            count = entry.row and id(entry.row.vectors), None
        else:
            count = None if each or adds else (entry.count, *entry.running.values())
        key = batch, engine, count, in_numpy, *self._resting(entry, batch)
        if key not in self._batches:
            self._batches[key] = replace(
                batch, engine=engine, in_numpy=in_numpy, numbers=list(batch.numbers), each=[] if each else None,
                positions=[], entries=[], converted=set(),
            )  # fmt: skip
        batch = self._batches[key]
        batch.positions.append(position)
        batch.entries.append(entry)
        if kind == SPARSE or form != "dense":
            batch.converted.add(position)
            on_device = engine.distinct_rows if isinstance(engine, Kernels) else None
            self.converters[position] = RowConverter(backend, entry.name, spec, form, traced, on_device)

    def _resting(self, entry: Entry, batch: Cohort) -> dict[str, Slot]:
        """Slots that these options do not use. torch keeps them, for a momentum that a scheduler takes through 0."""
        names = sorted(entry.slots.keys() - batch.declared.keys()) if self._recipes.optimizer.like == "torch" else ()
        scales = set(map(scale_of, batch.declared))  # those of codes that become floats
        return as_they_are(self.backend, {n: entry.slots[n] for n in names if n not in STAGE_SLOTS and n not in scales})

    def _place_idle(self, position: int, weight: Tensor) -> None:
        backend, entry, recipe = self.backend, self.entries[position], self._recipes.of_no_group()
        if (own := self._recipes.of(entry.name)) and own.values["state_bits"] != recipe.values["state_bits"]:
            recipe = own  # which knows how its master is stored
        spec = backend.describe(weight)
        has_changed = entry.spec is not None and entry.spec.shape != spec.shape and position not in self.kinds
        if has_changed or spec.dtype not in WORKING_DTYPES or backend.why_read_only(weight):
            return
        self._specs[position] = spec
        batch, engine = self._choose(stages.average, ["dense"], recipe, spec, spec.dtype, weight, None)
        if (batch, engine) not in self._idle:
            self._idle[batch, engine] = replace(
                batch, engine=engine, numbers=list(batch.numbers), positions=[], entries=[]
            )
        self._idle[batch, engine].positions.append(position)
        self._idle[batch, engine].entries.append(entry)

    def _choose(
        self, stage: stages.Stage, forms: list[str], recipe: Recipe, spec: Spec, kind: str, weight: Tensor, without: Any
    ) -> tuple[Cohort, Any]:
        """An empty batch in the first of these forms that some engine takes, and that engine."""
        shape = spec.shape if recipe.rule.uses_shape else None
        for form in forms:
            if (key := (stage, form, recipe, spec.dtype, spec.device, shape, kind)) not in self._templates:
                values, working = recipe.values, WORKING_DTYPES[spec.dtype]
                flags: tuple[Any, ...] = WINDOW_FLAGS if self._traced and values["accumulate_steps"] > 1 else ()
                flags += (("unscale", Live.NONZERO),) if self.scaled else ()
                stored, given = (REAL_DTYPES.get(dtype, dtype) for dtype in (spec.dtype, kind))
                is_apart = stage is stages.accumulate or (self.varies and self._averages_idle)
                task = Task(
                    stage, recipe.rule, recipe.structure + flags, stored,
                    stored if spec.dtype == working else None if kind == SPARSE or form != "dense" else given,
                    None if stage is stages.accumulate and form == "rows" else shape, form,
                    values["ema_decay"] is not None and not is_apart, self._conditional, spec.dtype in REAL_DTYPES,
                    on_accelerator=shape is not None and self.backend.math.on_accelerator(weight),
                )  # fmt: skip
                numbers, declared = [values, 0.0, 1.0, 0.0, True], recipe.slots(shape, spec.dtype)
                self._templates[key] = Cohort(task, spec.device, numbers, recipe=recipe, declared=declared)
            batch = self._templates[key]
            needs_all_rows = (
                recipe.rule.uses_shape
                or batch.task.total_names
                or any(
                    slot.shape is not None or (slot.per_block and not rows_fill_blocks(spec.shape))
                    for slot in batch.declared.values()
                )
            )
            if form == "rows" and needs_all_rows and stage is not stages.accumulate:
                continue
            if engine := choose.first(
                self.backend, batch, weight, self._traced, without, id(weight) in self.overlapping
            ):
                return batch, engine
        raise AssertionError("the framework's operations take every form but rows")

    def matches(self, tree: Tree, gradients: list[Any]) -> bool:
        """Whether this call is like the one that was planned for. This is all the checking that a replay needs."""
        if identity(tree, self.backend) != self.identity or self.scaled is not self._stepper.scaled:
            return False
        if self.numbers and (not self.numbers.follow() or (self.converters and self._needing_host(gradients))):
            return False
        for position in self._absent:
            if gradients[position] is not None:
                return False
        for position in self._sparse:
            if not (as_sparse(self.backend, gradients[position]) or (self.varies and gradients[position] is None)):
                return False
        if not self._same_weights(self._pick_weights(tree.leaves)):
            return False
        if self._same_gradients:
            return self._same_gradients(self._pick_dense(gradients))
        for position, watch in self._watches.items():
            if not ((given := gradients[position]) is None or watch([given]) or self._accepts(position, given)):
                return False
        return True

    def _needing_host(self, gradients: list[Any]) -> list[int]:
        """The weights whose sparse or lazy update, or the average that follows it, cannot count on the device."""
        return [p for p, rows in self.converters.items() if self._recipes.averages or rows.needs_host(gradients[p])]

    def _accepts(self, position: int, gradient: Any) -> bool:
        if as_sparse(self.backend, gradient):
            return False
        check_gradient(self.backend, self.names[position], gradient, self._specs[position])
        if fits := self.backend.describe(gradient).dtype == self.kinds[position]:
            self._watches[position] = self.backend.watch([gradient])
        return fits

    def has_slots(self) -> bool:
        return any(entry.slots for entry in self.entries)

    def counts_agree(self) -> bool:
        """Whether each batch can still share its numbers, after other plans have moved some of its weights."""
        shared = (batch.entries for batch in self.batches if batch.each is None and self.stage is not stages.accumulate)
        return self._traced or all(len({(e.count, *e.running.values()) for e in entries}) == 1 for entries in shared)

    def convert(self, weights: list[Tensor], gradients: list[Any]) -> list[Any]:
        """The gradients in the forms that the runners take."""
        for first, again in self._ties:
            if gradients[again] is not None and not _equal(self.backend, gradients[first], gradients[again]):
                raise InvalidValueError(
                    f"weight {self.names[first]!r} is listed twice with different gradients; "
                    "list it once, with their sum"
                )
        if self.converters:
            gradients = list(gradients)
            for position, convert in self.converters.items():
                if gradients[position] is not None:
                    earlier = None if self.stage is stages.accumulate else self.entries[position].slots.get(ACCUMULATED)
                    gradients[position] = convert(gradients[position], weights[position], earlier)
        return gradients

    def commit(self, weights: list[Tensor], gradients: list[Any], state: State) -> bool:
        """Make the state that is missing, and the runners. True if that replaced cells, which other plans hold."""
        backend, trained = self.backend, [self.entries[position] for position in self.kinds]
        state.keep(backend, self.entries)
        touched = [self.entries[position] for position in self._specs]
        # Other plans must learn of a new average too, to move it while its weight has no gradient.
        before, changed = _cells(touched), self._averages_idle and any(AVERAGE not in e.slots for e in touched)
        for batch in self.batches:
            for position, entry in zip(batch.positions, batch.entries):
                was_made, entry.gradient_kind = entry.spec is not None, self.kinds[position]
                spec, wanted = self._specs[position], batch.declared | self._resting(entry, batch)
                changed |= complete(backend, entry, weights[position], spec, wanted, batch.in_numpy) and was_made
        for batch in self.idle:
            needed = {name: slot for name, slot in batch.declared.items() if name in (MASTER, AVERAGE)}
            for position, entry in zip(batch.positions, batch.entries):
                kept = as_they_are(backend, entry.slots)
                changed |= complete(backend, entry, weights[position], self._specs[position], kept | needed)
        for batch in self.batches + self.idle:
            batch.slots = [entry.slots for entry in batch.entries]
        for entry in touched if self.numbers else ():
            if not entry.row and (recipe := self._recipes.of(entry.name)):
                entry.running = recipe.assumed_running(HOST, entry.count + 1.0) | entry.running
        if state.traced:
            state.give_rows(touched, self._recipes.running_names(trained, self._keeps_steady))
        if self.numbers:
            self.numbers.commit(state)
        batches: list[Batch] = list(self.batches)
        self.runners, self.followers = choose.runners(backend, batches, weights, gradients, state.xp, self.varies)
        self.averaging = choose.runners(backend, list(self.idle), weights, gradients, state.xp, False)[0]
        summing = [batch for batch in batches if self.stage is not stages.accumulate and batch.task.total_names]
        self.totals = [
            Totals(backend, [b for b in summing if b.task.rule is rule], weights, gradients, state.xp, self.varies)
            for rule in dict.fromkeys(batch.task.rule for batch in summing)
        ]
        after = _cells(touched)
        return changed or any(after.get(key) is not cell for key, cell in before.items())


def identity(tree: Tree, backend: Backend | None = None) -> Any:
    """Equal for two calls with the same weights. The entries hold on to those, so their ids stay their own."""
    in_place = (backend or tree.backend()).in_place
    return list(map(id, tree.leaves)) if in_place else (tree.signature(), tree.given_names)


def _cells(entries: Sequence[Entry]) -> dict[tuple[Entry, str], Tensor]:
    return {(entry, name): cell for entry in entries for name, cell in entry.slots.items()}


def _equal(backend: Backend, a: Any, b: Any) -> bool:
    def parts(gradient: Any) -> list[Any]:
        sparse = as_sparse(backend, gradient)
        fields = [sparse.indices, sparse.values] if isinstance(sparse, SparseRows) else [gradient]
        return [backend.to_numpy(x) if isinstance(x, backend.tensor_types) else np.asarray(x) for x in fields]

    return a is b or all(np.array_equal(x, y, equal_nan=True) for x, y in zip(parts(a), parts(b)))
