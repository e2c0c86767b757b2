"""An optimizer as a JAX pytree. Its leaves are its counters, counts and slots, and the numbers among its options."""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Spec
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.groups import Group
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.options import is_traced
from unifiedopt.rates import Override
from unifiedopt.schedules import Schedule
from unifiedopt.step.state import Entry, Progress, Row, State
from unifiedopt.step.stepper import Stepper

USAGE = (
    "pass it in and return it, as in opt, weights = jax.jit(f)(opt, weights), and go on with the one that comes back"
)
ON_PURPOSE = "To drop a step on purpose, or to step under jax.grad, use copy.copy(opt) inside the function"
LEAF = ("leaf",)
Sources = tuple[tuple[weakref.ref[Optimizer], Any], ...]
"""The optimizers that one is a copy of, nearest first, each with the trace that it lives in."""

_current_trace = getattr(jax.extend.core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state
with jax.core.eval_context():
    _NO_TRACE = _current_trace()
_registered: set[type] = set()


class Static(NamedTuple):
    """All of an optimizer that is not a leaf. A change of it compiles a function anew."""

    settings: Any
    origins: Any
    factors: tuple[float, ...]
    vectors: tuple[tuple[str, ...], ...]
    entries: tuple[tuple[str, Spec, tuple[str, ...], int, int], ...]
    """Each weight's name and spec, the names of its slots, and the vectors and place of its count."""


@dataclasses.dataclass(slots=True)
class Node:
    static: Static | Optimizer
    """An optimizer of another framework's weights has no leaves, and is passed on as it is."""
    sources: Sources = dataclasses.field(compare=False)
    first_leaf: int = dataclasses.field(compare=False, default=0)
    """Its id, by which a plain copy is told from a result."""
    returned: Sources = dataclasses.field(compare=False, default=())
    """The source that would have missed this optimizer, had it not been flattened."""

    def __hash__(self) -> int:
        return 0  # settings may hold objects that cannot be hashed

    def __repr__(self) -> str:
        """JAX shows this when the optimizer that a loop's body returns is unlike the one that it got."""
        count = len(getattr(self.static, "entries", ()))
        return f"<state for {count} weights: before a loop such as lax.scan, call opt.init(weights)>"


def is_tracing() -> bool:
    return not _current_trace() == _NO_TRACE  # noqa: SIM201  (it has only ==)


def enrol(optimizer: Optimizer) -> None:
    register(type(optimizer))
    vars(optimizer)["_trace"] = _current_trace()


def register(kind: type[Optimizer]) -> None:
    if kind not in _registered:
        _registered.add(kind)
        jax.tree_util.register_pytree_node(kind, _flatten, lambda node, leaves: _unflatten(kind, node, leaves))
    for subclass in kind.__subclasses__():
        register(subclass)


# A traced function steps a copy of the optimizer. These notice when that copy's state would be lost.


def check_is_carried(stepper: Stepper) -> None:
    if not vars(stepper.recipes.optimizer).get("_trace") == _current_trace():
        raise UnsupportedError(
            f"this optimizer comes from outside the function that JAX is tracing, so its state would be lost; {USAGE}. "
            f"{ON_PURPOSE}"
        )


def note_step(stepper: Stepper) -> None:
    stepper.recipes.optimizer.__dict__.pop("_is_behind", None)
    _note_dropped(vars(stepper.recipes.optimizer).get("_sources", ()))


def _note_dropped(sources: Sources) -> None:
    for source in _usable(sources):
        stepper_of(source).continues_elsewhere = f"a traced function has stepped a copy of it; {USAGE}"
        vars(source).update(_was_dropped=True, _is_behind=True)


def _usable(sources: Sources) -> list[Optimizer]:
    """A batch cannot be stepped or saved anyway."""
    return [source for reference, _ in sources if (source := reference()) is not None and not _is_batch(source)]


def _is_batch(optimizer: Optimizer) -> bool:
    return "_packed" in vars(optimizer) and np.shape(vars(optimizer)["_packed"][1][0]) != ()


def _note_returned(sources: Sources) -> Sources:
    """The source may still be saved with its own weights, unless it has had no step: that is surely a slip."""
    for source in _usable(sources[:1]):
        if vars(source).pop("_was_dropped", False):
            stepper = stepper_of(source)
            if isinstance(step := stepper.state.counters.step, jax.core.Tracer) or step:
                stepper.continues_elsewhere = None
            return sources[:1]
    return ()


def _flatten(optimizer: Optimizer) -> tuple[Any, Node]:
    """The leaves are in one child, so that JAX tells two optimizers apart by their nodes, and shows those."""
    own = vars(optimizer)
    if own.pop("_was_dropped", False):
        raise UnsupportedError(
            f"a traced function has stepped this optimizer and not returned it; {USAGE}. {ON_PURPOSE}"
        )
    outer, (static, leaves) = own.get("_sources", ()), own.get("_packed", (None, [LEAF]))
    first = leaves[0] if isinstance(leaves, list) else None
    # One whose copy has stepped is no result. An older lax.scan flattens its input again after the body.
    returned = () if first is None or own.get("_is_behind") else _note_returned(outer)
    sources = own.get("_copy_of") or ((weakref.ref(optimizer), own.get("_trace", _NO_TRACE)), *outer)
    if "_packed" in own:
        return (leaves,), Node(static, sources, id(first), returned)
    stepper, backend = stepper_of(optimizer), registry.load("jax")
    if stepper.state.backend not in (None, backend):
        return (), Node(optimizer, ())
    stepper.check_whole()
    state, recipes = stepper.state if stepper.state.traced else _in_cells(stepper), stepper.recipes
    leaves = list(state.counters)
    entries = sorted((entry for entry in state.entries.values() if entry.spec), key=lambda entry: entry.name)
    state.give_rows(entries, recipes.running_names(entries))
    vectors: dict[int, tuple[int, dict[str, Any]]] = {}
    described = []
    for entry in entries:
        assert entry.row and entry.spec
        index, _ = vectors.setdefault(id(entry.row.vectors), (len(vectors), entry.row.vectors))
        names = tuple(sorted(entry.slots))
        described.append((entry.name, entry.spec._replace(device=None), names, index, entry.row.place))
        leaves += map(entry.slots.get, names)
    leaves += [vector for _, columns in vectors.values() for vector in columns.values()]
    settings = _split(optimizer, "", leaves, recipes.decisive_options())
    factors = tuple(rate.overriding(0) for rate in recipes.rates)
    columns = tuple(tuple(columns) for _, columns in vectors.values())
    static = Static(settings, recipes.origins, factors, columns, tuple(described))
    return (leaves,), Node(static, sources, id(leaves[0]), returned)


def _in_cells(stepper: Stepper) -> State:
    """A copy of eager state, since later eager steps would write to its slots or donate them."""
    with stepper.turns.taken():
        state, own = State(), stepper.state
        state.counters = own.counters
        state.entries = {name: dataclasses.replace(entry) for name, entry in own.entries.items()}
        for name, saved in own.waiting.items():
            spec = Spec(saved.shape, next((slot.dtype.name for slot in saved.slots.values()), "float32"), None)
            state.entries[name] = Entry(name, None, spec, saved.slots, saved.count, saved.running)
        for entry in state.entries.values():
            entry.slots = {name: jnp.array(slot) for name, slot in entry.slots.items()}
    state.count_in_cells(registry.load("jax"))
    return state


def _unflatten(kind: type[Optimizer], node: Node, children: Any) -> Optimizer:
    """JAX also calls this with leaves that are no arrays, so nothing is read until the optimizer is used."""
    if isinstance(node.static, Optimizer):
        return node.static
    optimizer, trace = object.__new__(kind), _current_trace()
    # What a traced function returns takes the place of the optimizer that was passed to it.
    same = max((place for place, (_, own) in enumerate(node.sources) if own == trace), default=-1)
    outer = () if trace == _NO_TRACE else node.sources[same + 1 :]
    vars(optimizer).update(_packed=(node.static, *children), _unpack=_unpack, _trace=trace, _sources=outer, _copy=_copy)
    first = children[0][0] if same == 0 and isinstance(children[0], list) else LEAF
    if first is None:  # nnx.jit returns its arguments, but without their leaves
        _note_dropped(node.returned)
    elif id(first) == node.first_leaf:
        vars(optimizer)["_copy_of"] = node.sources  # and it passes such a copy on, in place of the user's own
    return optimizer


def _copy(optimizer: Optimizer) -> Optimizer:
    """One that nothing misses if it is not returned."""
    sources = vars(optimizer).pop("_sources")
    try:
        children, node = _flatten(optimizer)
    finally:
        vars(optimizer)["_sources"] = sources
    return _unflatten(type(optimizer), Node(node.static, ()), children)


def _unpack(optimizer: Optimizer) -> None:
    static, packed = vars(optimizer)["_packed"]
    if _is_batch(optimizer):
        raise InvalidValueError(
            f"this is a batch of {len(packed[0])} optimizers; take one with jax.tree.map(lambda x: x[i], opt), "
            "or pass it to a function under jax.vmap"
        )
    if not all(hasattr(leaf, "__float__") for leaf in packed):
        raise InvalidValueError("the leaves of this optimizer are no arrays, as after jax.eval_shape")
    leaves, state, backend = iter(packed), State(), registry.load("jax")
    state.counters = Progress(*(next(leaves) for _ in Progress._fields))
    state.backend, state.traced, state.xp = backend, True, backend.execution.xp
    slots = [{name: next(leaves) for name in names} for _, _, names, _, _ in static.entries]
    vectors = [{name: next(leaves) for name in names} for names in static.vectors]
    for (name, spec, _, index, place), own in zip(static.entries, slots):
        state.entries[name] = Entry(name, None, spec, own, row=Row(vectors[index], place))
    optimizer._start(optimizer.checked((), _joined(static.settings[1], leaves)))
    del vars(optimizer)["_packed"]
    vars(optimizer).pop("_copy_of", None)
    stepper = stepper_of(optimizer)
    stepper.state, stepper.recipes.origins = state, static.origins
    for rate, factor in zip(stepper.recipes.rates, static.factors):
        rate.override = None if factor == 1 else Override(factor, True)
    for source in (source for source in _usable(vars(optimizer)["_sources"][:1]) if "_packed" not in vars(source)):
        state.is_unclaimed = stepper_of(source).state.is_unclaimed or bool(stepper_of(source).state.waiting)
        stepper.traced_names = stepper_of(source).traced_names


def _split(value: Any, name: str, leaves: list[Any], decisive: set[str] | None) -> Any:
    """A value of the settings, with its numbers moved to `leaves`. `decisive` is None where only traced ones are."""
    if is_traced(value) or (type(value) is float and decisive is not None and _can_vary(name, value, decisive)):
        leaves.append(value)
        return LEAF
    if isinstance(value, Optimizer | Group):
        arguments = value.given if isinstance(value, Optimizer) else value.arguments()
    elif isinstance(value, Schedule) and type(value).__module__.startswith("unifiedopt."):
        arguments, decisive = {field.name: getattr(value, field.name) for field in value._fields()}, None
    elif type(value) is tuple:
        return tuple, [(None, _split(item, name, leaves, decisive)) for item in value]
    else:
        return None, value
    return type(value), [(key, _split(item, key, leaves, decisive)) for key, item in arguments.items()]


def _can_vary(name: str, value: float, decisive: set[str]) -> bool:
    """A rule may branch on a 0. And a leaf may be float32, which loses too much of 1 − β above β = 0.999."""
    if name in decisive:
        return False
    return name in ("learning_rate", "weight_decay") or 1e-30 <= value <= 0.999 or 1 <= value <= 1e30


def _joined(arguments: list[tuple[Any, Any]], leaves: Iterator[Any]) -> Any:
    def join(node: Any) -> Any:
        if node == LEAF:
            leaf = next(leaves)
            # The shortest decimal that rounds to a float32 is most likely what it was made from.
            return leaf if isinstance(leaf, jax.core.Tracer) else float(str(np.asarray(leaf)[()]))
        kind, content = node
        if kind is None:
            return content
        return tuple(join(item) for _, item in content) if kind is tuple else kind(**_joined(content, leaves))

    return {key: join(node) for key, node in arguments}


register(Optimizer)
