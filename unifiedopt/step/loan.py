"""The state while compiled steps have it: a flat list of cells, in whatever form the compiler passes fastest."""

from collections.abc import Iterable
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.capabilities import Compiler
from unifiedopt.adapters.math import Tensor
from unifiedopt.step import interrupts
from unifiedopt.step.state import Progress, Row, State, key_of
from unifiedopt.step.stepper import Stepper


class Arrangement:
    """Where each slot and count of a state is in a flat list."""

    def __init__(self, state: State) -> None:
        self._all = dict(state.entries)
        self._entries = [entry for entry in state.entries.values() if entry.spec]
        vectors = {id(entry.row.vectors): entry.row.vectors for entry in self._entries if entry.row}
        index = {key: place for place, key in enumerate(vectors)}
        self._specs = [entry.spec for entry in self._entries]
        self._slots = [sorted(entry.slots) for entry in self._entries]
        self._rows = [entry.row and (index[id(entry.row.vectors)], entry.row.place) for entry in self._entries]
        self._columns, self._vectors = [sorted(own) for own in vectors.values()], list(vectors.values())
        specs = [spec and spec[:2] for spec in self._specs]
        owners = [(entry.name, key_of(entry)) for entry in self._entries]
        self.key = owners, specs, self._slots, self._rows, self._columns

    def name_of(self, weight: Tensor) -> str:
        """For a weight that changes in place."""
        return self._all[id(weight)].name

    def take(self, state: State) -> list[Tensor]:
        """Move the cells out of `state`, which has no `entries` afterwards."""
        holders = [*(entry.slots for entry in self._entries), *self._vectors]
        cells = [holder[name] for holder, names in zip(holders, self._slots + self._columns) for name in names]
        self.forget(state)
        return cells

    def forget(self, state: State) -> None:
        for entry in self._entries:
            entry.slots, entry.row = {}, None
        self._vectors = []
        vars(state).pop("entries", None)

    def fill(self, state: State, cells: Iterable[Tensor]) -> None:
        given = iter(cells)
        slots, self._vectors = ([dict(zip(names, given)) for names in part] for part in (self._slots, self._columns))
        for entry, spec, own, row in zip(self._entries, self._specs, slots, self._rows):
            entry.spec, entry.slots, entry.row = spec, own, row and Row(self._vectors[row[0]], row[1])
        state.entries = dict(self._all)


class Loan:
    """It ends as soon as anything reads `State.entries`, so the rest of the library never meets it."""

    def __init__(self, stepper: Stepper, backend: Backend, compiler: Compiler) -> None:
        state, previous = stepper.state, stepper.loan
        is_shared = backend.in_place and state.traced  # with the user's own traces
        entries = [entry for entry in state.entries.values() if entry.spec]
        for slots in (entry.slots for entry in entries):
            slots |= {name: compiler.own(cell) for name, cell in slots.items()}
        state.count_in_cells(backend)
        state.give_rows(entries, stepper.recipes.running_names(entries, steady=not is_shared))
        self._state, self._turns, self._compiler = state, stepper.turns, compiler
        self.arrangement = Arrangement(state)
        cells = self.arrangement.take(state)
        if backend.in_place and not is_shared and previous and previous.arrangement.key == self.arrangement.key:
            # The programs that were traced on the old cells then stay good.
            pairs = zip((*previous.counters, *previous.bundle), (*state.counters, *cells))
            written = [old if old is new else backend.write(old, backend.read(new)) for old, new in pairs]
            state.counters, cells = Progress(*written[: len(state.counters)]), written[len(state.counters) :]
        self.counters, self._in_place = state.counters, backend.in_place
        self.grow(self.arrangement, cells)
        stepper.loan, state.end_loan = self, self._end

    def grow(self, arrangement: Arrangement, cells: list[Tensor]) -> None:
        """Hold these cells in place of the last."""
        self.arrangement, self.packing = arrangement, self._compiler.packing(cells)
        self.bundle: Any = self.packing.pack(cells)
        self.identity = list(map(id, (*self.counters, *cells))) if self._in_place else None
        """Of the cells that a program reads without being passed them."""

    def _end(self) -> None:
        with self._turns.taken():
            if "entries" not in vars(self._state):
                self.arrangement.fill(self._state, self.packing.unpack(self.bundle))
                self.bundle, self._state.end_loan = self.bundle if self._in_place else None, None


def lend_to_runner(stepper: Stepper, plan: Any) -> None:
    """If one runner makes the whole of every step, let it keep the slots. That ends as a `Loan` does."""
    state, recipes, (runner, *others) = stepper.state, stepper.recipes, plan.runners
    others += [
        *plan.followers,
        *plan.averaging,
        *plan.converters,
        *plan.totals,
        *(b for b in plan.batches if b.recipe.shared),
    ]
    if others or plan.varies or plan.backend.in_place or state.traced or recipes.window > 1 or stepper.bridged:
        return
    entries = state.entries

    def end() -> None:
        with stepper.turns.taken(), interrupts.held():
            runner.give_back()
            vars(state).setdefault("entries", entries)
            state.end_loan = None

    runner.borrow(recipes.measures and not recipes.skips)
    state.end_loan = end
    del vars(state)["entries"]
