"""Adam with a long memory."""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Slot
from unifiedopt.options import BELOW_ONE, COUNT, NON_NEGATIVE, option, same_as
from unifiedopt.rules.adam import CORRECTED_MOMENTS, TwoMoments, moments


def slow_share(xp: Namespace, progress: Tensor, h: Any) -> Tensor:
    """1 − β₃. In the warm-up, the half-life goes linearly from that of β₁ to that of β₃."""
    if not (h.warmup_steps and h.beta_3):
        return 1 - h.beta_3
    first = 1 / xp.log(h.beta_1) if h.beta_1 else 0.0
    return -xp.expm1(1 / ((1 - progress) * first + progress / xp.log(h.beta_3)))


class AdEMAMix(TwoMoments):
    """AdamW with a second, much slower momentum, so that old gradients go on counting."""

    weight_decay_mode: str = same_as(TwoMoments, "weight_decay_mode", default="decoupled", kw_only=True)
    beta_3: float = option(BELOW_ONE, "β₃, the decay of the slow average.", default=0.9999, kw_only=True)
    alpha: float = option(NON_NEGATIVE, "α, the weight of the slow average.", default=5.0, kw_only=True)
    warmup_steps: int = option(COUNT, "Over this many updates, α rises from 0 and β₃ from β₁.", default=0, kw_only=True)

    equation = CORRECTED_MOMENTS + "n ← β₃n + (1 − β₃)g\nw ← (1 − ηλ)w − η(m̂ + αn) / (√v̂ + ε)"
    paper = "Pagliardini et al. (2025), The AdEMAMix Optimizer: Better, Faster, Older"
    conventions = {"optax": {}}

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return TwoMoments.slots(h) | {"n": Slot()}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        c1, c2 = moments(xp, g, s, h)
        progress = xp.minimum(h.t / h.warmup_steps, 1.0) if h.warmup_steps else 1.0
        s.n = s.n + slow_share(xp, progress, h) * (g - s.n)  # float32 would round β₃ itself too coarsely
        return w - h.lr * (s.m / c1 + progress * h.alpha * s.n) / (xp.sqrt(s.v / c2) + h.epsilon)
