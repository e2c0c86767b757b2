"""Which of a model's weights are hidden matrices, and what their axes mean. Layers tell most, and names the rest."""

import math
import re
import statistics
from typing import NamedTuple

from unifiedopt.adapters import linen
from unifiedopt.adapters.layout import Layout, Matrix
from unifiedopt.weights.tree import Tree, places

OUTPUTS_FIRST = "torch", "mlx", "equinox"
"""The frameworks whose linear layers hold (outputs, inputs)."""
HEAD = re.compile(
    r"(?i)(?!pre_)(\w+_)?(head|classifier|logits?|predictions?|unembed\w*|readout)|embed_out|score|seq_relationship"
)
NO_MATRIX = re.compile(
    r"(?i)emb|pos|token|wte|wpe|table|codebook|quer(y|ies)$|latents|bias|scale|gain|gamma|_log$|transitions?$"
)
"""Among arrays that belong to no known layer."""
OF_LINEN = re.compile(r"^params/.*(kernel|embedding)$|(^|/)[A-Z]\w*_\d+/(kernel|embedding)$")
"""Its variables are plain dicts, so only such a name, or an embedding beside a kernel, shows a model."""
LAST_IN_LINEN = re.compile(r"(?i)(fc_?|dense_?|linear_?)?(out(put)?|final|last)(_\w+)?")
STACKED = re.compile(r"(?i)expert|moe|dense")
MAPPED = "linen", "flax", "equinox"
"""The frameworks in which `vmap` and `scan` put an axis before every array of a module."""
ATTENTION = {"query": "ioo", "key": "ioo", "value": "ioo", "out": "iio"}


class _Weight(NamedTuple):
    position: int
    shape: tuple[int, ...]
    layout: Layout
    axes: str = ""

    def length(self, kind: str) -> int:
        return math.prod(n for axis, n in zip(self.axes, self.shape) if axis == kind)

    @property
    def path(self) -> list[str]:
        """That of its layer or, if it is a bare array, its own."""
        own = [] if self.layout.axes or self.layout.role in ("weight", "kernel") else [self.layout.role]
        return [*filter(None, re.split(r"[./]", self.layout.layer)), *own]


def matrices_of(tree: Tree) -> dict[int, Matrix]:
    """For each weight that is part of a model, by its position."""
    found = _in_order(tree)
    biases = {(one.layout.layer, one.shape) for one in found if "bias" in one.layout.role}
    stacked = _stacked(found)
    weights = [one._replace(axes=_stack_axes(one) if one in stacked else _axes(one, biases)) for one in found]
    weights = _squares_turned(weights)
    matrices = [one for one in weights if one.axes and not _is_table(one)]
    hidden = set(matrices) - set(_output_layers(matrices, [one for one in weights if one.layout.kind == "embedding"]))
    width = statistics.median_low([min(map(one.length, "io")) for one in hidden] or [0])
    return {one.position: Matrix(one.axes, one in hidden, width) for one in weights}


def _in_order(tree: Tree) -> list[_Weight]:
    """The models in turn, and in each the layers as it lists them."""
    backend, found = tree.backend(), []
    owners = tree.models()
    for prefix, model in tree.owners:
        own = [position for position, owner in enumerate(owners) if owner is model]
        parts = [part for part in backend.models.parts(model) or () if part.trained or backend.in_place]
        weights = []
        for part, place in zip(parts, places((part.tensor for part in parts), (tree.leaves[p] for p in own))):
            if place is not None:
                layer, _, role = part.name.replace("/", ".").rpartition(".")
                layout = part.layout or Layout(backend.name, layer, "other", role)
                weights.append(
                    _Weight(own[place], tuple(part.tensor.shape), layout._replace(layer=prefix + layout.layer))
                )
        found += sorted(weights, key=lambda one: one.layout.place)
    plain = {name: place for place, name in enumerate(tree.names[: tree.weight_count]) if owners[place] is None}
    leaves = {name.rpartition("/")[2] for name in plain if "/" in name}
    if leaves >= {"kernel", "embedding"} or any(map(OF_LINEN.search, plain)):
        shapes = {name: tuple(tree.leaves[place].shape) for name, place in plain.items()}
        weights = [_Weight(plain[name], shapes[name], layout) for name, layout in linen.layouts(shapes).items()]
        found += sorted(weights, key=lambda one: one.layout.place)
    return found


