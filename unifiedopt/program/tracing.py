"""Tracing: a stage, run once on symbolic values, becomes a list of operations that any engine can replay.

Whatever depends on hyperparameters and the step alone is split off and computed in float64 on the host. It
enters the array operations as run-time *scalars*, so no change of a number ever needs a new kernel.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from unifiedopt.errors import InvalidValueError, RuleError, UnifiedOptError, UnsupportedError
from unifiedopt.program.nodes import GUIDE, OPERATORS, Level, Node, ancestors
from unifiedopt.program.slots import NORMS, Slot
from unifiedopt.program.stages import Hyper, filled_like
from unifiedopt.program.task import Live, Task, cached_by_task, stored_slots
from unifiedopt.program.tracer import Tracer

BLOCK_OPERATIONS = frozenset({"block_max", "spread"})
"""They go between a weight's values and one value for each block of them. See `Math`."""
PRODUCTS = frozenset({"matmul", "gemm"})
BY_KEYWORDS = frozenset({"gemm", "add_to_diagonal"})
"""The `detail` of these is their keyword arguments, as pairs. They are numbers that no step changes."""
WHOLE_SUMS = frozenset({"norm", "total"})
"""They make one number of an array."""
STEP_NUMBERS = ("lr", "t", "step", "applies")
TRIAL_TRACES = 8


class _Inputs(Mapping[str, Node]):
    def __init__(self, tracer: Tracer, task: Task) -> None:
        self._tracer, self._task = tracer, task

    def __getitem__(self, name: str) -> Node:
        node = self._tracer.node("input", (), name, Level.TENSOR if name in ("global_norm", *NORMS) else Level.ARRAY)
        if node.is_array and (shape := self._task.shape) is not None:
            rows = Slot(shape=(*shape[:1], *[1] * (len(shape) - 1)))
            node.lengths = (rows if name == "present" else stored_slots(self._task).get(name, Slot())).shape_beside(
                shape
            )
        return node

    def __iter__(self) -> Iterator[str]:
        return (node.detail for node in self._tracer.nodes.values() if node.op == "input")

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(eq=False)
class Program:
    nodes: list[Node]
    """The operations on tensors, in an order that can be run."""
    outputs: dict[str, Node]
    scalar_nodes: list[Node]
    scalars: Callable[..., tuple[Any, ...]]
    """`(xp, values, lr, t, step, applies)` to the values of `scalar_nodes`."""

    @functools.cached_property
    def inputs(self) -> list[str]:
        return [node.detail for node in self.nodes if node.op == "input"]

    @functools.cached_property
    def operations(self) -> set[str]:
        return {node.op for node in self.nodes}


@cached_by_task
def trace(task: Task) -> Program:
    program = _trace(task)
    # Whatever a rule takes from outside, such as a random number, would be the same in every step.
    for _ in range(0 if task.rule.update.__module__.startswith("unifiedopt.rules.") else TRIAL_TRACES):
        if repr(list(_trace(task).nodes[0].tracer.nodes)) != repr(list(program.nodes[0].tracer.nodes)):
            raise UnsupportedError(
                f"{task.rule.__name__}.update gives another formula each time, as random numbers would make it, and "
                "a compiled step would repeat the first; use engine='reference', which calls it in every step"
            )
    return program


def _trace(task: Task) -> Program:
    tracer = Tracer()
    values = dict(task.structure)
    for name, value in task.structure:
        if isinstance(value, Live):
            values[name] = tracer.node("option", (), name, Level.HOST)
            values[name].truth = value.value
    numbers = [tracer.node("number", (), name, Level.HOST) for name in STEP_NUMBERS]
    inputs = _Inputs(tracer, task)
    try:
        outputs = task.stage(tracer, inputs, task.hyper(values, *numbers))
    except UnifiedOptError:
        raise
    except (TypeError, AttributeError) as error:
        owner = {Hyper: "h", SimpleNamespace: "s"}.get(type(getattr(error, "obj", None)))  # type: ignore[arg-type]
        problem = f"there is no {owner}.{getattr(error, 'name', '')}" if owner else error
        raise RuleError(f"{task.rule.__name__} cannot be compiled: {problem}; {GUIDE}") from error
    for name, value in {} if task.measures else outputs.items():
        if name not in NORMS and not (isinstance(value, Node) and value.is_array):  # a slot that is set to one number
            outputs[name] = filled_like(tracer, inputs[name], value)
        elif task.shape is not None and name not in NORMS and value.lengths not in (None, inputs[name].lengths):
            what = "the weight" if name == "weight" else f"its slot {name!r}"
            raise InvalidValueError(f"{task.rule.__name__} gives {what} the shape {value.lengths}")
    outputs = {task.weight_output if name == "weight" else name: node for name, node in outputs.items()}
    outputs = task.section.cut(outputs) if task.section else outputs
    nodes = ancestors(outputs.values(), stop=lambda node: node.op == "scalar")
    scalar_nodes = [node for node in nodes if node.op == "scalar"]
    return Program(nodes, outputs, scalar_nodes, _host_function([node.args[0] for node in scalar_nodes]))


def _host_function(results: list[Node]) -> Callable[..., tuple[Any, ...]]:
    """Straight-line Python, because this runs in every step."""
    lines = [f"def scalars(xp, values, {', '.join(STEP_NUMBERS)}):"]
    for node in ancestors(results):
        args = [f"n{arg.index}" for arg in node.args]
        if node.op in OPERATORS:
            expression = f" {OPERATORS[node.op]} ".join(args)
        else:
            leaves = {"constant": repr(node.detail), "number": node.detail, "option": f"values[{node.detail!r}]"}
            expression = leaves.get(node.op, f"xp.{node.op}({', '.join(args)})")
        lines.append(f"    n{node.index} = {expression}")
    lines.append(f"    return ({''.join(f'n{node.index}, ' for node in results)})")
    scope: dict[str, Any] = {"inf": float("inf")}
    exec("\n".join(lines), scope)
    return scope["scalars"]  # type: ignore[no-any-return]
