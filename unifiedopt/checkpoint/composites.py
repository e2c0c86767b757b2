"""Attention and recurrent cells: each wanted array is put together from the blocks of the saved ones."""

import math
from typing import NamedTuple

import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.adapters.layout import RESET_BIAS, Composite, Layout
from unifiedopt.checkpoint.matching import Layer
from unifiedopt.checkpoint.sides import Assignment, Gather, Shape, Side, Term
from unifiedopt.checkpoint.snapshot import Snapshot
from unifiedopt.errors import InvalidValueError

OUTPUT_AXES = ("out", "gate", "channel")
SUMMED = "each hold the sum of two biases, which were both trained and so moved twice as fast as one does"
DOUBLED = "are second biases beside the saved ones; they start at 0, and the sum of both moves twice as fast as one did"
NO_RESET_BIAS = "belong to a GRU that has a bias inside its reset gate in only one of the models"


class _Block(NamedTuple):
    name: str
    """Of its array."""
    places: Array
    """Its flat indices in that array, as outputs × inputs."""


def assigned(layer: Layer, other: Layer, saved: Side, wanted: Side, snapshot: Snapshot) -> dict[str, Assignment]:
    """An array that the saved layer has nothing for is left out."""
    _check_settings(layer, other)
    theirs, ours = _blocks(other, saved), _blocks(layer, wanted)
    unused, found = dict(theirs), {}
    if lacks_bias := RESET_BIAS in theirs and RESET_BIAS not in ours and "input bias n" in ours:
        _check_is_zero(layer, unused.pop(RESET_BIAS), snapshot)
    for name, layout in layer.arrays.items():
        shape, note, missing = wanted[name].shape, NO_RESET_BIAS * lacks_bias, list[str]()
        terms: dict[tuple[str, bool, int], Array] = {}
        for block in _composite(layout).blocks:
            sources, own_note = _sources(block, theirs, ours, saved, wanted, snapshot)
            note, missing = own_note or note, missing + [block] * (not sources)
            for turn, (source, gives_value) in enumerate(sources):
                given, own = theirs[source], ours[block].places
                if given.places.shape != own.shape:
                    raise InvalidValueError(
                        f"weight {name!r} has shape {shape}, but the checkpoint has {saved[given.name].shape} for "
                        f"{given.name!r}: the {block} has {own.shape} outputs and inputs here, and "
                        f"{given.places.shape} there"
                    )
                key = given.name, gives_value, turn
                if key not in terms:
                    terms[key] = np.full(math.prod(shape), -1, given.places.dtype)
                if block != RESET_BIAS or source == block:
                    terms[key][own] = given.places
                unused.pop(source, None)
        if terms and missing:
            raise InvalidValueError(f"the checkpoint has nothing for the {missing[0]} in weight {name!r}")
        if terms:
            gather = Gather([Term(n, places.reshape(shape), gives) for (n, gives, _), places in terms.items()])
            first = gather.terms[0].saved_name
            note = "" if note == NO_RESET_BIAS and layout.role == "kernel" else note
            found[name] = Assignment(first, _simplified(gather._replace(note=note), layout, other.arrays[first], saved))
    taken = {name for source in found.values() for name in source.saved_names}
    for block, (name, _) in unused.items():
        if name in taken:
            raise InvalidValueError(f"the layer {layer.path!r} has no place for the {block} in the saved {name!r}")
    if lacks_bias and theirs[RESET_BIAS].name not in taken:  # so that it does not count as lost
        terms_of_bias = found[ours["input bias n"].name].how.terms
        terms_of_bias.append(Term(theirs[RESET_BIAS].name, np.full_like(terms_of_bias[0].places, -1)))
    return found


