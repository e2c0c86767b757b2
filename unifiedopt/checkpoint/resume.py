"""From a snapshot to a live optimizer and its weights. All is checked before anything changes."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.math import Tensor
from unifiedopt.checkpoint import settings
from unifiedopt.checkpoint.contents import Contents, Item, nested
from unifiedopt.checkpoint.pairing import pair
from unifiedopt.checkpoint.snapshot import Record, Snapshot
from unifiedopt.checkpoint.turning import turned
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnifiedOptError, UnsupportedError
from unifiedopt.optimizer import Optimizer
from unifiedopt.step import restore
from unifiedopt.step.recipes import NO_ORIGIN, Origin, Recipes
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import Tree, flat_tree, flatten


class Resumption:
    """Loads into `receiver`, or into a new optimizer if that is None."""

    def __init__(self, snapshot: Snapshot, receiver: Optimizer | None, options: Mapping[str, Any]) -> None:
        self._snapshot = snapshot
        self._saved = settings.restored(snapshot, receiver, options)
        self.optimizer = receiver or self._saved

    def state_alone(self) -> None:
        """The state goes to the weights that the optimizer holds, or waits for the first that it gets."""
        held = {name: e.weight for name, e in self.optimizer._stepper.state.by_name().items() if e.weight is not None}
        # The caller keeps the arrays, and may change them while the state waits.
        records = {
            name: Record(
                None,
                dataclasses.replace(r.state, slots={k: v.copy() for k, v in r.state.slots.items()})
                if not held
                else r.state,
                r.origin,
            )
            for name, r in self._snapshot.records.items()
        }
        self._install(flat_tree(list(held.values()), list(held)) if held else None, records, [])

    def into(self, weights: Any, mapping: Any) -> Any:
        contents, saved = Contents(flatten(weights)), self._snapshot.records
        backend, tree, recipes = contents.backend, contents.tree, Recipes(self._saved)
        records: dict[Item, Record] = {}
        for item, source in pair(saved, contents.items, mapping, self._snapshot.structure is not None).items():
            record, spec = saved[source.name], backend.describe(item.tensor)
            recipe = recipes.of(record.origin.name or source.name)
            record = turned(record, source, item, spec.shape, backend.name, recipe)
            if record.value is not None:
                _check_writable(backend, item, record.value)
            # The receiving weights say for themselves whether they are trained, and a model knows its layouts.
            record.origin = record.origin._replace(frozen=False, layout=None if item.layout else record.origin.layout)
            records[item] = record

        values = [(item, record.value) for item, record in records.items() if record.value is not None]
        known = [i for i in contents.items if i.position is not None or (i in records and records[i].state.slots)]
        leaves = self._install(
            flat_tree([item.tensor for item in known], [item.live_name for item in known]),
            {item.live_name: record for item, record in records.items()},
            [(item.tensor, value) for item, value in values],
        )
        if backend.in_place:
            return tree.source
        new = {item.position: leaf for (item, _), leaf in zip(values, leaves)}
        return tree.rebuild([new.get(position, leaf) for position, leaf in enumerate(tree.leaves)])

    def new_weights(self) -> Any:
        """The saved weights in their nesting, on the selected backend."""
        backend, saved, made = registry.current(), self._snapshot.records, {}

        def leaf(name: str) -> Tensor:
            value = saved[name].value if name in saved else None
            if value is None:
                raise InvalidValueError(f"the checkpoint is damaged: it has no value for {name!r}")
            if name in made and not backend.in_place:
                raise UnsupportedError(f"weight {name!r} is listed twice, which {backend.name} would train as two")
            if name not in made and (value.dtype.name in WORKING_DTYPES or not saved[name].origin.frozen):
                made[name] = (backend.variable if value.dtype.name in WORKING_DTYPES else backend.tensor)(value)
            return made.get(name)

        weights = nested(self._snapshot.structure, leaf)
        tree, names = flatten(weights), {id(tensor): name for name, tensor in made.items()}
        records = {
            live_name: saved[names.pop(id(tensor))]
            for live_name, tensor in zip(tree.names, tree.leaves)
            if id(tensor) in names
        }
        for record in records.values():
            record.state.framework = None
        self._install(tree, records, [])
        return weights

    def _install(
        self, tree: Tree | None, records: dict[str, Record], values: list[tuple[Tensor, Array]]
    ) -> list[Tensor]:
        optimizer, stepper = self.optimizer, self.optimizer._stepper
        recipes = stepper.recipes
        before, origins_before = (optimizer._given, optimizer._values), recipes.origins
        traced = list(self._traced_choices(None))
        if (
            optimizer is not self._saved
            and settings.stored(optimizer) != settings.stored(self._saved)
            or self._new_functions()
        ):
            optimizer._change_settings("settings", self._saved._given, self._saved._values)
        try:
            recipes.origins = _origins(self._saved, records)
            if list(self._traced_choices(tree)) != traced:
                raise UnsupportedError(
                    "the checkpoint trains some weight otherwise than the steps that are already traced; "
                    "load it into a new optimizer"
                )
            state = {name: record.state for name, record in records.items()}
            commit = restore.prepare(stepper, tree, state, self._snapshot.progress)
        except UnifiedOptError:
            recipes.origins = origins_before
            optimizer._change_settings("settings", *before)
            raise
        written = [tree.backend().assign(cell, value) for cell, value in values] if tree else []
        commit()
        return written

    def _new_functions(self) -> bool:
        return settings.functions(self.optimizer) != settings.functions(self._saved)

    def _traced_choices(self, tree: Tree | None) -> Iterator[Any]:
        """How each weight of a traced step is trained, under its name in `tree` or else its present one."""
        stepper = self.optimizer._stepper
        names = {id(weight): name for name, weight in zip(tree.names, tree.leaves)} if tree else {}
        for entry in stepper.state.entries.values() if stepper.clock.traced else ():
            recipe = stepper.recipes.of(names.get(id(entry.weight), entry.name))
            yield recipe and recipe.choice


def _origins(optimizer: Optimizer, records: Mapping[str, Record]) -> dict[str, Origin]:
    """Patterns were written for the saved names, which therefore stay in force unless the new ones do as well."""
    recipes = Recipes(optimizer)
    same = all(
        recipes.of(record.origin.name or name) is recipes.of(name)
        for name, record in records.items()
        if not record.origin.frozen
    )
    origins = {name: r.origin._replace(name=None) if same else r.origin for name, r in records.items()}
    return {name: origin for name, origin in origins.items() if origin != NO_ORIGIN}


def _check_writable(backend: Backend, item: Item, value: Array) -> None:
    dtype = backend.describe(item.tensor).dtype
    if dtype != value.dtype.name:
        raise InvalidTypeError(f"weight {item.name!r} is {dtype}, but the checkpoint has {value.dtype.name}")
    if backend.in_place and (reason := backend.why_read_only(item.tensor)):
        raise InvalidValueError(f"weight {item.name!r} cannot be loaded into: {reason}")