def _axes(weight: _Weight, biases: set[tuple[str, tuple[int, ...]]]) -> str:
    layout, shape, rank = weight.layout, weight.shape, len(weight.shape)
    if layout.kind == "embedding":
        return "io" if rank == 2 else ""
    # Linen shows no types, so a stack of dense layers looks like a convolution.
    is_stack = rank == 3 and layout.framework == "linen" and layout.kind == "conv" and STACKED.search(layout.layer)
    if layout.axes and not is_stack:
        axes = "".join("o" if axis in ("out", "gate") else "i" for axis in layout.axes)
        return axes if {"o", "i"} <= set(axes) else ""
    if sum(length > 1 for length in shape) < 2:
        return ""
    pair = "oi" if layout.framework in OUTPUTS_FIRST else "io"
    with_bias = [(layout.layer, (length,)) in biases for length in shape[-2:]]
    if rank == 2 and sum(with_bias) == 1:  # a bias has one value for each output
        return "oi" if with_bias[0] else "io"
    if layout.framework in ("torch", "paddle") and _is_wrapped_kernel(weight, biases):
        return ("io" if layout.kind == "transposed conv" else "oi").ljust(rank, "i")
    if rank <= 3 or layout.kind == "linear" or STACKED.search(f"{layout.layer}.{layout.role}"):
        return "s" * (rank - 2) + pair
    return pair.replace("i", "i" * (rank - 1))


def _is_wrapped_kernel(weight: _Weight, biases: set[tuple[str, tuple[int, ...]]]) -> bool:
    """A convolution's, which weight norm or spectral norm has renamed, or whose class scripting has hidden."""
    layout = weight.layout
    has_bias = layout.role == "weight" and (layout.layer, weight.shape[:1]) in biases
    return layout.kind.endswith("conv") or "parametrizations" in weight.path or has_bias


def _squares_turned(weights: list[_Weight]) -> list[_Weight]:
    """A bias cannot show which way a square matrix lies, so the other unknown layers do, as in GPT-2's `Conv1D`."""
    unknown = [one for one in weights if not one.layout.axes and one.layout.role == "weight" and len(one.axes) == 2]
    squares = {one for one in unknown if one.shape[0] == one.shape[1]}
    ways = {one.axes for one in unknown if one not in squares}
    return [one._replace(axes=min(ways)) if one in squares and len(ways) == 1 else one for one in weights]


def _stacked(weights: list[_Weight]) -> set[_Weight]:
    """The kernels of the modules whose arrays all begin with one axis, which even a bias or a scale has."""
    modules: dict[tuple[str, ...], list[_Weight]] = {}
    for one in (one for one in weights if one.layout.framework in MAPPED):
        for depth in range(len(one.path) + 1):
            modules.setdefault(tuple(one.path[:depth]), []).append(one)
    found = set()
    for own in modules.values():
        kernels = [one for one in own if one.layout.role == "kernel"]
        vectors = [one for one in own if one.layout.role in ("bias", "scale")]
        has_axis = len({one.shape[:1] for one in own}) == 1 and all(len(one.shape) > 2 for one in kernels)
        if has_axis and all(one.shape[1:] for one in own) and any(math.prod(one.shape[1:]) > 1 for one in vectors):
            found.update(kernels)
    return found


