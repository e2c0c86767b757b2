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

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """torch would copy a CPU scalar to the device of the others, and wait for that."""
        parts = condition, a, b
        device = next((x.device for x in parts if isinstance(x, torch.Tensor) and not x.is_cpu), None)
        return torch.where(*(parts if device is None else (_made_on(device, x) for x in parts)))

    def is_known(self, x: Tensor) -> bool:
        return bool(x.is_cpu)

    def widest(self, like: Tensor) -> str:
        return "float32" if like.is_mps else "float64"

    def norm(self, x: Tensor) -> Tensor:
        if x.is_cpu or x.is_mps:
            return super().norm(x)
        return torch.linalg.vector_norm(x, dtype=torch.float64).to(x.dtype)

    def sign(self, x: Tensor) -> Tensor:
        return torch.where(torch.isnan(x), x, torch.sign(x))  # torch gives 0 for NaN

    def max(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return torch.amax(x, () if axis is None else axis, keepdims)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(tuple(axes))

    def embedding(self, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        return torch.nn.functional.embedding(ids, table, sparse=sparse) if table.ndim == 2 else table[ids]


def _made_on(device: Any, x: Any) -> Any:
    is_scalar = isinstance(x, torch.Tensor) and x.is_cpu and not (x.ndim or x.requires_grad)
    return torch.full((), x.item(), dtype=x.dtype, device=device) if is_scalar else x


MATH = TorchMath(torch)
