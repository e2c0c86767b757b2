"""All that an optimizer remembers. Every engine, bridge and checkpoint reads and writes this one value."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from unifiedopt.adapters.base import Array, Backend, Spec
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.options import FINITE
from unifiedopt.program.slots import ACCUMULATED, MASTER, NORMS, Slot
from unifiedopt.step.history import History
from unifiedopt.step.recoding import recoded, stored_as
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import distinct

COUNT = "count"


class Progress(NamedTuple):
    """The counters of the whole optimizer."""

    step: Any = 0
    """Updates applied."""
    pending: Any = 0
    """Calls accumulated towards the next update."""
    skipped: Any = 0
    global_norm: Any = None


class Row(NamedTuple):
    """Where a traced step keeps a weight's count and running numbers. A cell for each would slow every call."""

    vectors: dict[str, Tensor]
    place: int


@dataclass(eq=False, slots=True)
class Entry:
    """One weight's state."""

    name: str
    weight: Tensor = None
    """Held so that its id stays its own. None on a backend whose state follows names."""
    spec: Spec | None = None
    """The weight as it was when its slots were made. None until then."""
    slots: dict[str, Tensor] = field(default_factory=dict)
    count: int = 0
    """Updates that this weight has had."""
    running: dict[str, float] = field(default_factory=dict)
    row: Row | None = None
    """Replaces `count` and `running` once steps are traced."""
    accumulated_kind: str | None = None
    """"dense" or "sparse" while gradients are accumulated and not yet applied."""
    gradient_kind: str | None = None
    """The dtype of its last gradient, or "sparse": what to plan for while it has none."""
    model: Any = None
    """A weak reference to the model that the weight came in."""


@dataclass
class Saved:
    """One weight's state, apart from any optimizer. The slots are NumPy arrays, or the backend's tensors."""

    shape: tuple[int, ...]
    """The weight's."""
    count: int = 0
    slots: dict[str, Tensor] = field(default_factory=dict)
    accumulated_kind: str | None = None
    framework: str | None = None
    """Set if the arrays may be laid out for this framework's layers, and so fit no other's."""
    running: dict[str, float] = field(default_factory=dict)
    disposable: bool = False
    """Nobody else needs `slots`, so they are taken out and become cells, and the state is never held twice."""


class _OnLoan:
    """Stands in for `State.entries` while compiled steps have the cells, and gets those back when it is read."""

    def __get__(self, state: Any, owner: type) -> Any:
        if state is not None and (end_loan := state.end_loan):
            end_loan()
        return self if state is None else vars(state)["entries"]


