"""Gradient descent, with and without momentum."""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer, Slot
from unifiedopt.options import UP_TO_ONE, flag, option, same_as
from unifiedopt.rules.parts import momentum_step


class SGD(Optimizer):
    """Step against the gradient, optionally through a momentum buffer."""

    momentum: float = option(UP_TO_ONE, "μ, the share of the buffer that is kept.", default=0.0)
    nesterov: bool = option(flag, "Step along g + μb instead of b.", default=False)
    rate_in_buffer: bool = option(
        flag, "The buffer holds ηg, so a new rate takes effect gradually.", default=False, kw_only=True
    )

    equation = "w ← w − ηg"
    paper = "Robbins and Monro (1951), A Stochastic Approximation Method"
    conventions = {
        "torch": {},
        "keras": {"learning_rate": 0.01, "rate_in_buffer": True},
        "paddle": {},
        "optax": {},
        "tf1": {},
        "tf2": {"learning_rate": 0.01, "rate_in_buffer": True, "sparse_update": "lazy"},
    }

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"b": Slot()} if h.momentum else {}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        return w - momentum_step(g, h.lr, s, h.momentum, h.nesterov, h.rate_in_buffer)


class Momentum(SGD):
    """Gradient descent with a buffer that remembers earlier gradients."""

    momentum: float = same_as(SGD, "momentum", default=0.9)

    equation = "b ← μb + g\nw ← w − ηb"
    paper = "Polyak (1964), Some Methods of Speeding Up the Convergence of Iteration Methods"
