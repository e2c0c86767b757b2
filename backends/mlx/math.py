"""MLX's operations. Most have NumPy's names already."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from unifiedopt.adapters.math import EXPONENT_BITS, Lengths, Math, Tensor, Widths

from .transforms import is_transforming

DTYPES = {str(dtype).rpartition(".")[2]: dtype for dtype in vars(mx).values() if isinstance(dtype, mx.Dtype)}
NAMES: dict[Any, str] = {dtype: name for name, dtype in DTYPES.items()}


def on_cpu() -> bool:
    """An array belongs to no device. Operations run on the default one."""
    return bool(mx.default_device() == mx.cpu)


class MlxMath(Math):
    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.astype(DTYPES[dtype])

    def constant(self, value: float, like: Tensor) -> Tensor:
        return mx.array(value, like.dtype)

    def without_fraction(self, x: Tensor) -> Tensor:
        return (x.astype(mx.float32).view(mx.int32) & EXPONENT_BITS).view(mx.float32).astype(x.dtype)

    def widest(self, like: Tensor) -> str:
        return "float64" if on_cpu() else "float32"

    def on_accelerator(self, like: Tensor) -> bool:
        return not on_cpu()

    def sign(self, x: Tensor) -> Tensor:
        return mx.where(mx.isnan(x), x, mx.sign(x))  # MLX's is 0 for NaN, which would hide a run that has diverged

    def branch(self, condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        if is_transforming():  # MLX compiles no branches
            return mx.where(condition, then(), otherwise())
        return then() if condition else otherwise()

    def any_qr(self, x: Tensor) -> Tensor:
        return mx.linalg.qr(x, stream=mx.cpu)[0]  # there is none for a GPU

    def held_as(self, dtype: str) -> str:
        return "complex64" if dtype == "complex128" else dtype

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return mx.take(table, mx.array(indices), axis=0)

    def takes_half(self, name: str, x: Tensor) -> bool:
        return name in ("matmul", "conv", "attention") and not on_cpu()

    def conv(self, x: Tensor, kernel: Tensor, stride: Lengths, padding: Widths) -> Tensor:
        if x.dtype == mx.float64:  # MLX's own kernels for layers stop at float32
            return super().conv(x, kernel, stride, padding)
        return mx.conv_general(self.pad_space(x, padding, 0.0), mx.moveaxis(kernel, -1, 0), list(stride))

    def layer_norm(self, x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
        return (super().layer_norm if x.dtype == mx.float64 else mx.fast.layer_norm)(x, scale, bias, epsilon)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
        if q.ndim != 4 or q.dtype == mx.float64:
            return super().attention(q, k, v, mask, causal, scale)
        if causal:  # MLX's own mask aligns the last query with the last key
            mask = "causal" if q.shape[-2] == k.shape[-2] else self.causal_mask(q, k)
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)


MATH = MlxMath(mx)
