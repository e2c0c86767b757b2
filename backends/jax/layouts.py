"""How the layers of Flax and Equinox lay out their arrays."""

import sys
from collections.abc import Mapping
from typing import Any

from unifiedopt.adapters import layout
from unifiedopt.adapters.layout import BIAS, MEAN, OFFSET, SCALE, SPACE, TABLE, VARIANCE, Layout, kernel

_NORM = {"scale": SCALE, "weight": SCALE, "bias": OFFSET, "mean": MEAN, "var": VARIANCE}


def layouts(model: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, Layout]:
    """The layout of each array of an NNX or Equinox model, or of Linen's variables, by its name."""
    if isinstance(model, Mapping):
        return {}
    nnx = sys.modules.get("flax.nnx")
    if not (nnx and isinstance(model, nnx.Module)):
        return {}
    table = {
        nnx.Linear: ("linear", {"kernel": kernel("in", "out"), "bias": BIAS}),
        nnx.Conv: ("conv", {"kernel": kernel(SPACE, "in", "out"), "bias": BIAS}),
        nnx.Embed: ("embedding", {"embedding": TABLE}),
        nnx.BatchNorm: ("batch norm", _NORM),
        (nnx.LayerNorm, nnx.GroupNorm, nnx.RMSNorm): ("norm", _NORM),
    }
    modules = {".".join(map(str, path)): module for path, module in nnx.iter_modules(model)}
    found = {}
    for name, shape in shapes.items():
        path, _, own = name.removesuffix("/value").replace("/", ".").rpartition(".")
        found[name] = layout.layout_of("flax", path, path, layout.roles_of(modules.get(path), table), own, len(shape))
    return found
