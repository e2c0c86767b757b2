"""What an optimizer remembers about each weight. Every engine reads and writes this one form."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Array, Backend, Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, warn
from unifiedopt.step.lineage import Lineage
from unifiedopt.weights.checks import WORKING_DTYPES, check_weight
from unifiedopt.weights.tree import Tree, distinct, listed


@dataclass(eq=False, slots=True)
class Entry:
    """One weight's state."""

    name: str
    weight: Tensor = None
    """Held so that its id stays its own. None on a backend whose state follows names."""
    spec: Spec | None = None
    """The weight as it was when its slots were made."""
    count: Any = 0
    """Updates that this weight has had. Under a trace, a cell."""
    slots: dict[str, Tensor] = field(default_factory=dict)
    """The rule's slots, and "master", "average" and "accumulated" where they apply."""
    accumulated_kind: str | None = None
    """"dense" or "sparse" while "accumulated" holds gradients that are not applied yet."""


@dataclass
class Saved:
    """One weight's state on the host, apart from any framework."""

    shape: tuple[int, ...]
    """The weight's."""
    count: int = 0
    slots: dict[str, Array] = field(default_factory=dict)
    accumulated_kind: str | None = None
    framework: str | None = None
    """Set if the arrays may be laid out for this framework's layers, and so fit no other's."""
    disposable: bool = False
    """Nobody else needs `slots`, so they are taken out and become cells, and the state is never held twice."""


class State:
    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.entries: dict[int | str, Entry] = {}
        """By the weight's id or, where arrays are immutable, by its name."""
        self.recent: Sequence[Tensor] = ()
        """The weights of the last update, if they change in place."""
        self.lineage = Lineage()
        self.waiting: dict[str, Saved] = {}
        """State that was loaded without weights, by name. The next weights to come must take all of it."""
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        entries = [replace(entry, count=int(entry.count)) for entry in self.entries.values()]
        return {"backend": self.backend, "entries": entries, "waiting": self.waiting}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        State.__init__(self)
        self.backend, self.waiting = saved["backend"], saved["waiting"]
        self.entries = {_key(entry): entry for entry in saved["entries"]}
        # Ray and joblib unpickle arrays onto read-only memory that others share, and kernels write to slots.
        for slots in (entry.slots for entry in self.entries.values()):
            slots |= {name: np.require(a, None, ["W", "E"]) for name, a in slots.items() if isinstance(a, np.ndarray)}

    def find(self, tree: Tree) -> list[Entry]:
        """The entry of each weight. New ones are not remembered until they are passed to `keep`."""
        backend = tree.backend()
        if self.backend not in (None, backend):
            raise InvalidTypeError(
                f"this optimizer holds state for {self.backend.name} weights, and got {backend.name} weights; "
                "make another optimizer, or move the run with uo.save and uo.load"
            )
        if self.waiting:
            self._claim(backend, tree)
        if not backend.in_place:
            return [self.entries.get(name) or Entry(name) for name in tree.names]
        new: dict[int, Entry] = {}
        found = [
            self.entries.get(id(weight)) or new.setdefault(id(weight), Entry(name, weight))
            for name, weight in zip(tree.names, tree.leaves)
        ]
        if new and not self._warned:
            self._warn_of_replacements(new.values())
        return found

    def _warn_of_replacements(self, new: Iterable[Entry]) -> None:
        """Several models may share names. But a weight that only its entry holds can never be passed again."""
        names, alone = {entry.name for entry in new}, _holders(Entry("", object()))
        for old in self.entries.values():
            if old.slots and old.name in names and _holders(old) == alone:
                self._warned = True
                warn(
                    f"weight {old.name!r} is a new object, and starts without the state of the one that it replaces; "
                    "change weights in place, and copy or pickle an optimizer in one call with its weights"
                )
                return

    def _claim(self, backend: Backend, tree: Tree) -> None:
        weights = dict(zip(tree.names, tree.leaves))
        if missing := [name for name in self.waiting if name not in weights]:
            raise InvalidValueError(
                f"state was loaded for {listed(missing)}, but the weights are {listed(tree.names)}; "
                "pass all the weights, under the names they were saved with, to load_state_dict"
            )
        for name, saved in self.waiting.items():
            if saved.framework not in (None, backend.name) and backend.has_layers and tree.holds_model():
                raise InvalidValueError(
                    f"the state of {name!r} comes from {saved.framework}, whose layers lay their weights out "
                    "differently; pass the model to both state_dict and load_state_dict, so that it can be turned"
                )
        entries = [restored_entry(backend, name, weights[name], saved) for name, saved in self.waiting.items()]
        if len(set(map(_key, entries))) < len(entries):
            raise InvalidValueError("state was loaded for separate weights, but some of them are now one tensor")
        self.keep(backend, entries)
        self.waiting = {}

    def keep(self, backend: Backend, entries: Sequence[Entry]) -> None:
        self.backend = backend
        self.entries.update({_key(entry): entry for entry in entries})

    def by_name(self) -> dict[str, Entry]:
        """Weights of separate lists can have one name; later ones get `#2`, `#3`, … here."""
        return dict(zip(distinct(entry.name for entry in self.entries.values()), self.entries.values()))

    def names_by_identity(self) -> dict[int, str]:
        """The name of each array that is known to be a weight, by its id."""
        held = {id(entry.weight): entry.name for entry in self.entries.values() if entry.weight is not None}
        return held or self.lineage.names_by_identity()

    def to_numpy(self) -> dict[str, dict[str, Array]]:
        backend = self.backend
        return {
            name: {slot: backend.to_numpy(cell) for slot, cell in entry.slots.items()}
            for name, entry in self.by_name().items()
            if backend and entry.spec
        } | {name: {slot: v.copy() for slot, v in saved.slots.items()} for name, saved in self.waiting.items()}


