"""What generated kernels call besides Python's operators, and the Numba call that compiles them.

Numba has no atomics, stack arrays or address casts of its own, so these are intrinsics. This module is
imported only when a kernel is not in the cache.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from unifiedopt.adapters.math import BLOCK, EXPONENT_BITS, LARGEST_BINADE, NORM_SCALE
from unifiedopt.adapters.memory import CACHE_LINE
from unifiedopt.engines.cpu import vectors
from unifiedopt.engines.cpu.source import LANES
from unifiedopt.errors import UnsupportedError

PREFETCHED_BYTES = 512
"""Of a long row only the start is requested; the processor follows on by itself."""
_INT32, _FLOAT = ir.IntType(32), ir.FloatType()


def _primitive(result: Callable[..., Any], arity: int) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(context, builder, *values)` into a function that kernels can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def typed(*kinds: Any) -> Any:
            return result(*kinds)(*kinds), lambda context, builder, _, values: emit(context, builder, *values)

        by_arity = {
            1: lambda typing, a: typed(a),
            2: lambda typing, a, b: typed(a, b),
            3: lambda typing, a, b, c: typed(a, b, c),
        }
        return intrinsic(by_arity[arity])

    return define


def _pointers_to(kind: Any) -> Any:
    def emit(context: Any, builder: Any, address: Any, offset: Any) -> Any:
        return builder.gep(builder.inttoptr(address, context.get_value_type(types.CPointer(kind))), [offset])

    return _primitive(lambda *_: types.CPointer(kind), 2)(emit)


def _llvm(name: str, arity: int) -> Any:
    def emit(context: Any, builder: Any, *values: Any) -> Any:
        kind = values[0].type
        signature = ir.FunctionType(kind, [kind] * arity)
        return builder.call(builder.module.declare_intrinsic(f"llvm.{name}", [kind], signature), values)

    return _primitive(lambda first, *_: first, arity)(emit)


def _libm(name: str) -> Any:
    def emit(context: Any, builder: Any, x: Any) -> Any:
        signature, symbol = ir.FunctionType(x.type, [x.type]), name + "f" * (x.type == _FLOAT)
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), [x])

    return _primitive(lambda x: x, 1)(emit)


@_primitive(lambda condition, a, b: a, 3)
def select(context: Any, builder: Any, condition: Any, a: Any, b: Any) -> Any:
    return builder.select(condition, a, b)


@_primitive(lambda pointer: types.int64, 1)
def add_atomically(context: Any, builder: Any, pointer: Any) -> Any:
    return builder.atomic_rmw("add", pointer, cgutils.intp_t(1), "acq_rel")


@_primitive(lambda pointer: types.int64, 1)
def load_atomically(context: Any, builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "acquire", 8)


@_primitive(lambda pointer: types.int64, 1)
def address_of(context: Any, builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, cgutils.intp_t)


@_primitive(lambda *_: types.int64, 2)
def call_kernel(context: Any, builder: Any, address: Any, argument: Any) -> Any:
    signature = ir.FunctionType(cgutils.intp_t, [argument.type])
    return builder.call(builder.inttoptr(address, signature.as_pointer()), [argument])


@_primitive(lambda total, *_: total, 3)
def add_product(context: Any, builder: Any, total: Any, a: Any, b: Any) -> Any:
    return builder.fadd(total, builder.fmul(a, b), flags=["reassoc"])


@_primitive(lambda x: x, 1)
def give_way(context: Any, builder: Any, unused: Any) -> Any:
    """On a busy machine, a thread that spins keeps the one that it waits for from running."""
    if hasattr(os, "sched_yield"):
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT32, []), "sched_yield"), [])
    return unused


@_primitive(types.CPointer, 1)
def zeroed_lanes(context: Any, builder: Any, zero: Any) -> Any:
    lanes = cgutils.alloca_once(builder, zero.type, size=LANES)
    with cgutils.for_range(builder, cgutils.intp_t(LANES)) as loop:
        builder.store(zero, builder.gep(lanes, [loop.index]))
    return lanes


@_primitive(lambda lanes, count: lanes.dtype, 2)
def drain(context: Any, builder: Any, lanes: Any, count: Any) -> Any:
    """Add up the lanes and clear them. Reordering is safe here: it is fixed when the kernel is compiled."""
    zero = lanes.type.pointee(0)
    total = cgutils.alloca_once_value(builder, zero)
    with cgutils.for_range(builder, count) as loop:
        lane = builder.gep(lanes, [loop.index])
        builder.store(builder.fadd(builder.load(total), builder.load(lane), flags=["reassoc"]), total)
        builder.store(zero, lane)
    return builder.load(total)


@_primitive(lambda total, x: total, 2)
def add_large_square(context: Any, builder: Any, total: Any, x: Any) -> Any:
    """total + (x · NORM_SCALE)², if x is large. The square of another would be subnormal, and slow."""
    size = builder.call(builder.module.declare_intrinsic("llvm.fabs", [x.type]), [x])
    scaled = builder.fmul(
        builder.select(builder.fcmp_ordered(">", size, x.type(2.0**40)), x, x.type(0)), x.type(NORM_SCALE)
    )
    return builder.fadd(total, builder.fmul(scaled, scaled), flags=["reassoc"])


@_primitive(lambda *_: types.float64, 2)
def squares(context: Any, builder: Any, plain: Any, large: Any) -> Any:
    """A float32 sum of squares as a float64: `plain` or, if that has overflowed, the sum of `add_large_square`."""
    double = ir.DoubleType()
    has_overflowed = builder.fcmp_ordered("==", plain, plain.type(math.inf))
    restored = builder.fmul(builder.fpext(large, double), double(NORM_SCALE**-2))
    return builder.select(has_overflowed, restored, builder.fpext(plain, double))


@_primitive(lambda *_: types.float64, 3)
def add_strided(context: Any, builder: Any, first: Any, count: Any, stride: Any) -> Any:
    total = cgutils.alloca_once_value(builder, ir.DoubleType()(0))
    with cgutils.for_range(builder, count) as loop:
        term = builder.load(builder.gep(first, [builder.mul(loop.index, stride)]))
        builder.store(builder.fadd(builder.load(total), term), total)
    return builder.load(total)


@_primitive(lambda *_: types.int64, 2)
def prefetch(context: Any, builder: Any, row: Any, width: Any) -> Any:
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    request = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    size = builder.mul(width, cgutils.intp_t(context.get_abi_sizeof(row.type.pointee)))
    limit = cgutils.intp_t(PREFETCHED_BYTES)
    size = builder.select(builder.icmp_signed("<", size, limit), size, limit)
    with cgutils.for_range_slice(builder, cgutils.intp_t(0), size, cgutils.intp_t(CACHE_LINE)) as (offset, _):
        address = builder.gep(builder.bitcast(row, cgutils.voidptr_t), [offset])
        builder.call(request, [address, *map(cgutils.int32_t, (1, 3, 1))])  # for writing, keep close, data
    return width


@_primitive(lambda x, least: x, 2)
def binade(context: Any, builder: Any, x: Any, least: Any) -> Any:
    """As `Math.binade`. Positive floats are ordered as their bits are."""
    exponent = builder.and_(_bits(builder, x), _INT32(EXPONENT_BITS))
    low, high = _bits(builder, least), _bits(builder, _FLOAT(LARGEST_BINADE))
    exponent = builder.select(builder.icmp_signed(">", exponent, low), exponent, low)
    return _from_bits(builder, builder.select(builder.icmp_signed("<", exponent, high), exponent, high), x.type)


@_primitive(lambda x: x, 1)
def inverse_of_binade(context: Any, builder: Any, x: Any) -> Any:
    return _from_bits(builder, builder.sub(_INT32(254 << 23), _bits(builder, x)), x.type)


@_primitive(lambda index, zero: zero, 2)
def lane_of(context: Any, builder: Any, index: Any, zero: Any) -> Any:
    return builder.sitofp(builder.and_(builder.trunc(index, _INT32), _INT32(BLOCK - 1)), zero.type)


@_primitive(lambda values, count: values.dtype, 2)
def largest(context: Any, builder: Any, values: Any, count: Any) -> Any:
    """The largest magnitude. Compared as integers, the loop is vectorised and NaN wins."""
    real = values.type.pointee
    integer = _INT32 if real == _FLOAT else ir.IntType(64)
    top = cgutils.alloca_once_value(builder, integer(0))
    with cgutils.for_range(builder, count) as loop:
        bits = builder.bitcast(builder.load(builder.gep(values, [loop.index])), integer)
        size, before = builder.and_(bits, integer(2 ** (integer.width - 1) - 1)), builder.load(top)
        builder.store(builder.select(builder.icmp_signed(">", size, before), size, before), top)
    return builder.bitcast(builder.load(top), real)


def _bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x if x.type == _FLOAT else builder.fptrunc(x, _FLOAT), _INT32)


def _from_bits(builder: Any, bits: Any, real: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, _FLOAT), real)


def _conversions(dtype: str, kind: Any) -> dict[str, Any]:
    """A kernel holds a half-precision value as its bits, and computes only after `from_…`."""
    integer = ir.IntType(kind.bitwidth)

    def widen(context: Any, builder: Any, x: Any, zero: Any) -> Any:
        if dtype == "bfloat16":
            return _from_bits(builder, builder.shl(builder.zext(x, _INT32), _INT32(16)), zero.type)
        if dtype == "float16":
            return builder.fpext(builder.bitcast(x, ir.HalfType()), zero.type)
        return builder.sitofp((builder.sext if kind.signed else builder.zext)(x, _INT32), zero.type)

    def narrow(context: Any, builder: Any, x: Any) -> Any:
        if dtype == "float16":
            return builder.bitcast(builder.fptrunc(x, ir.HalfType()), integer)
        if dtype != "bfloat16":
            return builder.trunc(builder.fptosi(x, _INT32), integer)
        bits = _bits(builder, x)
        is_odd = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(1))
        nearest = builder.lshr(builder.add(builder.add(bits, _INT32(0x7FFF)), is_odd), _INT32(16))
        return builder.trunc(builder.select(builder.fcmp_unordered("uno", x, x), _INT32(0x7FC0), nearest), integer)

    return {
        f"{dtype}s": _pointers_to(kind),
        f"from_{dtype}": _primitive(lambda x, zero: zero, 2)(widen),
        f"to_{dtype}": _primitive(lambda x: kind, 1)(narrow),
    }


@_primitive(lambda x: types.uint16, 1)
def upper_half(context: Any, builder: Any, x: Any) -> Any:
    """`to_bfloat16` for a value that is one already."""
    return builder.trunc(builder.lshr(_bits(builder, x), _INT32(16)), ir.IntType(16))


_NARROW = {
    "bfloat16": types.uint16,
    "float16": types.uint16,
    "int16": types.int16,
    "int8": types.int8,
    "uint8": types.uint8,
}
_SHARED = {
    **{name: function for dtype, kind in _NARROW.items() for name, function in _conversions(dtype, kind).items()},
    "binade": binade,
    "inverse_of_binade": inverse_of_binade,
    "lane_of": lane_of,
    "largest": largest,
    "upper_half": upper_half,
    "add_large_square": add_large_square,
    "squares": squares,
    "words": _pointers_to(types.int64),
    "doubles": _pointers_to(types.float64),
    "power": _llvm("pow", 2),
    **{name: _llvm(name, 1) for name in ("sqrt", "fabs", "floor", "exp", "log")},
    **{name: _libm(name) for name in ("expm1", "tanh")},
    "give_way": give_way,
    "select": select,
    "add_atomically": add_atomically,
    "load_atomically": load_atomically,
    "zeroed_lanes": zeroed_lanes,
    "drain": drain,
    "add_strided": add_strided,
    "prefetch": prefetch,
    "address_of": address_of,
    "call_kernel": call_kernel,
    "add_product": add_product,
    "double": types.float64,
    "copy_eight": _primitive(lambda *_: types.int64, 2)(vectors.copy_eight),
    "transpose_eight": _primitive(lambda *_: types.int64, 2)(vectors.transpose_eight),
}


def compile_kernel(text: str, dtype: str, machine: Any, tile_shape: tuple[int, int]) -> tuple[str, bytes]:
    """The name of a kernel's C entry point, and object code that needs nothing of Numba's to run."""
    if numba.config.DISABLE_JIT:
        raise UnsupportedError("NUMBA_DISABLE_JIT is set")
    real = getattr(types, dtype)
    scope = _SHARED | {"real": real, "reals": _pointers_to(real), "__name__": "unifiedopt"}
    scope["tile"] = _primitive(lambda *_: types.int64, 3)(functools.partial(vectors.tile, *tile_shape))
    exec(text, scope)
    for name, helper in scope.items():  # the other functions of the text take integers, and return one
        if inspect.isfunction(helper) and name != "kernel":
            scope[name] = numba.njit(types.int64(*[types.int64] * helper.__code__.co_argcount), error_model="numpy")(
                helper
            )
    compiled = numba.cfunc(types.int64(types.CPointer(types.int64)), error_model="numpy")(scope["kernel"])
    module = binding.parse_assembly(compiled.inspect_llvm())
    # The entry point reports exceptions through Numba's runtime. Once LLVM may assume that the kernel has
    # no other caller, it sees that none is ever raised, and drops that code.
    for function in module.functions:
        if not function.is_declaration and function.name != compiled.native_name:
            function.linkage = "internal"
    passes = binding.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    if "@numba_" in str(module.get_function(compiled.native_name)):
        raise UnsupportedError(f"with these settings, the kernels of Numba {numba.__version__} need its runtime")
    return compiled.native_name, machine.emit_object(module)
