"""The variables of a Keras model, and how its layers lay them out."""

from collections.abc import Iterator
from typing import Any

from keras import layers

from unifiedopt.adapters import layout
from unifiedopt.adapters.layout import BIAS, MEAN, OFFSET, SCALE, SPACE, TABLE, VARIANCE, Layout, Role, Roles, kernel

FLATTENED = (
    "follows a Keras Flatten, which orders a feature map by position and then channel; torch and Paddle order it "
    "by channel and then position, unless the model permutes it"
)


def _of_any_rank(pattern: str) -> tuple[type, ...]:
    return tuple(getattr(layers, pattern.format(rank)) for rank in (1, 2, 3) if hasattr(layers, pattern.format(rank)))


def _depthwise(layer: Any) -> Roles:
    """In torch and Paddle, a depthwise convolution is a grouped one with one input channel in each group."""
    role = kernel(SPACE, "out", "in" if layer.depth_multiplier == 1 else "out")
    return "conv", {"kernel": role, "depthwise_kernel": role, "pointwise_kernel": _CONV["kernel"], "bias": BIAS}


_CONV = {"kernel": kernel(SPACE, "in", "out"), "bias": BIAS}
_NORM = {"gamma": SCALE, "scale": SCALE, "beta": OFFSET, "moving_mean": MEAN, "moving_variance": VARIANCE}
_NORMS = ("LayerNormalization", "GroupNormalization", "RMSNormalization")
LAYERS: dict[Any, Any] = {
    layers.Dense: ("linear", {"kernel": kernel("in", "out"), "bias": BIAS}),
    _of_any_rank("Conv{}D"): ("conv", _CONV),
    _of_any_rank("Conv{}DTranspose"): ("transposed conv", {"kernel": kernel(SPACE, "out", "in"), "bias": BIAS}),
    _of_any_rank("DepthwiseConv{}D") + _of_any_rank("SeparableConv{}D"): _depthwise,
    layers.Embedding: ("embedding", {"embeddings": TABLE}),
    layers.BatchNormalization: ("batch norm", _NORM),
    tuple(getattr(layers, name) for name in _NORMS if hasattr(layers, name)): ("norm", _NORM),
    layers.PReLU: ("prelu", {"alpha": Role("slope")}),
}


def layouts(model: Any) -> dict[int, Layout]:
    """The layout of each variable of `model.weights`, by its id."""
    found: dict[int, Layout] = {}
    map_format = caveat = None
    for path, layer in _layers(model, "", set()):
        roles = layout.roles_of(layer, LAYERS)
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
            # A separable convolution is two layers in torch and Paddle.
            where = f"{path}.depthwise" if variable.name == "depthwise_kernel" else path
            meaning = layout.layout_of("tensorflow", where, roles, variable.name, len(variable.shape))
            found.setdefault(id(variable), meaning._replace(caveat=caveat if meaning.role == "kernel" else None))
        if roles[0].endswith("conv"):
            map_format, caveat = layer.data_format, None
        elif isinstance(layer, layers.Dense | layers.Permute):
            map_format = caveat = None
        elif isinstance(layer, layers.Flatten) and layer.data_format == map_format and _mixes_axes(layer):
            caveat = FLATTENED
    return found


def _layers(layer: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Each layer with its dotted path, depth first, in the order of `model.weights`."""
    if id(layer) not in seen:
        seen.add(id(layer))
        yield path, layer
        for child in layer._layers:
            yield from _layers(child, f"{path}.{child.name}".removeprefix("."), seen)


def _mixes_axes(flatten: Any) -> bool:
    shapes = (flatten._build_shapes_dict or {}).values()
    return all(sum(length != 1 for length in shape[1:]) > 1 for shape in shapes)
