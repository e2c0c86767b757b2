"""The symbolic values that a rule is traced on, with Python's operators."""

import enum
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from unifiedopt.errors import RuleError

OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!=",
}  # fmt: skip
ARITHMETIC, COMPARISONS = tuple(OPERATORS)[:4], tuple(OPERATORS)[4:]
GUIDE = "docs/writing-a-rule.md lists all that a rule can use"


class Level(enum.IntEnum):
    """What a value varies with."""

    HOST = 0
    TENSOR = 1
    """One value for each weight: a scalar, a norm, or something computed from those."""
    ARRAY = 2


class Node:
    """One operation. `detail` holds what is not a value: an input's name, an axis, a dtype."""

    __slots__ = ("args", "detail", "index", "lengths", "level", "op", "tracer", "truth")

    def __init__(self, tracer: Any, op: str, args: tuple["Node", ...], detail: Any, level: Level) -> None:
        self.tracer, self.op, self.args, self.detail, self.level = tracer, op, args, detail, level
        self.index = len(tracer.nodes)
        self.truth: bool | None = None
        self.lengths: tuple[int, ...] | None = None if level == Level.ARRAY else ()
        """Its shape. That of an array is known only if the rule `uses_shape`."""

    __array_ufunc__ = None  # so that `array * node` comes here, and is not taken element by element

    def __hash__(self) -> int:
        return id(self)

    @property
    def is_array(self) -> bool:
        return self.level == Level.ARRAY

    @property
    def shape(self) -> tuple[int, ...]:
        if self.lengths is None:
            raise RuleError("a rule that works with shapes or along axes must set uses_shape = True")
        return self.lengths

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Any:
        return self.tracer.transpose(self)

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("shape", "ndim", "T"):  # Python comes here when a property fails
            Node.shape.fget(self)  # type: ignore[attr-defined]
        advice = f"write xp.{name}(x)" if name in self.tracer.OFFERED else GUIDE
        raise RuleError(f"the values of a rule have no .{name}; {advice}")

    def __bool__(self) -> bool:
        if self.truth is None:
            raise RuleError("a rule cannot branch on this value; use xp.where, or declare the option static")
        return self.truth

    def __float__(self) -> NoReturn:
        raise RuleError(
            "a rule needs a Python number here, but this value is not known until the step runs; "
            "use xp's functions in place of math's and NumPy's, or declare the option static"
        )

    __int__ = __index__ = __round__ = __float__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuleError(f"the values of a rule are no NumPy arrays; use xp's functions ({GUIDE})")

    def __getitem__(self, *args: Any) -> NoReturn:
        raise RuleError("a rule cannot index, slice or loop over an array; use xp.where, xp.reshape or xp.sum")

    __setitem__ = __len__ = __iter__ = __getitem__

    def __invert__(self) -> NoReturn:
        raise RuleError("a rule has no ~; turn the comparison around, or swap the arms of xp.where")

    def __neg__(self) -> Any:
        return self.tracer.apply("multiply", -1.0, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self.tracer.apply("abs", self)


def _define_operators() -> None:
    def method(op: str, is_reflected: bool) -> Callable[[Node, Any], Any]:
        def call(own: Node, other: Any) -> Any:
            args = (other, own) if is_reflected else (own, other)
            return own.tracer.apply(op, *args) if op in OPERATORS else getattr(own.tracer, op)(*args)

        return call

    names = dict(zip(("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"), OPERATORS))
    names |= {"pow": "power", "mod": "remainder", "floordiv": "floor_divide", "matmul": "matmul"}
    for name, op in (names | {"and": "logical_and", "or": "logical_or"}).items():
        setattr(Node, f"__{name}__", method(op, False))
        if op not in COMPARISONS:  # Python turns those around itself
            setattr(Node, f"__r{name}__", method(op, True))


_define_operators()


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
