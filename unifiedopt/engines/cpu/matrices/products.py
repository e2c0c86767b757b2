"""Matrix products and QR.

A BLAS would bring threads that spin against the framework's, a call from Python for each product, and results that
depend on the number of threads. Here each value of a product is summed in one order, however the work is divided.
"""

import math
from collections.abc import Callable, Iterator

from unifiedopt.engines.cpu.kernels import tile_shape
from unifiedopt.engines.cpu.matrices.calls import PRIVATE, Argument, Buffer, Call, View, dense, unpacked
from unifiedopt.engines.cpu.matrices.loops import Loop, copying
from unifiedopt.engines.loops.expressions import indented

DEPTH = 256
"""Terms that are summed in one go. A tile's columns of the right factor then stay in the first cache."""
SIDE = 384
"""The most rows and columns of a part. Its rows of the left factor stay in the second cache."""
PITCH = DEPTH + 16
"""Between those rows. A power of two would put them all into the same sets of the cache."""
PRIVATE_VALUES = SIDE * PITCH + 64 * DEPTH
PANEL = 32
"""Reflections of a QR that are applied together, by products."""

COPY = """
def copy(to, to_row, source, row, column, rows, columns):
    whole_rows = whole_columns = 0
    if (row == 1) & (column != 1):
        whole_rows, whole_columns = rows & -8, columns & -8
        for j in range(0, whole_columns, 8):
            for i in range(0, whole_rows, 8):
                transpose_eight((reals(to, i * to_row + j), to_row), (reals(source, i + j * column), column))
    for i in range(whole_rows if whole_columns == columns else 0, rows):
        new, old = reals(to, i * to_row), reals(source, i * row)
        if column == 1:
            for j in range(0, columns & -8, 8):
                copy_eight(reals(to, i * to_row + j), reals(source, i * row + j))
        for j in range(columns & -8 if column == 1 else whole_columns if i < whole_rows else 0, columns):
            new[j] = old[j * column]
    return 0
"""
PRODUCT = """
matrix, block = part // (down * across), part % (down * across)
top, left = block // across * height, block % across * width
if (symmetric != 0) & (left > top):
    return 0
rows, columns = min(height, m - top), min(width, n - left)
a += SIZE * (matrix * a_next + top * a_row)
b += SIZE * (matrix * b_next + left * b_column)
c += SIZE * (matrix * c_next + top * c_row + left * c_column)
corner = out + SIZE * matrix * out_next
out = corner + SIZE * (top * out_row + left)
on_diagonal = (symmetric != 0) & (left == top)
edge = private + SIZE * DEPTH * COLUMNS
packed = edge + SIZE * ROWS * COLUMNS
scale, kept = reals(alpha, 0)[0], reals(beta, 0)[0]
for start in range(0, k, DEPTH):
    depth = min(DEPTH, k - start)
    factor, row, column = a + SIZE * start * a_column, a_row, a_column
    if packs:
        copy(packed, PITCH, factor, row, column, rows, depth)
        factor, row, column = packed, PITCH, 1
    for j in range(0, columns, COLUMNS):
        wide = min(COLUMNS, columns - j)
        for i in range(depth * COLUMNS if wide < COLUMNS else 0):
            reals(private, 0)[i] = 0
        copy(private, COLUMNS, b + SIZE * (start * b_row + j * b_column), b_row, b_column, depth, wide)
        for i in range(j if on_diagonal else 0, rows, ROWS):
            high, target = min(ROWS, rows - i), out + SIZE * (i * out_row + j)
            new, new_row, old, old_row = target, out_row, c + SIZE * (i * c_row + j * c_column), c_row
            is_edge = (high < ROWS) | (wide < COLUMNS) | (c_column != 1)
            if n > SIDE:  # then these come from beyond the second cache
                for r in range(high):
                    prefetch(reals(old, r * old_row), COLUMNS)
                    prefetch(reals(new, r * new_row), COLUMNS)
                if b_column == 1:
                    for r in range(i, min(i + ROWS, depth)):
                        prefetch(reals(b, (start + r) * b_row + j + COLUMNS), COLUMNS)
            if is_edge:
                if kept != 0:
                    copy(edge, COLUMNS, old, c_row, c_column, high, wide)
                new, new_row, old, old_row = edge, COLUMNS, edge, COLUMNS
            tile(
                (reals(factor, i * row), row, column, high),
                (reals(private, 0), depth),
                (reals(new, 0), new_row, scale, reals(old, 0), old_row, kept),
            )
            if is_edge:
                copy(target, out_row, edge, COLUMNS, 1, high, wide)
    c, c_row, c_column, kept = out, out_row, 1, real(1)
if on_diagonal:
    for j in range(0, rows, 8):
        copy(out + SIZE * j, out_row, out + SIZE * j * out_row, 1, out_row, j, min(8, rows - j))
        for below in range(j, min(j + 8, rows)):
            for i in range(j, below):
                reals(out, i * out_row)[below] = reals(out, below * out_row)[i]
elif symmetric:
    copy(corner + SIZE * (left * out_row + top), out_row, out, 1, out_row, columns, rows)
"""
"""out = αab + βc for one block of one matrix. A symmetric result is computed below its diagonal, and mirrored."""

