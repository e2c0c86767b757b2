"""The sign of the momentum."""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Slot
from unifiedopt.options import UP_TO_ONE, option
from unifiedopt.rules.parts import DecoupledDecay, average


class Lion(DecoupledDecay):
    """Move every coordinate by the same amount, in the direction of its momentum."""

    beta_1: float = option(UP_TO_ONE, "β₁, the momentum's share in the direction.", default=0.9)
    beta_2: float = option(UP_TO_ONE, "β₂, the decay of the momentum.", default=0.99)

    equation = "w ← (1 − ηλ)w − η sign(β₁m + (1 − β₁)g)\nm ← β₂m + (1 − β₂)g"
    paper = "Chen et al. (2023), Symbolic Discovery of Optimization Algorithms"
    conventions = {"keras": {}, "optax": {"weight_decay": 1e-3}, "mlx": {}}

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"m": Slot()}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        direction = xp.sign(average(s.m, g, h.beta_1))
        s.m = average(s.m, g, h.beta_2)
        return w - h.lr * direction
