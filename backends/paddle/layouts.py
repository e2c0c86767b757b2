"""The arrays of a Paddle layer, and how its sublayers lay them out."""

from typing import Any

from paddle import nn

from unifiedopt.adapters import layout
from unifiedopt.adapters.layout import BIAS, MEAN, OFFSET, SCALE, SPACE, TABLE, VARIANCE, Part, Role, kernel
from unifiedopt.weights.tree import without_wrappers

_NORM = {"weight": SCALE, "scale": SCALE, "bias": OFFSET, "_mean": MEAN, "_variance": VARIANCE}
_TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
LAYERS: dict[Any, Any] = {
    nn.Linear: ("linear", {"weight": kernel("in", "out"), "bias": BIAS}),
    nn.Bilinear: ("bilinear", {"weight": kernel("out", "left", "right"), "bias": BIAS}),
    _TRANSPOSED: ("transposed conv", {"weight": kernel("in", "out", SPACE), "bias": BIAS}),
    (nn.Conv1D, nn.Conv2D, nn.Conv3D): ("conv", {"weight": kernel("out", "in", SPACE), "bias": BIAS}),
    nn.Embedding: ("embedding", {"weight": TABLE}),
    (nn.layer.norm._BatchNormBase, nn.BatchNorm): ("batch norm", _NORM),
    (nn.LayerNorm, nn.GroupNorm, nn.layer.norm._InstanceNormBase): ("norm", _NORM),
    nn.PReLU: ("prelu", {"_weight": Role("slope")}),
    (nn.layer.rnn.RNNBase, nn.SimpleRNNCell, nn.LSTMCell, nn.GRUCell): lambda one: layout.recurrent(one._parameters),
}


def parts(model: Any, wrappers: tuple[str, ...]) -> list[Part]:
    """The parameters and the buffers that `state_dict` would have."""
    found: dict[int, Part] = {}
    sequentials: set[str] = set()
    for path, layer in model.named_sublayers(include_self=True):
        roles, sequence = layout.roles_of(layer, LAYERS), layout.sequence_of(path, sequentials)
        if type(layer).forward is nn.Sequential.forward:
            sequentials.add(path)
        for own_name, tensor in (layer._parameters | layer._buffers).items():
            if tensor is not None and own_name not in layer._non_persistable_buffer_names_set:
                name = without_wrappers(f"{path}.{own_name}".removeprefix("."), wrappers)
                meaning = layout.layout_of("paddle", name.rpartition(".")[0], sequence, roles, own_name, tensor.ndim)
                found.setdefault(id(tensor), Part(name, tensor, not tensor.stop_gradient, meaning))
    return list(found.values())
