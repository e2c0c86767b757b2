"""The counters of an optimizer: plain numbers, or tensors under a trace."""

from collections.abc import Sequence
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.step.recipes import Recipe, Recipes
from unifiedopt.step.state import Entry

COUNTERS = ("step", "pending", "skipped")


class Clock:
    """Counts on the host. A *gate* says whether something happens: here a bool, under a trace a tensor."""

    traced = False
    overrides_rates = False
    """Whether a trainer has made the rates differ from the optimizer's settings."""
    xp: Namespace = HOST
    step: Any = 0
    """Updates applied."""
    pending: Any = 0
    """Calls accumulated towards the next update."""
    skipped: Any = 0
    global_norm: Any = None

    def rate(self, recipe: Recipe) -> Tensor:
        return recipe.rate.at(self.xp, self.step, recipe.choice.rate_name)

    def count(self, entries: Sequence[Entry]) -> Tensor:
        """The updates that these weights have had: one number, or under a trace one for each."""
        return entries[0].count

    def advance(self, entries: Sequence[Entry], gate: Tensor) -> None:
        if gate:
            count = entries[0].count + 1
            for entry in entries:
                entry.count = count

    def set_count(self, entry: Entry, count: int) -> None:
        entry.count = count

    def note_norm(self, norm: Tensor, gate: Tensor) -> None:
        self.global_norm = norm

    def skip_unless(self, condition: Tensor, due: Tensor) -> Tensor:
        """The gate of a step that is `due` and needs `condition`. A step that it stops is counted."""
        if condition is True:
            return due
        skipped = self.skipped
        self.skipped = self.xp.where(condition, skipped, self.xp.where(due, skipped + 1, skipped))
        return self.xp.logical_and(due, condition)

    def report(self, counter: str, kind: type) -> Any:
        """A counter for the user: a number of this kind, None if it has no value yet, or under a trace a tensor."""
        value = getattr(self, counter)
        return None if value is None else kind(value)

    def enrol(self, entries: Sequence[Entry]) -> None:
        """Make the counts of these weights fit for this clock."""

    def settings_changed(self, option: str, recipes: Recipes) -> None:
        """Pass a change on to steps that are already traced, or refuse it."""


class TracedClock(Clock):
    """Counts in a framework's tensors. Nothing can be decided on the host, so updates are gated instead."""

    traced = True

    def __init__(self, backend: Backend, xp: Namespace) -> None:
        self.backend, self.xp = backend, xp

    def __reduce__(self) -> tuple[Any, ...]:
        """No trace reads a copy, so that counts on the host again."""
        counts = {name: self.report(name, int) for name in COUNTERS}
        return Clock, (), counts | {"global_norm": self.report("global_norm", float)}

    def note_norm(self, norm: Tensor, gate: Tensor) -> None:
        old = self.global_norm
        if old is not None:
            norm = self.xp.where(gate, self.backend.scalar(norm, self.backend.describe(old).dtype, old), old)
        self.global_norm = norm