def _holders(entry: Entry) -> int:
    return sys.getrefcount(entry.weight)


def _key(entry: Entry) -> int | str:
    return entry.name if entry.weight is None else id(entry.weight)


def restored_entry(backend: Backend, name: str, weight: Tensor, saved: Saved | None) -> Entry:
    """An entry with cells of its own that hold `saved`."""
    entry = Entry(name, weight if backend.in_place else None)
    if saved is None:
        return entry
    spec = check_weight(backend, name, weight)
    if spec.shape != saved.shape:
        raise InvalidValueError(f"weight {name!r} has shape {spec.shape}, but the loaded state has {saved.shape}")
    entry.spec, entry.count, entry.accumulated_kind = spec, saved.count, saved.accumulated_kind
    dtype = WORKING_DTYPES[spec.dtype]
    if saved.disposable:
        entry.slots = {slot: backend.adopt_slot(weight, saved.slots.pop(slot), dtype) for slot in list(saved.slots)}
    else:
        entry.slots = {slot: backend.new_slot(weight, a, dtype, a.shape) for slot, a in saved.slots.items()}
    return entry


def check_same_shape(entry: Entry, spec: Spec) -> None:
    if entry.spec is not None and entry.spec.shape != spec.shape:
        raise InvalidValueError(
            f"weight {entry.name!r} has shape {spec.shape}, but this optimizer's state for it has {entry.spec.shape}"
        )


def check_slot_shape(weight: str, slot: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """Kernels trust the sizes of slots. One can be wrong if it was loaded, or made under other options."""
    if shape != wanted:
        raise InvalidValueError(f"slot {slot!r} of weight {weight!r} must have shape {wanted}, got {shape}")


def complete(
    backend: Backend, entry: Entry, weight: Tensor, spec: Spec, wanted: Mapping[str, Any], in_numpy: bool = False
) -> None:
    """Give `entry` just the slots that `Recipe.slots` lists: the backend's cells or, `in_numpy`, NumPy arrays."""
    follow_weight(backend, entry, weight, spec)
    dtype, slots = WORKING_DTYPES[spec.dtype], entry.slots
    for name in slots.keys() - wanted.keys():  # stale by the time it is wanted again
        del slots[name]
    for name, (initial, shape) in wanted.items():
        # Accumulated gradients are the weights of another optimizer, so they are always cells.
        if in_numpy and name != "accumulated":
            if name not in slots:
                slots[name] = np.full(shape or spec.shape, backend.peek(weight) if initial is None else initial, dtype)
        elif name not in slots or not isinstance(slots[name], backend.tensor_types):
            slots[name] = backend.new_slot(weight, slots.get(name, initial), dtype, shape or spec.shape)


def follow_weight(backend: Backend, entry: Entry, weight: Tensor, spec: Spec) -> None:
    """Convert and move the slots if the weight has been converted or moved."""
    old, dtype = entry.spec, WORKING_DTYPES[spec.dtype]
    if old and (WORKING_DTYPES[old.dtype] != dtype or (old.device != spec.device and old.device and spec.device)):
        values = {name: backend.to_numpy(cell) for name, cell in entry.slots.items()}
        entry.slots.update({name: backend.new_slot(weight, v, dtype, v.shape) for name, v in values.items()})
    if spec.dtype == dtype:
        entry.slots.pop("master", None)
    entry.spec = spec
