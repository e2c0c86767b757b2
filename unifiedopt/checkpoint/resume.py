"""From a snapshot to a live optimizer and its weights. All is checked before anything changes."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array, dtype_name
from unifiedopt.adapters.layout import KERAS, LOOSE
from unifiedopt.adapters.math import Tensor
from unifiedopt.checkpoint import crossing, extra_state, running, settings
from unifiedopt.checkpoint.contents import Contents, nested
from unifiedopt.checkpoint.example import Check
from unifiedopt.checkpoint.pairing import Pairing
from unifiedopt.checkpoint.snapshot import Snapshot, WeightRecord
from unifiedopt.errors import InvalidValueError, UnsupportedError, warn
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.rates import Override
from unifiedopt.step import editing
from unifiedopt.step.recipes import NO_ORIGIN, Origin, Recipes
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.matrices import matrices_of
from unifiedopt.weights.tree import Tree, distinct, flat_tree, flatten

UNCHECKED = (
    "the checkpoint's example is not checked, since these weights are no model that can be called; pass forward=, "
    "a function of the weights and the example, or check_example=False"
)


class Resumption:
    """Loads into `receiver`, or into a new optimizer if that is None."""

    def __init__(self, snapshot: Snapshot, receiver: Optimizer | None, options: Mapping[str, Any]) -> None:
        self._snapshot = snapshot
        self._saved = settings.restored(snapshot, receiver, options)
        self.optimizer = receiver or self._saved
        self._stepper = stepper_of(self.optimizer)
        self._factors = None if "learning_rate" in options else snapshot.rate_factors
        for record in snapshot.records.values() if "groups" in options else ():
            record.origin = record.origin._replace(multiplier=1.0)

    def state_alone(self) -> None:
        """The state goes to the weights that the optimizer holds, or waits for the first that it gets."""
        entries = self._stepper.state.by_name()
        held = {name: entry.weight for name, entry in entries.items() if entry.weight is not None}
        saved = list(self._snapshot.records.values())
        records = dict(zip(distinct(record.step_name for record in saved), saved))
        for record in () if held else saved:
            record.state = copy.deepcopy(record.state)  # the caller may change the arrays while they wait
            if (layout := record.origin.layout) and layout.framework == KERAS and layout.kind != LOOSE:
                record.state.framework = None  # only a Keras model has these names, on any backend
        self._install(flat_tree(list(held.values()), list(held)) if held else None, records, [])

    def into(self, weights: Any, mapping: Any = None, forward: Any = None, checks: bool = False) -> Any:
        """`checks` says whether the saved example is to be run."""
        contents = Contents(flatten(weights))
        backend, tree, recipes = contents.backend, contents.tree, Recipes(self._saved)
        if self._snapshot.structure is None:  # state that was saved alone has the names that a step uses
            contents.items = [item for item in contents.items if item.position is not None]
            for item in contents.items:
                item.name = item.live_name
        pairing = Pairing(self._snapshot, contents, mapping)
        check = (
            Check(self._snapshot, contents, forward, pairing.saved, pairing.wanted)
            if checks and (forward or running.is_runnable(contents))
            else None
        )
        sources = crossing.settle(pairing, check)
        records, changes = crossing.records(pairing, sources, recipes)
        problems = [] if check else list(crossing.unchecked(pairing, sources))
        for problem in filter(None, [*problems, changes, UNCHECKED * (checks and not check)]):
            warn(problem)
        matrices = matrices_of(tree) if any(record.origin.matrix for record in records.values()) else {}
        for item, record in records.items():
            if record.origin.matrix and not record.origin.axis_order and item.position in matrices:
                matrix = record.origin.matrix._replace(axes=matrices[item.position].axes)
                record.origin = record.origin._replace(matrix=matrix)
            if item.layout or backend.is_frozen(item.tensor):  # the receiver decides what is trained
                record.origin = record.origin._replace(frozen=False)

        values = [(item, record.value) for item, record in records.items() if record.value is not None]
        extra = extra_state.for_modules(self._snapshot, contents, {n: one.saved_name for n, one in sources.items()})
        trained = {item for item, record in records.items() if record.state.slots or record.state.count}
        known = [item for item in contents.items if item.position is not None or item in trained]
        leaves = self._install(
            flat_tree([item.tensor for item in known], [item.live_name for item in known]),
            {item.live_name: record for item, record in records.items()},
            [(item.tensor, value) for item, value in values],
            extra,
        )
        if backend.in_place:
            return tree.source
        leaves, buffers = contents.arrays({item: leaf for (item, _), leaf in zip(values, leaves)})
        self._stepper.state.history.note(tree.names, leaves, leaves)
        return tree.rebuild(leaves, buffers)

    def new_weights(self, forward: Any = None) -> Any:
        """The saved weights in their nesting, on the selected backend. They reuse the snapshot's memory."""
        backend, saved = registry.current(), self._snapshot.records
        made: dict[str, Tensor] = {}

        def leaf(name: str) -> Tensor:
            if name in made:
                if not backend.in_place:
                    raise UnsupportedError(f"weight {name!r} is listed twice, which {backend.name} would train as two")
                return made[name]
            if name not in saved or (value := saved[name].value) is None:
                raise InvalidValueError(f"the checkpoint is damaged: it has no value for {name!r}")
            is_float = dtype_name(value.dtype) in WORKING_DTYPES
            if is_float or not saved[name].origin.frozen:
                adopted = backend.memory.adopt(value, None) if is_float and backend.memory else None
                made[name] = (backend.variable if is_float else backend.tensor)(value) if adopted is None else adopted
                saved[name].value = None
            return made.get(name)

        weights = nested(self._snapshot.structure, leaf)
        tree, names = flatten(weights), {id(tensor): name for name, tensor in made.items()}
        records = {
            live_name: saved[names.pop(id(tensor))]
            for live_name, tensor in zip(tree.names, tree.leaves)
            if id(tensor) in names
        }
        if forward:
            Check(self._snapshot, Contents(tree), forward, {}, {}).insist()
        for record in records.values():
            record.state.framework = None  # these weights belong to no layer
        self._install(tree, records, [])
        return weights

    def _install(
        self, tree: Tree | None, records: dict[str, WeightRecord], values: list[tuple[Tensor, Array]], extra: Any = ()
    ) -> list[Tensor]:
        optimizer, stepper = self.optimizer, self._stepper
        recipes, backend = stepper.recipes, tree.backend() if tree else None
        with stepper.changing(backend) as state:
            before = optimizer._given, optimizer._values
            origins, overlay, counters = recipes.origins, recipes.overlay, state.counters
            traced = list(self._traced_choices(None))
            try:
                if not state.traced:  # an unfinished window would keep its length from changing
                    state.counters = counters._replace(pending=0)
                if optimizer is not self._saved and not settings.same(optimizer, self._saved):
                    optimizer._change_settings("settings", self._saved._given, self._saved._values)
                recipes.origins = _origins(self._saved, records)
                if list(self._traced_choices(tree)) != traced:
                    raise UnsupportedError(
                        "the checkpoint trains some weight otherwise than the steps that are already traced; "
                        "load it into a new optimizer"
                    )
                stepper.lay_over(())
                saved = {name: record.state for name, record in records.items()}
                commit = editing.prepare_load(stepper, tree, saved, self._snapshot.progress)
                if backend and extra:
                    extra_state.install(extra, values, backend)
            except BaseException:
                recipes.origins, recipes.overlay = origins, overlay
                optimizer._change_settings("settings", *before)
                state.counters = counters
                raise
            written = [backend.assign(cell, value) for cell, value in values] if backend and not extra else []
            commit()
            stepper.continues_elsewhere, recipes.was_loaded_from_trainer = None, self._factors is not None
            factors = self._factors or [1.0]
            if len(factors) != len(recipes.rates):  # groups= has replaced the saved ones
                factors = factors[-1:] * len(recipes.rates)
            for rate, factor in zip(recipes.rates, factors):
                rate.override = None if factor == 1 else Override(factor, True)
            if stepper.on_change:
                stepper.on_change("learning_rate")
        return written

    def _traced_choices(self, tree: Tree | None) -> Iterator[Any]:
        """How each weight of a traced step is trained, under its name in `tree` or else its present one."""
        names = {id(weight): name for name, weight in zip(tree.names, tree.leaves)} if tree else {}
        for entry in self._stepper.state.entries.values() if self._stepper.state.traced else ():
            recipe = self._stepper.recipes.of(names.get(id(entry.weight), entry.name))
            yield recipe and recipe.choice


def _origins(optimizer: Optimizer, records: Mapping[str, WeightRecord]) -> dict[str, Origin]:
    """Patterns go on matching the saved names, unless the new names would give every weight the same settings."""
    recipes = Recipes(optimizer)
    same = all(
        recipes.of(record.origin.name or name) is recipes.of(name)
        for name, record in records.items()
        if not record.origin.frozen and record.origin.name != name
    )
    origins = {name: r.origin._replace(name=None) if same else r.origin for name, r in records.items()}
    return {name: origin for name, origin in origins.items() if origin != NO_ORIGIN}
