"""A step size for each coordinate, from the signs of its gradients alone."""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer, Slot
from unifiedopt.options import BELOW_ONE, NON_NEGATIVE, Number, flag, option

ABOVE_ONE = Number("a finite number > 1", lambda x: x > 1)


class Rprop(Optimizer):
    """Lengthen a coordinate's step while its gradient keeps its sign. The rate is only the first step's length."""

    eta_minus: float = option(BELOW_ONE, "η₋, the factor on a step size when the sign changes.", default=0.5)
    eta_plus: float = option(ABOVE_ONE, "η₊, the factor while it stays.", default=1.2)
    min_step_size: float = option(NON_NEGATIVE, "The least step size.", default=1e-6)
    max_step_size: float = option(NON_NEGATIVE, "The greatest step size.", default=50.0)
    rests_at_zero: bool = option(
        flag, "An update at rate 0 changes nothing, as when a warm-up starts.", default=True, kw_only=True
    )

    equation = "Δ starts at η\nif gp > 0: Δ ← η₊Δ\nif gp < 0: Δ ← η₋Δ,  g ← 0\nw ← w − Δ sign(g),  p ← g"
    paper = "Riedmiller and Braun (1993), A Direct Adaptive Method for Faster Backpropagation Learning"
    conventions = {"torch": {"learning_rate": 0.01, "rests_at_zero": False}}

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"previous": Slot(), "step_size": Slot(nonnegative=True)}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        agreement = g * s.previous
        size = xp.where(s.step_size == 0, h.lr, s.step_size)  # 0: this coordinate has had no step
        size = xp.where(agreement > 0, h.eta_plus * size, xp.where(agreement < 0, h.eta_minus * size, size))
        size = xp.minimum(xp.maximum(size, h.min_step_size), h.max_step_size)
        g = xp.where(agreement < 0, 0.0, g)
        step, moves = size * xp.sign(g), h.lr > 0 if h.rests_at_zero else True
        s.step_size, s.previous = xp.where(moves, size, s.step_size), xp.where(moves, g, s.previous)
        return xp.where(moves, w - step, w)
