"""JAX's operations. Most have NumPy's names already."""

import jax
import jax.numpy as jnp

from unifiedopt.adapters.math import Math, Tensor


class JaxMath(Math):
    stop_gradient = staticmethod(jax.lax.stop_gradient)
    complex = staticmethod(jax.lax.complex)
    log_softmax = staticmethod(jax.nn.log_softmax)

    def identical(self, a: Tensor, b: Tensor) -> Tensor:
        return jax.lax.bitcast_convert_type(a, jnp.int16) == jax.lax.bitcast_convert_type(b, jnp.int16)

    def widest(self, like: Tensor) -> str:
        return str(jnp.result_type(float).name)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return jnp.matmul(a, b, precision="highest")  # accelerators would round float32 otherwise

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return jnp.take(table, indices, axis=0)


MATH = JaxMath(jnp)
