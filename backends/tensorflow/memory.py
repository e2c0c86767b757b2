"""TensorFlow's CPU memory.

A variable shares its memory with its snapshots, with the tensor that it was made from, and even with cached
constants. So before each step TensorFlow is made to give every variable memory of its own, which it does by
copying only those that are shared.
"""

import ctypes
import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Access, Memory, array_addresses, call_slices, row_major
from unifiedopt.errors import InvalidValueError

from .unsharing import Function, unshare_and_assign
from .variables import plain_variable, unwrapped

LISTS_KEPT = 64
"""TensorFlow keeps an instance of a function for each list of shapes that it is called with, for ever. After this
many lists, new ones are taken one variable at a time, so that ever-changing lists do not use up the memory."""
_lists: set[int] = set()
INLINE_FROM = 8
"""A list that has come this often is worth the calls that are slow to set up."""

SHAPE = operator.methodcaller("_shape_tuple")
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class TensorFlowMemory(Memory):
    numpy_slots = True

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        if type(tensor) is np.ndarray:
            return row_major(tensor.shape) if tensor.flags.c_contiguous else None
        return row_major(SHAPE(tensor)) if type(tensor) is EagerTensor and _is_local(tensor.backing_device) else None

    def weight_strides(self, weight: Tensor) -> tuple[int, ...] | None:
        variable = unwrapped(weight)
        plain = type(variable) is ResourceVariable and _is_local(variable.device)
        return row_major(tuple(variable.shape)) if plain else None

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        if not {EagerTensor}.issuperset(map(type, tensors)):
            return [(self.addresses if type(x) is EagerTensor else array_addresses)([x])[0] for x in tensors]
        capsules = list(map(pywrap_tfe.TFE_ToDlpackCapsule, tensors))
        exports = map(_capsule_pointer, capsules, itertools.repeat(b"dltensor"))
        return [word.value for word in map(ctypes.c_ssize_t.from_address, exports)]  # the data pointer comes first

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        return np.array(tensor if type(tensor) is np.ndarray else unwrapped(tensor).numpy(), order="C")

    def access(self, weights: Sequence[Tensor], writes: bool, by_rows: frozenset[int]) -> Access:
        return _Unshared(self, list(map(unwrapped, weights)))

    def threads(self) -> int:
        return min(super().threads(), tf.config.threading.get_intra_op_parallelism_threads() or super().threads())


class _Unshared(Access):
    def __init__(self, memory: Memory, variables: list[Tensor]) -> None:
        super().__init__(memory)
        self._shapes = [tuple(variable.shape) for variable in variables]
        key = hash(tuple(self._shapes))
        if len(_lists) < LISTS_KEPT:
            _lists.add(key)
        spans = call_slices(len(variables)) if key in _lists else [slice(k, k + 1) for k in range(len(variables))]
        self._calls = [(span, *unshare_and_assign(variables[span], False)) for span in spans]
        self._steps = 0
        self._values: list[Tensor] = []

    def open(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> tuple[list[int], list[int], list[int]]:
        self._steps += 1
        if self._steps == INLINE_FROM:
            inlined = attempt("TensorFlow's inline calls", lambda: self._inlined(weights))
            self._calls = inlined or self._calls
        values = [value for _, unshare, _ in self._calls for value in unshare([])]
        if (shapes := list(map(SHAPE, values))) != self._shapes:  # an assignment inside a graph is not checked
            wanted, found = next(pair for pair in zip(self._shapes, shapes) if pair[0] != pair[1])
            raise InvalidValueError(f"a variable of shape {wanted} holds a value of shape {found}")
        self._values = values
        return super().open(values, gradients)

    def _inlined(self, weights: Sequence[Tensor]) -> list[tuple[slice, Function, Function]] | None:
        if not _unshares_inline(self._memory):
            return None
        calls = [(span, *unshare_and_assign(list(map(unwrapped, weights[span])), True)) for span, *_ in self._calls]
        for _, unshare, assign in calls:  # now, since a failure in `close` would tear the step
            assign(unshare([]))
        return calls

    def close(self) -> None:
        """Mostly this assigns each variable the memory that it has. But another thread's lookup can have moved it."""
        values, self._values = self._values, []
        for span, _, assign in self._calls:
            assign(values[span])


@functools.cache
def _unshares_inline(memory: Memory) -> bool:
    """An inline call passes through the graph optimizer, which could take its operations for useless."""
    variables = [plain_variable(np.ones(shape, np.float32)) for shape in ((), (3,))]
    snapshots = [variable.read_value() for variable in variables]
    values = unshare_and_assign(variables, True)[0]([])
    again = [variable.read_value() for variable in variables]
    old, new, kept = map(memory.addresses, (snapshots, values, again))
    return new == kept and not set(old) & set(new)


@functools.cache
def _is_local(device: str) -> bool:
    """Where there is an accelerator, gradients may come from it, so there the CPU is left to XLA too."""
    only_cpus = {found.device_type for found in tf.config.list_logical_devices()} == {"CPU"}
    return only_cpus and device.startswith("/job:localhost/")
