"""What a model's arrays mean, in terms that every framework shares."""

import enum
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from unifiedopt.adapters.math import Tensor

CHANNELS, SPACE, REVERSED_SPACE = "*channel", "*space", "*reversed space"
"""In a `Role`, each stands for any number of axes: those that index the channels, and a kernel's spatial ones."""
REVERSED = "reversed "
"""Before the name of an axis that runs the other way."""
LOOSE = "loose"
"""The kind of a layer's weight that came without its model."""
KERAS = "tensorflow"
"""The `Layout.framework` of a Keras model, whatever it runs on."""
FIRST, LAST, VECTOR = "channels_first", "channels_last", "vector"
"""What a linear layer reads or makes: a feature map that is flattened in one of two orders, or none."""
RESET_BIAS = "hidden bias n"
"""The one bias of a GRU that its reset gate multiplies, so that it cannot be added to another."""

Settings: TypeAlias = tuple[tuple[str, str | float], ...]


class Composite(NamedTuple):
    """An array's place in attention or in a recurrent cell, which each framework divides into arrays in its own way."""

    layer: str
    kind: str
    """"attention", "RNN", "LSTM" or "GRU"."""
    blocks: tuple[str, ...]
    """The equal parts of the array along its outputs, such as "query kernel" or "hidden bias f"."""
    settings: Settings = ()


class Layout(NamedTuple):
    """One array of one layer. Between frameworks, arrays are paired by `kind` and `role`, and rearranged by `axes`."""

    framework: str
    layer: str
    """The layer's dotted path in its model."""
    kind: str
    """Such as "linear" or "conv"; "other" for a layer that the adapter does not know."""
    role: str
    """Such as "kernel", "bias" or "mean"; for an array that the adapter does not know, its own name."""
    axes: tuple[str, ...] | None = None
    """The meaning of each axis, if known. Adjacent axes with the same name are one axis, split in row-major order."""
    optional: bool = False
    """Whether other frameworks may lack the array, as with the batch count of torch's batch norm."""
    caveat: str | None = None
    """Set if the array follows a layer that flattens a feature map with its channels last."""
    carried: bool = False
    """Whether the array was loaded from a model's checkpoint into plain weights, and so has no layer now."""
    sequence: str = ""
    """`layer`, with "*" and an index in place of each name whose parent is known to use its layers in that order."""
    channels: int | None = None
    """If the array's inputs are exactly a flattened feature map, that map's number of channels."""
    inputs: str = ""
    """FIRST, LAST or VECTOR, where the model shows it. Of a convolution: where its channels are."""
    outputs: str = ""
    settings: Settings = ()
    """Those that change the layer's output."""
    composite: Composite | None = None
    place: int = 0
    """Its layer's, in the order in which the model lists them. A checkpoint does not keep it."""

    def within(self, path: Iterable[str]) -> "Layout":
        """For a model at this path in a list or dict of models."""
        prefix = "".join(f"{key}/" for key in path)
        composite = self.composite and self.composite._replace(layer=prefix + self.composite.layer)
        return self._replace(layer=prefix + self.layer.replace("/", "."), composite=composite)


class Matrix(NamedTuple):
    """What a model makes of one of its weights, for a rule that works on matrices."""

    axes: str
    """A letter for each axis: "o" indexes outputs, "i" inputs, and "s" a stack of separate matrices. "": no matrix."""
    hidden: bool = False
    """It is neither an embedding nor the output layer."""
    width: int = 0
    """The model's: the median of the shorter sides of its hidden matrices."""


class Part(NamedTuple):
    """Anything that a model must get back to be the same model: a weight, trained or not, or a statistic."""

    name: str
    tensor: Tensor
    trained: bool
    layout: Layout | None = None
    is_extra_state: bool = False
    """If set, `tensor` is no array but a module, with `get_extra_state` and `set_extra_state`."""


class Role(NamedTuple):
    name: str
    axes: tuple[str, ...] = (CHANNELS,)
    optional: bool = False


class Flow(enum.Enum):
    """What a layer is known to do with its input."""

    UNKNOWN = enum.auto()
    CHAIN = enum.auto()
    """It runs its layers one after another, and nothing else."""
    ORDERED = enum.auto()
    """It uses its layers of each kind in the order in which it lists them."""
    LIST = enum.auto()
    """It only holds layers, for its parent to use."""
    KEEPS = enum.auto()
    """It leaves each value in its place."""
    KEEPS_CHANNELS = enum.auto()
    FLATTENS = enum.auto()
    UNFLATTENS = enum.auto()


class Kind(NamedTuple):
    """What an adapter knows of a layer."""

    name: str = "other"
    roles: Mapping[str, Role] = {}
    """By the framework's name for each array."""
    flow: Flow = Flow.UNKNOWN
    settings: Mapping[str, Any] = {}
    """None stands for one that is not known."""
    composites: Mapping[str, Composite] = {}
    """By each array's dotted name within the layer, to which `Composite.layer` is relative too."""
    data_format: str = ""
    """FIRST or LAST: that of a convolution, or the order in which a layer always flattens."""


