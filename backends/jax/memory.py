"""JAX's CPU memory. No array that the user can see is written to: kernels fill new weight arrays before anyone
else has them, and keep their slots in NumPy arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.array import ArrayImpl

from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory, Successors, aligned_empty

ADOPTED_FROM_BYTES = 1 << 19
"""XLA allocates many arrays in one call, but clears them. From this size that costs more than adopting NumPy's."""

_READY, _ADDRESS = ArrayImpl.block_until_ready, ArrayImpl.unsafe_buffer_pointer


class JaxMemory(Memory):
    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        if type(tensor) is np.ndarray:
            plain = tensor.flags.c_contiguous
        else:
            plain = not isinstance(tensor, jax.core.Tracer) and _on_one_cpu(tensor.sharding)
        return _row_major(tensor.shape) if plain else None

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        if type(tensors[0]) is np.ndarray:
            return [slot.ctypes.data for slot in tensors]
        return list(map(_ADDRESS, map(_READY, tensors)))  # JAX computes in the background

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        return np.array(tensor, order="C")

    def is_private(self, slot: Tensor) -> bool:
        return type(slot) is np.ndarray

    def successors(self, weights: Sequence[Tensor], copied: set[int]) -> Successors:
        sharding = weights[0].sharding if weights[0].committed else None
        specs = [(weight.shape, weight.dtype) for weight in weights]
        apart = [i for i, weight in enumerate(weights) if i in copied or weight.nbytes >= ADOPTED_FROM_BYTES]
        together = sorted(set(range(len(specs))).difference(apart))
        allocate = _allocator(tuple(specs[i] for i in together), sharding)

        def make(weights: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
            arrays = allocate()
            one_of_them = arrays[:1]  # the results of a call are ready together
            if apart:
                adopted = iter(jax.device_put([aligned_empty(*specs[i]) for i in apart if i not in copied], sharding))
                for i in apart:
                    arrays.insert(i, _READY(jnp.copy(weights[i]) if i in copied else next(adopted)))
            for array in one_of_them:
                _READY(array)
            return arrays, list(map(_ADDRESS, arrays))

        return make


@functools.lru_cache(maxsize=64)
def _allocator(specs: tuple[tuple[tuple[int, ...], Any], ...], sharding: Any) -> Callable[[], list[Tensor]]:
    if not specs:
        return list
    return jax.jit(lambda: [jnp.zeros(*spec) for spec in specs], out_shardings=sharding)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def _on_one_cpu(sharding: Any) -> bool:
    """Where there is an accelerator, new arrays may land on it, so there the CPU is left to XLA too."""
    return len(sharding.device_set) == 1 and jax.default_backend() == "cpu"


@functools.lru_cache(maxsize=1024)
def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
