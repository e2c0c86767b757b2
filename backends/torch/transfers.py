"""Moving the parts of many arrays to each one's owner, and back, in a few messages.

On a mesh this goes one direction after the other, so it needs no process group beyond those that the mesh has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from unifiedopt.adapters.math import Tensor

Pieces = list[list[Tensor]]
"""Some tensors for each rank of a group."""


@dataclass(eq=False)
class Parcel:
    """One array of a weight. The tuples follow the route's groups."""

    shape: tuple[int, ...]
    axes: tuple[int | None, ...]
    """The axis that each group splits. None where its workers hold the same values."""
    owner: tuple[int, ...]
    """The owner's rank in each group."""
    part: Tensor
    whole: Tensor | None
    """None on all workers but the owner."""


@dataclass(frozen=True)
class Route:
    """The first group splits the whole array, the second each of those parts, and so on. All workers call together."""

    groups: tuple[Any, ...]
    device: Any
    """Where the groups take their messages. Weights may be offloaded from there."""

    @property
    def here(self) -> tuple[int, ...]:
        return tuple(group.rank() for group in self.groups)

    def gather(self, parcels: list[Parcel]) -> None:
        """Fill each `whole` from the parts."""
        here, held = self.here, {parcel: parcel.part for parcel in parcels}
        for level, group in reversed(list(enumerate(self.groups))):
            # Of several replicas, only the owner's own is read.
            moving = [
                parcel
                for parcel in self._passing(parcels, level)
                if parcel.axes[level] is not None
                and all(axis is not None or a == b for axis, a, b in zip(parcel.axes[:level], parcel.owner, here))
            ]
            sent, received = _no_pieces(group), _no_pieces(group)
            for parcel in moving:
                sent[parcel.owner[level]].append(held[parcel])
                if parcel.owner[level] == here[level]:
                    is_last = all(axis is None for axis in parcel.axes[:level])
                    held[parcel] = parcel.whole if is_last else self._room(parcel, level)
                    for own, piece in zip(received, _pieces(held[parcel], parcel.axes[level], group.size())):
                        own.append(piece)
            self._all_to_all(group, moving, sent, received)
        for parcel in parcels:
            if parcel.whole is not None and held[parcel] is not parcel.whole:
                parcel.whole.copy_(held[parcel])

    def spread(self, parcels: list[Parcel]) -> None:
        """Fill every worker's `part` from each `whole`."""
        here, held = self.here, {parcel: parcel.whole for parcel in parcels}
        for level, group in enumerate(self.groups):
            moving, sent, received = self._passing(parcels, level), _no_pieces(group), _no_pieces(group)
            for parcel in moving:
                if parcel.owner[level] == here[level]:
                    for own, piece in zip(sent, _pieces(held[parcel], parcel.axes[level], group.size())):
                        own.append(piece)
                held[parcel] = parcel.part if level + 1 == len(here) else self._room(parcel, level + 1)
                received[parcel.owner[level]].append(held[parcel])
            if any(parcel.axes[level] is not None for parcel in moving):
                self._all_to_all(group, moving, sent, received)
            else:
                self._broadcast(group, sent[0], received)

    def _passing(self, parcels: list[Parcel], level: int) -> list[Parcel]:
        """Those whose way leads through this worker's group of that level."""
        later = self.here[level + 1 :]
        return [parcel for parcel in parcels if parcel.owner[level + 1 :] == later]

    def _room(self, parcel: Parcel, level: int) -> Tensor:
        """For what the groups before that level leave to this worker."""
        like = torch.empty(parcel.shape, device="meta")
        for group, axis in zip(self.groups[:level], parcel.axes):
            like = _pieces(like, axis, group.size())[group.rank()]
        return parcel.part.new_empty(like.shape)

    def _all_to_all(self, group: Any, parcels: list[Parcel], sent: Pieces, received: Pieces) -> None:
        for dtype in dict.fromkeys(parcel.part.dtype for parcel in parcels):
            sources, targets = ([_of_dtype(own, dtype) for own in pieces] for pieces in (sent, received))
            sizes = ([sum(piece.nbytes for piece in own) for own in pieces] for pieces in (targets, sources))
            outgoing, incoming = ([piece for own in pieces for piece in own] for pieces in (sources, targets))
            message, answer = self._message(outgoing, dtype), self._message(incoming, dtype)
            _copy(_views(message, outgoing), outgoing)
            torch.distributed.all_to_all_single(_bytes(answer), _bytes(message), *sizes, group=group)
            _copy(incoming, _views(answer, incoming))

    def _broadcast(self, group: Any, sent: list[Tensor], received: Pieces) -> None:
        """Unlike an all-to-all, this takes each value over a slow link only once."""
        for rank, pieces in enumerate(received):
            for dtype in dict.fromkeys(piece.dtype for piece in pieces):
                targets = _of_dtype(pieces, dtype)
                message = self._message(targets, dtype)
                views, sources = _views(message, targets), _of_dtype(sent, dtype) if rank == group.rank() else []
                _copy(views, sources)
                torch.distributed.broadcast(_bytes(message), torch.distributed.get_global_rank(group, rank), group)
                if not sources or any(a is not b for a, b in zip(sources, targets)):
                    _copy(targets, views)

    def _message(self, pieces: list[Tensor], dtype: Any) -> Tensor:
        return torch.empty(sum(piece.numel() for piece in pieces), dtype=dtype, device=self.device)


def _no_pieces(group: Any) -> Pieces:
    return [[] for _ in range(group.size())]


def _pieces(tensor: Tensor, axis: int | None, count: int) -> Sequence[Tensor]:
    """As DTensors are split: into equal lengths as far as the axis reaches, so that the last may be empty."""
    if axis is None:
        return [tensor] * count
    length = -(-tensor.shape[axis] // count)
    return tensor.tensor_split([length * rank for rank in range(1, count)], axis)  # type: ignore[no-any-return]


def _of_dtype(pieces: list[Tensor], dtype: Any) -> list[Tensor]:
    return [piece for piece in pieces if piece.dtype is dtype and piece.numel()]


def _views(message: Tensor, pieces: list[Tensor]) -> list[Tensor]:
    runs = message.split([piece.numel() for piece in pieces]) if pieces else ()
    return [run.view(piece.shape) for run, piece in zip(runs, pieces)]


def _bytes(message: Tensor) -> Tensor:
    """The collectives do not know every dtype."""
    return message.view(torch.uint8)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if sources:
        torch._foreach_copy_(targets, sources)
