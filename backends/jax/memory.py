"""JAX's CPU memory. No array that the user can see is written to: kernels work on fresh copies of the
weights, before anyone else has them, and on slots that are NumPy arrays."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory


@jax.jit
def _copies(*arrays: Tensor) -> list[Tensor]:
    return [jnp.copy(array) for array in arrays]


class JaxMemory(Memory):
    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        if type(tensor) is np.ndarray:
            if not tensor.flags.c_contiguous:
                return None
        elif isinstance(tensor, jax.core.Tracer) or [device.platform for device in tensor.devices()] != [
            "cpu"
        ]:
            return None
        strides, step = [], 1
        for length in reversed(tensor.shape):
            strides.append(step)
            step *= length
        return tuple(reversed(strides))

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        # JAX computes in the background, and the address alone does not wait for it.
        return [
            tensor.ctypes.data
            if type(tensor) is np.ndarray
            else tensor.block_until_ready().unsafe_buffer_pointer()
            for tensor in tensors
        ]

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        return np.array(tensor, order="C")

    def writable(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        return _copies(*weights)  # type: ignore[no-any-return]

    def is_private(self, slot: Tensor) -> bool:
        return type(slot) is np.ndarray
