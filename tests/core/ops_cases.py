"""For each of `uo.ops`, random calls with their oracles from NumPy and SciPy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import signal, special, stats

import unifiedopt as uo
from unifiedopt import ops

FLOATS = ("float32", "float64", "float16", "bfloat16")
WHOLE = ("int32", "int64", "uint8", "int8", "bool")


class Case(NamedTuple):
    function: Callable
    oracle: Callable
    inputs: list
    """In float64, with values that the drawn dtype holds exactly."""
    of_whole: str | None = "float32"
    """The dtype of the result for integers and booleans. None: theirs."""
    dtype: str | None = None
    """The dtype of the result for any input."""
    slope: Callable | None = None
    """A function with the promised gradient at the inputs, where the oracle has a kink."""


class Draws:
    """Shapes and options come from Hypothesis, and values from a generator that it seeds."""

    def __init__(self, data):
        self.draw = data.draw
        self.dtype = self.one_of(*FLOATS, *FLOATS[:2], *WHOLE[:2], *FLOATS, *WHOLE[2:])
        self.rng = np.random.default_rng(self.number(0, 999))

    def one_of(self, *options):
        return self.draw(st.sampled_from(options))

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def lengths(self, rank, low=1, high=3):
        return tuple(self.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank)))

    def shape(self, low=0, high=6):
        rank = self.number(low, high)
        return self.lengths(rank, high=3 if rank < 4 else 2)

    def broadcastable(self, count, **limits):
        return self.draw(hnp.mutually_broadcastable_shapes(num_shapes=count, max_side=3, **limits)).input_shapes

    def axis(self, rank):
        return self.number(-rank, rank - 1)

    def values(self, shape, positive=False):
        """Few different ones, so that ties and zeros are common."""
        if self.dtype == "bool":
            return self.rng.integers(int(positive), 2, shape).astype(float)
        low = 1 if positive else 0 if self.dtype == "uint8" else -3
        return np.asarray(self.rng.integers(low, 4, shape) * (0.75 if self.dtype in FLOATS else 1.0))


def plain(name, oracle, inputs, *args, of_whole="float32", **options):
    def function(*x):
        return getattr(ops, name)(*x, *args, **options)

    return Case(function, lambda *x: oracle(*x, *args, **options), inputs, of_whole)


def gelu(x):
    return x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))


SMOOTH = {"gelu": gelu, "sigmoid": special.expit, "softplus": lambda x: np.logaddexp(0, x)}


def smooth(d, name):
    return plain(name, SMOOTH.get(name) or getattr(np, name), [d.values(d.shape(), positive=name in ("log", "sqrt"))])


def exact(d, name):
    x = d.values(d.shape())
    if name == "relu":
        return Case(ops.relu, lambda x: x.clip(0), [x], None, slope=lambda moved: moved * (x > 0))
    return plain(name, getattr(np, name), [x], of_whole=None)


def binary(d, name):
    """Two tensors, or one and a Python number on either side."""
    inputs = [d.values(shape, positive=name == "power") for shape in d.broadcastable(3, max_dims=4)]
    condition = inputs.pop() > 0
    first = (condition,) if name == "where" else ()
    place, number = d.one_of(None, 0, 1), d.one_of(1.5, 2)

    def filled(x):
        return x if place is None else [*x[:place], number, *x[place:]]

    of_whole = None
    if name == "power" or (place is not None and number == 1.5):
        of_whole = "float32"
    elif place is not None and d.dtype == "bool":
        of_whole = "int64"
    return Case(
        lambda *x: getattr(ops, name)(*map(uo.tensor, first), *filled(x)),
        lambda *x: getattr(np, name)(*first, *filled(x)),
        inputs if place is None else inputs[:1],
        of_whole,
        "bool" if name == "equal" else None,
    )


def reduction(d, name):
    x = d.values(d.shape())
    chosen = [axis - x.ndim * d.number(0, 1) for axis in d.draw(st.permutations(range(x.ndim)))]
    axis = d.one_of(tuple(chosen[:2]), tuple(chosen[1:]), None, (), *chosen[:1])
    options = {"axis": axis, "keepdims": d.one_of(False, True)}
    case = plain(name, getattr(np, name), [x], of_whole={"sum": "int64", "mean": "float32"}.get(name), **options)
    if name in ("sum", "mean"):
        return case
    tied = x == getattr(np, name)(x, axis, keepdims=True)
    return case._replace(slope=lambda moved: np.mean(moved, where=tied, **options))


def argmax(d, name):
    x = d.values(d.shape())
    return plain(name, np.argmax, [x], d.one_of(*range(-x.ndim, x.ndim), None))._replace(dtype="int64")


def softmax(d, name):
    x = d.values(d.shape(1))
    return plain(name, getattr(special, name), [x], d.axis(x.ndim))


def layer_norm(d, name):
    x = d.values((*d.shape(0, 3), d.number(1, 5)))
    names, epsilon = d.one_of(("scale", "bias"), ("scale",), ("bias",), ()), d.one_of(9e-4, 0.3)

    def oracle(x, scale=1, bias=0):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * scale + bias

    return Case(
        lambda x, *weights: ops.layer_norm(x, **dict(zip(names, weights)), epsilon=epsilon),
        lambda x, *weights: oracle(x, **dict(zip(names, weights))),
        [x, *(d.values(x.shape[-1:]) for _ in names)],
    )


def cast(d, name):
    x, dtype = d.values(d.shape()), d.one_of(*FLOATS, "int32", "int64", "bool")
    return Case(lambda x: ops.cast(x, dtype), lambda x: x if dtype in FLOATS else x.astype(dtype), [x], dtype=dtype)


def stop_gradient(d, name):
    x = d.values(d.shape())
    if d.dtype not in FLOATS:
        return Case(ops.stop_gradient, np.copy, [x], None)
    return Case(lambda x: ops.maximum(x, ops.stop_gradient(x)), np.copy, [x], slope=lambda moved: (moved + x) / 2)


def rearranging(d, name):
    x = d.values(d.shape())
    order = d.draw(st.permutations(range(x.ndim)))
    if name == "transpose":
        return plain(name, np.transpose, [x], d.one_of([a - x.ndim * (a % 2) for a in order], None), of_whole=None)
    return plain(name, np.reshape, [x], d.one_of([x.shape[a] for a in order], (-1,), (1, -1, 1)), of_whole=None)


def joining(d, name):
    shape = d.shape(1, 4) if name == "concatenate" else d.shape(0, 4)
    axis = d.axis(len(shape) + (name == "stack"))
    shapes = [list(shape) for _ in range(d.number(1, 3))]
    if name == "concatenate":
        shapes[-1][axis] = d.number(1, 3)
    inputs = list(map(d.values, shapes))
    return Case(lambda *x: getattr(ops, name)(x, axis), lambda *x: getattr(np, name)(x, axis), inputs, None)


def pad(d, name):
    x = d.values(d.shape(1, 5))
    widths = [d.lengths(2, 0, 2 if x.ndim < 4 else 1) for _ in x.shape]
    value = d.one_of(0, 1, 0.1) if d.dtype in FLOATS else d.one_of(0, 1)
    return Case(lambda x: ops.pad(x, widths, value), lambda x: np.pad(x, widths, constant_values=value), [x], None)


def embedding(d, name):
    table = d.values(d.shape(1, 3))
    ids = np.asarray(d.rng.integers(len(table), size=d.shape(0, 3)), d.one_of(*WHOLE[:4]))
    return Case(lambda table: ops.embedding(table, uo.tensor(ids)), lambda table: table[ids], [table], None)


def matmul(d, name):
    shapes = d.draw(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3))
    oracle = (lambda a, b: a @ b > 0) if d.dtype == "bool" else np.matmul
    return plain(name, oracle, list(map(d.values, shapes.input_shapes)), of_whole=None)


def attention(d, name):
    leading, (queries, keys, depth, width) = d.lengths(d.one_of(2, 0, 1, 3), high=2), d.lengths(4)
    inputs = [d.values((*leading, *last)) for last in ((queries, depth), (keys, depth), (keys, width))]
    shape = [d.one_of(length, 1) for length in (*leading, queries, keys)][d.number(0, len(leading) + 2) :]
    mask = d.one_of(True, False) and np.asarray(d.rng.random(shape) < 0.6)
    mask, causal, scale = None if mask is False else mask, d.one_of(False, True), d.one_of(None, 0.3)
    seen = np.tri(queries, keys, dtype=bool) if causal else np.ones((queries, keys), bool)
    seen = seen if mask is None else seen & mask

    def oracle(q, k, v):
        scores = np.einsum("...qd,...kd->...qk", q, k) * (scale or depth**-0.5)
        return special.softmax(np.where(seen, scores, -1e9), -1) * seen @ v

    return Case(lambda *x: ops.attention(*x, mask, causal, scale), oracle, inputs)


def windowed(d):
    """Values, a size, a stride and a padding, with the widths that TensorFlow's guide gives for that padding."""
    rank, padding = d.number(1, 3), d.one_of("same", "valid")
    size, stride = (d.lengths(rank, high=high - rank) for high in (5, 5))
    space = d.lengths(rank, high=7 - rank - rank // 2)
    space = space if padding == "same" else tuple(map(max, space, size))
    totals = [max((math.ceil(n / s) - 1) * s + k - n, 0) * (padding == "same") for n, k, s in zip(space, size, stride)]
    widths = [(0, 0), *((total // 2, (total + 1) // 2) for total in totals), (0, 0)]
    return d.values((d.number(1, 2), *space, d.number(1, 2))), size, stride, padding, widths


def conv(d, name):
    x, size, stride, padding, widths = windowed(d)
    every = tuple(slice(None, None, step) for step in (1, *stride))

    def oracle(x, kernel):
        padded, filters = np.pad(x, widths), np.moveaxis(kernel, -1, 0)
        return np.concatenate([signal.correlate(padded, f[None], "valid", "direct") for f in filters], -1)[every]

    return Case(lambda *x: ops.conv(*x, stride, padding), oracle, [x, d.values((*size, x.shape[-1], d.number(1, 2)))])


def pool(d, name):
    x, size, stride, padding, widths = windowed(d)
    space = tuple(range(1, x.ndim - 1))

    def oracle(x):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, widths, constant_values=np.nan), size, space)
        reduce = np.nanmax if name == "max_pool" else np.nanmean
        return reduce(windows[tuple(slice(None, None, step) for step in (1, *stride))], tuple(-axis for axis in space))

    earlier_is_larger = -1e-4 * np.arange(x.size).reshape(x.shape)
    given = None if stride == size else stride
    return Case(
        lambda x: getattr(ops, name)(x, size, given, padding),
        oracle,
        [x],
        slope=lambda x: oracle(x + earlier_is_larger),
    )


def cross_entropy(d, name):
    x = d.values((*d.shape(0, 3), d.number(1, 4)))
    if d.dtype in FLOATS and d.one_of(False, False, True):
        return plain(name, lambda x, p: -np.mean(np.sum(p * special.log_softmax(x, -1), -1)), [x, d.values(x.shape)])
    labels, ignored = d.rng.integers(x.shape[-1], size=x.shape[:-1]), d.one_of(-100, 0, 7, None)
    labels = np.asarray(labels if ignored is None else np.where(d.rng.random(labels.shape) < 0.4, ignored, labels))
    counts, given = labels != ignored, labels.astype(d.one_of("int64", "int32", "int8"))

    def oracle(x):
        return (
            -special.log_softmax(x[counts], -1)[np.arange(counts.sum()), labels[counts]].mean() if counts.any() else 0
        )

    return Case(lambda x: ops.cross_entropy(x, uo.tensor(given), ignored), oracle, [x])


def binary_cross_entropy(d, name):
    x = d.values(d.shape())
    targets = np.asarray(d.rng.random(x.shape) < 0.5, d.one_of("bool", "int64", "float32"))
    return Case(
        lambda x: ops.binary_cross_entropy(x, uo.tensor(targets)),
        lambda x: -stats.bernoulli.logpmf(targets, special.expit(x)).mean(),
        [x],
    )


CASES = {
    **dict.fromkeys(("cos", "exp", "log", "sin", "sqrt", "tanh", *SMOOTH), smooth),
    **dict.fromkeys(("abs", "relu", "square"), exact),
    **dict.fromkeys(("equal", "maximum", "minimum", "power", "where"), binary),
    **dict.fromkeys(("max", "mean", "min", "sum"), reduction),
    **dict.fromkeys(("log_softmax", "softmax"), softmax),
    **dict.fromkeys(("reshape", "transpose"), rearranging),
    **dict.fromkeys(("concatenate", "stack"), joining),
    **dict.fromkeys(("avg_pool", "max_pool"), pool),
    **{case.__name__: case for case in (argmax, attention, cast, conv, embedding, layer_norm, matmul, pad)},
    **{case.__name__: case for case in (binary_cross_entropy, cross_entropy, stop_gradient)},
}
