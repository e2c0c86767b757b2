"""TensorFlow's CPU memory.

A variable shares its memory with its snapshots, with the tensor that it was made from, and even with cached
constants. So before each step TensorFlow is made to give every variable memory of its own, which it does by
copying only those that are shared.
"""

import ctypes
import functools
import hashlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Access, Memory, array_addresses, row_major
from unifiedopt.errors import InvalidValueError

SHAPE = operator.methodcaller("_shape_tuple")
_IN_ORDER = ("executor_type", "SINGLE_THREADED_EXECUTOR")
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def unwrapped(value: Tensor) -> Tensor:
    """The tf.Variable inside a Keras variable. Its `value` may be a cast copy under mixed precision."""
    return value._value if isinstance(value, keras.Variable) else value


class TensorFlowMemory(Memory):
    numpy_slots = True

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        if type(tensor) is np.ndarray:
            return row_major(tensor.shape) if tensor.flags.c_contiguous else None
        return row_major(SHAPE(tensor)) if type(tensor) is EagerTensor and _is_local(tensor.backing_device) else None

    def weight_strides(self, weight: Tensor) -> tuple[int, ...] | None:
        variable = unwrapped(weight)
        plain = type(variable) is ResourceVariable and variable.shape.is_fully_defined() and _is_local(variable.device)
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
        self._handles = [variable.handle for variable in variables]
        self._shapes = [tuple(variable.shape) for variable in variables]
        kinds = tuple((variable.dtype, variable.shape.rank == 0) for variable in variables)
        self._unshare, self._assign = (_callable(define(kinds), variables[0].device) for define in (_unshare, _assign))
        self._values: list[Tensor] = []

    def open(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> tuple[list[int], list[int], list[int]]:
        values = self._unshare(self._handles)
        if (shapes := list(map(SHAPE, values))) != self._shapes:  # an assignment inside a graph is not checked
            wanted, found = next(pair for pair in zip(self._shapes, shapes) if pair[0] != pair[1])
            raise InvalidValueError(f"a variable of shape {wanted} holds a value of shape {found}")
        self._values = values
        return super().open(values, gradients)

    def close(self) -> None:
        """Mostly this assigns each variable the memory that it has. But another thread's lookup can have moved it."""
        values, self._values = self._values, []
        self._assign(self._handles + values)


Kinds = tuple[tuple[tf.DType, bool], ...]
"""Each variable's dtype, and whether it is a scalar."""


def _unshare(kinds: Kinds) -> FunctionDef:
    """Looking up no rows makes a variable the only owner of its memory, and makes every read a copy until that is
    turned off again. A scalar has no rows, but subtracting zero does the same."""
    function = _over_variables(kinds)
    _constant(function, "no_rows", np.zeros(0, np.int32))
    for dtype in dict.fromkeys(dtype for dtype, is_scalar in kinds if is_scalar):
        _constant(function, f"zero_{dtype.name}", np.zeros((), dtype.name))
    for k, (dtype, is_scalar) in enumerate(kinds):
        variable = f"variable{k}"
        _node(function, f"reset{k}", "DisableCopyOnRead", [variable])
        if is_scalar:
            inputs = [variable, f"zero_{dtype.name}:output:0", f"^reset{k}"]
            _node(function, f"own{k}", "AssignSubVariableOp", inputs, dtype=dtype)
        else:
            inputs = [variable, "no_rows:output:0", f"^reset{k}"]
            _node(function, f"own{k}", "ResourceGather", inputs, dtype=dtype, Tindices=tf.int32)
        _node(function, f"direct{k}", "DisableCopyOnRead", [variable, f"^own{k}"])
        _node(function, f"read{k}", "ReadVariableOp", [variable, f"^direct{k}"], dtype=dtype)
        function.signature.output_arg.add(name=f"value{k}", type=dtype.as_datatype_enum)
        function.ret[f"value{k}"] = f"read{k}:value:0"
    return function


def _assign(kinds: Kinds) -> FunctionDef:
    function = _over_variables(kinds)
    for k, (dtype, _) in enumerate(kinds):
        function.signature.input_arg.add(name=f"value{k}", type=dtype.as_datatype_enum)
        _node(function, f"assign{k}", "AssignVariableOp", [f"variable{k}", f"value{k}"], dtype=dtype)
        function.signature.control_output.append(f"assign{k}")
        function.control_ret[f"assign{k}"] = f"assign{k}"
    return function


def _over_variables(kinds: Kinds) -> FunctionDef:
    """Functions are written out as protocol buffers, because tracing one takes a millisecond for each variable."""
    function = FunctionDef()
    function.signature.is_stateful = True
    for k in range(len(kinds)):
        function.signature.input_arg.add(name=f"variable{k}", type=tf.resource.as_datatype_enum)
    return function


def _node(function: FunctionDef, name: str, op: str, inputs: list[str], /, **types: tf.DType) -> Any:
    node = function.node_def.add(name=name, op=op, input=inputs)
    for attribute, dtype in types.items():
        node.attr[attribute].type = dtype.as_datatype_enum
    return node


def _constant(function: FunctionDef, name: str, value: Tensor) -> None:
    node = _node(function, name, "Const", [], dtype=tf.as_dtype(value.dtype))
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))


def _callable(function: FunctionDef, device: str) -> Callable[[list[Tensor]], Any]:
    """Named by its content, so that optimizers over similar variables share it."""
    name = "unifiedopt_" + hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:32]
    runtime, outputs = context.context(), len(function.signature.output_arg)
    if not runtime.has_function(name):
        function.signature.name = name
        runtime.add_function_def(function)
    return lambda inputs: pywrap_tfe.TFE_Py_Execute(runtime._handle, device, name, inputs, _IN_ORDER, outputs)


@functools.cache
def _is_local(device: str) -> bool:
    """Where there is an accelerator, gradients may come from it, so there the CPU is left to XLA too."""
    only_cpus = {found.device_type for found in tf.config.list_logical_devices()} == {"CPU"}
    return only_cpus and device.startswith("/job:localhost/")
