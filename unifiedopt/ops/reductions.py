"""Functions along axes: reductions, and the normalisations that are made of them."""

import math

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.ops.arguments import as_axes, as_axis, check_shape
from unifiedopt.ops.dispatch import INEXACT, backend_of, call, dtype_of, shape_of
from unifiedopt.ops.elementwise import cast, stop_gradient

Axis = int | tuple[int, ...] | None


def _reduce(name: str, x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    if axis is None and name in ("sum", "mean"):  # this needs no rank, which a trace may lack
        return call(name, x, axis=None, keepdims=keepdims)
    axes = as_axes(axis, len(shape_of(x)))
    if name in ("max", "min"):
        _check_not_empty(name, x, axes)
    return call(name, x, axis=axes, keepdims=keepdims) if axes else x  # torch and Paddle read no axes as all


def _check_not_empty(name: str, x: Tensor, axes: tuple[int, ...]) -> None:
    if any(x.shape[axis] == 0 for axis in axes):
        raise InvalidValueError(f"{name} needs at least one value along its axes, got shape {shape_of(x)}")


def sum(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Integers and booleans add up in int64."""
    return _reduce("sum", x if dtype_of(x) in INEXACT else cast(x, "int64"), axis, keepdims)


def mean(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return _reduce("mean", x if dtype_of(x) in INEXACT else cast(x, "float32"), axis, keepdims)


def max(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Ties share the gradient equally."""
    return _reduce("max", x, axis, keepdims)


def min(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Ties share the gradient equally."""
    return _reduce("min", x, axis, keepdims)


def argmax(x: Tensor, axis: int | None = None) -> Tensor:
    """The index of the first largest value, or of the first NaN, as int64. Without `axis`, in the flattened tensor."""
    if axis is None:
        x, axis = backend_of(x).math.reshape(x, (-1,)), 0
    axis = as_axis(axis, len(shape_of(x)))
    _check_not_empty("argmax", x, (axis,))
    return cast(call("argmax", stop_gradient(x), rounds=False, axis=axis), "int64")


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return call("log_softmax", x, floating=True, axis=as_axis(axis, len(shape_of(x))))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return call("softmax", x, floating=True, axis=as_axis(axis, len(shape_of(x))))


def layer_norm(x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5) -> Tensor:
    """(x − mean) / √(variance + epsilon) · scale + bias, over the last axis."""
    shape = shape_of(x)
    length = shape[as_axis(-1, len(shape))]
    for name, weight in ("scale", scale), ("bias", bias):
        if weight is not None:
            check_shape(name, weight, (length,))
    if not 0 <= epsilon < math.inf:
        raise InvalidValueError(f"epsilon must be finite and at least 0, got {epsilon!r}")
    return call("layer_norm", x, scale, bias, floating=True, epsilon=float(epsilon))
