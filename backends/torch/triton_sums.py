"""The Triton source of a program that has sums along an axis.

A weight is a stack of matrices, and a kernel's instance takes one *tile* of it. A tile leaves its part of each sum in
scratch space, and the next kernel adds the parts up in a fixed order. The weights of a batch have one shape. Its
lengths are in the table beside the addresses, so shapes that get the same tile share their kernels.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from unifiedopt.engines.loops.expressions import indented
from unifiedopt.engines.loops.passes import BOTH, COLUMN, ROW, Axes, Pass, Passes, split
from unifiedopt.program.nodes import Node
from unifiedopt.program.task import Task, cached_by_task
from unifiedopt.program.tracing import trace

from .triton_source import (
    BLOCK,
    OPERATIONS,
    VECTOR_BYTES,
    Access,
    Source,
    Writer,
    are_aligned,
    is_dense,
    power_of_two,
    summands,
    vector_length,
)

TILE_WIDTH = 128
"""One warp reads a tile's row, and sums it with no help from the others."""
TILE_STEPS = 16
"""A tile is this many blocks tall. The parts of a large matrix's row and column sums are then 1/64 of its size."""
ADDED_AT_ONCE = 32
"""An instance adds up this many sums, this many parts at a time."""
MATRICES, HEIGHT, WIDTH = "shape.matrices", "shape.height", "shape.width"


class Tile(NamedTuple):
    """It is taken in `steps` blocks, one below the other. The first three are the shape of a block."""

    matrices: int
    rows: int
    columns: int
    steps: int


@cached_by_task
def tiled_source_of(task: Task) -> Source | None:
    is_known = is_dense(task) and trace(task).operations <= {*OPERATIONS, "sum"} - {"lanes"}
    passes = split(task) if is_known and task.shape and all(task.shape) else None
    if passes is None or any(passes.input_axes[name] != one.axes for one in passes.passes for name in one.stores):
        return None
    return _TileWriter(task, passes).tiled_source()


