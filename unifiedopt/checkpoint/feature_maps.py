"""Feature maps that a linear layer reads or makes as a vector, which frameworks put in different orders."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unifiedopt.adapters.layout import FIRST, LAST, VECTOR, Layout
from unifiedopt.checkpoint import matching
from unifiedopt.checkpoint.rearranging import permutation
from unifiedopt.checkpoint.sides import Assignment, Side, lengths
from unifiedopt.errors import InvalidValueError

FLATTENED = (
    "belongs to a feature map that is flattened or made from a vector, or may be. A Flatten in Keras or Flax orders "
    "the map by position and then channel, and one in torch or Paddle by channel and then position, unless the model "
    "permutes it"
)


class Reordering(NamedTuple):
    channels: int | None
    """None if they are not known."""
    saved_order: str


@dataclass(eq=False)
class FeatureMap:
    arrays: dict[str, str]
    """The weights that have an axis for it, each with that axis's meaning."""
    options: list[Reordering | None]
    """The likeliest first. None leaves the arrays as they are."""
    is_sure: bool
    """Whether the models show that the first option is right."""


class _Array(NamedTuple):
    """A pair of arrays, as one of the two models has it."""

    name: str
    """Of the weight. Empty if the layouts do not decide what it gets."""
    layout: Layout
    sizes: dict[str, int]
    both: tuple[Layout, Layout]
    """The saved layout and the wanted one."""


def find(saved: Side, wanted: Side, sources: dict[str, Assignment], calls: Sequence[Sequence[str]]) -> list[FeatureMap]:
    """`calls` has the order in which an example ran each side's layers, or is empty."""
    usual = data_format(saved), data_format(wanted)
    if not (usual[0] and usual[1]):
        return []
    arrays = list(_in_order(saved, wanted, sources, int(usual == (LAST, FIRST)), calls))
    convs = [one for one in arrays if one.layout.kind.endswith("conv") and one.layout.role == "kernel"]
    ends = {one.sizes.get("out", 1) for one in convs} - {one.sizes.get("in", 1) for one in convs}
    channels = convs[-1].sizes.get("out", 1) if convs else 1
    found, vectors, produced = [], list[_Array](), set[int]()
    maker: list[_Array] = []  # the last linear layer, unless a convolution has come since

    def add(members: list[_Array], meaning: str, field: str, length: int, candidates: Iterable[int]) -> None:
        own = {one.name: meaning if one.layout.role == "kernel" else "channel" for one in members if one.name}
        own |= {one.name: "channel" for one in vectors if one.name and one.sizes.get("channel") == length}
        if own and (one := _feature_map(own, members[0].both, field, usual, length, candidates)):
            found.append(one)

    def made(conv: _Array) -> None:
        length, inner = maker[0].sizes.get("out", 1), conv.sizes.get("in", 1)
        if length > inner > 1 and length % inner == 0:
            add(maker, "out", "outputs", length, [inner])

    reads_map = False
    for one in arrays:
        kind, role, length = one.layout.kind, one.layout.role, one.sizes.get("in", 1)
        if one in convs:
            if maker:
                made(one)
            channels, maker, vectors = one.sizes.get("out", 1), [], []
        elif one.layout.composite or kind == "embedding":
            whole = one.sizes.get("gate", one.sizes.get("out", one.sizes.get("feature", 1)))
            size = whole // len(one.layout.composite.blocks) if one.layout.composite else whole
            produced |= {size, 2 * size} if "kernel" in str(one.layout.composite) or kind == "embedding" else set()
            maker = []
        elif (kind, role) == ("linear", "kernel"):
            candidates = [c for c in dict.fromkeys([channels, *sorted(ends)]) if 1 < c < length and length % c == 0]
            is_shown = any(own.caveat or own.inputs in (FIRST, LAST) for own in one.both)
            may_be = length not in produced and (candidates or length > channels > 1)
            reads_map |= bool(is_shown or may_be or length == channels)
            if (is_shown or may_be) and (length != channels or any(own.caveat for own in one.both)):
                known = [own.channels for own in one.both if own.channels]
                if known != [1] and (channels > 1 or candidates):
                    add([one], "in", "inputs", length, known or candidates)
            produced.add(one.sizes.get("out", 1))
            maker, vectors = [one], []
        elif (kind, role) == ("linear", "bias"):
            maker += [one] * bool(maker and maker[0].layout.layer == one.layout.layer)
        elif kind.endswith(("norm", "prelu")):
            vectors.append(one)
    if maker and convs and not reads_map:  # a model may define its first layer last
        made(convs[0])
    covered = {name for one in found for name in one.arrays}
    for one in arrays if usual[0] != usual[1] else ():
        is_kernel = (one.layout.kind, one.layout.role) == ("linear", "kernel")
        if (
            one.name
            and one.name not in covered
            and not is_kernel
            and any(own.caveat for own in one.both)
            and channels > 1
        ):
            known = [own.channels for own in one.both if own.channels] or [None]
            found.append(FeatureMap({one.name: "channel"}, [Reordering(known[0], usual[0]), None], False))
    return found


