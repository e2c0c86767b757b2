"""How the layers of Flax and Equinox lay out their arrays."""

import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from unifiedopt.adapters import layout, linen
from unifiedopt.adapters.layers import Layers, Node
from unifiedopt.adapters.layout import (
    BIAS,
    FIRST,
    LAST,
    OFFSET,
    REVERSED_SPACE,
    SCALE,
    SPACE,
    TABLE,
    Flow,
    Kind,
    Layout,
    Role,
    kernel,
)


def layouts(model: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, Layout]:
    """The layout of each array of an NNX or Equinox model, or of Linen's variables, by its name."""
    if isinstance(model, Mapping):
        return linen.layouts(shapes)
    found = {node.name(own): meaning for node in nodes(model) for own, meaning in node.layouts.items()}
    paths = {name: name.replace("/", ".") for name in shapes}
    paths = {name: path if path in found else path.removesuffix(".value") for name, path in paths.items()}
    return {name: found[path] for name, path in paths.items() if path in found}


def nodes(model: Any) -> list[Node]:
    """The layers of an NNX or Equinox model. Any other pytree has none."""
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
        return list(_layers("flax", nnx.Module, _nnx_kinds(nnx)).of(model))
    if (equinox := sys.modules.get("equinox")) and isinstance(model, equinox.Module):
        return list(_layers("equinox", equinox.Module, _equinox_kinds(equinox.nn)).of(model))
    return []


def _layers(framework: str, module: type, kinds: dict[Any, Any]) -> Layers:
    def children(layer: Any) -> list[tuple[str, Any]]:
        found = [(name, value) for name, value in _attributes(layer) if isinstance(value, module)]
        return sorted(found, key=lambda child: child[0] == linen.DIRECTIONS[1])

    def ranks(layer: Any) -> dict[str, int]:
        values = ((name, value) for name, value in _attributes(layer) if not isinstance(value, module))
        leaves = ((name, jax.tree_util.tree_leaves(value)) for name, value in values)
        return {name: own[0].ndim for name, own in leaves if len(own) == 1 and hasattr(own[0], "ndim")}

    return Layers(framework, lambda layer: layout.kind_of(layer, kinds), children, ranks)


def _attributes(layer: Any) -> Iterator[tuple[str, Any]]:
    """With those in lists and dicts under dotted names."""

    def spread(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        is_list = isinstance(value, list | tuple) or (type(value).__name__ == "List" and hasattr(value, "append"))
        if is_list or isinstance(value, dict):
            for key, inner in enumerate(value) if is_list else value.items():
                yield from spread(f"{name}.{key}", inner)
        else:
            yield name, value

    fields = [field.name for field in dataclasses.fields(layer)] if dataclasses.is_dataclass(layer) else []
    for name in dict.fromkeys([*fields, *vars(layer)]):
        if not str(name).startswith(("_pytree__", "_object__")):
            yield from spread(str(name), vars(layer).get(name))


@functools.cache
def _nnx_kinds(nnx: Any) -> dict[Any, Any]:
    def general(layer: Any) -> Kind:
        axes = ["in"] * len(layer.in_features) + ["out"] * len(layer.out_features)
        return Kind() if layer.batch_axis else Kind("linear", {"kernel": kernel(*axes), "bias": BIAS})

    def transposed(layer: Any) -> Kind:
        axes = (SPACE, "out", "in") if layer.transpose_kernel else (REVERSED_SPACE, "in", "out")
        return Kind("transposed conv", {"kernel": kernel(*axes), "bias": BIAS}, data_format=LAST)

    def settings(cell: Any) -> dict[str, Any]:
        return {
            "activation": layout.activation(cell.activation_fn),
            "gate_activation": layout.activation(getattr(cell, "gate_fn", None)),
            "formula": "residual=True" if getattr(cell, "residual", False) else "usual",
        }

    def fused(kind: str) -> Any:
        sides = {"dense_i": "input", "dense_h": "hidden"}
        arrays = {f"{name}.{role}": f"{side} {role}" for name, side in sides.items() for role in ("kernel", "bias")}
        return lambda cell: Kind(composites=layout.cell(kind, arrays, **settings(cell)))

    gates = "ii", "if_", "ig", "io", "hi", "hf", "hg", "ho"
    return {
        nnx.Linear: Kind("linear", {"kernel": kernel("in", "out"), "bias": BIAS}),
        nnx.LinearGeneral: general,
        nnx.Conv: Kind("conv", {"kernel": kernel(SPACE, "in", "out"), "bias": BIAS}, data_format=LAST),
        nnx.ConvTranspose: transposed,
        nnx.Embed: Kind("embedding", {"embedding": TABLE}),
        nnx.BatchNorm: layout.norm("batch norm", linen.NORM, "epsilon"),
        layout.classes(nnx, "(Layer|Group|RMS|Instance)Norm"): layout.norm("norm", linen.NORM, "epsilon"),
        layout.classes(nnx, "PReLU"): Kind("prelu", {"negative_slope": Role("slope")}),
        nnx.MultiHeadAttention: lambda layer: layout.attention(layer.num_heads),
        nnx.LSTMCell: lambda cell: linen.gate_by_gate("LSTM", gates, **settings(cell)),
        nnx.OptimizedLSTMCell: fused("LSTM"),
        nnx.GRUCell: fused("GRU"),
        nnx.SimpleCell: fused("RNN"),
        (nnx.Sequential, nnx.Bidirectional): Kind(flow=Flow.ORDERED),
    }


@functools.cache
def _equinox_kinds(nn: Any) -> dict[Any, Any]:
    def cell(kind: str) -> Kind:
        arrays = {"weight_ih": "input kernel", "weight_hh": "hidden kernel", "bias": "input bias"}
        roles = {name: Role(name, ("gate", "in")) for name in arrays} | {"bias": BIAS, "bias_n": Role("bias_n")}
        return Kind("recurrent", roles, composites=layout.cell(kind, arrays | {"bias_n": "hidden bias n"}))

    norm = {"weight": SCALE, "bias": OFFSET}
    transposed = {"weight": kernel("out", "in", REVERSED_SPACE), "bias": BIAS}
    return {
        nn.Linear: Kind("linear", {"weight": kernel("out", "in"), "bias": BIAS}),
        nn.Conv: Kind("conv", {"weight": kernel("out", "in", SPACE), "bias": BIAS}, data_format=FIRST),
        nn.ConvTranspose: Kind("transposed conv", transposed, data_format=FIRST),
        nn.Embedding: Kind("embedding", {"weight": TABLE}),
        nn.BatchNorm: layout.norm("batch norm", norm, "eps"),
        (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm): layout.norm("norm", norm, "eps"),
        nn.PReLU: Kind("prelu", {"negative_slope": Role("slope")}),
        nn.MultiheadAttention: lambda layer: layout.attention(layer.num_heads),
        nn.LSTMCell: cell("LSTM"),
        nn.GRUCell: cell("GRU"),
        (nn.Sequential, nn.MLP): Kind(flow=Flow.ORDERED),
    }