class _TileWriter(Writer):
    def __init__(self, task: Task, passes: Passes) -> None:
        super().__init__(task)
        assert task.shape
        self.passes, self.axes = passes.passes, passes.axes
        self.matrices, (self.height, self.width) = math.prod(task.shape[:-2]), task.shape[-2:]
        self.last_axis = len(task.shape) - 1
        along = [node.index for node in trace(task).nodes if node.op == "sum"]
        self.array_axes = passes.input_axes | {f"{index}_sum": self.axes[index] for index in along}
        scratch = [f"{index}_{what}" for index in along for what in ("sum", "parts")]
        self.dtypes |= dict.fromkeys(scratch, task.dtype)
        self.arrays += (*scratch, *(f"{index}.count" for index in along), MATRICES, HEIGHT, WIDTH)

    def tiled_source(self) -> Source:
        lengths = {MATRICES: self.matrices, HEIGHT: self.height, WIDTH: self.width}
        scratch: dict[tuple[str, ...], int] = {}
        blocks = max((math.prod(self.grid(one.axes)) for one in self.passes if self.norms(one)), default=1)
        source, kernels, tiles = self.source(self.passes), [], []
        for one, kernel in zip(self.passes, source.passes):
            kernels.append(kernel)
            tiles.append(1 if one.numbers else blocks if self.norms(one) else math.prod(self.grid(one.axes)))
            unfinished = {}
            for node in (node for node in one.sums if node.op == "sum"):
                size = self.matrices * math.prod(self.lengths(self.axes[node.index]))
                count = lengths[f"{node.index}.count"] = self.grid(one.axes)[2 if self.is_across(node) else 1]
                whole, parts = f"{node.index}_sum", f"{node.index}_parts"
                if count == 1:
                    scratch[whole, parts] = _padded(size)
                else:
                    scratch |= {(whole,): _padded(size), (parts,): _padded(size * count)}
                    unfinished[node] = size
            if unfinished:
                kernels.append((self.adding_up(list(unfinished)), ()))
                tiles.append(-(-max(unfinished.values()) // ADDED_AT_ONCE))
        return replace(
            source, passes=tuple(kernels), blocks=blocks, instances=tuple(tiles), lengths=lengths, scratch=scratch
        )

    def lengths(self, axes: Axes) -> tuple[int, int]:
        return self.height if ROW in axes else 1, self.width if COLUMN in axes else 1

    def tile(self, axes: Axes) -> Tile:
        """Small matrices share a tile, and flat ones get a wide one, so that few threads are idle."""
        height, width = map(power_of_two, self.lengths(axes))
        columns = min(width, max(TILE_WIDTH, BLOCK // height))
        rows = min(height, BLOCK // columns)
        return Tile(BLOCK // (rows * columns), rows, columns, min(TILE_STEPS, height // rows) if axes == BOTH else 1)

    def grid(self, axes: Axes) -> tuple[int, int, int]:
        """How many tiles there are through the stack, down a matrix and across it."""
        tile, (height, width) = self.tile(axes), self.lengths(axes)
        return -(-self.matrices // tile.matrices), -(-height // (tile.rows * tile.steps)), -(-width // tile.columns)

    def is_across(self, node: Node) -> bool:
        """Whether this sum goes from column to column."""
        return bool(node.detail == self.last_axis)

    def place(self) -> list[str]:
        return ["tiles = tl.num_programs(0) // weight_count", "weight = block // tiles", "part = block % tiles"]

    def loaded_from(self, node: Node, one: Pass) -> str | None:
        return super().loaded_from(node, one) or (f"{node.index}_sum" if node.op == "sum" else None)

    def shape(self) -> list[str]:
        return [
            f"matrices = tl.where(takes_part, {self.word(MATRICES)}, 0)",
            f"height = {self.word(HEIGHT)}",
            f"width = tl.multiple_of({self.word(WIDTH)}, {vector_length(self.width)})",
        ]

    def loop(self, one: Pass, nodes: list[Node], loads: dict[int, str], used: list[str]) -> list[str]:
        tile, parts = self.tile(one.axes), [f"{node.index}_parts" for node in one.sums if node.op == "sum"]
        lines = [
            *self.shape(),
            *(f"at_{name} = {self.word(name)}" for name in parts),
            f"down = tl.cdiv(height, {tile.rows * tile.steps})" if ROW in one.axes else "down = 1",
            f"across = tl.cdiv(width, {tile.columns})" if COLUMN in one.axes else "across = 1",
            f"m = part // (down * across) * {tile.matrices} + tl.arange(0, {tile.matrices})[:, None, None]",
            f"top = part // across % down * {tile.rows * tile.steps}",
            f"c = part % across * {tile.columns} + tl.arange(0, {tile.columns})[None, None, :]",
        ]
        # A pass that reads little needs more loads under way, and has the registers for them.
        if tile.steps > 1 and sum(self.axes[index] == BOTH for index in loads) <= 2:
            tile = tile._replace(rows=2 * tile.rows, steps=tile.steps // 2)

        def branch(is_aligned: bool) -> list[str]:
            pointers = [self.pointer(name, is_aligned) for name in used + parts]
            return indented(pointers + self.blocks(one, tile, nodes, loads))

        return [*lines, f"if {are_aligned(used + parts)}:", *branch(True), "else:", *branch(False)]

    def blocks(self, one: Pass, tile: Tile, nodes: list[Node], loads: dict[int, str]) -> list[str]:
        def access(name: str) -> Access:
            return _offset(self.array_axes[name]), _mask(self.array_axes[name])

        mask = _mask(one.axes)
        before = self.statements([n for n in nodes if ROW not in self.axes[n.index]], loads, {}, access, mask)
        step = [f"r = top + step * {tile.rows} + tl.arange(0, {tile.rows})[None, :, None]"]
        step += self.statements([n for n in nodes if ROW in self.axes[n.index]], loads, one.stores, access, mask)
        after = []
        for node in one.sums:
            total, axes = f"total{node.index}", self.axes[node.index]
            terms = summands(node, mask) if node.op != "sum" else f"tl.where({mask}, n{node.args[0].index}, zero)"
            if node.op == "sum" and self.is_across(node):
                step.append(_store_part(node, axes, "(m * across + part % across)", f"tl.sum({terms}, 2)[:, :, None]"))
                continue
            before.append(f"{total} = tl.zeros({tile[:3]}, {'tl.float64' if node.op != 'sum' else self.real})")
            step.append(f"{total} += {terms}")
            if node.op != "sum":
                after.append(self.store_partial(node, total))
            else:
                place = "(m * down + part // across % down)"
                after.append(_store_part(node, axes, place, f"tl.sum({total}, 1)[:, None, :]"))
        return [*before, f"for step in range({tile.steps}):", *indented(step), *after]

    def adding_up(self, sums: list[Node]) -> str:
        """The kernel that makes these sums from their parts."""
        lines = [*self.shape(), f"i = part * {ADDED_AT_ONCE} + tl.arange(0, {ADDED_AT_ONCE})[None, :]"]
        for node in sums:
            axes, whole, parts = self.axes[node.index], f"{node.index}_sum", f"{node.index}_parts"
            length = "height" if ROW in axes else "width" if COLUMN in axes else "1"
            step = [
                f"k = first + tl.arange(0, {ADDED_AT_ONCE})[:, None]",
                f"total += tl.load(p_{parts} + start + k * {length}, mask=inside & (k < count), other=0)",
                f"first += {ADDED_AT_ONCE}",
            ]
            lines += [
                *(
                    line
                    for name in (whole, parts)
                    for line in (f"at_{name} = {self.word(name)}", self.pointer(name, False))
                ),
                f"count = {self.word(f'{node.index}.count')}",
                f"inside = i < matrices * {length}",
                f"start = i // {length} * count * {length} + i % {length}",
                f"total = tl.zeros(({ADDED_AT_ONCE}, {ADDED_AT_ONCE}), {self.real})",
                f"first = tl.where(part * {ADDED_AT_ONCE} < matrices * {length}, 0, count)",
                "while first < count:",
                *indented(step),
                f"tl.store(p_{whole} + i, tl.sum(total, 0)[None, :], mask=inside)",
            ]
        return self.function(lines)


def _padded(size: int) -> int:
    """So that the next weight's scratch space is aligned too."""
    return size + -size % VECTOR_BYTES


def _offset(axes: Axes, matrix: str = "m") -> str:
    row = f"({matrix} * height + r)" if ROW in axes else matrix
    return f"({row} * width + c)" if COLUMN in axes else row


def _mask(axes: Axes) -> str:
    return " & ".join(["(m < matrices)", *["(r < height)"] * (ROW in axes), *["(c < width)"] * (COLUMN in axes)])


def _store_part(node: Node, axes: Axes, place: str, value: str) -> str:
    """The parts of a matrix's sum lie one after the other, each laid out as the sum is."""
    return f"tl.store(p_{node.index}_parts + {_offset(axes, place)}, {value}, mask={_mask(axes)})"
