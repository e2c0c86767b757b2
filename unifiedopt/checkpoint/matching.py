"""Which layer of one framework's model is which of another's."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from unifiedopt.adapters.layout import LOOSE, Layout
from unifiedopt.checkpoint.sides import Side, lengths
from unifiedopt.errors import InvalidValueError
from unifiedopt.weights.tree import listed

UNORDERED = (
    "layers of the same shapes can be paired only by their order here, and one model may define them in another order "
    "than it uses them"
)


@dataclass(eq=False)
class Layer:
    path: str
    is_composite: bool
    names: list[str]
    """The parts of its path."""
    is_ordered: list[bool]
    """For each part, whether the layer above it is known to use its layers in order."""
    place: list[int]
    """Sorts layers into that order, or else into the order of their definition."""
    arrays: dict[str, Layout] = field(default_factory=dict)
    sizes: Counter[Any] = field(default_factory=Counter)
    """Equal for two layers that fit each other, in any frameworks."""

    @property
    def key(self) -> tuple[str, ...]:
        """Its names, with `blocks_0` as `blocks.0`."""
        return tuple(part for name in self.names for part in re.split(r"_(?=\d+$)", name))


Pairs: TypeAlias = list[tuple[Layer, Layer]]
"""Each is a wanted layer and a saved one."""


class Group(NamedTuple):
    """Layers that could be mistaken for each other."""

    pairs: Pairs
    doubt: str = ""
    """Why the pairs are only a guess."""


def layers_of(side: Side, composites: Iterable[str] = ()) -> list[tuple[str, Layer]]:
    """The layers in order, each after its kind. Composites of these kinds count as one layer, and others as theirs."""
    found: dict[tuple[str, str], Layer] = {}
    first: dict[tuple[str, ...], int] = {}
    for name, (layout, shape, _) in side.items():
        if not layout or layout.optional or layout.kind == LOOSE:
            continue
        whole = layout.composite if layout.composite and layout.composite.kind in composites else None
        kind, path = (whole.kind, whole.layer) if whole else (layout.kind, layout.layer)
        if (kind, path) not in found:
            names = [part for part in re.split(r"[./]", path) if part]
            # The parts that `sequence` lacks, such as the cells of a stack, are in the order in which they are listed.
            marks = ["" for _ in range(path.count("/"))] + [mark for mark in layout.sequence.split(".") if mark]
            marks = (marks + ["*"] * len(names))[: len(names)]
            starts = [first.setdefault(tuple(names[: end + 1]), len(first)) for end in range(len(names))]
            place = [int(mark[1:]) if re.fullmatch(r"\*\d+", mark) else start for mark, start in zip(marks, starts)]
            found[kind, path] = Layer(path, bool(whole), names, [mark.startswith("*") for mark in marks], place)
        layer = found[kind, path]
        layer.arrays[name] = layout
        own: dict[Any, int] = lengths(layout.axes, shape) if layout.axes else dict(enumerate(sorted(shape)))
        if not whole:
            layer.sizes[layout.role, *sorted(own.items())] += 1
        for block in (block for block in whole.blocks if "kernel" in block) if whole else ():
            layer.sizes[block, own.get("in", own.get("hidden", 1))] += 1
    return sorted(((kind, layer) for (kind, _), layer in found.items()), key=lambda one: [*one[1].place, math.inf])


def groups(saved: Side, wanted: Side, given: Mapping[str, str]) -> list[Group]:
    """`given` pairs composites by their paths."""
    kinds_of = [
        {one.composite.layer: one.composite.kind for one, _, _ in side.values() if one and one.composite}
        for side in (saved, wanted)
    ]
    counts = [Counter(one.values()) for one in kinds_of]
    composites = [kind for kind, count in counts[0].items() if counts[1][kind] == count]
    composites += [kind for path, kind in kinds_of[1].items() if path in given]
    theirs, ours = layers_of(saved, composites), layers_of(wanted, composites)
    by_path = {layer.path: layer for _, layer in theirs if layer.is_composite}
    pinned = {one: by_path[given[one.path]] for _, one in ours if one.is_composite and given.get(one.path) in by_path}
    # If both sides are lists or dicts of the same models, each model is paired apart.
    apart = len({frozenset(layer.path.rpartition("/")[0] for _, layer in side) for side in (theirs, ours)}) == 1
    kinds: defaultdict[str, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
    for index, side in enumerate((ours, theirs)):
        for kind, layer in (one for one in side if one[1] not in pinned and one[1] not in pinned.values()):
            kinds[f"{layer.path.rpartition('/')[0] * apart}/{kind}".removeprefix("/")][index].append(layer)
    found = [Group([pair]) for pair in pinned.items()]
    for kind, (own, others) in kinds.items():
        if own and others and len(own) != len(others):
            raise InvalidValueError(
                f"the checkpoint does not match the model: its {kind} layers are {listed([x.path for x in others])}, "
                f"and the model's are {listed([x.path for x in own])}; pair their weights with "
                "uo.load(..., mapping=...)"
            )
        found += _of_one_kind(own, others) if own and others else []
    return found


def in_order_of_use(group: Group, saved_calls: Sequence[str], calls: Sequence[str]) -> Group:
    """Paired by the order in which an example ran the layers, if it ran them all. One alone is known by exclusion."""
    sides = []
    for layers, order in zip(zip(*group.pairs), (calls, saved_calls)):
        ranks = {layer: rank(layer, order) for layer in layers}
        if not order or list(ranks.values()).count(len(order)) > 1:
            return group
        sides.append(sorted(layers, key=lambda layer: (ranks[layer], *layer.place, math.inf)))
    return Group(list(zip(*sides)))


def are_named_apart(first: tuple[Layer, Layer], second: tuple[Layer, Layer]) -> bool:
    """Whether their last names support these two pairs, and not the two that a swap would make."""
    (one, its), (other, others) = ((layer.key[-1:] for layer in pair) for pair in (first, second))
    is_named = any(own == saved and not "".join(own).isdigit() for own, saved in ((one, its), (other, others)))
    return is_named and one != other and its != others


def rank(layer: Layer, calls: Sequence[str]) -> int:
    """A cell may be run by a layer above it, and the first half of a separable convolution always is."""
    paths = [layer.path, layer.path.removesuffix(".depthwise")]
    while layer.is_composite and "." in paths[-1]:
        paths.append(paths[-1].rpartition(".")[0])
    paths += [own.layer for own in layer.arrays.values()]
    return next((calls.index(path) for path in paths if path in calls), len(calls))


def _of_one_kind(own: list[Layer], others: list[Layer]) -> list[Group]:
    ours, theirs = _by(own, _sizes), _by(others, _sizes)
    namesakes = _namesakes(own, others)
    if not _are_alike(ours, theirs) or (_is_in_order(own) and _is_in_order(others) and not namesakes):
        # Shapes may yet refuse these. Or a mapping has taken some arrays, so that the sizes say nothing.
        guess = namesakes or list(zip(own, others))
        ours = {key: [one for one, other in guess if other in group] for key, group in theirs.items()}
    found, paths = [], {layer.path for layer in others}
    for key, layers in ours.items():
        by_order = list(zip(sorted(layers, key=own.index), theirs[key]))
        pairs, doubt = _settled([one for one, _ in by_order], theirs[key], 1), ""
        if namesakes:
            named = [pair for pair in namesakes if pair[0] in layers]
            is_contradicted = _is_in_order(layers) and _is_in_order(theirs[key]) and named != by_order
            pairs = pairs if is_contradicted or {other for _, other in named} != set(theirs[key]) else named
        for one, other in (pairs or []) + by_order * (not namesakes):
            if one.path != other.path and one.path in paths and not one.names[-1].isdigit():  # "0" is a position
                doubt = doubt or (
                    f"by its place, the layer {one.path!r} would get the saved {other.path!r}, although the "
                    f"checkpoint has a {one.path!r} too"
                )
        found.append(Group(by_order if doubt or not pairs else pairs, doubt or ("" if pairs else UNORDERED)))
    return found


def _settled(own: list[Layer], others: list[Layer], depth: int) -> Pairs | None:
    """The pairs, if the models show them: by the order of use, or by names. `depth` counts names from the end."""
    if _is_in_order(own) and _is_in_order(others):
        return list(zip(own, others))
    if pairs := _namesakes(own, others):
        return pairs
    keys = {layer.key: layer for layer in others if layer.key and not layer.key[-1].isdigit()}
    if named := {layer: keys[layer.key] for layer in own if layer.key in keys}:
        rest = _settled([x for x in own if x not in named], [x for x in others if x not in named.values()], depth)
        return None if rest is None else [*named.items(), *rest]

    def ending(layer: Layer) -> tuple[str, ...]:
        """From the name at this depth on. A bare number is a position, and no name."""
        starts = [index for index, part in enumerate(layer.key) if not part.isdigit()]
        return layer.key[starts[-depth] :] if depth <= len(starts) else ()

    def numbered(layer: Layer) -> tuple[Any, ...]:
        """The lists that hold it, with its index in each, as in `blocks.3`."""
        return tuple(pair for pair in itertools.pairwise(layer.key) if pair[1].isdigit() and not pair[0].isdigit())

    for key in (ending, numbered):
        ours, theirs = _by(own, key), _by(others, key)
        if () not in ours and _are_alike(ours, theirs) and (key is ending or len(ours) > 1):
            parts = [_settled(layers, theirs[name], depth + (key is ending)) for name, layers in ours.items()]
            if None not in parts:
                return [pair for part in parts for pair in part or ()]
    return None


def _namesakes(own: list[Layer], others: list[Layer]) -> Pairs | None:
    keys = {layer.key: layer for layer in others}
    fits = len(keys) == len(own) and keys.keys() == {layer.key for layer in own}
    return [(layer, keys[layer.key]) for layer in own] if fits else None


def _is_in_order(layers: list[Layer]) -> bool:
    """Whether the model is known to use them in the order of their places."""
    for before, after in itertools.pairwise(layers):
        parts = zip(before.names, after.names, before.is_ordered)
        if not next((is_ordered for one, other, is_ordered in parts if one != other), True):
            return False
    return True


def _sizes(layer: Layer) -> Any:
    return frozenset(layer.sizes.items())


def _by(layers: list[Layer], key: Callable[[Layer], Any]) -> dict[Any, list[Layer]]:
    found = defaultdict(list)
    for layer in layers:
        found[key(layer)].append(layer)
    return found


def _are_alike(ours: dict[Any, list[Layer]], theirs: dict[Any, list[Layer]]) -> bool:
    return {key: len(group) for key, group in ours.items()} == {key: len(group) for key, group in theirs.items()}
