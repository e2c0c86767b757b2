"""The models that a Keras optimizer's variables belong to. Keras tells an optimizer only of the variables."""

from collections.abc import Sequence
from typing import Any

import keras

from unifiedopt.adapters.math import Tensor
from unifiedopt.interop.replicas import instances
from unifiedopt.step import routing
from unifiedopt.step.state import Entry
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import flatten


def optimizers_of(model: Any) -> list[Any]:
    """The one that it was compiled with, and those inside that."""
    found: list[Any] = [getattr(model, "optimizer", None)]
    for one in found:
        found += [one.inner_optimizer] if hasattr(one, "inner_optimizer") else getattr(one, "optimizers", ())
    return found


def compiled_with(optimizer: Any) -> list[Any]:
    return [model for model in instances([keras.Model]) if optimizer in optimizers_of(model)]


def models_with(variables: Sequence[Tensor], optimizer: Any) -> list[Any]:
    """Those that hold any of the variables: first the one compiled with `optimizer`, then the closest fits."""
    wanted = set(map(id, variables))
    held = [(model, set(map(id, model.weights))) for model in instances([keras.Model]) if vars(model).get("built")]

    def distance(pair: tuple[Any, set[int]]) -> Any:
        model, own = pair
        return optimizer not in optimizers_of(model), -len(own & wanted), len(own), model.name

    return [model for model, own in sorted(held, key=distance) if own & wanted]


def learn_routing(stepper: Stepper, entries: Sequence[Entry], models: Sequence[Any]) -> None:
    """As a step does that is given the models. A variable goes by the first one that has it."""
    left = {id(entry.weight): entry for entry in entries}
    for model in models:
        if left and model.trainable_variables:
            tree = flatten(model)
            others = Entry("", spec=tree.backend().describe(tree.leaves[0]))  # one that has state is passed over
            routing.learn(stepper.recipes, stepper.state, tree, [left.pop(id(w), others) for w in tree.leaves])
