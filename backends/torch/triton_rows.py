"""The Triton source of an update of some rows.

How many distinct rows there are is known only on the device, so no shape depends on it: `triton_repeats` leaves the
gradient a place for each index that it came with, and gives the places that are not needed the index -1.
"""

import math
from dataclasses import replace

from unifiedopt.adapters.math import BLOCK as LANES
from unifiedopt.engines.loops.expressions import indented
from unifiedopt.engines.loops.passes import Pass, split
from unifiedopt.program.nodes import Node
from unifiedopt.program.task import Task, cached_by_task
from unifiedopt.program.tracing import trace

from .triton_source import BLOCK, OPERATIONS, Access, Source, Writer, are_aligned, power_of_two, summands, vector_length

INDICES, COUNT, WIDTH = "rows.indices", "rows.count", "rows.width"
"""Rows of the table: the address of the indices, their number, and the values in a row."""
USUAL_WIDTH = 64
TILE_WIDTH = 256
MOST_BLOCKS = 4096
"""Several times what a card runs at once."""


def tile(width: int, size: int = BLOCK) -> tuple[int, int]:
    """The rows and columns that an instance takes at a time."""
    columns = min(power_of_two(width), TILE_WIDTH, size)
    return size // columns, columns


@cached_by_task
def rows_source_of(task: Task, shape: tuple[int, ...]) -> Source | None:
    width, passes = math.prod(shape[1:]), split(task) if trace(task).operations <= OPERATIONS else None
    blocks = min(math.prod(shape) // BLOCK + 1, MOST_BLOCKS)
    if passes is None:
        return None
    return replace(_RowWriter(task, width).source(passes.passes), blocks=blocks, lengths={WIDTH: width})


class _RowWriter(Writer):
    """The instances take turns at the tiles, so that the grid does not follow the number of rows."""

    def __init__(self, task: Task, width: int) -> None:
        super().__init__(task._replace(gradient_dtype=task.dtype))  # repeats are summed in full precision
        self.tile, self.vector_length = (tile(LANES), LANES) if self.scales else (tile(width), vector_length(width))
        self.arrays += (INDICES, COUNT, WIDTH)

    def loop(self, one: Pass, nodes: list[Node], loads: dict[int, str], used: list[str]) -> list[str]:
        rows, columns = self.tile

        def access(name: str) -> Access:
            if name in self.scales:
                return "(row * across + turn % across)", "row >= 0"
            return f"({'k' if name == 'gradient' else 'row'} * width + c)", "inside"

        step = [
            f"k = turn // across * {rows} + tl.arange(0, {rows})[:, None]",
            f"c = turn % across * {columns} + tl.arange(0, {columns})[None, :]",
            "row = tl.load(indices + k, mask=k < count, other=-1)",
            "inside = (row >= 0) & (c < width)",
            *self.statements(nodes, loads, one.stores, access, None),
            *(f"total{node.index} += {summands(node, 'inside')}" for node in one.sums),
            "turn += block_count",
        ]

        def branch(is_aligned: bool) -> list[str]:
            pointers = [self.pointer(name, is_aligned) for name in used]
            return indented([*pointers, f"while turn < tl.cdiv(count, {rows}) * across:", *indented(step)])

        return [
            f"indices = {self.word(INDICES)}.to(tl.pointer_type(tl.int64))",
            f"count = tl.where(takes_part, {self.word(COUNT)}, 0)",
            f"width = tl.multiple_of({self.word(WIDTH)}, {self.vector_length})",
            f"across = tl.cdiv(width, {columns})",
            "turn = part",
            *(f"total{node.index} = tl.zeros({self.tile}, tl.float64)" for node in one.sums),
            f"if {are_aligned(used)}:",
            *branch(True),
            "else:",
            *branch(False),
            *(self.store_partial(node, f"total{node.index}") for node in one.sums),
        ]
