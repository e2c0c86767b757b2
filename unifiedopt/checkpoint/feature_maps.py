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

    @property
    def inputs(self) -> int:
        return self.sizes.get("in", 1)

    @property
    def outputs(self) -> int:
        return max(self.sizes.get(axis, 1) for axis in ("out", "gate", "feature"))

    @property
    def is_linear_kernel(self) -> bool:
        return (self.layout.kind, self.layout.role) == ("linear", "kernel") and not self.layout.composite


def find(saved: Side, wanted: Side, sources: dict[str, Assignment], calls: Sequence[Sequence[str]]) -> list[FeatureMap]:
    """`calls` has the order in which an example ran each side's layers, or is empty."""
    usual = data_format(saved), data_format(wanted)
    if not all(usual):
        return []
    return _Search(list(_in_order(saved, wanted, sources, int(usual == (LAST, FIRST)), calls)), usual).found


class _Search:
    """Where a model does not show a feature map, sizes suggest one: a linear layer reads a multiple of the last
    convolution's channels that no other layer makes, or makes a multiple of the next one's."""

    def __init__(self, arrays: list[_Array], usual: tuple[str, str]) -> None:
        self.found: list[FeatureMap] = []
        self._usual = usual
        convs = [one for one in arrays if one.layout.kind.endswith("conv") and one.layout.role == "kernel"]
        self._ends = sorted({one.outputs for one in convs} - {one.inputs for one in convs})
        """The channels of the convolutions that no other reads."""
        self._channels = convs[-1].outputs if convs else 1  # a model may define its layers in any order
        self._hidden = self._behind_maps([one for one in arrays if one.is_linear_kernel])
        self._made = set(self._hidden)
        self._linear: list[_Array] = []  # the last linear layer, if only norms have come since
        self._norms: list[_Array] = []
        self._reads_map = False
        for one in arrays:
            self._visit(one, one in convs)
        if convs and not self._reads_map:
            self._feed(convs[0])
        covered = {name for one in self.found for name in one.arrays}
        for one in arrays if usual[0] != usual[1] and self._channels > 1 else ():
            if one.name not in ("", *covered) and not one.is_linear_kernel and any(own.caveat for own in one.both):
                channels = next(filter(None, (own.channels for own in one.both)), None)
                self.found.append(FeatureMap({one.name: "channel"}, [Reordering(channels, usual[0]), None], False))

    def _visit(self, one: _Array, is_conv: bool) -> None:
        kind, composite = one.layout.kind, one.layout.composite
        if is_conv:
            self._feed(one)
            self._channels, self._linear, self._norms = one.outputs, [], []
        elif composite or kind == "embedding":
            size = one.outputs // len(composite.blocks) if composite else one.outputs
            self._made |= {size, 2 * size}  # in one direction or two
            self._linear = []
        elif one.is_linear_kernel:
            self._read(one)
            self._made.add(one.outputs)
            self._linear, self._norms = [one], []
        elif kind == "linear" and self._linear and self._linear[0].layout.layer == one.layout.layer:
            self._linear.append(one)
        elif kind.endswith(("norm", "prelu")):
            self._norms.append(one)

    def _read(self, kernel: _Array) -> None:
        length, channels, candidates = kernel.inputs, self._channels, self._candidates(kernel.inputs)
        has_caveat = any(own.caveat for own in kernel.both)
        is_shown = has_caveat or any(own.inputs in (FIRST, LAST) for own in kernel.both)
        may_read = is_shown or (length not in self._made and bool(candidates or length > channels > 1))
        self._reads_map |= may_read or length == channels
        known = [own.channels for own in kernel.both if own.channels]
        # A linear layer that reads as many inputs as there are channels follows a pooling, unless another
        # convolution, which may only have been defined earlier, is the one that nothing else reads.
        is_pooled = length == channels and (channels in self._ends or not candidates)
        if may_read and (has_caveat or not is_pooled) and known != [1] and (channels > 1 or candidates):
            self._add([kernel], "in", length, known or candidates)

    def _feed(self, conv: _Array) -> None:
        if not self._linear:
            return
        length, is_shown = self._linear[0].outputs, any(own.outputs in (FIRST, LAST) for own in self._linear[0].both)
        if length > conv.inputs > 1 and length % conv.inputs == 0 and (is_shown or length not in self._hidden):
            self._add(self._linear, "out", length, [conv.inputs])
            self._made.discard(length)

    def _candidates(self, length: int) -> list[int]:
        return [n for n in dict.fromkeys([self._channels, *self._ends]) if 1 < n < length and length % n == 0]

    def _behind_maps(self, kernels: list[_Array]) -> set[int]:
        """The sizes between the linear layers that follow one which may read a map."""
        made, read = {one.outputs for one in kernels}, {one.inputs for one in kernels}
        sizes = {one.outputs for one in kernels if one.inputs not in made and self._candidates(one.inputs)}
        while more := {one.outputs for one in kernels if one.inputs in sizes} - sizes:
            sizes |= more
        return sizes & read

    def _add(self, layer: list[_Array], axis: str, length: int, channels: list[int]) -> None:
        members = [*layer, *(one for one in self._norms if one.sizes.get("channel") == length)]
        arrays = {one.name: axis if one.layout.role == "kernel" else "channel" for one in members if one.name}
        if arrays and (one := _feature_map(arrays, layer[0].both, axis, self._usual, length, channels)):
            self.found.append(one)


def _feature_map(
    arrays: dict[str, str],
    both: tuple[Layout, Layout],
    axis: str,
    usual: tuple[str, str],
    length: int,
    channels: Iterable[int],
) -> FeatureMap | None:
    shown = [own.inputs if axis == "in" else own.outputs for own in both]
    flattened = [LAST * bool(own.caveat and axis == "in") for own in both]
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
