"""Array namespaces: the `xp` that rules, schedules and `uo.ops` are written against."""

import itertools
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

Lengths: TypeAlias = tuple[int, ...]
Widths: TypeAlias = tuple[tuple[int, int], ...]
"""How much to add before and after each axis."""

NUMBER_TYPES = frozenset({bool, int, float})
NORM_SCALE = 2.0**-70
BLOCK = 64
"""Values, in row-major order, that share a scale where state is stored in 8 bits."""
EXPONENT_BITS = 0x7F800000
"""Those of a float32."""
LARGEST_BINADE = 2.0**126
"""Its inverse is still a normal float32."""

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
    tanh=math.tanh,
    sign=lambda x: math.copysign(1.0, x) if x else 0.0,
    floor=lambda x: float(math.floor(x)),
    ceil=lambda x: float(math.ceil(x)),
    power=math.pow,
    isfinite=math.isfinite,
    logical_and=operator.and_,
)
"""The namespace of Python numbers."""


def rows_fill_blocks(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and math.prod(shape[1:]) % BLOCK == 0


def blocks_shape(shape: Sequence[int]) -> Lengths:
    """One value for each block: by row where possible, so that rows can be updated, or sharded, by themselves."""
    if rows_fill_blocks(shape):
        return shape[0], math.prod(shape[1:]) // BLOCK, *[1] * (len(shape) - 2)
    return (-(-math.prod(shape) // BLOCK),)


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

    def total(self, x: Tensor) -> Tensor:
        return self.sum(x)

    def change(self, new: Tensor, old: Tensor) -> Tensor:
        return new - old

    def branch(self, condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        """`where` for one condition. Override it if the framework can skip an arm when Python cannot read that."""
        if self.is_known(condition):
            return then() if condition else otherwise()
        return self.where(condition, then(), otherwise())

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return table[indices]

    def transpose(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        return self.module.transpose(x, tuple(reversed(range(len(x.shape))) if axes is None else axes))

    # These serve rules that multiply matrices. `dtype` is that of the arguments and of the result.

    def on_accelerator(self, like: Tensor) -> bool:
        return False

    def rounds_products(self, like: Tensor) -> bool:
        """Whether `matmul` may round float32 factors to fewer bits, as TF32 does."""
        return False

    def gemm(
        self, a: Tensor, b: Tensor, c: Tensor = None, *, dtype: str, alpha: float = 1.0, beta: float = 1.0
    ) -> Tensor:
        """αab + βc. float32 is never rounded to fewer bits, and float16 is summed in float32."""
        if dtype == "float16":
            product, c = self.half_product(a, b), None if c is None else self.cast(c, "float32")
        elif dtype == "float32" and self.rounds_products(a):  # the framework's switch is global, and is the user's
            product = self.cast(self.matmul(self.cast(a, "float64"), self.cast(b, "float64")), dtype)
        else:
            product = self.matmul(a, b)
        result = product if alpha == 1 else product * self.constant(alpha, product)
        result = result if c is None else c * self.constant(beta, c) + result
        return self.cast(result, dtype) if dtype == "float16" else result

    def half_product(self, a: Tensor, b: Tensor) -> Tensor:
        """That of float16 matrices, as float32."""
        if self.takes_half("matmul", a):
            return self.cast(self.matmul(a, b), "float32")
        return self.matmul(self.cast(a, "float32"), self.cast(b, "float32"))

    def add_to_diagonal(self, x: Tensor, *, dtype: str, value: float) -> Tensor:
        wide = self.cast(x, "float32") if dtype == "float16" else x
        on_diagonal = self.equal(self.positions(x, -2)[:, None], self.positions(x, -1))
        return self.cast(self.where(on_diagonal, wide + self.constant(value, wide), wide), dtype)

    def qr(self, x: Tensor) -> Tensor:
        """Q, with the signs that leave R's diagonal non-negative, so that every library gives the same."""
        q = self.any_qr(x)
        diagonal = self.sum(q * x[..., : q.shape[-1]], axis=-2, keepdims=True)
        return self.where(diagonal < 0, -q, q)

    def any_qr(self, x: Tensor) -> Tensor:
        """The framework's or, where it has none, Gram–Schmidt. A second projection removes the first one's rounding."""
        if qr := getattr(getattr(self.module, "linalg", None), "qr", None):
            return qr(x)[0]
        q = x[..., :0]
        for place in range(min(x.shape[-2:])):
            column = x[..., place : place + 1]
            for _ in range(2 if place else 0):
                column = column - self.sum(q * self.sum(q * column, axis=-2, keepdims=True), axis=-1, keepdims=True)
            q = self.concatenate([q, column / self.sqrt(self.sum(column * column, axis=-2, keepdims=True))], axis=-1)
        return q

    # These serve state in fewer bits.

    def binade(self, x: Tensor, least: float) -> Tensor:
        """The largest power of two that is at most |x|, from `least` to `LARGEST_BINADE`."""
        size = self.maximum(self.abs(x), self.constant(least, x))
        return self.without_fraction(self.minimum(size, self.constant(LARGEST_BINADE, x)))

    def without_fraction(self, x: Tensor) -> Tensor:
        """A positive float with the bits of its fraction cleared. Override this unless powers of two are exact."""
        nearest = self.power(self.constant(2.0, x), self.floor(self.log(x) * (1 / math.log(2)) + 0.5))
        return self.where(nearest > x, nearest * 0.5, nearest)

    def block_max(self, x: Tensor) -> Tensor:
        """The largest magnitude in each block, or NaN if it holds one."""
        sizes = self.abs(self._in_blocks(x))
        total, largest = self.sum(sizes, axis=1), self.max(sizes, axis=1)  # not every framework's maximum keeps NaN
        return self.reshape(self.where(total >= largest, largest, total), blocks_shape(tuple(x.shape)))

    def spread(self, of_blocks: Tensor, like: Tensor) -> Tensor:
        """For each value of `like`, that of its block."""
        zeros = self.zeros_like(self._in_blocks(like))
        return self._from_blocks(zeros + self.reshape(of_blocks, (zeros.shape[0], 1)), like)

    def lanes(self, like: Tensor, dtype: str) -> Tensor:
        """For each value of `like`, its place in its block."""
        zeros = self.zeros_like(self._in_blocks(self.cast(like, dtype)))
        return self._from_blocks(zeros + self.cast(self.positions(zeros, 1), dtype), like)

    def _in_blocks(self, x: Tensor) -> Tensor:
        flat = self.reshape(x, (-1,))
        return self.reshape(self.pad(flat, ((0, -math.prod(x.shape) % BLOCK),), 0.0), (-1, BLOCK))

    def _from_blocks(self, blocks: Tensor, like: Tensor) -> Tensor:
        return self.reshape(self.reshape(blocks, (-1,))[: math.prod(like.shape)], tuple(like.shape))

    # The rest serves `uo.ops`, which has checked the arguments, given them one dtype, and made axes non-negative.
    # Each default is right on any backend. Override it where the framework has a kernel that computes the same.

    def takes_half(self, name: str, x: Tensor) -> bool:
        """Whether the function `name` takes half precision, and adds in float32. If not, it is given float32."""
        return False

    def held_as(self, dtype: str) -> str:
        """The dtype that stands in for `dtype`, in a framework that lacks it."""
        return dtype

    def positions(self, x: Tensor, axis: int) -> Tensor:
        """0, 1, ... for one axis of `x`, as int32 on its device."""
        return self.cast(self.arange(x.shape[axis]), "int32")

    def pad(self, x: Tensor, widths: Widths, value: float) -> Tensor:
        return self.module.pad(x, widths, mode="constant", constant_values=value)

    def argmax(self, x: Tensor, axis: int) -> Tensor:
        """The first of the largest values. NaN counts as largest, which not every framework holds."""
        if 0 in tuple(x.shape):  # not every framework takes an empty batch
            return self.cast(self.sum(x, axis=axis), "int32")
        is_nan = self.not_equal(x, x)
        first_nan = self.module.argmax(self.cast(is_nan, "int32"), axis)
        return self.where(self.any(is_nan, axis=axis), first_nan, self.module.argmax(x, axis))

    def relu(self, x: Tensor) -> Tensor:
        zero = self.constant(0, x)
        return self.where(x <= zero, zero, x)

    def gelu(self, x: Tensor) -> Tensor:
        half, slope, cubic = (self.constant(value, x) for value in (0.5, math.sqrt(2 / math.pi), 0.044715))
        return x * (half + half * self.tanh(slope * (x + cubic * x * x * x)))

    def embedding(self, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        return self.take(table, ids)

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        # The gradient of the shift adds up to zero, so stopping it only saves work.
        shifted = x - self.max(getattr(self, "stop_gradient", lambda x: x)(x), axis=axis, keepdims=True)
        return shifted - self.log(self.sum(self.exp(shifted), axis=axis, keepdims=True))

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        return self.exp(self.log_softmax(x, axis))

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss of each example. Classes are the last axis, and the labels are in range."""
        last = len(logits.shape) - 1
        return -self.pick(self.log_softmax(logits, last), labels, last)

    def pick(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """One value from each line along `axis`. `indices` has the shape of the result."""
        positions = self.positions(x, axis)[(..., *[None] * (len(x.shape) - 1 - axis))]
        chosen = self.equal(self.cast(indices, "int32")[(*[slice(None)] * axis, None)], positions)
        return self.sum(self.where(chosen, x, self.constant(0.0, x)), axis=axis)

    def layer_norm(self, x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
        """Over the last axis."""
        centred = x - self.mean(x, axis=-1, keepdims=True)
        y = centred / self.sqrt(self.mean(centred * centred, axis=-1, keepdims=True) + epsilon)
        y = y if scale is None else y * scale
        return y if bias is None else y + bias

    def integer_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """`matmul`, which many frameworks have for floats only."""
        if len(b.shape) == 1:
            return self.sum(a * b, axis=-1)
        return self.sum(a[..., None] * (b if len(a.shape) == 1 else b[..., None, :, :]), axis=-2)

    def causal_mask(self, query: Tensor, key: Tensor) -> Tensor:
        return self.positions(query, -2)[:, None] >= self.positions(key, -2)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
        """On (..., length, depth), all of one rank. A mask leaves each query a key, and never comes with `causal`."""
        last = len(k.shape) - 1
        scores = self.matmul(q * scale, self.transpose(k, (*range(last - 1), last, last - 1)))
        mask = self.causal_mask(q, k) if causal else mask
        if mask is not None:
            scores = self.where(mask, scores, self.constant(-math.inf, scores))
        return self.matmul(self.softmax(scores, last), v)

    def windows(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        """(batch, *space, channels) as (batch, *windows, places in a window, channels)."""
        return self.stack([x[index] for index in window_slices(size, stride)], len(size) + 1)

    def conv(self, x: Tensor, kernel: Tensor, stride: Lengths, padding: Widths) -> Tensor:
        """`x` is (batch, *space, in) and `kernel` is (*space, in, out). `padding` is zeros around space."""
        windows = self.windows(self.pad_space(x, padding, 0.0), tuple(kernel.shape[:-2]), stride)
        depth, outputs = math.prod(kernel.shape[:-1]), kernel.shape[-1]
        rows = self.matmul(self.reshape(windows, (-1, depth)), self.reshape(kernel, (depth, outputs)))
        return self.reshape(rows, (*windows.shape[:-2], outputs))

    def max_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        """Without padding. The first of a window's largest values gets the gradient, and NaN is kept."""
        windows, axis = self.windows(x, size, stride), len(size) + 1
        return self.pick(windows, self.argmax(windows, axis), axis)

    def with_extremes(self, pool: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`max_pool` from a kernel that passes over NaN, and gives the lowest finite number in place of −inf."""
        if self.is_known(x) and bool(self.sum(x) > -math.inf):
            return pool(x)
        nan, lowest, zero, one, two = (self.constant(value, x) for value in (math.nan, -math.inf, 0.0, 1.0, 2.0))
        kind = pool(self.where(x > lowest, one, self.where(x <= lowest, zero, two)))
        return self.where(kind > one, nan, self.where(kind < one, lowest, pool(x)))

    def avg_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        """Without padding."""
        return self.mean(self.windows(x, size, stride), axis=len(size) + 1)

    def pad_space(self, x: Tensor, padding: Widths, value: float) -> Tensor:
        """`pad` for the axes between batch and channels."""
        return self.pad(x, ((0, 0), *padding, (0, 0)), value) if any(map(any, padding)) else x


def window_slices(size: Lengths, stride: Lengths) -> list[tuple[slice, ...]]:
    """For each place in a window, the index that takes that place of every window."""
    axes = [[slice(at, at + 1 - length or None, step) for at in range(length)] for length, step in zip(size, stride)]
    return list(itertools.product([slice(None)], *axes))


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
