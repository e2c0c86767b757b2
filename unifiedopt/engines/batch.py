"""Weights that get the same arithmetic, so that one kernel call serves them all, and the forms of their gradients."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from unifiedopt.adapters.math import Tensor
from unifiedopt.program.stages import Hyper
from unifiedopt.program.task import Task

Slots: TypeAlias = dict[str, Tensor]
Numbers: TypeAlias = list[Any]
"""The arguments of `Task.hyper` in one step: the options' values, lr, t, step, and whether the update applies."""


class Rows(NamedTuple):
    values: Tensor
    indices: Any
    """Distinct. On the host, unless under a trace or made by an engine's `DistinctRows`."""


DistinctRows: TypeAlias = Callable[[Tensor, Any, int, str], Rows]
"""An engine's own way to sum repeated rows on its device, for its kernels alone. It takes the values, their indices,
the weight's height, and the message that the device stops with if an index is out of range."""


class Masked(NamedTuple):
    values: Tensor
    present: Tensor
    """One flag for each row, shaped to broadcast against the weight."""


@dataclass(eq=False)
class Batch:
    task: Task
    device: str | None
    numbers: Numbers
    """Filled in before each step. Batches that are derived from this one share the list."""
    engine: Any = None
    positions: list[int] = field(default_factory=list)
    """Where the weights are in the call's flat list."""
    slots: list[Slots] = field(default_factory=list)
    converted: set[int] = field(default_factory=set)
    """The positions whose gradient is made anew from a sparse or lazy one in every step."""
    each: list[Numbers | None] | None = None
    """Where weights sit steps out: each one's own numbers in this step, or None if it has no gradient."""
    scalars: dict[Any, Tensor] = field(default_factory=dict)
    """For a stage whose scalars are made on the device: a row for each weight, of a 1 and then those."""

    def hyper(self) -> Hyper:
        return self.task.hyper(*self.numbers)


def picker(positions: Sequence[int], total: int | None = None) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A fast way to take these positions out of a list."""
    if total is not None and list(positions) == list(range(total)):
        return lambda values: values
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda values: [values[p] for p in positions]
