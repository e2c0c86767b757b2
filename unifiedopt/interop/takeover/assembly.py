"""From a snapshot of a native optimizer to one of ours: groups and patterns first, then the state."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.errors import InvalidValueError
from unifiedopt.groups import Group
from unifiedopt.interop.takeover.snapshot import Snapshot, Trained
from unifiedopt.interop.takeover.spelling import cannot_carry
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.patterns import exactly
from unifiedopt.program.slots import ACCUMULATED, STAGE_SLOTS
from unifiedopt.step import editing
from unifiedopt.step.state import Progress, Saved
from unifiedopt.weights.checks import REAL_DTYPES, check_weight

PRODUCT_TOLERANCE = 1e-5  # the frameworks keep a product in float32, so within this the exact one is better

Kind = TypeVar("Kind")


def by_name(snapshot: Snapshot) -> dict[str, Trained]:
    tree = snapshot.tree
    if not tree.backend().in_place:  # one array can stand for several weights, so these come in the tree's order
        return {name: item for name, item in zip(tree.names, snapshot.trained) if item.weight is not None}
    names = {id(weight): name for name, weight in reversed(list(zip(tree.names, tree.leaves)))}
    missing = [item.weight for item in snapshot.trained if id(item.weight) not in names]
    if missing:
        raise InvalidValueError(
            f"weights lacks {len(missing)} of the {len(snapshot.trained)} weights that the optimizer trains, the "
            f"first of shape {tuple(missing[0].shape)}; pass the very objects that the optimizer was given"
        )
    return {names[id(item.weight)]: item for item in snapshot.trained}


def names_by_kind(named: Iterable[tuple[str, Kind]]) -> list[tuple[Kind, list[str]]]:
    """Each distinct kind, with the names that have it. Kinds hold dicts, so they are compared, not hashed."""
    kinds: list[tuple[Kind, list[str]]] = []
    for name, kind in named:
        names = next((names for other, names in kinds if other == kind), None)
        if names is None:
            kinds.append((kind, names := []))
        names.append(name)
    return kinds


def configure(snapshot: Snapshot, overrides: Mapping[str, Any]) -> Optimizer:
    """The largest weight gives the rule, and the first with that rule its settings. Other kinds become groups."""
    trained = by_name(snapshot)
    if not trained:
        raise cannot_carry("this optimizer", "it trains no weight")
    kinds = names_by_kind(
        (name, (item.native.rule, item.native.defaults() | item.options, item.multiplier))
        for name, item in trained.items()
    )
    rule = max(trained.values(), key=lambda item: math.prod(item.weight.shape)).native.rule
    values = next(own for (own_rule, own, _), _ in kinds if own_rule is rule)
    exclusions = {
        "exclude_from_weight_decay": [name for name, item in trained.items() if not item.decays],
        "exclude_from_layer_adaptation": [name for name, item in trained.items() if not item.adapts],
    }
    patterns = {option: exactly(names) for option, names in exclusions.items() if names}
    groups = []
    for (own_rule, own, multiplier), names in kinds:
        for option in own:
            if own_rule.options[option].spans_groups and own[option] != values[option]:
                raise cannot_carry(option, f"it does not apply to {names[0]!r} as to the others, and here it spans all")
        own_patterns = {option: pattern for option, pattern in patterns.items() if option in own}
        if own_rule is not rule:
            clips = {option: own[option] for option in ("clip_value", "clip_norm") if own[option] != values[option]}
            local = {o: v for o, v in shortest_call(own_rule, own).items() if not own_rule.options[o].spans_groups}
            arguments: dict[str, Any] = {"optimizer": own_rule(**local | own_patterns | clips)}
        else:
            arguments = {option: value for option, value in own.items() if value != values[option]}
        if arguments or multiplier != 1:
            groups.append(Group(exactly(names), learning_rate_multiplier=multiplier, **arguments))
    if untrained := [name for name in _entry_names(snapshot) if name not in trained]:
        groups.append(Group(exactly(untrained), frozen=True))
    given = shortest_call(rule, values) | {option: pattern for option, pattern in patterns.items() if option in values}
    optimizer: Optimizer = rule(**given | ({"groups": groups} if groups else {}) | dict(overrides))
    return optimizer


def install(optimizer: Optimizer, snapshot: Snapshot) -> None:
    """Copy the native state in. Each weight keeps the name that it has here, however it is passed later."""
    stepper, backend, saved = stepper_of(optimizer), snapshot.tree.backend(), {}
    for name, item in by_name(snapshot).items():
        recipe, shape = stepper.recipes.of(name), check_weight(backend, name, item.weight).shape
        assert recipe, "only weights that the native optimizer does not train are frozen"
        if backend.describe(item.weight).dtype in REAL_DTYPES and item.native.like not in ("torch", ""):
            raise cannot_carry(f"the complex weight {name!r}", "here its two parts are two values, as in torch")
        count = snapshot.step if item.count is None else item.count
        running = recipe.departures(item.running, count + 1.0, PRODUCT_TOLERANCE)
        declared = recipe.slots(shape, "float32")
        shapes = {
            slot: own.shape or shape for slot, own in declared.items() if not (slot in STAGE_SLOTS or own.per_block)
        }
        if item.count and (lost := [slot for slot in shapes if slot not in item.slots]):
            raise cannot_carry(f"the state of {name!r}", f"after {count} updates it has no {lost[0]!r}")
        shapes |= dict.fromkeys(STAGE_SLOTS, shape)
        arrays = {
            slot: _shaped(backend, name, cell, shapes[slot]) for slot, cell in item.slots.items() if slot in shapes
        }
        saved[name] = Saved(shape, count, arrays, "dense" if ACCUMULATED in arrays else None, running=running)
    with stepper.changing(backend):
        editing.prepare_load(stepper, snapshot.tree, saved, Progress(snapshot.step, snapshot.pending))()


def _entry_names(snapshot: Snapshot) -> list[str]:
    """The names of the weights, with a tied weight under its first."""
    tree = snapshot.tree
    first = dict(zip(map(id, reversed(tree.leaves)), reversed(tree.names)))
    return [name for name, w in zip(tree.names, tree.leaves) if first[id(w)] == name or not tree.backend().in_place]


def shortest_call(rule: type[Optimizer], values: Mapping[str, Any]) -> dict[str, Any]:
    """The shortest call that has these values."""
    defaults = rule.resolved({"like": values["like"]})
    changed = {name: value for name, value in values.items() if value != defaults[name]}
    return {"learning_rate": values["learning_rate"], **changed, "like": values["like"]}


def _shaped(backend: Backend, name: str, slot: Any, shape: tuple[int, ...]) -> Array:
    """The frameworks differ in whether a mean keeps the axis that it was taken over."""
    array = backend.to_numpy(slot)
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise InvalidValueError(f"the state of {name!r} must have shape {shape}, got {array.shape}")
    return array.reshape(shape)
