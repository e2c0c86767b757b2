"""What an optimizer remembers about each weight. Every engine reads and writes this one form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from unifiedopt.adapters.base import Array, Backend, Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.step.lineage import Lineage
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import Tree, distinct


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


class State:
    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.entries: dict[int | str, Entry] = {}
        """By the weight's id or, where arrays are immutable, by its name."""
        self.recent: Sequence[Tensor] = ()
        """The weights of the last update, if they change in place."""
        self.lineage = Lineage()

    def __getstate__(self) -> dict[str, Any]:
        return {"backend": self.backend, "entries": list(self.entries.values())}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        State.__init__(self)
        self.backend = saved["backend"]
        self.entries = {_key(entry): entry for entry in saved["entries"]}

    def find(self, tree: Tree) -> list[Entry]:
        """The entry of each weight. New ones are not remembered until they are passed to `keep`."""
        backend = tree.backend()
        if self.backend not in (None, backend):
            raise InvalidTypeError(
                f"this optimizer holds state for {self.backend.name} weights, and got {backend.name} weights; "
                "make another optimizer, or move the run with uo.save and uo.load"
            )
        if not backend.in_place:
            return [self.entries.get(name) or Entry(name) for name in tree.names]
        new: dict[int, Entry] = {}
        return [
            self.entries.get(id(weight)) or new.setdefault(id(weight), Entry(name, weight))
            for name, weight in zip(tree.names, tree.leaves)
        ]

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
        }


def _key(entry: Entry) -> int | str:
    return entry.name if entry.weight is None else id(entry.weight)


def check_same_shape(entry: Entry, spec: Spec) -> None:
    if entry.spec is not None and entry.spec.shape != spec.shape:
        raise InvalidValueError(
            f"weight {entry.name!r} has shape {spec.shape}, but this optimizer's state for it has {entry.spec.shape}"
        )


def follow_weight(backend: Backend, entry: Entry, weight: Tensor, spec: Spec) -> None:
    """Convert and move the slots if the weight has been converted or moved."""
    old, dtype = entry.spec, WORKING_DTYPES[spec.dtype]
    if old and (
        WORKING_DTYPES[old.dtype] != dtype or (old.device != spec.device and old.device and spec.device)
    ):
        values = {name: backend.to_numpy(cell) for name, cell in entry.slots.items()}
        entry.slots.update({name: backend.new_slot(weight, v, dtype, v.shape) for name, v in values.items()})
    if spec.dtype == dtype:
        entry.slots.pop("master", None)
    entry.spec = spec
