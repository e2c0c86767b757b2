"""What a model's arrays mean, in terms that every framework shares."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from unifiedopt.adapters.math import Tensor

CHANNELS, SPACE = "*channel", "*space"
"""In a `Role`, each stands for any number of axes: those that index the channels, and a kernel's spatial ones."""
LOOSE = "loose"
"""The kind of a layer's weight that came without its model."""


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
    """Why rearranging by `axes` may not be enough. The array then crosses to another framework only by a mapping."""
    carried: bool = False
    """Whether the array was loaded from a model's checkpoint into plain weights, and so has no layer now."""
    sequence: str = ""
    """See `sequence_of`. Layers with the same value are known to run in the order in which they are listed."""
    channels: int | None = None
    """If the array's inputs are exactly a flattened feature map, that map's number of channels."""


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


Roles: TypeAlias = tuple[str, Mapping[str, Role]]
"""A kind of layer, and the role of each of its arrays by the framework's name for it."""

BIAS, SCALE, OFFSET, MEAN, VARIANCE = map(Role, ("bias", "scale", "offset", "mean", "variance"))
TABLE = Role("table", ("row", "feature"))
UNKNOWN: Roles = ("other", {})


def kernel(*axes: str) -> Role:
    return Role("kernel", axes)


def recurrent(names: Iterable[str]) -> Roles:
    """torch and Paddle name these arrays alike, and stack their gates in the same order."""
    stems = {"weight_ih": ("gate", "in"), "weight_hh": ("gate", "hidden"), "bias_ih": ("gate",), "bias_hh": ("gate",)}
    return "recurrent", {n: Role(n, axes) for n in names for stem, axes in stems.items() if n.startswith(stem)}


def roles_of(layer: Any, table: Mapping[Any, Roles | Callable[[Any], Roles]]) -> Roles:
    """The first entry whose key, a class or a tuple of classes, `layer` is an instance of."""
    found = next((roles for classes, roles in table.items() if isinstance(layer, classes)), UNKNOWN)
    return found(layer) if callable(found) else found


def sequence_of(path: str, sequentials: Container[str]) -> str:
    """The path of the outermost layer that holds this one through Sequentials alone, or else the layer's own."""
    while path and (parent := path.rpartition(".")[0]) in sequentials:
        path = parent
    return path


def layout_of(framework: str, layer: str, sequence: str, roles: Roles, name: str, rank: int) -> Layout:
    """The layout of the array `name`, which has `rank` axes."""
    kind, role = roles[0], roles[1].get(name)
    if role is None:
        return Layout(framework, layer, kind, name, sequence=sequence)
    spare = max(rank - len(role.axes) + 1, 0)
    meanings = {CHANNELS: ("channel",) * spare, SPACE: ("depth", "height", "width")[3 - spare :]}
    axes = tuple(axis for meaning in role.axes for axis in meanings.get(meaning, (meaning,)))
    known = axes if len(axes) == rank else None
    return Layout(framework, layer, kind, role.name, known, role.optional, sequence=sequence)
