"""JAX's CPU memory. No array that the user can see is written to: kernels fill new weight arrays before anyone
else has them, and keep their slots in NumPy arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl
from jaxlib.xla_client import batched_block_until_ready

from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import WEIGHTS_PER_CALL, Access, Memory, array_addresses, call_slices, row_major
from unifiedopt.engines.cpu import kernels

BYTES_AHEAD = 1 << 18
"""A call into XLA costs more than a small model's update, so one call makes its new weights for several steps."""

_ADDRESS = ArrayImpl.unsafe_buffer_pointer
_NO_MESH = jax.sharding.Mesh(np.empty((), object), ())
"""Under the user's mesh, new arrays would be spread over its devices."""

_DO_NOTHING = """\
def kernel(frame):
    if frame[1]:
        words(words(frame[1], 0)[3], 0)[3] = (words(frame[2], 0)[4] >> 32 if frame[2] else 1) << 32
    return 0
"""
"""A handler for XLA's foreign function interface. Its results are arrays that nothing has cleared, which JAX has no
other way to make. Given an extension (word 1 of `XLA_FFI_CallFrame`), it is being asked for its version, and
answers with major version 0 and XLA's own minor one, since minor versions only add fields. JAX 0.8.0 and
older pass no API (word 2) with the question, and want 0.1."""


class JaxMemory(Memory):
    numpy_slots = True

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        if type(tensor) is np.ndarray:
            plain = tensor.flags.c_contiguous
        else:
            plain = not isinstance(tensor, jax.core.Tracer) and _on_one_cpu(tensor.sharding) and _is_row_major(tensor)
        return row_major(tensor.shape) if plain else None

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        if np.ndarray in map(type, tensors):
            return [(array_addresses if type(x) is np.ndarray else self.addresses)([x])[0] for x in tensors]
        return _addresses(tensors)

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        return np.array(tensor, order="C")

    def access(self, weights: Sequence[Tensor], writes: bool, by_rows: frozenset[int]) -> Access:
        return _NewWeights(self, weights, by_rows) if writes else Access(self)


class _NewWeights(Access):
    """New weights for the kernels to fill. Those at the places `copied` start with the old values."""

    def __init__(self, memory: Memory, weights: Sequence[Tensor], copied: frozenset[int]) -> None:
        super().__init__(memory)
        sharding = weights[0].sharding if weights[0].committed else None
        specs = tuple((weight.shape, weight.dtype) for place, weight in enumerate(weights) if place not in copied)
        size = sum(weight.nbytes for weight in weights)
        self._sets = max(1, min(WEIGHTS_PER_CALL // len(weights), BYTES_AHEAD // size))
        specs *= self._sets
        self._allocators = [_allocator(specs[span], sharding) for span in call_slices(len(specs))]
        self._copied = sorted(copied)
        self._spare: list[tuple[list[Tensor], list[int]]] = []
        self._new: list[Tensor] = []

    def open(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> tuple[list[int], list[int], list[int]]:
        # Programs free memory by deleting `jax.live_arrays()`, and those include the spare ones.
        if not self._spare or any(map(ArrayImpl.is_deleted, self._spare[-1][0])):
            self._allocate()
        self._new, addresses = self._spare.pop()
        for place in self._copied:
            with jax.set_mesh(_NO_MESH):
                copy = jax.numpy.copy(weights[place])
            self._new.insert(place, copy)
            addresses.insert(place, *_addresses([copy]))
        return _addresses(weights), _addresses(gradients), addresses

    def _allocate(self) -> None:
        # The debugging modes would judge memory that is not filled yet.
        with jax.set_mesh(_NO_MESH), jax.debug_nans(False), jax.debug_infs(False):
            arrays = [array for allocate in self._allocators for array in allocate()]
        addresses, sets = _addresses(arrays), self._sets
        size = len(arrays) // sets
        self._spare = [(arrays[k * size : (k + 1) * size], addresses[k * size : (k + 1) * size]) for k in range(sets)]

    def close(self) -> list[Tensor]:
        new, self._new = self._new, []
        return new


def _is_row_major(array: Tensor) -> bool:
    """DLPack and `Format` can give an array another layout, and both commit it."""
    return not array.committed or array.format.layout.major_to_minor == tuple(range(array.ndim))


def _addresses(arrays: Sequence[Tensor]) -> list[int]:
    batched_block_until_ready(arrays)  # JAX computes in the background
    return list(map(_ADDRESS, arrays))


@functools.lru_cache(maxsize=256)
def _allocator(specs: tuple[tuple[tuple[int, ...], Any], ...], sharding: Any) -> Callable[[], Any]:
    call = jax.ffi.ffi_call(_registered_target(), [jax.ShapeDtypeStruct(*spec) for spec in specs])
    return jax.jit(lambda: call(), out_shardings=sharding)  # type: ignore[no-any-return]


@functools.cache
def _registered_target() -> str:
    name = "unifiedopt_allocate"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(kernels.load(_DO_NOTHING, "float64").call), platform="cpu")
    return name


@functools.lru_cache(maxsize=64)
def _on_one_cpu(sharding: Any) -> bool:
    """Where there is an accelerator, new arrays may land on it, so there the CPU is left to XLA too."""
    return len(sharding.device_set) == 1 and jax.default_backend() == "cpu"
