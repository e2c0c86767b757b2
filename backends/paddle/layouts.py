"""The arrays of a Paddle layer, and how its sublayers lay them out."""

from collections.abc import Callable
from typing import Any

from paddle import nn

from unifiedopt.adapters import layout
from unifiedopt.adapters.layers import Layers
from unifiedopt.adapters.layout import BIAS, MEAN, OFFSET, SCALE, SPACE, TABLE, VARIANCE, Flow, Kind, Part, Role, kernel


def _conv(name: str, *axes: str) -> Callable[[Any], Kind]:
    roles = {"weight": kernel(*axes, SPACE), "bias": BIAS}
    return lambda layer: Kind(name, roles, data_format=layout.LAST if layer._data_format[-1] == "C" else layout.FIRST)


def _recurrent(layer: Any) -> Kind:
    cell = next(one for one in layer.sublayers(include_self=True) if isinstance(one, nn.RNNCellBase))
    mode = "LSTM" if isinstance(cell, nn.LSTMCell) else "GRU" if isinstance(cell, nn.GRUCell) else "RNN"
    kind = layout.recurrent(mode, layer._parameters, activation=getattr(cell, "activation", "tanh"))
    return kind._replace(composites={}) if getattr(cell, "proj_size", 0) else kind


_NORM = {"weight": SCALE, "scale": SCALE, "bias": OFFSET, "_mean": MEAN, "_variance": VARIANCE}
KINDS: dict[Any, Any] = {
    nn.Linear: Kind("linear", {"weight": kernel("in", "out"), "bias": BIAS}),
    nn.Bilinear: Kind("bilinear", {"weight": kernel("out", "left", "right"), "bias": BIAS}),
    (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose): _conv("transposed conv", "in", "out"),
    (nn.Conv1D, nn.Conv2D, nn.Conv3D): _conv("conv", "out", "in"),
    nn.Embedding: Kind("embedding", {"weight": TABLE}),
    (nn.layer.norm._BatchNormBase, nn.BatchNorm): layout.norm("batch norm", _NORM, "_epsilon"),
    (nn.LayerNorm, nn.GroupNorm, nn.layer.norm._InstanceNormBase): layout.norm("norm", _NORM, "_epsilon"),
    nn.PReLU: Kind("prelu", {"_weight": Role("slope")}, Flow.KEEPS),
    (nn.layer.rnn.RNNBase, nn.SimpleRNNCell, nn.LSTMCell, nn.GRUCell): _recurrent,
    nn.MultiHeadAttention: lambda layer: layout.attention(layer.num_heads),
    nn.Sequential: Kind(flow=Flow.CHAIN),
    layout.classes(nn, "Transformer.*|BiRNN"): Kind(flow=Flow.ORDERED),
    nn.LayerList: Kind(flow=Flow.LIST),
    layout.classes(nn, layout.ELEMENTWISE): Kind(flow=Flow.KEEPS),
    layout.classes(nn, layout.SPATIAL): Kind(flow=Flow.KEEPS_CHANNELS),
    nn.Flatten: lambda one: Kind(flow=Flow.FLATTENS if (one.start_axis, one.stop_axis) == (1, -1) else Flow.UNKNOWN),
    nn.Unflatten: Kind(flow=Flow.UNFLATTENS),
}


def _arrays(layer: Any) -> dict[str, Any]:
    own = (layer._parameters | layer._buffers).items()
    return {name: one for name, one in own if one is not None and name not in layer._non_persistable_buffer_names_set}


LAYERS = Layers(
    "paddle",
    lambda layer: layout.kind_of(layer, KINDS),
    lambda layer: [(name, child) for name, child in layer._sub_layers.items() if child is not None],
    lambda layer: {name: tensor.ndim for name, tensor in _arrays(layer).items()},
)


def parts(model: Any, wrappers: tuple[str, ...]) -> list[Part]:
    """The parameters and the buffers that `state_dict` would have."""
    found: dict[int, Part] = {}
    for node in LAYERS.of(model, wrappers):
        for own, tensor in _arrays(node.layer).items():
            found.setdefault(id(tensor), Part(node.name(own), tensor, not tensor.stop_gradient, node.layouts[own]))
    return list(found.values())
