"""The `xp` that records. What it can spell in simpler operations it does, so that no engine needs to know those."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from unifiedopt.adapters.math import HOST, NUMBER_TYPES
from unifiedopt.errors import InvalidTypeError, RuleError, nearest
from unifiedopt.program.nodes import ARITHMETIC, COMPARISONS, GUIDE, Level, Node
from unifiedopt.program.shapes import result_shape

ON_ONE_VALUE = "sqrt", "abs", "sign", "floor", "exp", "expm1", "log", "tanh"
FUNCTIONS = (*ON_ONE_VALUE, "maximum", "minimum", "identical", "matmul", "qr", "block_max", "spread")
LARGEST_UNROLLED = 8
"""Whole powers up to this are multiplied out, which is exact for any sign and far faster."""


class Tracer:
    """An operation that is asked for twice is recorded once."""

    OFFERED = (
        *ON_ONE_VALUE, "maximum", "minimum", "clip", "square", "power", "where", "sum", "mean", "norm",
        "matmul", "transpose", "reshape", "qr", "gemm", "add_to_diagonal",
    )  # fmt: skip
    """To the authors of rules. The other functions serve the stages."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}

    def node(self, op: str, args: tuple[Node, ...], detail: Any, level: Level) -> Node:
        key = op, tuple(arg.index for arg in args), detail
        if key not in self.nodes:
            node = Node(self, op, args, detail, level)
            shapes = [arg.lengths for arg in args if arg.lengths is not None]
            if node.is_array and any(arg.is_array for arg in args) and len(shapes) == len(args):
                node.lengths = result_shape(op, shapes, detail)
            self.nodes[key] = node
        return self.nodes[key]

    def apply(self, op: str, *values: Any, detail: Any = None) -> Any:
        if NUMBER_TYPES.issuperset(map(type, values)):
            return getattr(HOST, op)(*values)
        if any(getattr(value, "shape", ()) for value in values if not isinstance(value, Node)):
            raise InvalidTypeError("a rule got an array that is no weight, gradient or slot; use engine='reference'")
        args = [v if isinstance(v, Node) else self.node("constant", (), float(v), Level.HOST) for v in values]
        args = list(map(self._number, args)) if op in ARITHMETIC else args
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
            close = nearest(name, self.OFFERED, 0.8)
            raise RuleError(f"rules have no xp.{name}; {f'did you mean xp.{close}?' if close else GUIDE}")
        arity = 1 if name in (*ON_ONE_VALUE, "qr", "block_max") else 2

        def function(*values: Any) -> Any:
            if len(values) != arity:
                raise RuleError(f"xp.{name} takes {arity} argument{'s' * (arity > 1)}, got {len(values)}")
            return self.apply(name, *values)

        function.__qualname__ = f"xp.{name}"
        return function

    def _scalar(self, node: Node) -> Node:
        return self.node("scalar", (node,), None, Level.TENSOR) if node.level == Level.HOST else node

    def _number(self, x: Any) -> Any:
        """Not every framework computes with truths."""
        return self.where(x, 1.0, 0.0) if isinstance(x, Node) and x.op in COMPARISONS else x

    # Value by value

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self.apply("where", condition, a, b) if isinstance(condition, Node) else a if condition else b

    def logical_and(self, a: Any, b: Any) -> Any:
        return a * b > 0

    def logical_or(self, a: Any, b: Any) -> Any:
        return a + b > 0

    def clip(self, x: Any, low: Any, high: Any) -> Any:
        x = x if low is None else self.maximum(x, low)
        return x if high is None else self.minimum(x, high)

    def square(self, x: Any) -> Any:
        return x * x

    def power(self, x: Any, exponent: Any) -> Any:
        if isinstance(x, Node) and x.level > Level.HOST and type(exponent) in NUMBER_TYPES:
            if exponent in range(1, LARGEST_UNROLLED + 1):
                return math.prod([x] * (int(exponent) - 1), start=x)
            if exponent == 0.5:
                return self.sqrt(x)
            if -exponent in (0.5, *range(1, LARGEST_UNROLLED + 1)):
                return 1 / self.power(x, -exponent)
        return self.apply("power", x, exponent)

    def remainder(self, x: Any, y: Any) -> Any:
        """Exact for whole numbers, although a compiler's quotient may round to the wrong side of one."""
        rest = x - self.floor(x / y) * y
        return self.where(rest * y < 0, rest + y, self.where(self.abs(rest) >= self.abs(y), rest - y, rest))

    def floor_divide(self, x: Any, y: Any) -> Any:
        return self.floor((x - self.remainder(x, y)) / y + 0.5)

    def change(self, new: Node, old: Node) -> Any:
        """`new - old`. Rules end in `w - step`, and subtracting `w` from that would round the step to the weight's
        last digit. So `old` is cancelled in the formula where it can be."""

        def cancelled(node: Node) -> Any:
            if node is old:
                return 0.0
            if node.op == "where":
                return self.where(node.args[0], *(self.change(arm, old) for arm in node.args[1:]))
            if node.op not in ("add", "subtract") or (first := cancelled(node.args[0])) is None:
                return None
            if isinstance(first, Node):
                return self.apply(node.op, first, node.args[1])
            return node.args[1] if node.op == "add" else -node.args[1]

        found = cancelled(new)
        return self.apply("subtract", new, old) if found is None else found

    # Sums

    def norm(self, x: Node) -> Any:
        return self.node("norm", (self._number(x),), None, Level.TENSOR) if _is_array(x) else self.abs(x)

    def sum(self, x: Node, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
        x = self._number(x)
        if axis is None:
            return self.node("total", (x,), None, Level.TENSOR) if _is_array(x) else x
        if keepdims and x.lengths is None and isinstance(axis, int):
            return self.node("sum", (x,), axis, Level.ARRAY)
        axes = _axes(x, axis)
        for one in axes:
            x = self.node("sum", (x,), one, Level.ARRAY)
        return x if keepdims else self.reshape(x, [n for place, n in enumerate(x.shape) if place not in axes])

    def mean(self, x: Node, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
        if axis is not None:
            return self.sum(x, axis, keepdims) / max(1, math.prod(x.shape[one] for one in _axes(x, axis)))
        if not _is_array(x):
            return x
        x = self._number(x)
        return self.sum(x) / (self.sum(self.where(x < x, x, 1.0)) if x.lengths is None else max(1, math.prod(x.shape)))

    # Matrices

    def transpose(self, x: Node, axes: Sequence[int] | None = None) -> Any:
        order = tuple(reversed(range(x.ndim)) if axes is None else (axis % len(axes) for axis in axes))
        return x if order == tuple(range(len(order))) else self.apply("transpose", x, detail=order)

    def reshape(self, x: Node, shape: int | Sequence[int]) -> Any:
        wanted = (shape,) if isinstance(shape, int) else tuple(shape)
        if x.lengths is not None:
            wanted = result_shape("reshape", [x.shape], wanted)
            x = x.args[0] if x.op == "reshape" else x
        return x if x.lengths == wanted else self.apply("reshape", x, detail=wanted)

    def gemm(self, a: Node, b: Node, c: Node | None = None, **fixed: Any) -> Any:
        return self.apply("gemm", a, b, *([] if c is None else [c]), detail=_fixed("gemm", fixed))

    def add_to_diagonal(self, x: Node, **fixed: Any) -> Any:
        return self.apply("add_to_diagonal", x, detail=_fixed("add_to_diagonal", fixed))

    # State in fewer bits

    def cast(self, x: Node, dtype: str) -> Any:
        return self.apply("cast", x, detail=dtype)

    def binade(self, x: Node, least: float) -> Any:
        return self.apply("binade", x, detail=least)

    def lanes(self, like: Node, dtype: str) -> Any:
        return self.apply("lanes", like, detail=dtype)


def _is_array(x: Any) -> bool:
    return isinstance(x, Node) and x.is_array


def _axes(x: Node, axis: int | Sequence[int]) -> list[int]:
    axes = [axis] if isinstance(axis, int) else axis
    if not all(-x.ndim <= one < x.ndim for one in axes):
        raise RuleError(f"a rule sums along axis {axis} of an array of shape {x.shape}")
    return sorted({one % x.ndim for one in axes}, reverse=True)


def _fixed(op: str, arguments: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    if varying := [name for name, value in arguments.items() if isinstance(value, Node)]:
        raise RuleError(f"{varying[0]} of xp.{op} must be the same in every step; multiply the result instead")
    return tuple(arguments.items())