class State:
    """The counts are Python numbers or, once `traced`, cells of the backend. The slots are cells either way."""

    if not TYPE_CHECKING:
        entries = _OnLoan()

    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.entries: dict[int | str, Entry] = {}
        """By the weight's id or, where arrays are immutable, by its name."""
        self.counters = Progress()
        self.traced = False
        self.xp: Namespace = HOST
        self.waiting: dict[str, Saved] = {}
        """State that was loaded without weights, by name. The next weights to come must take all of it."""
        self.is_unclaimed = False
        """It was loaded, and no step has used it yet."""
        self.is_torn = False
        """A step is being written, or failed while it was."""
        self.is_in_backward = False
        """An update is under way that takes the weights a few at a time."""
        self.orphans: dict[Entry, int] = {}
        """The state of discarded weights, with the step at which that was seen. A replacement may yet come."""
        self.expired: deque[tuple[str, tuple[int, ...]]] = deque(maxlen=4096)
        """The names and shapes of the latest orphans that waited in vain."""
        self.superseded: list[Entry] = []
        """Weights whose state has gone to a replacement."""
        self.history = History()
        self.end_loan: Callable[[], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """No trace reads a copy, so that counts on the host."""
        twin = State()
        twin.backend, twin.counters, twin.traced = self.backend, self.counters, self.traced
        twin.entries = {key: copy.copy(entry) for key, entry in self.entries.items()}
        twin.count_on_host()
        for entry in twin.entries.values():
            entry.model = None
        kept = {"backend": self.backend, "counters": twin.counters, "waiting": self.waiting}
        return kept | {"entries": list(twin.entries.values())}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        State.__init__(self)
        vars(self).update(saved, entries={key_of(entry): entry for entry in saved["entries"]})
        self.is_unclaimed = any(entry.count for entry in self.entries.values())
        # Ray and joblib unpickle arrays onto read-only memory that others share, and kernels write to slots.
        for slots in (entry.slots for entry in self.entries.values()):
            slots |= {name: np.require(a, None, ["W", "E"]) for name, a in slots.items() if isinstance(a, np.ndarray)}

    # Entries

    def keep(self, backend: Backend, entries: Iterable[Entry]) -> None:
        self.backend = backend
        self.entries.update({key_of(entry): entry for entry in entries})

    def by_name(self) -> dict[str, Entry]:
        """Weights of separate lists can have one name; later ones get `#2`, `#3`, … here."""
        return dict(zip(distinct(entry.name for entry in self.entries.values()), self.entries.values()))

    def names_by_identity(self) -> dict[int, str]:
        """The name of each array that is known to be a weight, by its id."""
        if self.backend and not self.backend.in_place:
            return self.history.names_by_identity()
        return {id(entry.weight): entry.name for entry in self.entries.values() if entry.weight is not None}

    def saved(self, entry: Entry) -> Saved:
        """One weight's state as data. The slots are not copied."""
        assert entry.spec and self.backend
        count, running, kind = entry.count, dict(entry.running), entry.accumulated_kind
        if entry.row:
            running = {name: float(self.backend.peek(v)[entry.row.place]) for name, v in entry.row.vectors.items()}
            count = int(running.pop(COUNT))
            running = {name: value for name, value in running.items() if not math.isnan(value)}
        if self.traced and ACCUMULATED in entry.slots:  # a trace cannot note which weights have had a gradient
            waits = int(self.progress.pending) and (kind or self.backend.peek(entry.slots[ACCUMULATED]).any())
            kind = (kind or "dense") if waits else None
        return Saved(entry.spec.shape, count, _kept(entry), kind, running=running)

    def to_numpy(self) -> dict[str, dict[str, Array]]:
        backend = self.backend
        return {
            name: {slot: backend.to_numpy(cell) for slot, cell in _kept(entry).items()}
            for name, entry in self.by_name().items()
            if backend and entry.spec
        } | {name: {slot: v.copy() for slot, v in saved.slots.items()} for name, saved in self.waiting.items()}

    # Counts

    @property
    def progress(self) -> Progress:
        """The values of the counters. optax keeps none that its options do not need, and those are None."""
        if not (self.traced and self.backend):
            return self.counters
        return Progress(*(cell if cell is None else self.backend.read(cell) for cell in self.counters))

    @progress.setter
    def progress(self, new: Progress) -> None:
        if not (self.traced and (backend := self.backend)):
            self.counters = new
            return

        def written(cell: Tensor, value: Any) -> Tensor:
            value = math.nan if value is None else value
            return backend.write(cell, backend.scalar(value, backend.describe(cell).dtype, cell))

        self.counters = Progress(*(c if c is None else written(c, value) for c, value in zip(self.counters, new)))

    def host_progress(self) -> Progress:
        """`progress` as Python numbers."""
        *counts, norm = self.progress
        step, pending, skipped = (0 if count is None else int(count) for count in counts)
        unmeasured = norm is None or (math.isnan(norm := float(norm)) and not step + skipped)
        return Progress(step, pending, skipped, None if unmeasured else norm)

    def count_in_cells(self, backend: Backend) -> None:
        """From now on, a traced step can advance the counts."""
        if not self.traced:
            *counts, norm = self.counters
            self.counters = Progress(*map(backend.execution.counter, (*counts, math.nan if norm is None else norm)))
            self.backend, self.traced, self.xp = backend, True, backend.execution.xp

    def count_on_host(self) -> None:
        if self.traced:
            for entry in self.entries.values():
                if entry.spec:
                    saved = self.saved(entry)
                    entry.count, entry.running = saved.count, saved.running
                    entry.accumulated_kind = saved.accumulated_kind
                entry.row = None
            self.counters, self.traced, self.xp = self.host_progress(), False, HOST

    def give_rows(self, entries: Sequence[Entry], running: Iterable[str] = ()) -> None:
        """Move these weights' counts, and the named running numbers, into new vectors. NaN is one not yet known."""
        assert self.backend
        if new := [entry for entry in entries if entry.row is None]:
            columns: dict[str, list[Any]] = {name: [e.running.get(name, math.nan) for e in new] for name in running}
            columns[COUNT] = [entry.count for entry in new]
            vectors = {name: self.backend.execution.counter(values) for name, values in columns.items()}
            for place, entry in enumerate(new):
                entry.row, entry.running = Row(vectors, place), {}


def _kept(entry: Entry) -> dict[str, Tensor]:
    return {name: cell for name, cell in entry.slots.items() if name not in NORMS}


def key_of(entry: Entry) -> int | str:
    return entry.name if entry.weight is None else id(entry.weight)


def check_running(what: str, value: Any) -> float:
    """A run that has diverged can be saved and looked into, so its numbers need not be finite."""
    return value if isinstance(value, float) else FINITE(what, value)


def check_same_shape(entry: Entry, spec: Spec) -> None:
    """A weight that has nothing to remember may change its size."""
    if entry.spec is not None and entry.spec.shape != spec.shape and entry.slots.keys() - {MASTER, *NORMS}:
        raise InvalidValueError(
            f"weight {entry.name!r} has shape {spec.shape}, but this optimizer's state for it has {entry.spec.shape}; "
            "to start its state afresh, call opt.reset(weight)"
        )


def check_slot_shape(weight: str, slot: str, shape: Sequence[int], declared: Slot, of_weight: tuple[int, ...]) -> None:
    """Kernels trust the sizes of slots. One can be wrong if it was loaded, or made under other options."""
    wanted = declared.shape_beside(of_weight)
    if tuple(shape) != wanted:
        raise InvalidValueError(f"slot {slot!r} of weight {weight!r} must have shape {wanted}, got {tuple(shape)}")


def as_they_are(backend: Backend, cells: Mapping[str, Tensor]) -> dict[str, Slot]:
    return {name: Slot(shape=tuple(cell.shape), dtype=stored_as(backend, cell)) for name, cell in cells.items()}


def complete(
    backend: Backend, entry: Entry, weight: Tensor, spec: Spec, wanted: Mapping[str, Slot], in_numpy: bool = False
) -> bool:
    """Give `entry` just the `wanted` slots, fit for the weight as it is now. True if any changed.

    New slots are the backend's cells or, `in_numpy`, NumPy arrays. If memory runs out, nothing has changed.
    """
    old, dtype = entry.spec or spec, WORKING_DTYPES[spec.dtype]
    has_moved = old.device != spec.device and None not in (old.device, spec.device)
    converts, slots = has_moved or WORKING_DTYPES[old.dtype] != dtype, {}
    cells = entry.slots if old.shape == spec.shape else {}
    others = recoded(backend, weight, spec, cells, wanted)
    if not (converts or others) and old.shape == spec.shape and cells.keys() == wanted.keys():
        entry.spec = spec
        return False
    for name, slot in wanted.items():
        cell, shape, kind = (others or cells).get(name), slot.shape_beside(spec.shape), slot.dtype or dtype
        if cell is not None:
            slots[name] = backend.new_slot(weight, backend.to_numpy(cell), kind, shape) if converts else cell
        elif in_numpy:
            slots[name] = np.full(shape, backend.peek(weight) if slot.initial is None else slot.start(), kind)
        else:
            slots[name] = backend.new_slot(weight, slot.start(), kind, shape)
    entry.slots, entry.spec = slots, spec
    return True
