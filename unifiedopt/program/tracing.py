"""Tracing: a stage, run once on symbolic values, becomes a list of operations that any engine can replay.

Whatever depends on hyperparameters and the step alone is split off and computed in float64 on the host. It
enters the array operations as run-time *scalars*, so no change of a number ever needs a new kernel.
"""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from unifiedopt.adapters.math import HOST, NUMBER_TYPES
from unifiedopt.errors import InvalidTypeError, UnsupportedError
from unifiedopt.program.slots import NORMS
from unifiedopt.program.stages import filled_like
from unifiedopt.program.task import Live, Task, cached_by_task

OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!=",
}  # fmt: skip
FUNCTIONS = (
    "sqrt", "abs", "sign", "floor", "maximum", "minimum", "power", "exp", "expm1", "log", "identical", "matmul",
    "block_max", "spread",
)  # fmt: skip
BLOCK_OPERATIONS = frozenset({"block_max", "spread"})
"""They go between a weight's values and one value for each block of them. See `Math`."""
PRODUCTS = frozenset({"matmul", "gemm"})
BY_KEYWORDS = frozenset({"gemm", "add_to_diagonal"})
"""The `detail` of these is their keyword arguments, as pairs. They are numbers that no step changes."""
STEP_NUMBERS = ("lr", "t", "step", "applies")
TRIAL_TRACES = 8


class Level(enum.IntEnum):
    """What a value varies with."""

    HOST = 0
    TENSOR = 1
    """One value for each weight: a scalar, a norm, or something computed from those."""
    ARRAY = 2


class Node:
    """One operation. `detail` holds what is not a value: an input's name, an axis, a dtype."""

    __slots__ = ("args", "detail", "index", "level", "op", "tracer", "truth")

    def __init__(self, tracer: "Tracer", op: str, args: tuple["Node", ...], detail: Any, level: Level) -> None:
        self.tracer, self.op, self.args, self.detail, self.level = tracer, op, args, detail, level
        self.index = len(tracer.nodes)
        self.truth: bool | None = None

    __array_ufunc__ = None  # so that `array * node` comes here, and is not taken element by element

    def __hash__(self) -> int:
        return id(self)

    @property
    def is_array(self) -> bool:
        return self.level == Level.ARRAY

    def __bool__(self) -> bool:
        if self.truth is None:
            raise TypeError("a rule cannot branch on this value; use xp.where, or declare the option static")
        return self.truth

    def __neg__(self) -> Any:
        return self.tracer.apply("multiply", -1.0, self)


def _define_operators() -> None:
    def forward(op: str) -> Callable[[Node, Any], Node]:
        return lambda a, b: a.tracer.apply(op, a, b)

    def reflected(op: str) -> Callable[[Node, Any], Node]:
        return lambda b, a: b.tracer.apply(op, a, b)

    for method, op in zip(("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"), OPERATORS):
        setattr(Node, f"__{method}__", forward(op))
        if op in ("add", "subtract", "multiply", "divide"):
            setattr(Node, f"__r{method}__", reflected(op))


_define_operators()


class Tracer:
    """The symbolic namespace. An operation that is asked for twice is recorded once."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}

    def node(self, op: str, args: tuple[Node, ...], detail: Any, level: Level) -> Node:
        key = op, tuple(arg.index for arg in args), detail
        if key not in self.nodes:
            self.nodes[key] = Node(self, op, args, detail, level)
        return self.nodes[key]

    def apply(self, op: str, *values: Any, detail: Any = None) -> Any:
        if NUMBER_TYPES.issuperset(map(type, values)):
            return getattr(HOST, op)(*values)
        if any(getattr(value, "shape", ()) for value in values):
            raise InvalidTypeError("a rule got an array that is no weight, gradient or slot; use engine='reference'")
        args = [v if isinstance(v, Node) else self.node("constant", (), float(v), Level.HOST) for v in values]
        level = max(arg.level for arg in args)
        if level > Level.HOST:
            if op == "divide" and args[1].level < level:  # one division, then a multiplication for each element
                op, args[1] = "multiply", self.apply("divide", 1.0, args[1])
            if op == "where" and args[0].level == Level.HOST:
                args[0] = self.apply("not_equal", self._scalar(args[0]), 0)
            args = [self._scalar(arg) for arg in args]
        return self.node(op, tuple(args), detail, level)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in FUNCTIONS:
            raise AttributeError(f"rules have no xp.{name}")
        return functools.partial(self.apply, name)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self.apply("where", condition, a, b) if isinstance(condition, Node) else a if condition else b

    def norm(self, x: Node) -> Node:
        return self.node("norm", (x,), None, Level.TENSOR)

    def sum(self, x: Node, axis: int, keepdims: bool) -> Node:
        assert keepdims, "a rule's sums keep their axis, so that they broadcast"
        return self.node("sum", (x,), axis, Level.ARRAY)

    def cast(self, x: Node, dtype: str) -> Any:
        return self.apply("cast", x, detail=dtype)

    def binade(self, x: Node, least: float) -> Any:
        return self.apply("binade", x, detail=least)

    def lanes(self, like: Node, dtype: str) -> Any:
        return self.apply("lanes", like, detail=dtype)

    def transpose(self, x: Node, axes: tuple[int, ...]) -> Any:
        return self.apply("transpose", x, detail=axes)

    def reshape(self, x: Node, shape: tuple[int, ...]) -> Any:
        return self.apply("reshape", x, detail=shape)

    def gemm(self, a: Node, b: Node, c: Node | None = None, **fixed: Any) -> Any:
        return self.apply("gemm", a, b, *([] if c is None else [c]), detail=tuple(fixed.items()))

    def add_to_diagonal(self, x: Node, **fixed: Any) -> Any:
        return self.apply("add_to_diagonal", x, detail=tuple(fixed.items()))

    def _scalar(self, node: Node) -> Node:
        return self.node("scalar", (node,), None, Level.TENSOR) if node.level == Level.HOST else node


class _Inputs(Mapping[str, Node]):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __getitem__(self, name: str) -> Node:
        return self._tracer.node("input", (), name, Level.TENSOR if name in ("global_norm", *NORMS) else Level.ARRAY)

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


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The roots and all that they are computed from, in order, not looking behind nodes that `stop`."""
    found: dict[int, Node] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node.index not in found:
            found[node.index] = node
            if not stop(node):
                waiting += node.args
    return [found[index] for index in sorted(found)]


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
    inputs = _Inputs(tracer)
    outputs = task.stage(tracer, inputs, task.hyper(values, *numbers))
    for name, value in outputs.items():
        if (
            name not in ("norm", *NORMS) and getattr(value, "level", None) != Level.ARRAY
        ):  # a slot that is set to one number
            outputs[name] = filled_like(tracer, inputs[name], value)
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
