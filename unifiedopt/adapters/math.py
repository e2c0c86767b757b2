"""Array namespaces: the `xp` that rules, schedules and `uo.ops` are written against."""

import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

Tensor: TypeAlias = Any
"""A value of whichever framework is in use."""

Namespace: TypeAlias = Any
"""`HOST`, a `Math`, a `Mixed` or the tracer: each offers the functions below under the same names."""

NUMBER_TYPES = frozenset({bool, int, float})
NORM_SCALE = 2.0**-70

HOST: Namespace = SimpleNamespace(
    where=lambda condition, a, b: a if condition else b,
    minimum=min,
    maximum=max,
    abs=abs,
    sqrt=math.sqrt,
    exp=math.exp,
    expm1=math.expm1,
    log=math.log,
    cos=math.cos,
    floor=lambda x: float(math.floor(x)),
    ceil=lambda x: float(math.ceil(x)),
    power=math.pow,
    isfinite=math.isfinite,
    logical_and=operator.and_,
)
"""The namespace of Python numbers."""


class Math:
    """One framework's operations under NumPy's names.

    A name that is not defined here is looked up in `module`, so an adapter defines only those that its
    framework spells, or computes, differently. Arguments are tensors; `Mixed` adds Python numbers.
    """

    add, subtract, multiply, divide = map(staticmethod, (operator.add, operator.sub, operator.mul, operator.truediv))

    def __init__(self, module: Any) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "module":
            raise AttributeError(name)
        function = getattr(self.module, name)
        setattr(self, name, function)
        return function

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.astype(dtype)

    def constant(self, value: float, like: Tensor) -> Tensor:
        """`value` in a form that the functions accept beside `like`, without widening it."""
        return value

    def identical(self, a: Tensor, b: Tensor) -> Tensor:
        """Equality of half-precision values. A compiler must not skip the rounding that led to them."""
        return self.equal(a, b)

    def complex(self, real: Tensor, imaginary: Tensor) -> Tensor:
        return getattr(self.module, "complex", lambda a, b: a + 1j * b)(real, imaginary)

    def is_known(self, x: Tensor) -> bool:
        """Whether Python can read this scalar without waiting for a device or breaking a trace."""
        return isinstance(x, np.generic)

    def widest(self, like: Tensor) -> str:
        """The widest float dtype that the device of `like` is known to have."""
        return "float32"

    def norm(self, x: Tensor) -> Tensor:
        """float32 squares overflow above 1.8e19. The norm is then taken of smaller values, and scaled back."""
        plain = self.sqrt(self.sum(x * x))
        if self.is_known(plain) and float(plain) < math.inf:
            return plain
        smaller = x * NORM_SCALE
        return self.where(plain < math.inf, plain, self.sqrt(self.sum(smaller * smaller)) * (1 / NORM_SCALE))

    def relu(self, x: Tensor) -> Tensor:
        zero = self.constant(0.0, x)
        return self.where(x <= zero, zero, x)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return table[indices]

    def embedding(self, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        return self.take(table, ids)

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        shifted = x - self.stop_gradient(self.max(x, axis=axis, keepdims=True))
        return shifted - self.log(self.sum(self.exp(shifted), axis=axis, keepdims=True))

    def stop_gradient(self, x: Tensor) -> Tensor:
        """Only saves work: wherever it is used, the gradient that it stops adds up to zero."""
        return x

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.module.transpose(x, tuple(axes))


class Mixed:
    """A `Math` that also takes Python numbers, and stays in Python's float64 when it gets nothing else."""

    def __init__(self, base: Math, constant: Callable[[float], Tensor]) -> None:
        self._base, self._constant = base, constant

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if type(condition) in NUMBER_TYPES:
            return a if condition else b
        return self._base.where(condition, self._lift(a), self._lift(b))

    def logical_and(self, a: Tensor, b: Tensor) -> Tensor:
        return b if a is True else a if b is True else self._base.logical_and(a, b)

    def __getattr__(self, name: str) -> Any:
        on_tensors = getattr(self._base, name)
        on_numbers = getattr(HOST, name, None)
        if on_numbers is None:
            return on_tensors

        def function(*args: Tensor) -> Tensor:
            if NUMBER_TYPES.issuperset(map(type, args)):
                return on_numbers(*args)
            return on_tensors(*map(self._lift, args))

        setattr(self, name, function)
        return function

    def _lift(self, x: Tensor) -> Tensor:
        return self._constant(x) if type(x) in NUMBER_TYPES else x
