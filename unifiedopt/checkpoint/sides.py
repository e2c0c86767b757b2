"""The two sides of a load: the saved arrays, and the weights that receive them."""

from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unifiedopt.adapters import layout, linen
from unifiedopt.adapters.base import Array
from unifiedopt.adapters.layers import joined
from unifiedopt.adapters.layout import Layout
from unifiedopt.checkpoint.contents import Contents
from unifiedopt.checkpoint.snapshot import Snapshot

Shape: TypeAlias = tuple[int, ...]


class Described(NamedTuple):
    layout: Layout | None
    shape: Shape = ()
    frozen: bool = False


Side: TypeAlias = dict[str, Described]
"""By each array's name."""


class Term(NamedTuple):
    """What one saved array adds to a weight."""

    saved_name: str
    places: Array
    """For each of the weight's values, the flat index of the saved one, or -1."""
    gives_value: bool = True
    """False: the weight only sees the same gradients there, and so gets the state that follows from them."""


class Gather(NamedTuple):
    """A weight that is put together from saved arrays, or parts of them."""

    terms: list[Term]
    axes: Shape | None = None
    """Set if it is one whole array, transposed by these axes and then reordered along each."""
    regroups: bool = True
    """False for one whole array, which is refused if the rule cannot follow."""
    note: str = ""
    """Why training cannot go on as it would have."""


class Assignment(NamedTuple):
    """What a weight gets."""

    saved_name: str
    """Of several arrays, the first."""
    how: Any = None
    """An order of axes or a `Gather`. With None, the layouts decide."""
    reorders: tuple[tuple[int, Array], ...] = ()
    """Axes of the weight that stand for a flattened feature map, each with the order in which to take it."""

    @property
    def saved_names(self) -> list[str]:
        return [term.saved_name for term in self.how.terms] if isinstance(self.how, Gather) else [self.saved_name]


def sides(snapshot: Snapshot, contents: Contents) -> tuple[Side, Side]:
    """Extra state is among them, without a layout."""
    saved = {n: Described(r.origin.layout, r.state.shape, r.origin.frozen) for n, r in snapshot.records.items()}
    wanted = {i.name: Described(i.layout, contents.backend.describe(i.tensor).shape, i.frozen) for i in contents.items}
    laid_out = [name for name, record in snapshot.records.items() if record.state.framework]
    if not laid_out:
        saved = _as_linen(saved, [name for name, one in wanted.items() if one.layout and len(one.shape) > 1])
    elif not contents.backend.models.has_layers:
        wanted = _as_linen(wanted, laid_out)
    if frameworks(saved) | frameworks(wanted) == {"flax", "linen"} and not wanted.keys().isdisjoint(laid_out):
        # An NNX model and its `nnx.State`, of which only the names are known.
        saved, wanted = (_as_one("flax", side) for side in (saved, wanted))
    saved = _with_cells(saved)
    extra_state = snapshot.extra_state if contents.tree.holds_model() else {}
    return saved | dict.fromkeys(extra_state, Described(None)), wanted | dict.fromkeys(
        contents.modules, Described(None)
    )


def is_sum(terms: list[Term]) -> bool:
    return bool(np.max(sum(term.places >= 0 for term in terms), initial=0) > 1)


def frameworks(side: Side) -> set[str]:
    return {one.layout.framework for one in side.values() if one.layout and not one.layout.optional}


def lengths(axes: tuple[str, ...], shape: Shape) -> dict[str, int]:
    """The length of each named axis, without those of length 1, which one framework may have and another lack."""
    found: dict[str, int] = {}
    for axis, length in zip((axis.removeprefix(layout.REVERSED) for axis in axes), shape):
        found[axis] = found.get(axis, 1) * length
    return {axis: length for axis, length in found.items() if length != 1}


def _as_linen(side: Side, kernels: list[str]) -> Side:
    """Plain weights that meet a model's `kernels` under other names are Linen's, if their own names say so."""
    if frameworks(side) or not kernels or not side.keys().isdisjoint(kernels):
        return side
    found = linen.layouts({name: one.shape for name, one in side.items()})
    return {n: one._replace(layout=found[n]._replace(carried=True)) if found else one for n, one in side.items()}


def _as_one(framework: str, side: Side) -> Side:
    return {
        name: one._replace(layout=one.layout and one.layout._replace(framework=framework)) for name, one in side.items()
    }


def _with_cells(saved: Side) -> Side:
    """A file may have torch's and Paddle's recurrent layers without `composite`. Their shapes show their kind."""
    layers: defaultdict[str, dict[str, tuple[str, Layout]]] = defaultdict(dict)
    for name, (own, _, _) in saved.items():
        if own and own.kind == "recurrent" and not own.composite:
            layers[own.layer][own.role] = name, own
    for path, arrays in layers.items():
        hidden = [saved[name].shape for name, own in arrays.values() if own.axes == ("gate", "hidden")]
        modes = [mode for mode, gates in layout.GATES.items() for shape in hidden if shape[0] == len(gates) * shape[1]]
        if modes and all(own.axes for _, own in arrays.values()):
            for role, one in layout.recurrent(modes[0], arrays, activation=None).composites.items():
                name, own = arrays[role]
                one = one._replace(layer=joined(path, one.layer).replace("/.", "/"))
                saved[name] = saved[name]._replace(layout=own._replace(composite=one))
    return saved
