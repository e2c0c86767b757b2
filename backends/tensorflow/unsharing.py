"""Two graph functions: one gives variables memory of their own and returns it, and the other assigns it back."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context
from tensorflow.python.pywrap_tfe import TFE_Py_Execute

from unifiedopt.adapters.math import Tensor

_IN_ORDER = ("executor_type", "SINGLE_THREADED_EXECUTOR")
_DEFAULTS = ("config", "", "config_proto", "", "executor_type", "")

Kinds = tuple[tuple[tf.DType, bool], ...]
"""Each variable's dtype, and whether it is a scalar."""
Types = list[int]
Function = Callable[[list[Tensor]], Any]


def unshare_and_assign(variables: list[Tensor], inline: bool) -> tuple[Function, Function]:
    """The first takes an empty list, and the second the values. Similar lists of variables share their graphs.

    TensorFlow hands a function to another thread, and waits. `inline` calls it through an operation, which stays on
    this thread, but takes a millisecond for each variable to set up.
    """
    kinds = tuple((variable.dtype, variable.shape.rank == 0) for variable in variables)
    handles, device = [variable.handle for variable in variables], variables[0].device
    runtime, digest = context.context(), hashlib.sha256(repr(kinds).encode()).hexdigest()[:32]
    with tf.init_scope():
        blanks = [tf.constant(blank) for blank in _blanks(kinds).values()]

    def bound(define: Callable[[Kinds], FunctionDef], fixed: list[Tensor], inputs: Types, outputs: Types) -> Function:
        name = f"unifiedopt{define.__name__}_{digest}"
        if not runtime.has_function(name):
            function = define(kinds)
            function.signature.name = name
            runtime.add_function_def(function)
        inputs = [tensor.dtype.as_datatype_enum for tensor in fixed] + inputs
        call = "f", name, "Tin", inputs, "Tout", outputs, *_DEFAULTS
        op, attributes = ("StatefulPartitionedCall", call) if inline else (name, _IN_ORDER)
        return lambda values: TFE_Py_Execute(runtime._handle, device, op, fixed + values, attributes, len(outputs))

    dtypes = [dtype.as_datatype_enum for dtype, _ in kinds]
    return bound(_unshare, handles + blanks, [], dtypes), bound(_assign, handles, dtypes, [])


def _blanks(kinds: Kinds) -> dict[str, Any]:
    """These are arguments. As constants, they would let the graph optimizer drop the operations that take them."""
    zeros = {f"zero_{dtype.name}": np.zeros((), dtype.name) for dtype, is_scalar in kinds if is_scalar}
    return {"no_rows": np.zeros(0, np.int32)} | zeros


def _unshare(kinds: Kinds) -> FunctionDef:
    """Looking up no rows makes a variable the only owner of its memory, and makes every read a copy until that is
    turned off again. A scalar has no rows, but subtracting zero does the same."""
    function = _over_variables(kinds)
    for name, blank in _blanks(kinds).items():
        function.signature.input_arg.add(name=name, type=tf.as_dtype(blank.dtype).as_datatype_enum)
    for k, (dtype, is_scalar) in enumerate(kinds):
        variable = f"variable{k}"
        _node(function, f"reset{k}", "DisableCopyOnRead", [variable])
        if is_scalar:
            inputs = [variable, f"zero_{dtype.name}", f"^reset{k}"]
            _node(function, f"own{k}", "AssignSubVariableOp", inputs, dtype=dtype)
        else:
            inputs = [variable, "no_rows", f"^reset{k}"]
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


def _node(function: FunctionDef, name: str, op: str, inputs: list[str], /, **types: tf.DType) -> None:
    node = function.node_def.add(name=name, op=op, input=inputs)
    node.attr["_grappler_do_not_remove"].b = True  # the graph optimizer would drop a lookup whose result is unused
    for attribute, dtype in types.items():
        node.attr[attribute].type = dtype.as_datatype_enum