BIAS, SCALE, OFFSET, MEAN, VARIANCE = map(Role, ("bias", "scale", "offset", "mean", "variance"))
TABLE = Role("table", ("row", "feature"))
GATES = {"RNN": "h", "LSTM": "ifgo", "GRU": "rzn"}
"""A letter for each gate, in torch's order."""
ELEMENTWISE = r"(Leaky|R)?ReLU6?|[CSG]?ELU|Si[Ll][Uu]|Swish|Mish|Tanh|Sigmoid|Softplus|Hard\w+|(Alpha)?Dropout|Identity"
SPATIAL = r"(Adaptive)?(Max|Avg)Pool\d[dD]|Dropout\d[dD]|\w*Pad\d[dD]|Upsampl\w+"
"""How the frameworks call the layers with `Flow.KEEPS` and `Flow.KEEPS_CHANNELS`."""


def kernel(*axes: str) -> Role:
    return Role("kernel", axes)


def kind_of(layer: Any, table: Mapping[Any, Kind | Callable[[Any], Kind]]) -> Kind:
    """The first entry whose key, a class or a tuple of classes, `layer` is an instance of."""
    key = next((key for key in table if isinstance(layer, key)), None)
    if key is None:
        return Kind()
    kind = found(layer) if callable(found := table[key]) else found
    # A subclass with a forward pass of its own keeps its arrays' meanings, but may move values about.
    package = (key[0] if isinstance(key, tuple) else key).__module__.partition(".")[0]
    subclasses = itertools.takewhile(lambda one: one.__module__.partition(".")[0] != package, type(layer).__mro__)
    is_own = any(name in vars(one) for one in subclasses for name in ("forward", "call", "__call__"))
    return kind._replace(flow=Flow.UNKNOWN) if is_own else kind


def classes(module: Any, pattern: str) -> tuple[type, ...]:
    """Those in `module` whose whole names match."""
    found = (getattr(module, name) for name in dir(module) if re.fullmatch(pattern, name))
    return tuple(one for one in found if isinstance(one, type))


def norm(name: str, roles: Mapping[str, Role], *epsilons: str) -> Callable[[Any], Kind]:
    """A normalisation whose ε is in one of these attributes."""

    def kind(layer: Any) -> Kind:
        epsilon = next((getattr(layer, key) for key in epsilons if hasattr(layer, key)), None)
        flow = Flow.KEEPS_CHANNELS if "Group" in type(layer).__name__ else Flow.KEEPS
        return Kind(name, roles, flow, {"epsilon": epsilon})

    return kind


def attention(heads: int, formula: str = "usual") -> Kind:
    """Its arrays are found by the names of its linear layers."""
    return Kind(settings={"number of heads": heads, "formula": formula})


def known(settings: Mapping[str, Any]) -> Settings:
    return tuple((key, value) for key, value in settings.items() if type(value) in (str, int, float))


def activation(function: Any) -> str | None:
    """Its name, if every framework has it under that name."""
    name = getattr(function, "__name__", function)
    return name if name in ("tanh", "relu", "sigmoid", "hard_sigmoid", "linear", "gelu", "silu", "elu") else None


def cell(
    kind: str, arrays: Mapping[str, str], gates: str = "", layer: str = "", **settings: Any
) -> dict[str, Composite]:
    """A recurrent cell. Each array holds one or more of "input kernel", "hidden kernel", "input bias" and
    "hidden bias", with commas between: for all `gates`, or for the one whose letter follows."""
    usual = {"activation": "tanh", "gate activation": "sigmoid", "formula": "usual"}
    stated = known(usual | {key.replace("_", " "): value for key, value in settings.items()})

    def blocks(text: str) -> Iterable[str]:
        for side, role, *own in map(str.split, text.split(",")):
            yield from (f"{side} {role} {gate}" for gate in own or gates or GATES[kind])

    return {name: Composite(layer, kind, tuple(blocks(text)), stated) for name, text in arrays.items()}


def recurrent(mode: str, names: Iterable[str], **settings: Any) -> Kind:
    """torch and Paddle name these arrays alike, and stack their gates in the same order."""
    stems = {
        "weight_ih": "input kernel",
        "weight_hh": "hidden kernel",
        "bias_ih": "input bias",
        "bias_hh": "hidden bias",
    }
    axes = {"weight_ih": ("gate", "in"), "weight_hh": ("gate", "hidden")}
    roles, composites = {}, dict[str, Composite]()
    for name in names:
        for stem in filter(name.startswith, stems):
            roles[name] = Role(name, axes.get(stem, ("gate",)))
            composites |= cell(mode, {name: stems[stem]}, layer=name[len(stem) + 1 :], **settings)
    return Kind("recurrent", roles, composites=composites)
