"""Sums the repeated rows of a sparse gradient on the device, in a fixed order and with no wait.

The ids are sorted, and each one's sum goes to its first place among them. One id can have thousands of repeats, which
one thread would take too long over. So the sorted ids are cut into *pieces*. One kernel sums the repeats within each
piece, and a second adds up the pieces of each id.
"""

import functools
import math
from typing import Any

import numpy as np
import torch

from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Rows
from unifiedopt.errors import UnsupportedError

from . import streams
from .triton_launch import Launch, sent
from .triton_rows import USUAL_WIDTH, tile
from .triton_source import VECTOR_BYTES, power_of_two, vector_length

TILE_SIZE = 128
"""What one warp takes. An instance has no other, so a row with many repeats holds up few others."""
ADDED_AT_ONCE = 8
"""Repeats whose loads are under way together."""


def distinct_rows(values: Tensor, indices: Any, height: int, complaint: str) -> Rows:
    """Every other place has the index -1, and values that mean nothing. If any id is out of range, all have."""
    if isinstance(indices, np.ndarray):
        if streams.is_capturing():
            raise UnsupportedError("a CUDA graph would repeat these rows for ever; give their indices on the device")
        indices = sent(np.array(indices), values.device)
    count, width = len(indices), math.prod(values.shape[1:]) * (1 + values.is_complex())
    values = values.resolve_conj().resolve_neg().to(torch.promote_types(values.dtype, torch.float32)).contiguous()
    if values.data_ptr() % VECTOR_BYTES:
        values = values.clone()
    sums, distinct = torch.empty_like(values), values.new_empty(count, dtype=torch.int64)
    if count:
        ids = indices.to(values.device, torch.int64)
        if height < 2**31:  # half the bits sort in half the time
            ids = ids.clamp(-1, height).int()
        ids, order = ids.sort(stable=True)
        in_range, piece = values.new_empty((), dtype=torch.int32), power_of_two(math.isqrt(count))
        rows, columns = tile(width, TILE_SIZE)
        across = max(1, -(-width // columns))
        arguments = (
            order,
            ids,
            distinct,
            in_range,
            values.data_ptr(),
            sums.data_ptr(),
            count,
            height,
            piece,
            width,
            across,
        )
        # The grid is rounded up, so that a few launchers serve every count.
        grid = power_of_two(-(-count // rows)) * across
        with torch.cuda.device_of(values):
            for launch in _launches(width, grid, values.dtype.to_real(), ids.dtype, values.device):
                launch(*arguments)
        torch._assert_async(in_range, complaint)
    return Rows(sums, distinct)


@functools.cache
def try_summing(device: str, dtype: str) -> bool | None:
    with streams.outside_capture():
        values = torch.ones(3, USUAL_WIDTH, dtype=getattr(torch, dtype), device=device)
        sums, distinct = distinct_rows(values, torch.full((3,), 1, device=device), 2, "the trial failed")
        return (distinct.tolist() == [1, -1, -1] and sums[0].tolist() == [3] * USUAL_WIDTH) or None


@functools.lru_cache(maxsize=256)
def _launches(width: int, grid: int, dtype: Any, ids_dtype: Any, device: Any) -> list[Launch]:
    """A launcher is good for one device, and one type of each argument."""
    pointer = f"tl.pointer_type({str(dtype).replace('torch', 'tl')})"
    rows, columns = tile(width, TILE_SIZE)
    numbers = ", ".join(
        f"{name}: tl.int64" for name in ("given", "summed", "count", "height", "piece", "row_length", "across")
    )
    head = f"""\
def kernel(order, ids, distinct, in_range, {numbers}):
    values = tl.multiple_of(given.to(tl.int64).to({pointer}), {VECTOR_BYTES})
    sums = tl.multiple_of(summed.to(tl.int64).to({pointer}), {VECTOR_BYTES})
    width = row_length.to(tl.int64) // {vector_length(width)} * {vector_length(width)}
    instance = tl.program_id(0).to(tl.int64)
    k = instance // across * {rows} + tl.arange(0, {rows})[:, None]
    c = instance % across * {columns} + tl.arange(0, {columns})[None, :]
    own = tl.load(ids + k, mask=k < count, other=0)
    is_first = (k < count) & ((k == 0) | (tl.load(ids + k - 1, mask=(k > 0) & (k < count), other=0) != own))
    next_piece = (k | (piece - 1)) + 1
"""
    within = """\
    valid = (tl.load(ids) >= 0) & (tl.load(ids + count - 1) < height)
    tl.store(in_range, valid.to(tl.int32), mask=instance == 0)
    if instance % across == 0:
        tl.store(distinct + k, tl.where(is_first & (k < tl.where(valid, count, 0)), own, -1), mask=k < count)
    adds = is_first | ((k < count) & (k + piece == next_piece))
    inside = adds & (c < width)
    total = tl.load(values + tl.load(order + k, mask=adds, other=0) * width + c, mask=inside, other=0)
    first, stop = k + 1, tl.minimum(next_piece, count)
    adds = adds & (first < stop) & (tl.load(ids + first, mask=first < stop, other=0) == own)
"""
    between = """\
    first, stop = next_piece, count
    adds = is_first & (first < stop) & (tl.load(ids + first, mask=first < stop, other=0) == own)
    inside = adds & (c < width)
    total = tl.load(sums + k * width + c, mask=inside, other=0)
"""

    def adding(row: str, stride: str) -> str:
        """For each place that `adds`: add `row` at every `stride`-th place `j` from `first` on that has its id."""
        return f"""\
    while tl.max(adds.to(tl.int32)) > 0:
        j = first[None, :, :] + tl.arange(0, {ADDED_AT_ONCE})[:, None, None] * {stride}
        wanted = j < tl.where(adds, stop, 0)[None, :, :]
        same = wanted & (tl.load(ids + j, mask=wanted, other=0) == own[None, :, :])
        total += tl.sum(tl.load({row} * width + c[None, :, :], mask=same & (c < width)[None, :, :], other=0), 0)
        adds = tl.min(same.to(tl.int32), 0) > 0
        first += {ADDED_AT_ONCE} * {stride}
    tl.store(sums + k * width + c, total, mask=inside)
"""

    within += adding("values + tl.load(order + j, mask=wanted, other=0)", "1")
    between += adding("sums + j", "piece")
    return [Launch(head + text, grid, num_warps=1) for text in (within, between)]
