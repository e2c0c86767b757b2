"""Follow the regularised leader."""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer, Slot
from unifiedopt.options import NON_NEGATIVE, NON_POSITIVE, flag, option


class Ftrl(Optimizer):
    """Solve for each weight from its summed gradients, so that the L1 penalty gives exact zeros."""

    learning_rate_power: float = option(
        NON_POSITIVE, "−p: a coordinate's rate falls as n⁻ᵖ.", default=-0.5, static=True
    )
    initial_accumulator_value: float = option(NON_NEGATIVE, "What n starts from.", default=0.1)
    l1: float = option(NON_NEGATIVE, "λ₁, the L1 penalty.", default=0.0)
    l2: float = option(NON_NEGATIVE, "λ₂, the L2 penalty that stabilises the solution.", default=0.0)
    l2_shrinkage: float = option(NON_NEGATIVE, "λₛ, an L2 penalty added to the gradient in z.", default=0.0)
    beta: float = option(NON_NEGATIVE, "β, which damps the first steps.", default=0.0)
    skip_zero_gradients: bool = option(
        flag, "Leave a coordinate alone while its gradient is 0.", default=True, kw_only=True
    )

    equation = "n′ = n + g²\nz ← z + g + 2λₛw − (n′ᵖ − nᵖ)w / η\nw ← (clip(z, ±λ₁) − z) / ((n′ᵖ + β)/η + 2λ₂)\nn ← n′"
    paper = "McMahan et al. (2013), Ad Click Prediction: a View from the Trenches"
    conventions = {
        "keras": {"skip_zero_gradients": False},
        "paddle": {"skip_zero_gradients": False},
        "tf1": {"skip_zero_gradients": False},
        "tf2": {"skip_zero_gradients": False, "sparse_update": "lazy"},
    }

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        # The weight is computed anew from these, so rounding them would round it.
        return {"n": Slot(h.initial_accumulator_value, exact=True), "z": Slot(exact=True)}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        def raised(n: Tensor) -> Tensor:
            return xp.sqrt(n) if h.learning_rate_power == -0.5 else xp.power(n, -h.learning_rate_power)

        def unless_idle(new: Tensor, old: Tensor) -> Tensor:
            if h.skip_zero_gradients:
                new = xp.where(g == 0, old, new)
            return xp.where(h.lr > 0, new, old)

        rate = xp.where(h.lr > 0, h.lr, 1.0)
        n = s.n + g * g
        shrunk = g + 2 * h.l2_shrinkage * w if h.l2_shrinkage else g
        z = s.z + shrunk - (raised(n) - raised(s.n)) * w / rate
        excess = xp.minimum(xp.maximum(z, -h.l1), h.l1) - z
        solution = xp.where(excess == 0, 0.0, excess / ((raised(n) + h.beta) / rate + 2 * h.l2))
        s.n, s.z = xp.where(h.lr > 0, n, s.n), unless_idle(z, s.z)
        return unless_idle(solution, w)
