"""Many weights' arrays as one tensor, for the operations that have no multi-tensor form."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch

from unifiedopt.adapters.math import Tensor

BLOCK = 256
"""Values. Each array starts on a block of its own, which also aligns it for vectorised kernels."""


class Stack:
    """For weights of one shape, along a new first axis. Their axes remain, so sums and products can follow them."""

    def pack(self, tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]

    def unpack(self, packed: Tensor) -> list[Tensor]:
        return list((packed.contiguous() if len(packed) > 1 else packed).unbind())

    def spread(self, vector: Tensor, rank: int) -> Tensor:
        """One value for each weight, in a shape that broadcasts against packed arrays of this rank."""
        return vector.view(-1, *[1] * (rank - 1))


class Blocks:
    """For weights of any shapes, as the rows of a matrix. Each keeps the memory order of its weight."""

    def __init__(self, like: list[Tensor]) -> None:
        self._like = like

    def pack(self, tensors: list[Tensor]) -> Tensor:
        packed = tensors[0].new_empty(len(self._places.owners), BLOCK)
        torch._foreach_copy_(self.unpack(packed), tensors)
        return packed

    def unpack(self, packed: Tensor) -> list[Tensor]:
        return list(itertools.starmap(packed.as_strided, self._places.views))

    def spread(self, vector: Tensor, rank: int) -> Tensor:
        return vector.index_select(0, self._places.owners)[:, None]

    @functools.cached_property
    def _places(self) -> "Places":
        return _places(tuple((tensor.shape, tensor.stride()) for tensor in self._like), self._like[0].device)


class Places(NamedTuple):
    views: list[tuple[Any, Any, int]]
    """The shape, strides and offset of each array."""
    owners: Tensor
    """For each block, the position of its weight."""


@functools.lru_cache(maxsize=1024)
def _places(layouts: tuple[tuple[Any, Any], ...], device: Any) -> Places:
    counts = [-(-math.prod(shape) // BLOCK) for shape, _ in layouts]
    views = [
        (shape, torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride(), BLOCK * start)
        for (shape, strides), start in zip(layouts, itertools.accumulate(counts, initial=0))
    ]
    owners = torch.repeat_interleave(torch.tensor(counts, dtype=torch.int32, device="cpu"))
    return Places(views, owners.to(device, non_blocking=True))
