"""TensorLayerX's trainers hand over a plain list. This finds the names that it has for those weights."""

import gc
import sys
from collections.abc import Sequence

from unifiedopt.adapters.math import Tensor
from unifiedopt.weights.tree import distinct


def names_of(weights: Sequence[Tensor]) -> list[str] | None:
    """Such as "linear_1/weights", on each of its backends. None unless some weight is of a TensorLayerX layer."""
    module = getattr(sys.modules.get("tensorlayerx.nn"), "Module", None)
    if module is None:
        return None
    own = [str(getattr(weight, "name", "")).removesuffix(":0") for weight in weights]
    found = {id(weight): name for weight, name in zip(weights, own) if "/" in name}
    if len(found) < len(weights):
        # A torch parameter has no name and does not know its layer, and TensorLayerX keeps no list of the layers.
        for layer in (one for one in gc.get_objects() if issubclass(type(one), module)):
            for key, weight in vars(layer).get("_parameters", {}).items():
                found.setdefault(id(weight), f"{layer.name}/{key}")
    if found.keys().isdisjoint(map(id, weights)):
        return None
    return distinct(found.get(id(weight), str(place)) for place, weight in enumerate(weights))