def _feature_map(
    arrays: dict[str, str],
    both: tuple[Layout, Layout],
    field: str,
    usual: tuple[str, str],
    length: int,
    channels: Iterable[int],
) -> FeatureMap | None:
    shown = [getattr(own, field) for own in both]
    flattened = [LAST * bool(own.caveat and field == "inputs") for own in both]
    if VECTOR in shown and not any(flattened):
        return None
    before, after = (own if own in (FIRST, LAST) else hint or rule for own, hint, rule in zip(shown, flattened, usual))
    counts: list[int | None] = [count for count in channels if length % count == 0]
    options: list[Reordering | None] = [Reordering(count, before) for count in counts or [None]]
    if before != after:
        return FeatureMap(arrays, [*options, None], bool(counts) and {*shown} == {FIRST, LAST})
    return FeatureMap(arrays, [None, *(Reordering(count, order) for count in counts for order in (FIRST, LAST))], True)


def data_format(side: Side) -> str:
    formats = (one.layout.inputs for one in side.values() if one.layout and one.layout.kind.endswith("conv"))
    return next(filter(None, formats), "")


def _in_order(
    saved: Side, wanted: Side, sources: dict[str, Assignment], index: int, calls: Sequence[Sequence[str]]
) -> Iterable[_Array]:
    """The arrays of the saved side (0) or the wanted one (1). Take the one with its channels first, whose framework
    keeps the order in which layers were defined."""
    side = (saved, wanted)[index]
    pairs = {(source.saved_name, name)[index]: (name, source) for name, source in sources.items() if source.how is None}
    layers = [layer for _, layer in matching.layers_of(side)]
    for layer in sorted(layers, key=lambda layer: matching.rank(layer, calls[index])) if calls else layers:
        for own, layout in sorted(layer.arrays.items(), key=lambda array: array[1].role != "kernel"):
            sizes = lengths(layout.axes or (), side[own].shape)
            name, source = pairs.get(own, ("", None))
            theirs, ours = (saved[source.saved_name].layout, wanted[name].layout) if source else (None, None)
            if theirs and ours and theirs.framework != ours.framework:
                yield _Array(name, layout, sizes, (theirs, ours))
            else:
                yield _Array("", layout, sizes, (layout, layout))


def reordered(
    sources: dict[str, Assignment], wanted: Side, choices: Iterable[tuple[FeatureMap, Reordering | None]]
) -> dict[str, Assignment]:
    found = dict(sources)
    for feature_map, choice in choices:
        for name, meaning in feature_map.arrays.items() if choice and choice.channels else ():
            assert choice and choice.channels
            layout, shape, _ = wanted[name]
            axes = (layout and layout.axes) or ()
            axis = max((axis for axis in range(len(axes)) if axes[axis] == meaning), key=shape.__getitem__)
            split = (choice.channels, -1) if choice.saved_order == FIRST else (-1, choice.channels)
            order = np.arange(shape[axis]).reshape(split).T.ravel()
            found[name] = found[name]._replace(reorders=(*found[name].reorders, (axis, order)))
    return found


