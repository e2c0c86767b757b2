"""Paddle's operations under NumPy's names."""

from collections.abc import Sequence
from typing import Any

import paddle

from unifiedopt.adapters.math import Math, Tensor


class PaddleMath(Math):
    power = staticmethod(paddle.pow)
    concatenate = staticmethod(paddle.concat)
    stop_gradient = staticmethod(paddle.Tensor.detach)

    def constant(self, value: float, like: Tensor) -> Tensor:
        return paddle.full([], value, like.dtype)

    def identical(self, a: Tensor, b: Tensor) -> Tensor:
        return a.astype("float32") == b.astype("float32")

    def is_known(self, x: Tensor) -> bool:
        return bool(x.place.is_cpu_place())

    def sum(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return paddle.sum(x, axis, keepdim=keepdims)

    def mean(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return paddle.mean(x, axis, keepdim=keepdims)

    def max(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return paddle.amax(x, axis, keepdim=keepdims)

    def any(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return paddle.any(x, axis, keepdim=keepdims)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return paddle.transpose(x, list(axes))

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return paddle.gather(table, indices.reshape([-1])).reshape([*indices.shape, *table.shape[1:]])

    def embedding(self, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        if table.ndim != 2:
            return self.take(table, ids)
        return paddle.nn.functional.embedding(ids, table, sparse=sparse)


MATH = PaddleMath(paddle)
