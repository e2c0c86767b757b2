"""JAX's CPU memory. No array that the user can see is written to: kernels fill new weight arrays before anyone
else has them, and keep their slots in NumPy arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl

from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Access, Memory, array_addresses, call_slices, row_major
from unifiedopt.engines.cpu import kernels
from unifiedopt.errors import UnsupportedError

_READY, _ADDRESS = ArrayImpl.block_until_ready, ArrayImpl.unsafe_buffer_pointer

_LOCATOR = """\
def kernel(frame):
    extension, api = frame[1], words(frame[2], 0)
    if extension:  # XLA asks for our version. Minor ones only add fields, so any of major version 0 will do.
        words(words(extension, 0)[3], 0)[3] = api[4] >> 32 << 32
        return 0
    argument_count, arguments, result_count, results = frame[7], frame[9], frame[12] - 1, frame[14]
    found = words(words(words(results, result_count)[0], 0)[3], 0)
    for k in range(argument_count):
        found[k] = words(words(arguments, k)[0], 0)[3]
    for k in range(result_count):
        found[argument_count + k] = words(words(results, k)[0], 0)[3]
    return 0
"""
"""A handler for XLA's foreign function interface, which writes the addresses of its arguments and its other
results to its last result. It reads `XLA_FFI_CallFrame` and `XLA_FFI_Buffer`, of c_api.h, as 64-bit words."""


class JaxMemory(Memory):
    numpy_slots = True

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        if type(tensor) is np.ndarray:
            plain = tensor.flags.c_contiguous
        else:
            plain = not isinstance(tensor, jax.core.Tracer) and _on_one_cpu(tensor.sharding)
        return row_major(tensor.shape) if plain else None

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        if np.ndarray in map(type, tensors):
            return [(array_addresses if type(x) is np.ndarray else self.addresses)([x])[0] for x in tensors]
        return list(map(_ADDRESS, map(_READY, tensors)))  # JAX computes in the background

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        return np.array(tensor, order="C")

    def access(self, weights: Sequence[Tensor], writes: bool, by_rows: frozenset[int]) -> Access:
        return _Successors(self, len(weights), by_rows) if writes else Access(self)


class _Successors(Access):
    """A compiled call waits for its arrays, allocates the new weights without clearing them, and finds every
    address. From Python, each of those would cost more than a small weight's update."""

    def __init__(self, memory: Memory, count: int, copied: frozenset[int]) -> None:
        super().__init__(memory)
        self._calls = [
            (span, _locator(frozenset(place - span.start for place in copied if span.start <= place < span.stop)))
            for span in call_slices(count)
        ]
        self._copied, self._trusted = copied, False
        self._successors: list[Tensor] = []

    def open(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> tuple[list[int], list[int], list[int]]:
        if jax.debug_nans.value or jax.debug_infs.value:
            with jax.debug_nans(False), jax.debug_infs(False):  # they would judge memory that is not filled yet
                return self.open(weights, gradients)
        of_weights: list[int] = []
        of_gradients: list[int] = []
        of_successors: list[int] = []
        self._successors = []
        for span, locate in self._calls:
            successors = locate(weights[span], gradients[span])
            found, count = memoryview(successors.pop()).cast("B").cast("q").tolist(), len(successors)
            self._successors += successors
            of_weights += found[:count]
            of_gradients += found[count:-count]
            of_successors += found[-count:]
        for place in self._copied:  # the handler saw the copy
            of_weights[place] = _ADDRESS(weights[place])
        if not self._trusted:
            arrays = [*weights, *gradients, *self._successors]
            if of_weights + of_gradients + of_successors != self._memory.addresses(arrays):
                raise UnsupportedError(f"JAX {jax.__version__} hands our kernels copies of arrays; use engine='ops'")
            self._trusted = True
        return of_weights, of_gradients, of_successors

    def close(self) -> list[Tensor]:
        successors, self._successors = self._successors, []
        return successors


@functools.lru_cache(maxsize=64)
def _locator(copied: frozenset[int]) -> Callable[..., Any]:
    """The new weights at the places `copied` start with the old values."""
    target = _registered_target()

    def locate(weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> Any:
        results = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights]
        addresses = jax.ShapeDtypeStruct((2 * (2 * len(weights) + len(gradients)),), np.uint32)
        aliases = {place: place for place in copied}
        call = jax.ffi.ffi_call(target, [*results, addresses], input_output_aliases=aliases)
        return list(call(*weights, *gradients))

    return jax.jit(locate)


@functools.cache
def _registered_target() -> str:
    name = "unifiedopt_locate"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(kernels.load(_LOCATOR, "float64").call), platform="cpu")
    return name


@functools.lru_cache(maxsize=64)
def _on_one_cpu(sharding: Any) -> bool:
    """Where there is an accelerator, new arrays may land on it, so there the CPU is left to XLA too."""
    return len(sharding.device_set) == 1 and jax.default_backend() == "cpu"
