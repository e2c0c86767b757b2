"""torch's operations under NumPy's names."""

from collections.abc import Sequence
from typing import Any

import torch

from unifiedopt.adapters.math import Math, Tensor


class TorchMath(Math):
    relu = staticmethod(torch.relu)
    power = staticmethod(torch.pow)
    equal = staticmethod(torch.eq)
    log_softmax = staticmethod(torch.log_softmax)
    stop_gradient = staticmethod(torch.detach)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def constant(self, value: float, like: Tensor) -> Tensor:
        return torch.scalar_tensor(value, dtype=like.dtype)

    def sign(self, x: Tensor) -> Tensor:
        return torch.where(torch.isnan(x), x, torch.sign(x))  # torch gives 0 for NaN

    def max(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return torch.amax(x, () if axis is None else axis, keepdims)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(tuple(axes))

    def embedding(self, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        return torch.nn.functional.embedding(ids, table, sparse=sparse) if table.ndim == 2 else table[ids]


MATH = TorchMath(torch)
