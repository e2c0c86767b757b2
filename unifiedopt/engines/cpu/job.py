"""The tables that tell a kernel what to do. `source` describes their format."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.adapters.math import BLOCK, Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.cpu import kernels, threads
from unifiedopt.engines.cpu.source import ITEM, JOB, source_of
from unifiedopt.engines.loops.passes import COLUMN, ROW
from unifiedopt.program.task import Task
from unifiedopt.program.tracing import trace

CHUNK = 1 << 16
"""Values in an item: small enough to share out evenly, and for a second pass to find them in the cache."""
MAX_CHUNKS = 2048
"""Every item of a later pass adds up all of its weight's partial sums, so their number is limited."""
VALUES_PER_THREAD = 1 << 18
"""Less work than this does not pay for waking a thread."""
VALUES_PER_TEAM_THREAD = 1 << 15
"""A framework's own threads spin between jobs, so they start sooner."""

_WORD = {name: place for place, name in enumerate(JOB)}


class Tables:
    """The words of a job, with the addresses of its weights' arrays and the step's numbers."""

    def __init__(self, task: Task, arrays: list[str], count: int, names: Sequence[str], each: bool) -> None:
        self.program, self.arrays, self._names = trace(task), arrays, names
        self._held: dict[str, Array] = {}
        words, width = np.zeros(len(names), np.int64), 2 + len(self.program.scalar_nodes)
        self._words, self._address = words.data, words.ctypes.data
        self._words[names.index("weight_count")], self._words[names.index("scalar_stride")] = count, width * each
        self._table = self._point("table", np.zeros((len(arrays), count), np.int64)).data
        self._scalars = self._point("scalars", np.zeros((count if each else 1, width))).data
        self._each, self._row_bytes = each, 8 * width
        self._pack_addresses = struct.Struct(f"{count}q").pack_into
        self._pack_scalars = struct.Struct(f"{width}d").pack_into
        self._offsets = {name: 8 * count * row for row, name in enumerate(arrays)}

    def set_addresses(self, array: str, addresses: Sequence[int]) -> None:
        self._pack_addresses(self._table, self._offsets[array], *addresses)

    def _fill_scalars(self, rows: Sequence[Sequence[float] | None], norm: Tensor) -> None:
        if self._each:
            self._held["scalars"].fill(0)
        offset = 0
        for scalars in rows:
            if scalars is not None:
                self._pack_scalars(self._scalars, offset, 1.0, 0.0 if norm is None else norm, *scalars)
            offset += self._row_bytes

    def _point(self, word: str, array: Array) -> Array:
        self._held[word] = array
        self._words[self._names.index(word)] = array.ctypes.data
        return array


class Job(Tables):
    """One kernel, set up for the weights of one batch."""

    def __init__(self, task: Task, shapes: Sequence[tuple[int, ...]], memory: Memory, each: bool) -> None:
        source = source_of(task)
        assert source is not None
        super().__init__(task, source.arrays, len(shapes), JOB, each)
        self._source, self._kernel, self._memory = source, kernels.load(source.text, task.dtype), memory
        self._values_per_thread = VALUES_PER_TEAM_THREAD if memory.team() else VALUES_PER_THREAD
        self._finished = self._point("finished", np.zeros(len(shapes), np.int64))

        shape = shapes[0]
        if source.scratch:
            self._words[_WORD["height"]], self._words[_WORD["width"]] = shape[-2:]
            matrices, lengths = math.prod(shape[:-2]), {ROW: shape[-2], COLUMN: shape[-1]}
            for name, axes in source.scratch.items():
                size = matrices * math.prod(lengths[axis] for axis in axes)
                space = self._held[name] = np.zeros((len(shapes), size), task.dtype)
                self.set_addresses(name, [row.ctypes.data for row in space])
            self._divide([matrices] * len(shapes), shape[-2] * shape[-1])
        elif task.form == "rows":
            self._words[_WORD["width"]] = math.prod(shape[1:])
            self._rows = -1
        else:
            self._divide([math.prod(shape) for shape in shapes], 1)

    def set_rows(self, indices: Array) -> None:
        self._point("indices", np.ascontiguousarray(indices, np.int64))
        if len(indices) != self._rows:
            self._rows = len(indices)
            self._divide([self._rows], self._words[_WORD["width"]])

    def set_scalars(self, rows: Sequence[Sequence[float] | None], norm: Tensor, shares_memory: bool) -> None:
        self._fill_scalars(rows, norm)
        if self._each:
            self._partials.fill(0)
        # Weights that share memory are updated one after the other, as the other engines do it.
        wanted = 1 if shares_memory else self.size // self._values_per_thread
        self._threads = min(wanted, self._memory.threads()) if wanted > 1 else 1

    def run(self) -> None:
        self._words[0] = 0
        if self._source.passes > 1:
            self._finished.fill(0)
        if self._threads > 1:
            threads.run(self._kernel, self._address, self._threads, self._memory.team())
        else:
            self._kernel.call(self._address)

    def norm(self) -> float:
        """The program's last norm, over all weights."""
        return math.sqrt(np.add.reduce(self._partials[:, -1]))

    def totals(self) -> Array:
        """The outputs of a program that only sums, over all weights."""
        places = [self._source.totals.index(node.index) for node in self.program.outputs.values()]
        return np.add.reduce(self._partials)[places]  # type: ignore[no-any-return]

    def _divide(self, lengths: Sequence[int], values_per_unit: int) -> None:
        """Cut each weight's elements, rows or matrices into chunks, and list the items."""
        last_pass, items, first_chunk = self._source.passes - 1, [], 0
        grain = BLOCK if "lanes" in self.program.operations and values_per_unit == 1 else 1
        for weight, length in enumerate(lengths):
            chunks = max(1, min(length * values_per_unit // CHUNK, length, MAX_CHUNKS))
            bounds = [length * k // chunks // grain * grain for k in range(chunks)] + [length]
            spans = [(0, last_pass)] if chunks == 1 else [(number, number) for number in range(last_pass + 1)]
            items += [
                (weight, first, last, bounds[k], bounds[k + 1], first_chunk, first_chunk + k, chunks)
                for first, last in spans
                for k in range(chunks)
            ]
            first_chunk += chunks
        self.size = sum(lengths) * values_per_unit
        self._point("items", np.array(items, np.int64).reshape(-1, len(ITEM)))
        self._words[_WORD["item_count"]] = len(items)
        self._partials = self._point("partials", np.zeros((first_chunk, max(len(self._source.totals), 1))))