def _stack_axes(kernel: _Weight) -> str:
    layout, rank = kernel.layout, len(kernel.shape) - 1
    if rank == 3 and layout.framework != "equinox" and kernel.path and kernel.path[-1] in ATTENTION:
        return "s" + ATTENTION[kernel.path[-1]]
    if layout.kind.endswith("conv") and layout.axes:  # the stack was taken for one more axis of space
        return "s" + "".join("o" if axis == "out" else "i" for axis in layout.axes).replace("i", "", 1)
    return "s" * (rank - 1) + ("oi" if layout.framework in OUTPUTS_FIRST else "io")


def _is_table(weight: _Weight) -> bool:
    """An embedding, or an array that is added or multiplied value by value."""
    layout = weight.layout
    if layout.axes or layout.role == "kernel":
        return layout.kind == "embedding"
    return bool(NO_MATRIX.search(weight.path[-1] if weight.path else "")) or weight.shape[0] == 1


def _output_layers(matrices: list[_Weight], embeddings: list[_Weight]) -> list[_Weight]:
    """By their names; or the layer that scores an embedding's rows; or the last, unless that is inside a block."""
    layers = [one for one in matrices if not one.layout.composite and "s" not in one.axes]
    read = {one.length("i") for one in matrices}
    if not embeddings and all("s" in one.axes and one.layout.role == "kernel" for one in matrices):
        layers = [one for one in matrices if one.length("o") not in read][-1:]  # an ensemble; a block's are all read
    named: dict[tuple[str, ...], _Weight] = {}
    for one in (one for one in matrices if not one.layout.composite):
        for depth, name in enumerate(one.path):
            if HEAD.fullmatch(name) and not (depth + 1 < len(one.path) and _is_numbered(one.path[:depth])):
                named[tuple(one.path[: depth + 1])] = one  # a head of several layers ends in its last
                break
    rows, widths = ({table.length(kind) for table in embeddings} for kind in "io")
    if named or not layers:  # a head that ends in a tied embedding has only hidden layers of its own
        return [
            one for name, one in named.items() if len(name) == len(one.path) or one.length("o") not in widths - rows
        ]
    outside = [one for one in layers if not _is_numbered(one.path[:-1])]
    scoring = [one for one in outside if one.layout.kind == "linear" and one.length("o") in rows - widths]
    if layers[0].layout.framework == "linen" and outside:  # its variables keep no order
        layers = sorted(outside, key=lambda one: _lateness(one, read))
    last = layers[-1]
    if scoring and last.length("o") not in rows and (last.length("o") in widths or last not in outside):
        return scoring[-1:]
    repeats = any(one is not last and _pattern(one) == _pattern(last) for one in layers)
    if last not in outside and (repeats or last.length("o") in widths - rows):
        return []
    # A model may list its output layer early, or have several. No layer reads their outputs, and those are few.
    ends = [one for one in outside if one.layout.kind == "linear" and one.length("o") not in read]
    fewest = min((one.length("o") for one in matrices if one.layout.kind == "linear"), default=0)
    last = next((one for one in ends if (one.length("i"), one.length("o")) == (last.length("o"), fewest)), last)
    beside = [one for one in ends if last in ends and last.length("i") == one.length("i") > 2 * one.length("o")]
    return [last, *beside]


def _lateness(weight: _Weight, read: set[int]) -> tuple[int, bool, bool, bool]:
    """Sorts Linen's layers. Their numbers, where they have any, give the order in which they were made."""
    name = weight.path[-1] if weight.path else "?"
    is_unread = not name[-1].isdigit() and weight.length("o") not in read
    return -len(weight.path), bool(LAST_IN_LINEN.fullmatch(name)), weight.layout.kind == "linear", is_unread


def _is_numbered(names: list[str]) -> bool:
    return any(name[-1].isdigit() for name in names)


def _pattern(weight: _Weight) -> tuple[str, list[str], tuple[int, ...]]:
    """Equal for the same layer of two blocks."""
    return re.sub(r"\d+", "", ".".join(weight.path[:-1])), weight.path[-1:], weight.shape
