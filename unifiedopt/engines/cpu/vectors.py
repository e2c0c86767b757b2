"""The primitives of products, which work on whole vector registers. LLVM would not find these forms in loops."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

_INDEX = ir.IntType(32)
_ALIGNMENT = 4


def _load(builder: Any, pointer: Any, offset: Any, count: int) -> Any:
    return builder.load(_as_vector(builder, pointer, offset, count), align=_ALIGNMENT)


def _store(builder: Any, vector: Any, pointer: Any, offset: Any) -> None:
    builder.store(vector, _as_vector(builder, pointer, offset, vector.type.count), align=_ALIGNMENT)


def _as_vector(builder: Any, pointer: Any, offset: Any, count: int) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(pointer.type.pointee, count).as_pointer())


def _shuffled(builder: Any, a: Any, b: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_INDEX, len(places))(list(map(_INDEX, places))))


def _times(builder: Any, stride: Any, count: int) -> Any:
    return builder.mul(stride, cgutils.intp_t(count))


def copy_eight(context: Any, builder: Any, to: Any, source: Any) -> Any:
    _store(builder, _load(builder, source, cgutils.intp_t(0), 8), to, cgutils.intp_t(0))
    return cgutils.intp_t(0)


def transpose_eight(context: Any, builder: Any, to: Any, source: Any) -> Any:
    """A square of 8 × 8 values. Each argument is a pointer and the stride of its rows."""
    (new, new_row), (old, old_row) = (cgutils.unpack_tuple(builder, one) for one in (to, source))
    rows = [_load(builder, old, _times(builder, old_row, k), 8) for k in range(8)]
    halves = [[start + k // 2 + 8 * (k % 2) for k in range(8)] for start in (0, 4)]
    for _ in range(3):  # three perfect shuffles swap the bits of the row's number with those of the column's
        rows = [_shuffled(builder, rows[k], rows[k + 4], half) for k in range(4) for half in halves]
    for k, row in enumerate(rows):
        _store(builder, row, new, _times(builder, new_row, k))
    return cgutils.intp_t(0)


def tile(rows: int, columns: int, context: Any, builder: Any, left: Any, right: Any, result: Any) -> Any:
    """new = αab + β·old, for as many values as the registers hold. With β = 0, `old` is not read.

    The arguments are (a, its two strides, the rows that it has), (b, its rows, which lie side by side), and
    (new, the stride of its rows, α, old, that of its rows, β).
    """
    a, a_row, a_column, height = cgutils.unpack_tuple(builder, left)
    b, depth = cgutils.unpack_tuple(builder, right)
    new, new_row, alpha, old, old_row, beta = cgutils.unpack_tuple(builder, result)
    kind = ir.VectorType(alpha.type, columns)
    name = f"llvm.fmuladd.v{columns}{alpha.type.intrinsic_name}"
    multiply_add = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name)

    def repeated(x: Any) -> Any:
        vector = builder.insert_element(kind(ir.Undefined), x, _INDEX(0))
        return _shuffled(builder, vector, vector, [0] * columns)

    # A row that `a` lacks is computed from its first, and never used.
    offsets = [
        builder.select(builder.icmp_signed(">", height, height.type(k)), _times(builder, a_row, k), height.type(0))
        for k in range(rows)
    ]
    sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        factors = _load(builder, b, _times(builder, loop.index, columns), columns)
        column = builder.gep(a, [builder.mul(loop.index, a_column)])
        for offset, total in zip(offsets, sums):
            factor = repeated(builder.load(builder.gep(column, [offset])))
            builder.store(builder.call(multiply_add, [factor, factors, builder.load(total)]), total)
    scaled = [builder.fmul(builder.load(total), repeated(alpha)) for total in sums]
    with builder.if_else(builder.fcmp_unordered("!=", beta, beta.type(0))) as arms:
        for adds, arm in zip((True, False), arms):
            with arm:
                for k, row in enumerate(scaled):
                    if adds:
                        before = _load(builder, old, _times(builder, old_row, k), columns)
                        row = builder.call(multiply_add, [repeated(beta), before, row])
                    _store(builder, row, new, _times(builder, new_row, k))
    return cgutils.intp_t(0)
