"""The variables of a Keras model, and how its layers lay them out. That is the same on every backend of Keras."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from keras import Function, Layer, Sequential, layers

from unifiedopt.adapters import layout
from unifiedopt.adapters.layers import Layers, Node
from unifiedopt.adapters.layout import (
    BIAS,
    FIRST,
    LAST,
    MEAN,
    OFFSET,
    SCALE,
    SPACE,
    TABLE,
    VARIANCE,
    VECTOR,
    Flow,
    Kind,
    Layout,
    Role,
    classes,
    kernel,
)

FLATTENED = "follows a Keras Flatten or Reshape, which orders a feature map by position and then channel"


def _conv(name: str, *axes: str) -> Callable[[Any], Kind]:
    return lambda layer: Kind(name, {"kernel": kernel(SPACE, *axes), "bias": BIAS}, data_format=layer.data_format)


def _depthwise(layer: Any) -> Kind:
    """In the other frameworks, a depthwise convolution is a grouped one with one input channel in each group."""
    role = kernel(SPACE, "out", "in" if layer.depth_multiplier == 1 else "out")
    roles = {"kernel": role, "depthwise_kernel": role, "pointwise_kernel": kernel(SPACE, "in", "out"), "bias": BIAS}
    return Kind("conv", roles, data_format=layer.data_format)


def _einsum(layer: Any) -> Kind:
    """It is a linear layer if it turns the last axes of its input into the last axes of its output."""
    given, own, result = re.split(",|->", layer.equation)
    inner, outer = ("".join(axis for axis in own if axis in side) for side in (given, result))
    if not (own == inner + outer and given.endswith(inner) and result == given.removesuffix(inner) + outer):
        return Kind()
    return Kind("linear", {"kernel": kernel(*["in"] * len(inner), *["out"] * len(outer)), "bias": BIAS})


def _cell(layer: Any) -> Kind:
    kind = "LSTM" if isinstance(layer, layers.LSTMCell) else "GRU" if isinstance(layer, layers.GRUCell) else "RNN"
    has_two = getattr(layer, "reset_after", False)
    arrays = {"kernel": "input kernel", "recurrent_kernel": "hidden kernel"}
    arrays["bias"] = "input bias, hidden bias" if has_two else "input bias"
    composites = layout.cell(
        kind,
        arrays,
        gates="zrn" if kind == "GRU" else "",
        activation=layout.activation(layer.activation),
        gate_activation=layout.activation(getattr(layer, "recurrent_activation", None)),
        formula="reset_after=False" if kind == "GRU" and not has_two else "usual",
    )
    roles = {name: Role(name, ("in", "gate")) for name in arrays} | {"bias": BIAS}
    return Kind("recurrent", roles, composites=composites)


def _graph(layer: Any) -> Kind:
    """A functional model with no parallel layers runs them in order. Between them it may have plain operations."""
    if {len(nodes) for nodes in layer._nodes_by_depth.values()} != {1}:
        return Kind()
    return Kind(flow=Flow.CHAIN if _is_all_layers(layer) else Flow.ORDERED)


def _is_all_layers(graph: Any) -> bool:
    return all(isinstance(operation, Layer) for operation in graph.operations)


_NORM = {"gamma": SCALE, "scale": SCALE, "beta": OFFSET, "moving_mean": MEAN, "moving_variance": VARIANCE}
KINDS: dict[Any, Any] = {
    layers.Dense: Kind("linear", {"kernel": kernel("in", "out"), "bias": BIAS}),
    layers.EinsumDense: _einsum,
    classes(layers, r"Conv\dD"): _conv("conv", "in", "out"),
    classes(layers, r"Conv\dDTranspose"): _conv("transposed conv", "out", "in"),
    classes(layers, r"(Depthwise|Separable)Conv\dD"): _depthwise,
    layers.Embedding: Kind("embedding", {"embeddings": TABLE}),
    layers.BatchNormalization: layout.norm("batch norm", _NORM, "epsilon"),
    classes(layers, "(Layer|Group|RMS)Normalization"): layout.norm("norm", _NORM, "epsilon"),
    layers.PReLU: Kind("prelu", {"alpha": Role("slope")}, Flow.KEEPS),
    (layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell): _cell,
    layers.MultiHeadAttention: lambda layer: layout.attention(layer.num_heads),
    layers.GroupQueryAttention: lambda layer: layout.attention(layer.num_query_heads),
    Sequential: Kind(flow=Flow.CHAIN),
    Function: _graph,
    (layers.Bidirectional, layers.StackedRNNCells): Kind(flow=Flow.ORDERED),
    classes(layers, f"{layout.ELEMENTWISE}|Activation|InputLayer|Gaussian.*|Rescaling"): Kind(flow=Flow.KEEPS),
    classes(layers, r"(Max|Average)Pooling\dD|(SpatialDropout|ZeroPadding|Cropping|UpSampling)\dD"): Kind(
        flow=Flow.KEEPS_CHANNELS
    ),
    layers.Flatten: lambda layer: Kind(flow=Flow.FLATTENS, data_format=LAST) if layer.data_format == LAST else Kind(),
    layers.Reshape: lambda layer: Kind(flow=Flow.FLATTENS if len(layer.target_shape) == 1 else Flow.UNFLATTENS),
}


def _variables(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def _children(layer: Any) -> Iterator[tuple[str, Any]]:
    """A layer that Keras has named goes by the attribute that holds it, as in the other frameworks."""
    attributes: dict[int, str] = {}
    for name, value in vars(layer).items():
        inner = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
        )
        if not name.startswith("_"):
            attributes |= {id(one): f"{name}.{key}" for key, one in inner} | {id(value): name}
    for child in layer._layers:
        is_automatic = re.sub(r"_\d+$|_", "", child.name) == type(child).__name__.replace("_", "").lower()
        yield attributes.get(id(child), child.name) if is_automatic else child.name, child


LAYERS = Layers(
    layout.KERAS,
    lambda layer: layout.kind_of(layer, KINDS),
    _children,
    lambda layer: {variable.name: len(variable.shape) for variable in _variables(layer)},
)


def layouts(model: Any) -> dict[int, Layout]:
    """The layout of each variable of `model.weights`, by its id."""
    found: dict[int, Layout] = {}
    nodes = list(LAYERS.of(model))
    _mark_flattened(nodes)
    for node in nodes:
        for variable in _variables(node.layer):
            meaning = node.layouts[variable.name]
            if variable.name == "depthwise_kernel":  # a separable convolution is two layers in the other frameworks
                meaning = meaning._replace(layer=f"{meaning.layer}.depthwise")
            found.setdefault(id(variable), meaning)
    return found


def _mark_flattened(nodes: list[Node]) -> None:
    """Keras has layers for reshaping, so these show a flattened feature map even where the model is no chain."""
    hides_nothing = all(map(_is_built_in, (node.layer for node in nodes)))
    data_format = order = ""  # of the last convolution and of the Flatten after it, until a Dense follows
    flattened: dict[int, tuple[str, int]] = {}  # the order and channels of each map by its size, to find a second head
    for node in nodes:
        layer, kind = node.layer, node.kind.name
        for variable in _variables(layer):
            meaning, shape = node.layouts[variable.name], variable.shape
            reads_vector = meaning.axes in (("in", "out"), ("channel",))
            own_order, channels = flattened.get(shape[0], (order, None)) if reads_vector else (order, None)
            if meaning.role != "bias" and own_order not in ("", FIRST):
                meaning = meaning._replace(caveat=FLATTENED, channels=channels)
            elif (kind, meaning.role) == ("linear", "kernel") and not meaning.inputs:
                meaning = meaning._replace(inputs=own_order or VECTOR * hides_nothing)
            if (kind, meaning.role) == ("linear", "kernel") and hides_nothing:
                meaning = meaning._replace(outputs=VECTOR)
            node.layouts[variable.name] = meaning
            if meaning.role in ("kernel", "table"):  # from here on, an input of this size may be this layer's output
                flattened.pop(shape[-1], None)
        if kind.endswith("conv") or isinstance(layer, layers.Dense):
            data_format, order = node.kind.data_format, ""
        elif isinstance(layer, layers.Permute) and data_format:
            *others, last = range(1, len(layer.dims) + 1)
            moves = {(LAST, (last, *others)): FIRST, (FIRST, (*(axis + 1 for axis in others), 1)): LAST}
            data_format = moves.get((data_format, tuple(layer.dims)), "mixed")
        elif data_format and (isinstance(layer, layers.Flatten) or node.kind.flow is Flow.FLATTENS):
            shapes = [layer.input.shape] if layer._inbound_nodes else (layer._build_shapes_dict or {}).values()
            shape = next(iter(shapes), ())[1:]
            if not shape or sum(length != 1 for length in shape) > 1:
                order = data_format
                if getattr(layer, "data_format", LAST) == FIRST:  # such a Flatten moves the first axis to the end
                    order = LAST if data_format == FIRST else "mixed"
            if order and shape and None not in shape:
                flattened[math.prod(shape)] = order, shape[0 if data_format == FIRST else -1]


def _is_built_in(layer: Any) -> bool:
    """Whether it is known not to flatten anything, unless its type says so."""
    if isinstance(layer, Function) and not _is_all_layers(layer):
        return False
    return type(layer).call.__module__.startswith("keras.") and not isinstance(layer, layers.Lambda | layers.Reshape)
