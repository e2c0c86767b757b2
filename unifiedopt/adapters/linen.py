"""The layers of Flax Linen. Its variables are plain dicts, so only their names show what they are."""

import re
from collections.abc import Mapping
from typing import Any

from unifiedopt.adapters import layout
from unifiedopt.adapters.layers import Layers, joined
from unifiedopt.adapters.layout import BIAS, LAST, MEAN, OFFSET, SCALE, SPACE, TABLE, VARIANCE, Flow, Kind, Layout, Role

COLLECTIONS = ("params", "batch_stats")
NORM = {"scale": SCALE, "bias": OFFSET, "mean": MEAN, "var": VARIANCE}
DIRECTIONS = ["forward_rnn", "backward_rnn"]
CELLS = {"LSTM": "hf hg hi ho if ig ii io", "GRU": "hn hr hz in ir iz", "RNN": "h i"}
"""The names of each cell's dense layers: "i" or "h" for what they read, and their gate."""


class _Scope:
    def __init__(self, name: str, parent: "_Scope | None") -> None:
        self.name, self.parent = name, parent
        self.children: dict[str, _Scope] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.names: dict[str, str] = {}


def layouts(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Layout]:
    """By each array's path, with "/" between the keys. Empty if no layer is recognised."""
    root = _Scope("", None)
    for name, shape in shapes.items():
        *keys, own = (name.removesuffix("/value") if _is_nnx(name) else name).split("/")
        scope = root
        for key in (key for key in keys if key not in COLLECTIONS):
            scope = scope.children.setdefault(key, _Scope(key, scope))
        scope.shapes[own], scope.names[own] = shape, name
    nodes = Layers(
        "linen", _kind, _children, lambda scope: {own: len(shape) for own, shape in scope.shapes.items()}
    ).of(root)
    found = {node.layer.names[own]: meaning for node in nodes for own, meaning in node.layouts.items()}
    return found if any(one.role in ("kernel", "table", "mean") for one in found.values()) else {}


def gate_by_gate(kind: str, names: Any, **settings: Any) -> Kind:
    """A cell with a dense layer for each gate."""
    arrays: dict[str, str] = {}
    for name in names:
        side, gate = {"i": "input", "h": "hidden"}[name[0]], name[1:2]
        arrays |= {joined(name, role): f"{side} {role} {gate}" for role in ("kernel", "bias")}
    return Kind(composites=layout.cell(kind, arrays, **settings))


def _is_nnx(name: str) -> bool:
    """In an `nnx.State`, each array is the `value` of a variable."""
    return name.split("/")[-2:][0] in (*NORM, "kernel", "embedding")


def _children(scope: _Scope) -> list[tuple[str, _Scope]]:
    def place(name: str) -> Any:
        numbered = [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
        return name == DIRECTIONS[1], numbered

    return [(name, scope.children[name]) for name in sorted(scope.children, key=place)]


def _kind(scope: _Scope) -> Kind:
    arrays, inner = scope.shapes, scope.children.keys()
    if "kernel" in arrays and arrays.keys() <= {"kernel", "bias"}:
        return _with_kernel(scope, len(arrays["kernel"]))
    if arrays.keys() == {"embedding"}:
        return Kind("embedding", {"embedding": TABLE})
    if arrays.keys() == {"negative_slope"}:
        return Kind("prelu", {"negative_slope": Role("slope")})
    if arrays and arrays.keys() <= NORM.keys() and (arrays.keys() != {"bias"} or "Norm" in scope.name):
        return Kind("batch norm" if "mean" in arrays or scope.name.startswith("BatchNorm") else "norm", NORM)
    for kind, names in CELLS.items():
        if inner == set(names.split()):
            return gate_by_gate(kind, sorted(inner, reverse=True), activation=None, gate_activation=None)
    if _is_attention(scope):
        return layout.attention(scope.children["query"].shapes["kernel"][-2])
    if inner == set(DIRECTIONS) or all(re.fullmatch(r"layers_\d+", name) for name in inner):  # as in a Sequential
        return Kind(flow=Flow.ORDERED)
    return Kind()


def _is_attention(scope: _Scope) -> bool:
    inner = scope.children
    return all(name in inner and len(inner[name].shapes.get("kernel", ())) == 3 for name in ("query", "key", "out"))


def _with_kernel(scope: _Scope, rank: int) -> Kind:
    if scope.parent and _is_attention(scope.parent):
        axes = ("in", "in" if scope.name == "out" else "out", "out")
        return Kind("linear", {"kernel": layout.kernel(*axes), "bias": BIAS})
    if rank == 2:
        return Kind("linear", {"kernel": layout.kernel("in", "out"), "bias": BIAS})
    if scope.name.startswith("ConvTranspose"):  # the layout depends on `transpose_kernel`, which no array shows
        return Kind("transposed conv", {"kernel": layout.kernel(), "bias": BIAS}, data_format=LAST)
    if re.match("DenseGeneral|Einsum|ConvLocal", scope.name):
        return Kind()
    return Kind("conv", {"kernel": layout.kernel(SPACE, "in", "out"), "bias": BIAS}, data_format=LAST)
