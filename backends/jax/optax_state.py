"""The ordinary state in the form of an optax state, and back."""

from collections.abc import Container
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.program.slots import MASTER
from unifiedopt.step.recipes import NO_ORIGIN, Choice, Origin, Recipes
from unifiedopt.step.recoding import stored_as
from unifiedopt.step.state import COUNT, Entry, Progress, Row, State
from unifiedopt.weights import tree as trees
from unifiedopt.weights.checks import check_weight
from unifiedopt.weights.matrices import matrices_of

BACKEND = registry.load("jax")


class UnifiedState(NamedTuple):
    """What an option does not need is None, which costs a jitted step nothing."""

    count: Tensor
    """Updates applied."""
    slots: dict[str, Any]
    """By slot name, a tree like the parameters. Where a weight has no such slot, that has `optax.MaskedNode()` or,
    if the model has routed the weights, None."""
    masters: dict[str, Tensor] | Tensor
    """By weight name, the float32 values of half-precision weights."""
    lazy_counts: dict[str, Tensor] | Tensor
    """By weight name, the updates of the weights that do not go by `count`."""
    pending: Tensor
    skipped: Tensor
    global_norm: Tensor


class ExtendedState(NamedTuple):
    """Two more fields, for rules that need it. Flax restores a stored state only into the very same fields."""

    count: Tensor
    slots: dict[str, Any]
    masters: dict[str, Tensor] | Tensor
    lazy_counts: dict[str, Tensor] | Tensor
    pending: Tensor
    skipped: Tensor
    global_norm: Tensor
    running: dict[str, dict[str, Tensor]] | Tensor
    """The numbers that do not follow from the count, under the first of the weights that have them in common."""
    factors: dict[str, dict[str, Tensor]] | Tensor
    """By weight name, the slots that are square over one axis. Nothing that goes by the parameters must meet them."""

    @property
    def b1(self) -> NoReturn:
        """optax's `schedule_free_eval_params` asks for this. It knows no groups and no float32 copies."""
        raise AttributeError("the state of as_optax has no b1; for the weights to evaluate, call tx.eval_params")


def parts_of(state: Any) -> list[Any]:
    """Ours, in the state of a chain or another wrapper."""

    def is_ours(node: Any) -> bool:
        return isinstance(node, UnifiedState | ExtendedState)

    return list(filter(is_ours, jax.tree.leaves(state, is_ours)))


def is_extended(recipes: Recipes) -> bool:
    """Whether its state is an `ExtendedState`. That must not depend on the parameters."""
    own = [recipes._kept(Choice(group, True, True, False, None)) for group in range(len(recipes.rules()))]
    slots = (slot for recipe in own for slot in recipe.slots((2, 2), "float32").values())
    return any(recipe.kept for recipe in own) or any(slot.over_axis is not None for slot in slots)


def sharing(recipes: Recipes, names: list[str], counted_apart: Container[str]) -> dict[str, str]:
    """For each weight that has running numbers, their key in `ExtendedState.running`."""
    first: dict[Any, str] = {}
    return {
        name: name if name in counted_apart else first.setdefault(recipe, name)
        for name in names
        if (recipe := recipes.of(name)) and recipe.kept
    }


def named(pure: Any, names: Container[str]) -> Any:
    """With its keys spelled as in `names`. `nnx.Optimizer` passes variables to `init`, and their values to `update`."""

    def spelled(key: str) -> str:
        return next((name for name in (key, key.removesuffix("/value"), f"{key}/value") if name in names), key)

    return pure._replace(**{field: {spelled(k): x for k, x in own.items()} for field, own in by_name(pure).items()})


def by_name(pure: Any) -> dict[str, dict[str, Any]]:
    """The fields whose keys are the names of weights."""
    return {field: own for field, own in pure._asdict().items() if isinstance(own, dict) and field != "slots"}


def entries_of(pure: Any, names: list[str], layout: Any) -> list[Entry]:
    """With their slots and counts alone."""
    columns = {slot: like(layout, "the state", cells) for slot, cells in pure.slots.items()}
    entries = [Entry(name) for name in names]
    for position, entry in enumerate(entries):
        entry.slots = {slot: cells[position] for slot, cells in columns.items() if is_array(cells[position])}
        entry.slots |= {MASTER: pure.masters[entry.name]} if entry.name in pure.masters else {}
        entry.slots |= getattr(pure, "factors", {}).get(entry.name, {})
        entry.row = Row({COUNT: BACKEND.math.reshape(pure.lazy_counts.get(entry.name, pure.count), (1,))}, 0)
    return entries


