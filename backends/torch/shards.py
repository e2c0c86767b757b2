"""DTensors: a worker's part of one, the whole of one, and slots that are sharded as their weight is."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from unifiedopt.adapters.math import Tensor

from . import fsdp
from .math import TorchMath
from .memory import PLAIN_TYPES

PLACED = ", placed as "
"""What follows the device of a DTensor, so that weights which are placed differently count as apart."""


def _dtensors() -> Any:
    """The module takes a second to import, and without it there is no DTensor."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: Any) -> bool:
    """True for any DTensor, even one that is only replicated."""
    return type(tensor) not in PLAIN_TYPES and isinstance(tensor, getattr(_dtensors(), "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    """This worker's part, itself: `to_local` would make a new view in each call."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def spec(tensor: Tensor) -> Any:
    """The global shape, the mesh and the placements. None for a plain tensor."""
    return getattr(tensor, "_spec", None)


def placement(tensor: Tensor) -> str:
    return f"{PLACED}{tensor.placements} over the ranks {tensor.device_mesh.mesh.tolist()}"


def whole(tensor: Tensor) -> Tensor:
    """A plain tensor with all the values. This is collective."""
    if not is_sharded(tensor):
        return tensor
    if tensor.dtype is torch.int16:  # which no collective knows
        return whole(tensor.int()).short()
    gathered = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return (gathered.wait() if hasattr(gathered, "wait") else gathered).to(tensor.device)


def write(cell: Tensor, value: Tensor) -> None:
    """Of a plain `value`, each worker keeps its own part."""
    local(cell).detach().copy_(local(_part_of(value, cell)))
    torch.autograd.graph.increment_version(cell)
    if isinstance(cell, torch.nn.Parameter):
        fsdp.drop_gathered([cell])


def placed(tensor: Tensor, placements: Sequence[Any]) -> Tensor:
    if tensor.placements == tuple(placements):
        return tensor
    return tensor.detach().redistribute(placements=placements)


def nesting(tensor: Tensor) -> dict[Any, int | None]:
    """The groups of its mesh, in the order in which they split it, each with its axis or with None for replicas.

    It is empty for a plain tensor, and for parts that are not cut out in such an order.
    """
    if not is_sharded(tensor):
        return {}
    mesh, placements = tensor.device_mesh, tensor.placements
    axes = [None if how.is_replicate() else how.dim % tensor.ndim for how in placements]
    order = [direction for direction in range(mesh.ndim) if mesh.size(direction) > 1]
    for direction in order[::-1]:
        if (factor := getattr(placements[direction], "split_factor", 1)) > 1:  # fully_shard after tensor parallelism
            if factor != math.prod(mesh.size(d) for d in order if d > direction and axes[d] == axes[direction]):
                return {}
            order.append(order.pop(order.index(direction)))
    return {mesh.get_group(direction): axes[direction] for direction in order}


class Split:
    """How weights that are placed like this one are spread over the workers."""

    def __init__(self, weight: Tensor) -> None:
        mesh = weight.device_mesh
        self._device = mesh.device_type  # not the weight's, if that is offloaded
        self.axes = [
            (mesh.get_group(direction), how.dim % weight.ndim)
            for direction, how in enumerate(weight.placements)
            if not how.is_replicate() and mesh.size(direction) > 1
        ]
        """The process group and the tensor's axis, for each direction of the mesh in which it is split."""

    def total(self, sums: Tensor, axis: int | None = None) -> Tensor:
        """Sums over this worker's parts, along one axis or all, as sums over the whole weights."""
        groups = [group for group, split in self.axes if axis in (None, split)]
        total = sums.to(self._device) if groups else sums
        for group in groups:
            torch.distributed.all_reduce(total, group=group)
        return total.to(sums.device)


class MathOnShards(TorchMath):
    """For what is computed on DTensors themselves, as the weights to evaluate with are."""

    def spread(self, of_blocks: Tensor, like: Tensor) -> Tensor:
        """A block may span workers."""
        values = super().spread(whole(of_blocks), whole(like))
        return _part_of(values, like) if is_sharded(like) else values


def empty_slot(weight: Tensor, dtype: Any, shape: tuple[int, ...]) -> Tensor:
    """A slot that is summed along a split axis is replicated in that direction. A square factor is split."""
    if weight.shape == shape:
        return torch.empty_like(weight, dtype=dtype)
    replicate = _dtensors().Replicate()
    is_factor = len(shape) == 2 and shape[0] == shape[1] > 1

    def is_split(axis: int) -> bool:
        return 0 <= axis < 2 if is_factor else len(shape) == weight.ndim and shape[axis] == weight.shape[axis]

    kept = [how if not how.is_replicate() and is_split(how.dim) else replicate for how in weight.placements]
    full = torch.empty(shape, dtype=dtype, device=weight.device)
    return placed(_distributed(full, weight, [replicate] * len(kept)), kept).to(weight.device)


def _part_of(value: Tensor, like: Tensor) -> Tensor:
    if not is_sharded(value):
        value = _distributed(value, like, [_dtensors().Replicate()] * like.device_mesh.ndim)
    return placed(value, like.placements)


def _distributed(tensor: Tensor, like: Tensor, placements: Sequence[Any]) -> Tensor:
    return _dtensors().DTensor.from_local(tensor.detach(), like.device_mesh, placements, run_check=False)
