"""Arrays on several devices. XLA partitions the update and its norms; this keeps every array where its weight is.

Left alone, XLA would give a new weight or slot the sharding of whatever it was computed from.
"""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from unifiedopt.adapters.math import Tensor
from unifiedopt.rules import Adafactor
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree


def step(stepper: Stepper, tree: Tree, gradients: list[Any]) -> Any:
    homes = {p: w.sharding for p, w in enumerate(tree.leaves) if _is_live(w) and len(w.sharding.device_set) > 1}
    if not homes:
        return stepper.step(tree, gradients)
    names, history = tree.names, stepper.state.history

    def place(weights: list[Tensor], position: int, sharding: Any) -> None:
        weights[position] = _placed(weights[position], sharding)
        slots = entry.slots if (entry := stepper.state.entries.get(names[position])) else {}
        for name, slot in slots.items():
            slots[name] = _placed(slot, sharding if slot.shape == weights[position].shape else _replicated(sharding))

    with stepper.turns.taken():
        history.check_current(tree.leaves, names)
        weights, gradients = list(tree.leaves), list(gradients)
        for position, home in homes.items():
            where = _replicated(home) if _must_gather(stepper, names[position], weights[position]) else home
            place(weights, position, where)
            if _is_live(gradient := gradients[position]) and gradient.shape == weights[position].shape:
                gradients[position] = _placed(gradient, where)
        updated = stepper.step(Tree(tree.source, weights, tree.structure, tree.given_names), gradients) or weights
        for position, home in homes.items():
            place(updated, position, home)
        history.note(names, tree.leaves, updated)
    return updated


def traced_step(stepper: Stepper, tree: Tree, gradients: list[Any]) -> Any:
    """Inside `opt.compile`, which itself puts the results where they belong."""
    weights, gradients = list(tree.leaves), list(gradients)
    for position, (name, weight) in enumerate(zip(tree.names, tree.leaves)):
        if gradients[position] is not None and _must_gather(stepper, name, weight):
            entry, everywhere = stepper.state.entries[name], _replicated(jax.typeof(weight).sharding)
            gathered = jax.sharding.reshard((weight, gradients[position], entry.slots), everywhere)
            weights[position], gradients[position], entry.slots = gathered
    return stepper.step(Tree(tree.source, weights, tree.structure, tree.given_names), gradients)


def whole(array: Tensor) -> Tensor:
    """If other processes hold parts of it, they must all call this together."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return array
    is_here = array.is_fully_addressable or array.is_fully_replicated
    return array if is_here else jax.device_put(array, _replicated(array.sharding))


def _is_live(value: Any) -> bool:
    return isinstance(value, jax.Array) and not value.is_deleted()


def _placed(array: Tensor, sharding: Any) -> Tensor:
    return array if getattr(array, "sharding", None) == sharding else jax.device_put(array, sharding)


def _replicated(sharding: Any) -> Any:
    return NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else None


def _must_gather(stepper: Stepper, name: str, weight: Tensor) -> bool:
    """On explicit mesh axes, JAX refuses to choose the sharding of a product of sharded matrices."""
    recipe = stepper.recipes.of(name) if any(jax.typeof(weight).sharding.spec) else None
    return recipe is not None and recipe.rule.uses_shape and recipe.rule.update is not Adafactor.update
