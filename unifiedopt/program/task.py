"""What identifies a program."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from unifiedopt.adapters.math import Tensor
from unifiedopt.program import stages
from unifiedopt.program.slots import OPERAND, Slot, as_stored, rule_slots, stage_slots
from unifiedopt.program.stages import Hyper, Stage
from unifiedopt.weights.checks import COMPLEX_DTYPES, WORKING_DTYPES

Function = TypeVar("Function", bound=Callable[..., Any])


class Live(enum.Enum):
    """Stands for a number that can change without a new kernel, as long as it stays on its side of zero."""

    ZERO = False
    NONZERO = True


class Task(NamedTuple):
    """Everything that decides which operations a batch runs, and none of the numbers that they run on."""

    stage: Stage
    rule: Any
    structure: tuple[tuple[str, Any], ...]
    """The options, with `Live` in place of each number that is passed in at run time."""
    stored_dtype: str
    gradient_dtype: str | None
    """None if it can differ from step to step."""
    shape: tuple[int, ...] | None
    """None unless the rule `uses_shape`."""
    form: str
    """How the gradient comes: see `step.rows`."""
    averages: bool
    conditional: bool
    """Under a trace: a tensor says whether the update applies."""
    is_complex: bool = False
    """The arrays hold pairs of numbers of these dtypes, and the program treats each number as a value of its own."""
    weight_output: str = "weight"
    """Another name makes the program write the weight to an array of its own."""
    on_accelerator: bool = False
    """False unless the rule `uses_shape`."""
    section: Any = None
    """A `Section`, for a part of the program."""

    @property
    def dtype(self) -> str:
        return WORKING_DTYPES[self.stored_dtype]

    @property
    def slot_dtype(self) -> str:
        return COMPLEX_DTYPES[self.dtype] if self.is_complex else self.dtype

    @property
    def measures(self) -> bool:
        """Its outputs are numbers that are joined over all weights, and it changes nothing."""
        return self.stage in (stages.measure, stages.totals)

    @property
    def total_names(self) -> list[str]:
        return list(self.rule.totals(_example(self)))

    def hyper(self, values: dict[str, Any], lr: Tensor, t: Tensor, step: Tensor, applies: Tensor) -> Hyper:
        fixed = {name: getattr(self, name) for name in ("rule", "stored_dtype", "dtype", "shape", "form", "averages")}
        fixed["on_accelerator"] = self.on_accelerator
        return Hyper(**values, **fixed, lr=lr, t=t, step=step, applies=applies if self.conditional else None)


def measuring(task: Task) -> Task:
    """What a runner of `task` does in `Runner.measure`."""
    return task if task.measures else task._replace(stage=stages.measure, conditional=False)


def totals_of(task: Task) -> Task:
    structure = *task.structure, ("global_norm", Live.NONZERO)
    return task._replace(stage=stages.totals, structure=structure, averages=False, conditional=False)


def cached_by_task(function: Function) -> Function:
    return functools.lru_cache(maxsize=1024)(function)  # type: ignore[return-value]


def _example(task: Task) -> Hyper:
    return task.hyper({name: getattr(value, "value", value) for name, value in task.structure}, 0, 0, 0, None)


@cached_by_task
def slots_with_own_shape(task: Task) -> dict[str, Slot]:
    slots = rule_slots(task.rule, _example(task))
    return {name: slot for name, slot in slots.items() if slot.shape not in (None, task.shape)}


@cached_by_task
def stored_slots(task: Task) -> dict[str, Slot]:
    h = _example(task)
    operand = {OPERAND: Slot(dtype=task.section.dtype)} if task.section else {}
    return as_stored(rule_slots(task.rule, h), h.state_bits) | stage_slots(h) | operand


def array_dtype(task: Task, name: str) -> str | None:
    """That of a program's input or output. None for a gradient whose dtype can differ from step to step."""
    if name in ("weight", task.weight_output, "gradient"):
        return task.gradient_dtype if name == "gradient" else task.stored_dtype
    return stored_slots(task).get(name, Slot()).dtype or task.dtype
