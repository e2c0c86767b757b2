"""JAX's operations. Most have NumPy's names already."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from unifiedopt.adapters.math import EXPONENT_BITS, Lengths, Math, Tensor, Widths


class JaxMath(Math):
    stop_gradient = staticmethod(jax.lax.stop_gradient)
    integer_matmul = staticmethod(jnp.matmul)
    complex = staticmethod(jax.lax.complex)
    log_softmax, softmax, gelu = map(staticmethod, (jax.nn.log_softmax, jax.nn.softmax, jax.nn.gelu))

    def identical(self, a: Tensor, b: Tensor) -> Tensor:
        return jax.lax.bitcast_convert_type(a, jnp.int16) == jax.lax.bitcast_convert_type(b, jnp.int16)

    def without_fraction(self, x: Tensor) -> Tensor:
        return (x.astype(jnp.float32).view(jnp.int32) & EXPONENT_BITS).view(jnp.float32).astype(x.dtype)

    def widest(self, like: Tensor) -> str:
        return str(jnp.result_type(float).name)

    def branch(self, condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        if isinstance(condition, jax.core.Tracer):
            return jax.lax.cond(condition, then, otherwise)
        return then() if condition else otherwise()

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return jnp.matmul(a, b, precision="highest")  # accelerators would round float32 otherwise

    def on_accelerator(self, like: Tensor) -> bool:
        if isinstance(like, jax.Array) and not isinstance(like, jax.core.Tracer):
            return any(device.platform != "cpu" for device in like.devices())
        return bool(jax.default_backend() != "cpu")

    def half_product(self, a: Tensor, b: Tensor) -> Tensor:
        return jnp.matmul(a, b, preferred_element_type=jnp.float32)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return jnp.take(table, indices, axis=0)

    def takes_half(self, name: str, x: Tensor) -> bool:
        return name in ("matmul", "conv")  # the compiler fuses the casts around the others

    def held_as(self, dtype: str) -> str:
        return str(jax.dtypes.canonicalize_dtype(dtype).name)

    def conv(self, x: Tensor, kernel: Tensor, stride: Lengths, padding: Widths) -> Tensor:
        space = "DHW"[-len(stride) :]
        layouts = f"N{space}C", f"{space}IO", f"N{space}C"
        return jax.lax.conv_general_dilated(x, kernel, stride, padding, dimension_numbers=layouts, precision="highest")

    def max_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        return jax.lax.reduce_window(x, -math.inf, jax.lax.max, (1, *size, 1), (1, *stride, 1), "VALID")

    def avg_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, *size, 1), (1, *stride, 1), "VALID") / math.prod(size)


MATH = JaxMath(jnp)
