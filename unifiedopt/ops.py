"""The differentiable operations that a portable model needs, with the same values and gradients everywhere.

Each follows the backend of its arguments. Python's arithmetic and comparison operators work on tensors too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import NUMBER_TYPES, Math, Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.weights.checks import shapes_agree

Axis = int | tuple[int, ...] | None

__all__ = [
    "abs", "binary_cross_entropy", "concatenate", "cos", "cross_entropy", "embedding", "exp", "gelu", "log",
    "log_softmax", "matmul", "max", "maximum", "mean", "min", "minimum", "power", "relu", "reshape", "sigmoid",
    "sin", "softmax", "softplus", "sqrt", "square", "stack", "sum", "tanh", "transpose", "where",
]  # fmt: skip


def _backend(*values: Any) -> Backend:
    found = {registry.owner(value) for value in values if type(value) not in NUMBER_TYPES}
    if len(found) != 1 or None in found:
        kinds = " and ".join(f"{type(v).__module__.partition('.')[0]}.{type(v).__name__}" for v in values)
        raise InvalidTypeError(f"uo.ops takes tensors of one backend, got {kinds}; make them with uo.tensor")
    return found.pop()  # type: ignore[return-value]


def _math(*values: Any) -> Math:
    return _backend(*values).math


def _with_numbers(*values: Any) -> tuple[Math, list[Tensor]]:
    """Python numbers among `values` take the dtype of the first tensor."""
    xp = _math(*values)
    like = next(value for value in values if type(value) not in NUMBER_TYPES)
    return xp, [xp.constant(value, like) if type(value) in NUMBER_TYPES else value for value in values]


def _elementwise(name: str) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        return getattr(_math(x), name)(x)

    function.__name__ = function.__qualname__ = name
    return function


exp, log, sqrt, tanh, sin, cos, relu = map(_elementwise, ("exp", "log", "sqrt", "tanh", "sin", "cos", "relu"))


def abs(x: Tensor) -> Tensor:
    """The gradient at 0 is 0."""
    return relu(x) + relu(-x)


def square(x: Tensor) -> Tensor:
    return x * x


def power(x: Tensor, exponent: Tensor | float) -> Tensor:
    xp, (x, exponent) = _with_numbers(x, exponent)
    return xp.power(x, exponent)


def where(condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    """At least one of `a` and `b` is a tensor."""
    xp, (a, b) = _with_numbers(a, b)
    return xp.where(condition, a, b)


def maximum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """At a tie each side gets half of the gradient."""
    xp, (a, b) = _with_numbers(a, b)
    return xp.where(a > b, a, xp.where(a < b, b, 0.5 * a + 0.5 * b))


def minimum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """At a tie each side gets half of the gradient."""
    return -maximum(-a, -b)


def sigmoid(x: Tensor) -> Tensor:
    return exp(-softplus(-x))


def softplus(x: Tensor) -> Tensor:
    xp = _math(x)
    return xp.relu(x) + xp.log1p(xp.exp(xp.where(x > 0, -x, x)))


def gelu(x: Tensor) -> Tensor:
    """The tanh form."""
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As NumPy's, vectors and batches included."""
    return _math(a, b).matmul(a, b)


def sum(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return _math(x).sum(x, axis=axis, keepdims=keepdims)


def mean(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return _math(x).mean(x, axis=axis, keepdims=keepdims)


def max(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Ties share the gradient equally."""
    return _math(x).max(x, axis=axis, keepdims=keepdims)


def min(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Ties share the gradient equally."""
    return -max(-x, axis, keepdims)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return _math(x).reshape(x, tuple(shape))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Without `axes`, reverse them."""
    rank = len(x.shape)
    if axes is not None and sorted(axis + rank if axis < 0 else axis for axis in axes) != list(range(rank)):
        raise InvalidValueError(f"axes must list each of the {rank} axes once, got {tuple(axes)}")
    return _math(x).transpose(x, range(rank)[::-1] if axes is None else [axis % rank for axis in axes])


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _math(*tensors).concatenate(list(tensors), axis)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return _math(*tensors).stack(list(tensors), axis)


def embedding(table: Tensor, ids: Any, sparse: bool = False) -> Tensor:
    """The rows `ids` of `table`. With `sparse`, torch and Paddle give a sparse gradient, as TensorFlow always does."""
    backend = _backend(table)
    return backend.math.embedding(table, _indices(backend, "ids", ids, table, table.shape[0]), sparse)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return _math(x).log_softmax(x, axis)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return exp(log_softmax(x, axis))


def cross_entropy(logits: Tensor, labels: Any) -> Tensor:
    """The mean over examples. Classes are the last axis; `labels` are class numbers, or probabilities."""
    backend = _backend(logits)
    xp, log_p = backend.math, log_softmax(logits)
    shape = tuple(labels.shape if hasattr(labels, "shape") else np.shape(labels))
    listed = isinstance(labels, list | tuple)
    if len(shape) == len(logits.shape) and not listed and "float" in _backend(labels, logits).describe(labels).dtype:
        _check_shape("labels", shape, logits.shape)
        return -mean(sum(labels * log_p, axis=-1))
    _check_shape("labels", shape, logits.shape[:-1])
    labels = _indices(backend, "labels", labels, logits, logits.shape[-1])
    classes = backend.tensor(np.arange(logits.shape[-1], dtype=backend.describe(labels).dtype), logits)
    return -mean(sum(where(xp.equal(labels[..., None], classes), log_p, 0.0), axis=-1))


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over all values. `targets` are in [0, 1], with the shape of `logits`."""
    backend = _backend(logits, targets)
    _check_shape("targets", targets.shape, logits.shape)
    return mean(softplus(logits) - logits * backend.math.cast(targets, backend.describe(logits).dtype))


def _check_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    """Broadcasting would hide the mistake."""
    if not shapes_agree(shape, wanted):
        raise InvalidValueError(f"{name} must have shape {tuple(wanted)}, got {tuple(shape)}")


def _indices(backend: Backend, name: str, indices: Any, like: Tensor, limit: int) -> Tensor:
    """Out of range, the frameworks wrap, clamp or raise. So indices that are at hand are checked here."""
    if not isinstance(indices, backend.tensor_types):
        indices = backend.tensor(np.asarray(indices), like)
    dtype = backend.describe(indices).dtype
    if "int" not in dtype:
        raise InvalidTypeError(f"{name} must be integers, got {dtype}")
    if backend.is_on_host(indices):
        values = backend.to_numpy(indices)
        if values.size and not 0 <= values.min() <= values.max() < limit:
            raise InvalidValueError(f"{name} must be in [0, {limit}), got {values.min()} to {values.max()}")
    return indices if dtype in ("int32", "int64") else backend.math.cast(indices, "int32")
