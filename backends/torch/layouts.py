"""The arrays of a torch module, and how its layers lay them out."""

from typing import Any

from torch import nn

from unifiedopt.adapters import layout
from unifiedopt.adapters.layout import BIAS, MEAN, OFFSET, SCALE, SPACE, TABLE, VARIANCE, Part, Role, kernel
from unifiedopt.weights.tree import without_wrappers

_AFFINE = {"weight": SCALE, "bias": OFFSET}
_STATISTICS = {"running_mean": MEAN, "running_var": VARIANCE, "num_batches_tracked": Role("batches", (), True)}
LAYERS: dict[Any, Any] = {
    nn.Linear: ("linear", {"weight": kernel("out", "in"), "bias": BIAS}),
    nn.Bilinear: ("bilinear", {"weight": kernel("out", "left", "right"), "bias": BIAS}),
    nn.modules.conv._ConvTransposeNd: ("transposed conv", {"weight": kernel("in", "out", SPACE), "bias": BIAS}),
    nn.modules.conv._ConvNd: ("conv", {"weight": kernel("out", "in", SPACE), "bias": BIAS}),
    (nn.Embedding, nn.EmbeddingBag): ("embedding", {"weight": TABLE}),
    nn.modules.batchnorm._BatchNorm: ("batch norm", _AFFINE | _STATISTICS),
    (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.instancenorm._InstanceNorm): ("norm", _AFFINE | _STATISTICS),
    nn.PReLU: ("prelu", {"weight": Role("slope")}),
    (nn.RNNBase, nn.RNNCellBase): lambda layer: layout.recurrent(layer._parameters),
}


def parts(model: Any, wrappers: tuple[str, ...]) -> list[Part]:
    """The parameters, buffers and extra states that `state_dict` would have."""
    found: dict[int, Part] = {}
    sequentials: set[str] = set()
    for path, module in model.named_modules():
        roles, sequence = layout.roles_of(module, LAYERS), layout.sequence_of(path, sequentials)
        if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
            sequentials.add(path)
        for own_name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and own_name not in module._non_persistent_buffers_set:
                name = without_wrappers(f"{path}.{own_name}".removeprefix("."), wrappers)
                meaning = layout.layout_of("torch", name.rpartition(".")[0], sequence, roles, own_name, tensor.ndim)
                found.setdefault(id(tensor), Part(name, tensor, tensor.requires_grad, meaning))
        if all(getattr(type(module), f) is not getattr(nn.Module, f) for f in ("get_extra_state", "set_extra_state")):
            name = without_wrappers(f"{path}._extra_state".removeprefix("."), wrappers)
            found[id(module)] = Part(name, module, False, is_extra_state=True)
    return list(found.values())
