"""The variables of a Keras model, and how its layers lay them out."""

import math
from collections.abc import Iterator
from typing import Any

from keras import Sequential, layers

from unifiedopt.adapters import layout
from unifiedopt.adapters.layout import BIAS, MEAN, OFFSET, SCALE, SPACE, TABLE, VARIANCE, Layout, Role, Roles, kernel

FLATTENED = (
    "follows a Keras Flatten or Reshape, which orders a feature map by position and then channel; torch and Paddle "
    "order it by channel and then position, unless the model permutes it"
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
    sequentials: set[str] = set()
    map_format = caveat = None  # of the last convolution and Flatten, until a Dense or a Permute follows
    flattened: dict[int, int] = {}  # the channels of each flattened feature map by its size, to find a second head
    for path, layer in _layers(model, "", set()):
        roles, sequence = layout.roles_of(layer, LAYERS), layout.sequence_of(path, sequentials)
        if _is_chain(layer):
            sequentials.add(path)
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
            # A separable convolution is two layers in torch and Paddle.
            where = f"{path}.depthwise" if variable.name == "depthwise_kernel" else path
            meaning = layout.layout_of("tensorflow", where, sequence, roles, variable.name, len(variable.shape))
            reads_vector = meaning.axes in (("in", "out"), ("channel",))
            channels = flattened.get(variable.shape[0]) if reads_vector else None
            if meaning.role != "bias" and (caveat or channels):
                meaning = meaning._replace(caveat=FLATTENED, channels=channels)
            found.setdefault(id(variable), meaning)
            if meaning.role in ("kernel", "table"):  # from here on, an input of this size may be this layer's output
                flattened.pop(variable.shape[-1], None)
        if roles[0].endswith("conv"):
            map_format, caveat = layer.data_format, None
        elif isinstance(layer, layers.Dense | layers.Permute):
            map_format = caveat = None
        elif _flattens(layer, map_format):
            shapes = [layer.input.shape] if layer._inbound_nodes else (layer._build_shapes_dict or {}).values()
            shape = next(iter(shapes), ())[1:]
            if not shape or sum(length != 1 for length in shape) > 1:
                caveat = FLATTENED
            if caveat and shape and None not in shape:
                flattened[math.prod(shape)] = shape[-1 if map_format == "channels_last" else 0]
    return found


def _layers(layer: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Each layer with its dotted path, depth first, in the order of `model.weights`."""
    if id(layer) not in seen:
        seen.add(id(layer))
        yield path, layer
        for child in layer._layers:
            yield from _layers(child, f"{path}.{child.name}".removeprefix("."), seen)


def _flattens(layer: Any, map_format: str | None) -> bool:
    """Whether it makes a vector of a feature map of that format, by position and then channel."""
    if isinstance(layer, layers.Reshape):
        return len(layer.target_shape) == 1 and map_format == "channels_last"
    return isinstance(layer, layers.Flatten) and layer.data_format == map_format


def _is_chain(layer: Any) -> bool:
    """Whether it runs its layers one after another: a Sequential, or a functional model with no parallel layers."""
    if isinstance(layer, Sequential):
        return type(layer).call is Sequential.call
    return {len(nodes) for nodes in getattr(layer, "_nodes_by_depth", {}).values()} == {1}
