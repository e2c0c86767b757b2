"""The arrays of a torch module, and how its layers lay them out."""

from typing import Any

from torch import nn

from unifiedopt.adapters import layout
from unifiedopt.adapters.layers import Layers
from unifiedopt.adapters.layout import (
    BIAS,
    FIRST,
    MEAN,
    OFFSET,
    SCALE,
    SPACE,
    TABLE,
    VARIANCE,
    Composite,
    Flow,
    Kind,
    Part,
    Role,
    classes,
    kernel,
)
from unifiedopt.errors import InvalidValueError


def _recurrent(layer: Any) -> Kind:
    mode = (
        "LSTM"
        if isinstance(layer, nn.LSTM | nn.LSTMCell)
        else "GRU"
        if isinstance(layer, nn.GRU | nn.GRUCell)
        else "RNN"
    )
    kind = layout.recurrent(mode, layer._parameters.keys(), activation=getattr(layer, "nonlinearity", "tanh"))
    return kind._replace(composites={}) if getattr(layer, "proj_size", 0) else kind


def _attention(layer: Any) -> Kind:
    settings = layout.attention(layer.num_heads, "add_zero_attn=True" if layer.add_zero_attn else "usual").settings
    inner = "query", "key", "value"
    blocks: dict[str, tuple[str, ...]] = {f"{name[0]}_proj_weight": (f"{name} kernel",) for name in inner}
    blocks |= {f"in_proj_{own}": tuple(f"{name} {role}" for name in inner) for own, role in _NAMES.items()}
    roles = {name: Role(name, ("out", "in") if name.endswith("weight") else ("out",)) for name in blocks}
    blocks |= {f"out_proj.{own}": (f"output {role}",) for own, role in _NAMES.items()}
    composites = {name: Composite("", "attention", own, layout.known(settings)) for name, own in blocks.items()}
    return Kind("other", roles, composites=composites)


_NAMES = {"weight": "kernel", "bias": "bias"}
_NORM = {"weight": SCALE, "bias": OFFSET, "running_mean": MEAN, "running_var": VARIANCE}
_NORM["num_batches_tracked"] = Role("batches", (), True)
_NORMS = nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.instancenorm._InstanceNorm
_TRANSPOSED = {"weight": kernel("in", "out", SPACE), "bias": BIAS}
KINDS: dict[Any, Any] = {
    nn.Linear: Kind("linear", {"weight": kernel("out", "in"), "bias": BIAS}),
    nn.Bilinear: Kind("bilinear", {"weight": kernel("out", "left", "right"), "bias": BIAS}),
    nn.modules.conv._ConvTransposeNd: Kind("transposed conv", _TRANSPOSED, data_format=FIRST),
    nn.modules.conv._ConvNd: Kind("conv", {"weight": kernel("out", "in", SPACE), "bias": BIAS}, data_format=FIRST),
    (nn.Embedding, nn.EmbeddingBag): Kind("embedding", {"weight": TABLE}),
    nn.modules.batchnorm._BatchNorm: layout.norm("batch norm", _NORM, "eps"),
    _NORMS: layout.norm("norm", _NORM, "eps"),
    nn.PReLU: Kind("prelu", {"weight": Role("slope")}, Flow.KEEPS),
    (nn.RNNBase, nn.RNNCellBase): _recurrent,
    nn.MultiheadAttention: _attention,
    nn.Sequential: Kind(flow=Flow.CHAIN),
    classes(nn, "Transformer.*"): Kind(flow=Flow.ORDERED),
    nn.ModuleList: Kind(flow=Flow.LIST),
    classes(nn, layout.ELEMENTWISE): Kind(flow=Flow.KEEPS),
    classes(nn, layout.SPATIAL): Kind(flow=Flow.KEEPS_CHANNELS),
    nn.Flatten: lambda layer: Kind(flow=Flow.FLATTENS if (layer.start_dim, layer.end_dim) == (1, -1) else Flow.UNKNOWN),
    nn.Unflatten: Kind(flow=Flow.UNFLATTENS),
}


def _arrays(module: Any) -> dict[str, Any]:
    own = (*module._parameters.items(), *module._buffers.items())
    return {name: one for name, one in own if one is not None and name not in module._non_persistent_buffers_set}


LAYERS = Layers(
    "torch",
    lambda module: layout.kind_of(module, KINDS),
    lambda module: [(name, child) for name, child in module._modules.items() if child is not None],
    lambda module: {name: tensor.ndim for name, tensor in _arrays(module).items()},
)


def parts(model: Any, wrappers: tuple[str, ...]) -> list[Part]:
    """The parameters, buffers and extra states that `state_dict` would have."""
    found: dict[int, Part] = {}
    for node in LAYERS.of(model, wrappers):
        module = node.layer
        for own, tensor in _arrays(module).items():
            if nn.parameter.is_lazy(tensor):
                raise InvalidValueError(f"weight {node.name(own)!r} has no shape yet; call the model once first")
            part = Part(node.name(own), tensor, tensor.requires_grad, node.layouts[own])
            first = found.setdefault(id(tensor), part)
            if node.kind.name == "embedding" and first.layout and first.layout.kind == "linear":
                found[id(tensor)] = first._replace(layout=part.layout)  # elsewhere, a tied head is no layer
        if all(getattr(type(module), f) is not getattr(nn.Module, f) for f in ("get_extra_state", "set_extra_state")):
            found[id(module)] = Part(node.name("_extra_state"), module, False, is_extra_state=True)
    return list(found.values())
