"""Averaging in place of a decaying rate.

There are three points: z takes the steps, x is their average, and gradients are taken at y, between the two. The
weights hold y, the state holds z, and x follows from those.
"""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer, Running, Slot
from unifiedopt.options import COUNT, NON_NEGATIVE, Number, flag, option, same_as
from unifiedopt.rules.adam import TwoMoments
from unifiedopt.rules.parts import DecoupledDecay, average, bias_correction

BETWEEN = Number("a number in (0, 1)", lambda x: 0 < x < 1)
LEAST_RATE = 1e-30
AVERAGING = (
    "c = aₜ / (a₁ + … + aₜ),  aₜ = tʳ·max(η₁, …, ηₜ)ᵖ\n"
    "x ← (1 − c)x + cz,  w ← (1 − β)z + βx;  evaluate at x"
)  # fmt: skip


def warmed(xp: Namespace, t: Tensor, h: Any) -> Tensor:
    return xp.minimum(t / h.warmup_steps, 1.0) if h.warmup_steps else 1.0


def averaging_numbers(xp: Namespace, h: Any) -> dict[str, Tensor]:
    """`points` is 1/c. Unlike the sum of the aₜ it moves by whole numbers, which float32 adds exactly."""
    rate = h.lr * warmed(xp, h.t, h)
    peak = xp.maximum(h.peak_rate, rate)
    share = xp.where(rate > h.peak_rate, h.peak_rate / xp.maximum(peak, LEAST_RATE), 1.0)
    earlier = share**h.weight_lr_power * ((h.t - 1) / h.t) ** h.r
    return {"peak_rate": peak, "points": h.points * earlier + 1 if h.r or h.weight_lr_power else h.t}


def interpolated(xp: Namespace, w: Tensor, direction: Tensor, beta: Tensor, s: Any, h: Any) -> Tensor:
    """The new y after z has gone along `direction`. The decay is taken at y."""
    c = 1 / averaging_numbers(xp, h)["points"]
    y, decay = (h.weight_before_decay, h.decay) if h.decays_z else (w, 0.0)
    step = warmed(xp, h.t - 1 if h.warmup_from_zero else h.t, h) * (h.lr * direction + decay)
    z = xp.where(h.points > 0, s.z, h.weight_before_decay)  # the weight may have been loaded since z was made
    s.z = z - step
    return y + (c * (z - y) - (1 - beta * (1 - c)) * step)


class ScheduleFree(DecoupledDecay, enrol=False):
    warmup_steps: int = option(COUNT, "The rate rises linearly over this many updates.", default=0, kw_only=True)
    r: float = option(NON_NEGATIVE, "r, by which later steps weigh more in the average.", default=0.0, kw_only=True)
    weight_lr_power: float = option(
        NON_NEGATIVE, "p, by which steps at a higher rate weigh more.", default=2.0, kw_only=True
    )
    warmup_from_zero: bool = option(
        flag, "The warm-up of z's steps is one update late. That of aₜ is not.", default=False, kw_only=True
    )
    decays_z: bool = option(
        flag, "The decay is a part of z's step. Otherwise it shrinks w alone, with no warm-up.",
        default=True, kw_only=True,
    )  # fmt: skip

    paper = "Defazio et al. (2024), The Road Less Scheduled"
    advance = staticmethod(averaging_numbers)

    @staticmethod
    def running(h: Any) -> dict[str, Running]:
        return {"peak_rate": Running(), "points": Running()}


class ScheduleFreeSGD(ScheduleFree):
    """SGD that needs no decaying rate. Evaluate it inside `opt.averaged(weights)`."""

    learning_rate: Any = same_as(Optimizer, "learning_rate", default=1.0)
    momentum: float = option(BETWEEN, "β, how near to the average the gradient is taken.", default=0.9)

    equation = "z ← z − η(g + λw)\n" + AVERAGING
    conventions = {"optax": {"warmup_from_zero": True}}

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"z": Slot(None)}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        return interpolated(xp, w, g, h.momentum, s, h)

    @staticmethod
    def evaluation(xp: Namespace, w: Tensor, s: Any, h: Any) -> Tensor:  # type: ignore[override]
        return w + (1 - 1 / h.momentum) * (s.z - w)


class ScheduleFreeAdamW(ScheduleFree):
    """AdamW that needs no decaying rate. Evaluate it inside `opt.averaged(weights)`."""

    learning_rate: Any = same_as(Optimizer, "learning_rate", default=0.0025)
    beta_1: float = option(BETWEEN, "β, how near to the average the gradient is taken.", default=0.9)
    beta_2: float = same_as(TwoMoments, "beta_2", default=0.999)
    epsilon: float = same_as(TwoMoments, "epsilon", default=1e-8)

    equation = "v ← β₂v + (1 − β₂)g²,  v̂ = v / (1 − β₂ᵗ)\nz ← z − η[g / (√v̂ + ε) + λw]\n" + AVERAGING
    conventions = {"keras": {"weight_lr_power": 0.0, "decays_z": False}, "optax": {"warmup_from_zero": True}}

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"z": Slot(None), "v": Slot(nonnegative=True)}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        s.v = average(s.v, g * g, h.beta_2)
        direction = g / (xp.sqrt(s.v / bias_correction(xp, h.beta_2, h.t)) + h.epsilon)
        return interpolated(xp, w, direction, h.beta_1, s, h)

    @staticmethod
    def evaluation(xp: Namespace, w: Tensor, s: Any, h: Any) -> Tensor:  # type: ignore[override]
        return w + (1 - 1 / h.beta_1) * (s.z - w)
