"""Adam with a step size that it finds by itself."""

from collections.abc import Callable
from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer, Running, Slot
from unifiedopt.options import BELOW_ONE, POSITIVE, Number, flag, option, optional, same_as
from unifiedopt.rules.adam import TwoMoments
from unifiedopt.rules.parts import average, bias_correction


def unless_resting(xp: Namespace, usual: Tensor, resting: float, h: Any) -> Tensor:
    return xp.where(h.lr > 0, usual, resting) if h.special_cases else usual


def beta_3(xp: Namespace, h: Any) -> Tensor:
    return xp.sqrt(h.beta_2) if h.beta_3 is None else h.beta_3


def next_s(xp: Namespace, g: Tensor, s: Any, h: Any) -> Tensor:
    size = unless_resting(xp, h.d, 0.0, h) if h.safeguard_warmup else h.lr
    return unless_resting(xp, beta_3(xp, h), 1.0, h) * s.s + h.d / h.d0 * size * g


def start(xp: Namespace, s: Any, h: Any) -> Tensor:
    """The weight may have been loaded between the making of its state and the first update."""
    return xp.where(h.updates > 0, s.w0, h.weight_before_decay)


def estimate(xp: Namespace, h: Any) -> dict[str, Tensor]:
    """It stays as it is while no weight has had a gradient at a rate above 0."""
    has_moved = h.s_size > 0
    numerator = beta_3(xp, h) * h.d_numerator + h.alignment
    guess = h.d_coef * numerator / xp.where(has_moved, h.s_size, 1.0)
    d = d_max = xp.maximum(h.d_max, guess)
    if h.growth_rate is not None:  # the first rise is not limited
        d = xp.minimum(d_max, h.growth_rate * xp.where(h.d > h.d0, h.d, d_max))
    new = {"d": d, "d_max": d_max, "d_numerator": numerator, "updates": h.updates + 1}
    return {name: xp.where(has_moved, value, getattr(h, name)) for name, value in new.items()}


class Prodigy(TwoMoments):
    """Adam whose step size d grows towards the distance to the solution. The rate is 1, or decays from there."""

    learning_rate: Any = same_as(Optimizer, "learning_rate", default=1.0)
    weight_decay_mode: str = same_as(TwoMoments, "weight_decay_mode", default="decoupled", kw_only=True)
    beta_3: float | None = option(
        optional(BELOW_ONE), "β₃, the decay of the estimate's sums. None: √β₂.", default=None, kw_only=True
    )
    d0: float = option(POSITIVE, "d₀, the first step size.", default=1e-6, kw_only=True, static=True)
    d_coef: float = option(POSITIVE, "κ, a factor on the estimate.", default=1.0, kw_only=True)
    growth_rate: float | None = option(
        optional(Number("a finite number >= 1", lambda x: x >= 1)),
        "The most that d is multiplied by in one update.", default=None, kw_only=True,
    )  # fmt: skip
    bias_correction: bool = option(flag, "Multiply η by √(1 − β₂ᵗ)/(1 − β₁ᵗ).", default=False, kw_only=True)
    safeguard_warmup: bool = option(
        flag, "Leave η out of s, so that a warm-up does not inflate d.", default=False, kw_only=True
    )
    special_cases: bool = option(
        flag, "As in the authors' code: no state moves at a rate of 0, and with β₁ = 0 the step has d′g for m.",
        default=True, kw_only=True,
    )  # fmt: skip

    equation = (
        "m ← β₁m + (1 − β₁)dg,  v ← β₂v + (1 − β₂)d²g²\n"
        "r ← β₃r + η(d²/d₀)⟨g, w₀ − w⟩,  s ← β₃s + η(d²/d₀)g\n"
        "d′ = max(d, κr / ‖s‖₁), with r and ‖s‖₁ over all weights\n"
        "w ← (1 − ηdλ)w − ηd·m / (√v + d′ε),  d ← d′"
    )
    paper = "Mishchenko and Defazio (2024), Prodigy: An Expeditiously Adaptive Parameter-Free Learner"
    conventions = {"optax": {"bias_correction": True, "special_cases": False}}
    common_options = "beta_2", "beta_3", "d0", "d_coef", "growth_rate"
    advance = staticmethod(estimate)

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return TwoMoments.slots(h) | {"s": Slot(exact=True), "w0": Slot(None)}

    @staticmethod
    def running(h: Any) -> dict[str, Running]:
        first = {"d": h.d0, "d_max": h.d0, "d_numerator": 0.0, "updates": 0.0}
        return {name: Running(value, shared=True) for name, value in first.items()}

    @staticmethod
    def rate(xp: Namespace, h: Any) -> Tensor:
        if not h.bias_correction:
            return h.d * h.lr
        c1, c2 = (bias_correction(xp, beta, h.updates + 1) for beta in (h.beta_1, h.beta_2))
        return h.d * h.lr * xp.sqrt(c2) / c1

    @staticmethod
    def totals(h: Any) -> dict[str, Callable[..., Tensor]]:
        """The d₀ in r and s cancels in the estimate. It keeps float32 from losing them."""
        return {
            "alignment": lambda xp, w, g, s, h: h.d / h.d0 * h.lr * g * (start(xp, s, h) - w),
            "s_size": lambda xp, w, g, s, h: unless_resting(xp, 1.0, 0.0, h) * xp.abs(next_s(xp, g, s, h)),
        }

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        scaled = h.d * g
        s.m = average(s.m, scaled, unless_resting(xp, h.beta_1, 1.0, h))
        s.v = average(s.v, scaled * scaled, unless_resting(xp, h.beta_2, 1.0, h))
        s.s, s.w0 = next_s(xp, g, s, h), start(xp, s, h)
        new_d = estimate(xp, h)["d"]
        momentum = new_d * g if h.special_cases and not h.beta_1 else s.m
        step = h.lr * momentum / (xp.sqrt(s.v) + new_d * h.epsilon)
        return w - xp.where(h.s_size > 0, step, -h.decay)
