"""How the layers of MLX lay out their arrays."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn

from unifiedopt.adapters import layout
from unifiedopt.adapters.layers import Layers, joined
from unifiedopt.adapters.layout import BIAS, MEAN, OFFSET, SCALE, SPACE, TABLE, VARIANCE, Flow, Kind, Layout, Role

_NORM = {"weight": SCALE, "bias": OFFSET, "running_mean": MEAN, "running_var": VARIANCE}
_CONV = {"weight": layout.kernel("out", SPACE, "in"), "bias": BIAS}


def _cell(kind: str, names: str, **settings: Any) -> Kind:
    arrays = dict(zip(names.split(), ("input kernel", "hidden kernel", "input bias", layout.RESET_BIAS)))
    roles = {name: Role(name, ("gate", "in") if "kernel" in held else ("gate",)) for name, held in arrays.items()}
    return Kind("recurrent", roles, composites=layout.cell(kind, arrays, **settings))


KINDS: dict[Any, Any] = {
    nn.Linear: Kind("linear", {"weight": layout.kernel("out", "in"), "bias": BIAS}),
    layout.classes(nn, r"Conv\dd"): Kind("conv", _CONV, data_format=layout.LAST),
    layout.classes(nn, r"ConvTranspose\dd"): Kind("transposed conv", _CONV, data_format=layout.LAST),
    nn.Embedding: Kind("embedding", {"weight": TABLE}),
    nn.BatchNorm: layout.norm("batch norm", _NORM, "eps"),
    (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.InstanceNorm): layout.norm("norm", _NORM, "eps"),
    nn.PReLU: Kind("prelu", {"weight": Role("slope")}),
    nn.MultiHeadAttention: lambda layer: layout.attention(layer.num_heads),
    nn.RNN: lambda layer: _cell("RNN", "Wxh Whh bias", activation=layout.activation(layer.nonlinearity)),
    nn.LSTM: _cell("LSTM", "Wx Wh bias"),
    nn.GRU: _cell("GRU", "Wx Wh b bhn"),
    layout.classes(nn, "Sequential|Transformer.*"): Kind(flow=Flow.ORDERED),
}


def _inside(value: Any, kind: type, path: str = "") -> Iterator[tuple[str, Any]]:
    """What a module holds of this kind, by dotted name, without looking into other modules."""
    if path and isinstance(value, kind):
        yield path, value
    elif isinstance(value, dict | list | tuple) and not (path and isinstance(value, nn.Module)):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _inside(inner, kind, joined(path, str(key)))


LAYERS = Layers(
    "mlx",
    lambda layer: layout.kind_of(layer, KINDS),
    lambda layer: _inside(layer, nn.Module),
    lambda layer: {name: array.ndim for name, array in _inside(layer, mx.array)},
)


def layouts(module: Any) -> dict[str, Layout]:
    """The layout of each array of the module, by its dotted name."""
    return {node.name(own): meaning for node in LAYERS.of(module) for own, meaning in node.layouts.items()}