def _sources(
    block: str, theirs: dict[str, _Block], ours: dict[str, _Block], saved: Side, wanted: Side, snapshot: Snapshot
) -> tuple[list[tuple[str, bool]], str]:
    """The saved blocks that make this one, each with whether it gives its value; and what that does to training."""
    side, _, rest = block.partition(" ")
    twin = {"input": "hidden ", "hidden": "input "}.get(side, "") + rest if rest.startswith("bias ") else ""
    if block == RESET_BIAS and block not in theirs and twin in theirs:
        return [(twin, False)], NO_RESET_BIAS
    have = [one for one in (block, twin) if one in theirs and (one == block or RESET_BIAS not in (block, twin))]
    if not have or RESET_BIAS in (block, twin) or (len(have) == 2) == (twin in ours):
        return [(one, True) for one in have[:1]], ""
    if len(have) == 2:
        is_one = any(saved[theirs[one].name].frozen and _is_zero(theirs[one], snapshot) for one in have)
        return [(one, True) for one in have], "" if is_one else SUMMED
    holder = min((block, twin), key=lambda one: (wanted[ours[one].name].frozen, one != have[0]))
    return [(have[0], holder == block)], "" if holder == block or wanted[ours[block].name].frozen else DOUBLED


def _simplified(gather: Gather, layout: Layout, other: Layout, saved: Side) -> Gather | Shape:
    """One whole matrix or vector keeps its rows and columns, so that every rule can follow."""
    (name, places, gives_value), *more = gather.terms
    shape = saved[name].shape
    if more or gather.note or not gives_value or len(shape) != places.ndim or places.size != math.prod(shape):
        return gather
    ours, theirs = _outputs_first(layout), _outputs_first(other)
    axes = tuple(theirs[ours.index(axis)] for axis in range(len(shape)))
    if places.shape != tuple(shape[axis] for axis in axes) or (places < 0).any():
        return gather
    return axes if _composite(layout).blocks == _composite(other).blocks else Gather(gather.terms, axes, False)


def _blocks(layer: Layer, side: Side) -> dict[str, _Block]:
    found: dict[str, _Block] = {}
    for name, layout in layer.arrays.items():
        shape, blocks = side[name].shape, _composite(layout).blocks
        outputs = math.prod(length for axis, length in zip(layout.axes or (), shape) if axis in OUTPUT_AXES)
        if not (blocks and outputs) or outputs % len(blocks):
            raise InvalidValueError(f"{name!r} has shape {shape}, which cannot hold {', '.join(blocks)}")
        places = np.arange(size := math.prod(shape), dtype=np.int32 if size < 2**31 else np.int64).reshape(shape)
        parts = places.transpose(_outputs_first(layout)).reshape(len(blocks), outputs // len(blocks), -1)
        found |= {block: _Block(name, part) for block, part in zip(blocks, parts)}
    return found


def _outputs_first(layout: Layout) -> list[int]:
    axes = layout.axes or ()
    return sorted(range(len(axes)), key=lambda axis: axes[axis] not in OUTPUT_AXES)


def _composite(layout: Layout) -> Composite:
    assert layout.composite
    return layout.composite


def _check_settings(layer: Layer, other: Layer) -> None:
    ours, theirs = (_composite(next(iter(one.arrays.values()))) for one in (layer, other))
    saved = dict(theirs.settings)
    for name, value in ours.settings:
        if saved.get(name, value) != value:
            raise InvalidValueError(
                f"the {ours.kind} {layer.path!r} cannot give the outputs of the saved {other.path!r}: its {name} is "
                f"{value!r}, and the saved one's is {saved[name]!r}"
            )


def _is_zero(block: _Block, snapshot: Snapshot) -> bool:
    value = snapshot.records[block.name].value
    return value is not None and not value.reshape(-1)[block.places].any()


def _check_is_zero(layer: Layer, block: _Block, snapshot: Snapshot) -> None:
    if not _is_zero(block, snapshot):
        raise InvalidValueError(
            f"the GRU {layer.path!r} cannot give the saved one's outputs: it has no bias inside its reset gate, where "
            f"the checkpoint has values of {block.name!r}. In Flax NNX, give the cell one: "
            "cell.dense_h = nnx.Linear(size, 3 * size, rngs=rngs)"
        )