REFLECT = """
for j in range(rows):
    v, y, q = reals(vs, j * pitch), reals(ys, j * pitch), reals(qs, j * pitch)
    first, rest = double(v[j]), 0.0
    for i in range(j + 1, length):
        rest = add_product(rest, double(v[i]), double(v[i]))
    diagonal, tau, scale = first, real(0), 0.0
    if rest != 0:
        diagonal = sqrt(first * first + rest) * (1.0 if first < 0 else -1.0)
        tau, scale = real((diagonal - first) / diagonal), 1 / (first - diagonal)
    for i in range(length):
        v[i] = real(v[i] * scale) if i > j else real(i == j)
        y[i] = tau * v[i]
    for i in range(-done, length):
        q[i] = 0
    q[j] = -1 if diagonal < 0 else 1
    for other in range(rows):
        if other != j:
            w, overlap = reals(vs, other * pitch), real(0)
            for i in range(length):
                overlap = add_product(overlap, w[i], v[i])
            changed, along = (w, v) if other > j else (y, reals(ys, other * pitch))
            overlap *= tau
            for i in range(length):
                changed[i] -= overlap * along[i]
"""
"""Householder's reflections of a panel of columns, which are held as the rows `vs`. Together they are I − YᵀV.
The rows `qs` start as those of the identity, with the signs that leave R's diagonal non-negative."""


def _call(body: str, arguments: dict[str, Argument], parts: int, work: int, head: str = "") -> Call:
    lines = [*unpacked(list(arguments)), *body.strip().splitlines(), "return 0"]
    return Call("\n".join([head, "def kernel(frame):", *indented(lines), ""]), list(arguments.values()), parts, work)


class Products:
    def __init__(self, dtype: str, size: int, constant: Callable[[float], View], threads: int) -> None:
        self._dtype, self._constant, self._threads = dtype, constant, threads
        rows, self._columns = tile_shape(dtype)
        self._head = (
            f"SIZE, ROWS, COLUMNS, DEPTH, PITCH, SIDE = {size, rows, self._columns, DEPTH, PITCH, SIDE}\n{COPY}"
        )
        self._private = View(Buffer(dtype, name=PRIVATE))

    def multiply(
        self, out: View, a: View, b: View, c: View | None, alpha: float = 1, beta: float = 1, symmetric: bool = False
    ) -> Iterator[Call]:
        """out = αab + βc. The values of a row of `out` lie side by side, and `c` may be `out`."""
        (m, n), k, stack = out.shape[-2:], a.shape[-1], out.shape[:-2] or (1,)
        for side in SIDE, SIDE // 2, SIDE // 4:  # a smaller part is a little slower, but every thread should get one
            height, width = (self._columns * math.ceil(one / math.ceil(one / side) / self._columns) for one in (m, n))
            down, across = math.ceil(m / height), math.ceil(n / width)
            if self._threads == 1 or stack[-1] * down * across >= self._threads * (1 + symmetric):
                break
        fixed: dict[str, Argument] = {"m": m, "n": n, "k": k, "height": height, "width": width, "down": down}
        fixed |= {"across": across, "symmetric": int(symmetric), "private": self._private}
        fixed |= {"alpha": self._constant(alpha), "beta": self._constant(0 if c is None else beta)}
        fixed["packs"] = int(n > 2 * self._columns and a.strides[-1] != 1 or n > SIDE)
        shapes = {"out": (out, m, n), "a": (a, m, k), "b": (b, k, n), "c": (out if c is None else c, m, n)}
        for views in zip(*(view.broadcast((*stack, *sides)).each(3) for view, *sides in shapes.values())):
            arguments = dict(fixed)
            for name, view in zip(shapes, views):
                arguments |= dict(zip((name, f"{name}_next", f"{name}_row", f"{name}_column"), (view, *view.strides)))
            work = stack[-1] * m * max(n, self._columns) * k // (1 + symmetric)
            yield _call(PRODUCT, arguments, stack[-1] * down * across, work, self._head)

    def factor(self, out: View, x: View) -> Iterator[Call | Loop]:
        """Q of one matrix, as `Math.qr` has it. All the work is on transposes, whose rows are the columns."""
        length, count = out.shape
        vs, ys, qs = (dense((count, length), self._dtype) for _ in range(3))
        overlaps, starts = dense((count, PANEL), self._dtype), range(0, count, PANEL)

        def panel(view: View, start: int) -> View:
            return view.part(slice(start, start + PANEL), slice(start, None))

        def reflected(rows: View, first: View, second: View) -> Iterator[Call]:
            if rows.shape[0]:
                own = overlaps.part(slice(rows.shape[0]), slice(first.shape[0]))
                yield from self.multiply(own, rows, first.T, None)
                yield from self.multiply(rows, own, second, rows, alpha=-1)

        yield copying(vs, x.part(slice(None), slice(count)).T)
        for start in starts:
            v, y, q = (panel(view, start) for view in (vs, ys, qs))
            sizes = {"rows": v.shape[0], "length": v.shape[1], "pitch": length, "done": start}
            yield _call(REFLECT, {"vs": v, "ys": y, "qs": q, **sizes}, 1, 8 * PANEL * math.prod(v.shape))
            yield from reflected(vs.part(slice(start + PANEL, None), slice(start, None)), y, v)
        for start in reversed(starts):
            yield from reflected(qs.part(slice(start, None), slice(start, None)), panel(vs, start), panel(ys, start))
        yield copying(out, qs.T)
