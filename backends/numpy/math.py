"""NumPy's operations, as the autograd package wraps them."""

import functools
import operator
from collections.abc import Callable

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp, primitive
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace
from autograd.tracer import getval, isbox

from unifiedopt.adapters.base import Array, bfloat16
from unifiedopt.adapters.math import Lengths, Math, Tensor, window_slices


@primitive  # type: ignore[untyped-decorator]
def _windows(x: Array, size: Lengths, stride: Lengths) -> Array:
    """autograd would send the gradient of each slice through `np.add.at`, which is many times slower."""
    return np.stack([x[index] for index in window_slices(size, stride)], -2)


def _windows_backward(result: Array, x: Array, size: Lengths, stride: Lengths) -> Callable[[Array], Array]:
    def backward(gradient: Array) -> Array:
        total = np.zeros_like(x)
        for place, index in enumerate(window_slices(size, stride)):
            total[index] += gradient[..., place, :]
        return total

    return backward


defvjp(_windows, _windows_backward)


@functools.cache
def _teach_bfloat16() -> None:
    """A result without axes is a scalar, and autograd knows only NumPy's own kinds of those."""
    ArrayBox.register(bfloat16().type)
    ArrayVSpace.register(bfloat16().type)


class NumpyMath(Math):
    stop_gradient = staticmethod(getval)
    windows = staticmethod(_windows)
    # Both arms of a `where` are computed, and so is the norm of a gradient that is then skipped.
    multiply, divide = (staticmethod(np.errstate(all="ignore")(op)) for op in (operator.mul, operator.truediv))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if dtype == "bfloat16":
            _teach_bfloat16()
        return x.astype(dtype)

    def integer_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def embedding(self, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        return table[ids, ...]  # an array, even of one value

    def constant(self, value: float, like: Tensor) -> Tensor:
        return like.dtype.type(value) if like.dtype.kind != "i" else value

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if isbox(a) or isbox(b):  # autograd's gradient of `where` does not undo broadcasting
            zeros = np.zeros(np.broadcast_shapes(*map(anp.shape, (condition, a, b))), anp.result_type(a, b))
            a, b = (x + zeros if isbox(x) and x.shape != zeros.shape else x for x in (a, b))
        return anp.where(condition, a, b)


MATH = NumpyMath(anp)