def doubts(maps: list[FeatureMap], saved: Side, wanted: Side, sources: dict[str, Assignment]) -> str:
    """Why the maps cannot be settled, with the mappings that would settle them. Capitals are for the user."""
    unsure = {name for one in maps if not one.is_sure for name in one.arrays}
    plain, functions = {}, []
    for name in (name for name in wanted if name in unsure):
        source = sources[name].saved_name
        (theirs, shape, _), ours = saved[source], wanted[name].layout
        assert theirs and ours
        changes = {one.arrays[name]: one.options[0] for one in maps if name in one.arrays}
        plain[name] = source, permutation(theirs.axes or (), ours.axes or ()) or tuple(range(len(shape)))
        functions.append(f"{name!r}: ({source!r}, {_function(theirs, ours, shape, changes)})")
    if not plain:
        return ""
    return (
        f"weight {next(iter(plain))!r} {FLATTENED}. To reorder it, give uo.load mapping={{{', '.join(functions)}}}; "
        f"or, if both models flatten in the same order or not at all, mapping={plain}"
    )


def _function(saved: Layout, wanted: Layout, shape: tuple[int, ...], changes: dict[str, Reordering | None]) -> str:
    splits = {
        meaning: ("{}, -1" if one.saved_order == FIRST else "-1, {}").format(one.channels or "CHANNELS")
        for meaning, one in changes.items()
        if one
    }
    if len(shape) == 1:
        return f"lambda a: a.reshape({splits['channel']}).T.ravel()"
    if saved.kind != "linear" or len(shape) != 2:
        return "FUNCTION"
    first, last = (".T" if layout.axes == ("out", "in") else "" for layout in (saved, wanted))
    inputs, outputs = shape[:: -1 if first else 1]
    steps = {
        "in": f".reshape({splits.get('in')}, {outputs}).swapaxes(0, 1).reshape(-1, {outputs})",
        "out": f".reshape({inputs}, {splits.get('out')}).swapaxes(1, 2).reshape({inputs}, -1)",
    }
    return f"lambda a: a{first}{''.join(steps[meaning] for meaning in splits)}{last}"


def differ(saved: Side, wanted: Side) -> bool:
    """Whether both have convolutions, with their channels in different places."""
    return {data_format(saved), data_format(wanted)} == {FIRST, LAST}


def recurrent_readers(saved: Side, wanted: Side) -> Iterable[str]:
    """A recurrent layer may read each column of a feature map as a vector. No model shows in which order."""
    arrays = [(name, own, lengths(own.axes or (), shape)) for name, (own, shape, _) in wanted.items() if own]
    channels = {sizes.get("out", 1) for _, own, sizes in arrays if (own.kind, own.role) == ("conv", "kernel")}
    cells = [(name, own.composite.blocks, sizes) for name, own, sizes in arrays if own.composite]
    hidden = {sizes.get("in", sizes.get("hidden", 1)) for _, blocks, sizes in cells if "hidden kernel" in blocks[0]}
    for name, blocks, sizes in cells if differ(saved, wanted) else ():
        length = sizes.get("in", 1)
        is_explained = length in channels | hidden | {2 * size for size in hidden}
        if (
            "input kernel" in blocks[0]
            and not is_explained
            and any(1 < c < length and not length % c for c in channels)
        ):
            yield (
                f"weight {name!r} may read a flattened feature map, whose order differs between the frameworks; "
                "save with example= to have the outputs checked"
            )
            return


def check_wide_norms(saved: Side, wanted: Side, sources: dict[str, Assignment]) -> None:
    """Refuse norms and PReLUs that span several axes, if these may be in another order. Paddle keeps them flat."""
    mapping, moved = {}, differ(saved, wanted)
    for name, source in sources.items():
        (theirs, old, _), (ours, shape, _) = saved[source.saved_name], wanted[name]
        if theirs and ours and ours.kind.endswith(("norm", "prelu")) and source.how is None:
            before, after = ([length for length in one if length > 1] for one in (old, shape))
            is_other = min(len(before), len(after)) > 1 and before != after
            if np.prod(old) == np.prod(shape) and (is_other or (moved and len(before + after) > 2)):
                axes = np.roll(range(len(old)), -1 if data_format(saved) == FIRST else 1)
                mapping[name] = source.saved_name, tuple(axes.tolist())
    if mapping:
        raise InvalidValueError(
            f"weight {next(iter(mapping))!r} spans several axes, whose order may differ between the frameworks; "
            f"check these axes, or write functions in their place, and give uo.load mapping={mapping}"
        )
