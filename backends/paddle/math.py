"""Paddle's operations under NumPy's names."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.nn import functional

from unifiedopt.adapters.math import Lengths, Math, Tensor, Widths


class PaddleMath(Math):
    """Paddle's softmax and cross-entropy raise every logit to within 64 of the largest, so they are not used.

    Nor is its product of integer matrices, which writes outside its result.
    """

    power = staticmethod(paddle.pow)
    concatenate = staticmethod(paddle.concat)
    stop_gradient = staticmethod(paddle.Tensor.detach)

    def constant(self, value: float, like: Tensor) -> Tensor:
        return paddle.full([], value, like.dtype)

    def identical(self, a: Tensor, b: Tensor) -> Tensor:
        return a.astype("float32") == b.astype("float32")

    def is_known(self, x: Tensor) -> bool:
        return bool(x.place.is_cpu_place())

    def branch(self, condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        return then() if condition else otherwise()

    def on_accelerator(self, like: Tensor) -> bool:
        return not like.place.is_cpu_place()

    def rounds_products(self, like: Tensor) -> bool:
        return bool(like.place.is_gpu_place())  # whether it takes TF32 depends on the release and the environment

    def sum(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return paddle.sum(x, axis, keepdim=keepdims)

    def mean(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return paddle.mean(x, axis, keepdim=keepdims)

    def max(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return _along_one_axis(paddle.amax, x, axis, keepdims)

    def min(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return _along_one_axis(paddle.amin, x, axis, keepdims)

    def any(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return paddle.any(x, axis, keepdim=keepdims)

    def transpose(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        return paddle.transpose(x, list(reversed(range(x.ndim)) if axes is None else axes))

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if min(a.ndim, b.ndim) > 2 and a.shape[:-2] != b.shape[:-2]:  # the backward pass fails for some of these
            batch = paddle.broadcast_shape(a.shape[:-2], b.shape[:-2])
            a, b = (x.expand([*batch, *x.shape[-2:]]) for x in (a, b))
        return paddle.matmul(a, b)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return paddle.gather(table, indices.reshape([-1])).reshape([*indices.shape, *table.shape[1:]])

    def embedding(self, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        if not table.is_floating_point():
            return self.take(table.astype("int64") if table.is_integer() else table, ids).astype(table.dtype)
        if table.ndim == 2:
            return functional.embedding(ids, table, sparse=sparse)
        return functional.embedding(ids, table.reshape([table.shape[0], -1])).reshape([*ids.shape, *table.shape[1:]])

    def takes_half(self, name: str, x: Tensor) -> bool:
        return name in ("matmul", "conv") and x.place.is_gpu_place()

    def positions(self, x: Tensor, axis: int) -> Tensor:
        return paddle.arange(x.shape[axis], dtype="int32").to(x.place)

    def pad(self, x: Tensor, widths: Widths, value: float) -> Tensor:
        return functional.pad(x, [width for pair in widths for width in pair], value=value)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate=True)

    def layer_norm(self, x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
        if epsilon >= 1e-3 or x.dtype == paddle.float64:  # the kernel takes only a small epsilon, as float32
            return super().layer_norm(x, scale, bias, epsilon)
        return functional.layer_norm(x.unsqueeze(0), x.shape[-1:], scale, bias, epsilon).squeeze(0)  # no vectors

    def conv(self, x: Tensor, kernel: Tensor, stride: Lengths, padding: Widths) -> Tensor:
        rank = len(stride)
        kernel = self.transpose(kernel, (rank + 1, rank, *range(rank)))
        return self._channels_first("conv", self.pad_space(x, padding, 0.0), kernel, None, list(stride))

    def max_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        if x.dtype == paddle.float64:  # the kernel gives nothing below float32's lowest number
            return super().max_pool(x, size, stride)
        return self.with_extremes(lambda x: self._channels_first("max_pool", x, list(size), list(stride)), x)

    def avg_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        return self._channels_first("avg_pool", x, list(size), list(stride))

    def _channels_first(self, name: str, x: Tensor, *args: Any) -> Tensor:
        rank = x.ndim - 2
        result = getattr(functional, f"{name}{rank}d")(self.transpose(x, (0, rank + 1, *range(1, rank + 1))), *args)
        return self.transpose(result, (0, *range(2, rank + 2), 1))


def _along_one_axis(reduce: Callable[..., Tensor], x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    """The gradients of `amax` and `amin` are garbage for several axes, or beyond a few ranks. So they get a matrix."""
    axes = range(x.ndim) if axis is None else [one % x.ndim for one in (axis if isinstance(axis, tuple) else [axis])]
    kept = [one for one in range(x.ndim) if one not in axes]
    lengths = [math.prod(x.shape[one] for one in part) for part in (kept, axes)]
    result = reduce(paddle.transpose(x, [*kept, *axes]).reshape(lengths), 1)
    return result.reshape([x.shape[one] if one in kept else 1 for one in range(x.ndim) if keepdims or one in kept])


MATH = PaddleMath(paddle)
