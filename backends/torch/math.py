"""torch's operations under NumPy's names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from unifiedopt.adapters.math import EXPONENT_BITS, Lengths, Math, Tensor, Widths


class TorchMath(Math):
    relu = staticmethod(torch.relu)
    power = staticmethod(torch.pow)
    equal = staticmethod(torch.eq)
    unstack = staticmethod(torch.unbind)
    log_softmax = staticmethod(torch.log_softmax)
    softmax = staticmethod(torch.softmax)
    argmax = staticmethod(torch.argmax)
    stop_gradient = staticmethod(torch.detach)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def constant(self, value: float, like: Tensor) -> Tensor:
        return torch.scalar_tensor(value, dtype=like.dtype)

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """torch would copy a CPU scalar to the device of the others, and wait for that."""
        parts = condition, a, b
        devices = [x.device for x in parts if isinstance(x, torch.Tensor) and not x.is_cpu]
        return torch.where(*([_made_on(devices[0], x) for x in parts] if devices else parts))

    def without_fraction(self, x: Tensor) -> Tensor:
        return (x.float().view(torch.int32) & EXPONENT_BITS).view(torch.float32).to(x.dtype)

    def is_known(self, x: Tensor) -> bool:
        return bool(x.is_cpu)

    def widest(self, like: Tensor) -> str:
        return "float32" if like.is_mps else "float64"

    def norm(self, x: Tensor) -> Tensor:
        if x.is_cpu or x.is_mps:
            return super().norm(x)
        return torch.linalg.vector_norm(x, dtype=torch.float64).to(x.dtype)

    def on_accelerator(self, like: Tensor) -> bool:
        return not like.is_cpu

    def rounds_products(self, like: Tensor) -> bool:
        # Once the settings for each library are in use, torch refuses to tell the older, common one.
        library = getattr(torch.backends.cuda if like.is_cuda else torch.backends.mkldnn, "matmul", None)
        setting = getattr(library, "fp32_precision", None) or torch.get_float32_matmul_precision()
        return setting not in ("none", "ieee", "highest") and not like.is_mps

    def gemm(
        self, a: Tensor, b: Tensor, c: Tensor = None, *, dtype: str, alpha: float = 1.0, beta: float = 1.0
    ) -> Tensor:
        is_plain = a.ndim == b.ndim in (2, 3) and a.shape[:-2] == b.shape[:-2]
        if not is_plain or (dtype == "float32" and self.rounds_products(a)):
            return super().gemm(a, b, c, dtype=dtype, alpha=alpha, beta=beta)
        result, product = a.new_empty(*a.shape[:-1], b.shape[-1]), torch.baddbmm if a.ndim == 3 else torch.addmm
        # Autocast leaves a call with `out` alone. With β = 0, what is added is not read.
        return product(result if c is None else c, a, b, beta=0 if c is None else beta, alpha=alpha, out=result)

    def add_to_diagonal(self, x: Tensor, *, dtype: str, value: float) -> Tensor:
        result = x.clone()
        result.diagonal(0, -2, -1).add_(value)
        return result

    def sign(self, x: Tensor) -> Tensor:
        return torch.where(torch.isnan(x), x, torch.sign(x))  # torch gives 0 for NaN

    def max(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return torch.amax(x, () if axis is None else axis, keepdims)

    def min(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return torch.amin(x, () if axis is None else axis, keepdims)

    def transpose(self, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        return x.permute(tuple(reversed(range(x.ndim)) if axes is None else axes))

    def embedding(self, table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        return functional.embedding(ids, table, sparse=sparse) if table.ndim == 2 else table[ids]

    def takes_half(self, name: str, x: Tensor) -> bool:
        return name != "layer_norm" or not x.is_cpu  # that one rounds the statistics that its gradient needs

    def positions(self, x: Tensor, axis: int) -> Tensor:
        return torch.arange(x.shape[axis], dtype=torch.int32, device=x.device)

    def pad(self, x: Tensor, widths: Widths, value: float) -> Tensor:
        return functional.pad(x, [width for pair in reversed(widths) for width in pair], value=value)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        rows = logits.reshape(-1, logits.shape[-1])
        return functional.cross_entropy(rows, labels.reshape(-1).long(), reduction="none").reshape(labels.shape)

    def layer_norm(self, x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], scale, bias, epsilon)

    def integer_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b if a.is_cpu else super().integer_matmul(a, b)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
        if mask is not None:
            mask = mask.expand(*mask.shape[:-1], k.shape[-2])
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)

    def conv(self, x: Tensor, kernel: Tensor, stride: Lengths, padding: Widths) -> Tensor:
        both = [min(pair) for pair in padding]  # torch pads both ends alike
        x = self.pad_space(x, tuple((before - n, after - n) for (before, after), n in zip(padding, both)), 0.0)
        # A kernel with other strides fails in the backward pass on the CPU.
        kernel = kernel.movedim((-1, -2), (0, 1)).clone(memory_format=torch.contiguous_format)
        return _channels_first("conv", x, kernel, None, stride, both)

    def max_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        return _channels_first("max_pool", x, size, stride)

    def avg_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        return _channels_first("avg_pool", x, size, stride)


def _channels_first(name: str, x: Tensor, *args: Any) -> Tensor:
    return getattr(functional, f"{name}{x.ndim - 2}d")(x.movedim(-1, 1), *args).movedim(1, -1)


def _made_on(device: Any, x: Any) -> Any:
    is_scalar = isinstance(x, torch.Tensor) and x.is_cpu and not (x.ndim or x.requires_grad)
    return torch.full((), x.item(), dtype=x.dtype, device=device) if is_scalar else x


MATH = TorchMath(torch)
