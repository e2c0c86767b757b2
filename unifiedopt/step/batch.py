"""Weights that get the same arithmetic with the same numbers, so that one kernel call serves them all."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from unifiedopt.adapters.math import Tensor
from unifiedopt.step.recipes import Recipe
from unifiedopt.step.state import Entry
from unifiedopt.step.update import Hyper, Stage
from unifiedopt.weights.checks import WORKING_DTYPES

if TYPE_CHECKING:
    from unifiedopt.optimizer import Optimizer

Function = TypeVar("Function", bound=Callable[..., Any])


class Task(NamedTuple):
    """Everything that decides which operations a batch runs, and none of the numbers that they run on."""

    stage: Stage
    rule: type["Optimizer"]
    structure: tuple[tuple[str, Any], ...]
    stored_dtype: str
    shape: tuple[int, ...] | None
    form: str
    averages: bool
    gated: bool
    weight_output: str = "weight"
    """Another name makes the program write the weight to an array of its own."""

    @property
    def dtype(self) -> str:
        return WORKING_DTYPES[self.stored_dtype]

    def hyper(self, values: dict[str, Any], lr: Tensor, t: Tensor, step: Tensor, gate: Tensor) -> Hyper:
        fixed = {name: getattr(self, name) for name in ("rule", "stored_dtype", "dtype", "shape", "form", "averages")}
        return Hyper(**values, **fixed, lr=lr, t=t, step=step, gate=gate if self.gated else None)


def cached_by_task(function: Function) -> Function:
    return functools.lru_cache(maxsize=1024)(function)  # type: ignore[return-value]


@dataclass(eq=False)
class Batch:
    task: Task
    recipe: Recipe
    device: str | None
    in_memory: bool
    """Whether the weights are plain memory that a generated kernel can reach."""
    positions: list[int]
    """Where the weights are in the call's flat list."""
    entries: list[Entry]
    numbers: list[Any]
    """lr, t, step and gate of the current update. Batches that are derived from this one share the list."""
    converted: set[int] = field(default_factory=set)
    """The positions whose gradient is made anew from a sparse or lazy one in every step."""

    def hyper(self) -> Hyper:
        return self.task.hyper(self.recipe.values, *self.numbers)


def picker(positions: Sequence[int], total: int | None = None) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A fast way to take these positions out of a list."""
    if total is not None and list(positions) == list(range(total)):
        return lambda values: values
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda values: [values[p] for p in positions]