def as_state(recipes: Recipes, pure: Any, names: list[str], weights: list[Tensor], layout: Any) -> State:
    state, holders, running = State(), sharing(recipes, names, pure.lazy_counts), getattr(pure, "running", {})
    state.backend, state.traced, state.xp = BACKEND, True, BACKEND.execution.xp
    state.counters = Progress(pure.count, pure.pending, pure.skipped, pure.global_norm)
    rows: dict[str | None, Row] = {}
    for entry, weight in zip(entries_of(pure, names, layout), weights):
        name, state.entries[entry.name] = entry.name, entry
        key = name if name in pure.lazy_counts else holders.get(name)
        if key not in rows:
            numbers = {COUNT: pure.lazy_counts.get(name, pure.count), **running.get(key, {})}
            rows[key] = Row({own: number.reshape(1) for own, number in numbers.items()}, 0)
        entry.row = rows[key]
        if recipe := recipes.of(name):  # the step would make what is missing anew in every call
            shape, dtype, _ = check_weight(BACKEND, name, weight)
            entry.spec = Spec(shape, dtype, None)
            missing = [
                slot
                for slot, declared in recipe.slots(shape, dtype).items()
                if (cell := entry.slots.get(slot)) is None
                or (cell.shape, stored_as(BACKEND, cell)) != (declared.shape_beside(shape), declared.dtype)
            ]
            if missing := missing or [number for number in recipe.kept if number not in entry.row.vectors]:
                raise InvalidValueError(
                    f"the state has no {missing[0]!r} that fits weight {name!r} ({dtype}, shape {shape}); "
                    "make it with this transformation's init, from these parameters"
                )
    return state


def as_pure(state: State, before: Any, names: list[str], layout: Any) -> Any:
    """In the structure that it had `before`."""
    entries, (count, *others) = state.by_name(), state.counters

    def number(name: str, key: str) -> Tensor:
        return entries[name].row.vectors[key][0]  # type: ignore[union-attr]

    def column(slot: str, old: Any) -> Any:
        return layout.unflatten(entries[n].slots.get(slot, x) for n, x in zip(names, layout.flatten_up_to(old)))

    fields: tuple[Any, ...] = (
        count,
        {slot: column(slot, old) for slot, old in before.slots.items()},
        {name: entries[name].slots.get(MASTER, old) for name, old in before.masters.items()},
        {name: number(name, COUNT) for name in before.lazy_counts},
        *others,
    )
    if not isinstance(before, ExtendedState):
        return UnifiedState(*fields)
    running = {n: {key: number(n, key).astype(x.dtype) for key, x in own.items()} for n, own in before.running.items()}
    factors = {name: {slot: entries[name].slots[slot] for slot in own} for name, own in before.factors.items()}
    return ExtendedState._make((*fields, running, factors))


# A rule such as Muon is routed by the model that the parameters are.


def is_routed(pure: Any, layout: Any) -> bool:
    """A stored state shows how its run began, whatever state it was restored into."""
    if not isinstance(pure, UnifiedState | ExtendedState):
        raise InvalidTypeError(f"state must be what init or update returned, got {type(pure).__name__}")
    return any(cell is None for cells in pure.slots.values() for cell in like(layout, "the state", cells))


def routed(recipes: Recipes, origins: dict[str, Origin], params: Any) -> dict[str, Origin]:
    """`origins`, with what the model makes of each weight that they do not tell that of."""
    names, weights, layout = flatten(params)
    if not (weights and any(rule.reads_models() for rule in recipes.rules())):
        return origins
    found: dict[str, Origin] = {}

    def note(*blanks: Tensor) -> None:
        tree, name_of = trees.flatten(layout.unflatten(blanks)), dict(zip(map(id, blanks), names))
        for position, matrix in matrices_of(tree).items():
            origin = origins.get(name := name_of[id(tree.leaves[position])], NO_ORIGIN)
            found[name] = origin._replace(matrix=origin.matrix or matrix)

    jax.eval_shape(note, *(jax.ShapeDtypeStruct(np.shape(weight), np.float32) for weight in weights))
    return origins | found


def flatten(tree: Any) -> tuple[list[str], list[Tensor], Any]:
    pairs, layout = jax.tree_util.tree_flatten_with_path(tree)
    names = trees.distinct(jax.tree_util.keystr(path, simple=True, separator="/") or "weight" for path, _ in pairs)
    return names, [leaf for _, leaf in pairs], layout


def like(layout: Any, what: str, tree: Any) -> list[Any]:
    try:
        return layout.flatten_up_to(tree)  # type: ignore[no-any-return]
    except ValueError as error:
        raise InvalidValueError(f"{what} must match the parameters: {error}") from None


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and value.dtype != jax.dtypes.float0
