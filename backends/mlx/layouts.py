"""How the layers of MLX lay out their arrays."""

from typing import Any

import mlx.core as mx
from mlx import nn

from unifiedopt.adapters import layout
from unifiedopt.adapters.layout import BIAS, MEAN, OFFSET, SCALE, SPACE, TABLE, VARIANCE, Layout, Role, kernel

_NORM = {"weight": SCALE, "bias": OFFSET, "running_mean": MEAN, "running_var": VARIANCE}
_CONV = {"weight": kernel("out", SPACE, "in"), "bias": BIAS}
LAYERS: dict[Any, Any] = {
    nn.Linear: ("linear", {"weight": kernel("out", "in"), "bias": BIAS}),
    (nn.Conv1d, nn.Conv2d, nn.Conv3d): ("conv", _CONV),
    (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d): ("transposed conv", _CONV),
    nn.Embedding: ("embedding", {"weight": TABLE}),
    nn.BatchNorm: ("batch norm", _NORM),
    (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.InstanceNorm): ("norm", _NORM),
    nn.PReLU: ("prelu", {"weight": Role("slope")}),
}


def layouts(module: Any) -> dict[str, Layout]:
    """The layout of each array of the module, by its dotted name."""
    found = {}
    for path, layer in module.named_modules():
        for own, array in layer.items():
            if isinstance(array, mx.array):
                meaning = layout.layout_of("mlx", path, path, layout.roles_of(layer, LAYERS), own, array.ndim)
                found[f"{path}.{own}".removeprefix(".")] = meaning
    return found
