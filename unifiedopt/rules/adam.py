"""Adam and its close relatives."""

import math
from typing import TYPE_CHECKING, Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer, Running, Slot
from unifiedopt.options import BELOW_ONE, NON_NEGATIVE, flag, one_of, option, same_as
from unifiedopt.rules.parts import average, bias_correction

MOMENTS = "m ← β₁m + (1 − β₁)g\nv ← β₂v + (1 − β₂)g²\n"
CORRECTED_MOMENTS = MOMENTS + "m̂ = m / (1 − β₁ᵗ),  v̂ = v / (1 − β₂ᵗ)\n"


def moments(xp: Namespace, g: Tensor, s: Any, h: Any) -> tuple[Tensor, Tensor]:
    """Advance `s.m` and `s.v`, and return their bias corrections."""
    s.m = average(s.m, g, h.beta_1)
    s.v = average(s.v, g * g, h.beta_2)
    return bias_correction(xp, h.beta_1, h.t), bias_correction(xp, h.beta_2, h.t)


def divisor(xp: Namespace, v_hat: Tensor, c2: Tensor, h: Any) -> Tensor:
    return xp.sqrt(v_hat) + (h.epsilon / xp.sqrt(c2) if h.epsilon_mode == "before_correction" else h.epsilon)


class TwoMoments(Optimizer, enrol=False):
    """The options and state that the Adam family shares."""

    beta_1: float = option(BELOW_ONE, "β₁, the decay of the gradient's average.", default=0.9)
    beta_2: float = option(BELOW_ONE, "β₂, the decay of the gradient's size.", default=0.999)
    epsilon: float = option(NON_NEGATIVE, "ε, which keeps the divisor from 0.", default=1e-8)

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"m": Slot(), "v": Slot(nonnegative=True)}


class Adam(TwoMoments):
    """Momentum divided by the gradient's recent size, both corrected for starting at zero."""

    amsgrad: bool = option(flag, "Divide by the largest second moment so far.", default=False)
    epsilon_mode: str = option(
        one_of("after_correction", "before_correction"),
        "ε is added to √v̂, or to √v before its correction.",
        default="after_correction",
        kw_only=True,
    )
    amsgrad_mode: str = option(
        one_of("raw", "corrected"), "AMSGrad keeps the maximum of v, or of v̂.", default="raw", kw_only=True
    )
    bias_correction: bool = option(
        flag, "False: nothing is divided by 1 − βᵗ.", default=True, kw_only=True, native=False
    )

    equation = CORRECTED_MOMENTS + "w ← w − ηm̂ / (√v̂ + ε)"
    paper = "Kingma and Ba (2015), Adam: A Method for Stochastic Optimization"
    conventions = {
        "torch": {},
        "keras": {"epsilon": 1e-7, "epsilon_mode": "before_correction"},
        "paddle": {},
        "optax": {"amsgrad_mode": "corrected"},
        "mlx": {"bias_correction": False},
        "tf1": {"epsilon_mode": "before_correction", "sparse_update": "dense"},
        "tf2": {"epsilon": 1e-7, "epsilon_mode": "before_correction"},
    }

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return TwoMoments.slots(h) | ({"v_max": Slot(nonnegative=True)} if h.amsgrad else {})

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        c1, c2 = moments(xp, g, s, h)
        if not h.bias_correction:
            c1 = c2 = 1.0
        if not h.amsgrad:
            v_hat = s.v / c2
        elif h.amsgrad_mode == "raw":
            s.v_max = xp.maximum(s.v_max, s.v)
            v_hat = s.v_max / c2
        else:
            v_hat = s.v_max = xp.maximum(s.v_max, s.v / c2)
        return w - h.lr / c1 * s.m / divisor(xp, v_hat, c2, h)


class AdamW(Adam):
    """Adam with weight decay that does not pass through the moments."""

    weight_decay: float = same_as(Optimizer, "weight_decay", default=0.01, kw_only=True)
    if not TYPE_CHECKING:  # it is the last positional argument, which an editor would show as the second
        weight_decay.kw_only = False
    weight_decay_mode: str = same_as(Optimizer, "weight_decay_mode", default="decoupled", kw_only=True)

    equation = CORRECTED_MOMENTS + "w ← (1 − ηλ)w − ηm̂ / (√v̂ + ε)"
    paper = "Loshchilov and Hutter (2019), Decoupled Weight Decay Regularization"
    conventions = {
        "torch": {},
        "keras": Adam.conventions["keras"] | {"weight_decay": 0.004},
        "paddle": {},
        "optax": Adam.conventions["optax"] | {"weight_decay": 1e-4},
        "mlx": Adam.conventions["mlx"],
        "djl": {"epsilon_mode": "before_correction"},
    }


class Adamax(TwoMoments):
    """Adam with a decaying maximum of |g| in place of the root mean square."""

    epsilon_mode: str = option(
        one_of("on_gradient", "on_divisor", "on_maximum"),
        "ε is added to |g|, to u when dividing, or to the decayed maximum.",
        default="on_gradient",
        kw_only=True,
    )
    bias_correction: bool = same_as(Adam, "bias_correction", default=True, kw_only=True)

    equation = "m ← β₁m + (1 − β₁)g\nu ← max(β₂u, |g| + ε)\nw ← w − ηm / ((1 − β₁ᵗ)u)"
    paper = Adam.paper
    conventions = {
        "torch": {"learning_rate": 0.002},
        "keras": {"epsilon": 1e-7, "epsilon_mode": "on_divisor"},
        "paddle": {"epsilon_mode": "on_maximum"},
        "optax": {},
        "mlx": {"epsilon_mode": "on_divisor", "bias_correction": False},
        "tf2": {"epsilon": 1e-7, "epsilon_mode": "on_divisor", "sparse_update": "lazy"},
    }

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"m": Slot(), "u": Slot(nonnegative=True)}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        def guarded(x: Tensor, place: str) -> Tensor:
            return x + h.epsilon if h.epsilon_mode == place else x

        s.m = average(s.m, g, h.beta_1)
        s.u = xp.maximum(guarded(h.beta_2 * s.u, "on_maximum"), guarded(xp.abs(g), "on_gradient"))
        c1 = bias_correction(xp, h.beta_1, h.t) if h.bias_correction else 1.0
        return w - h.lr / c1 * s.m / guarded(s.u, "on_divisor")


def log_momentum_warmup(xp: Namespace, psi: float, t: Tensor) -> Tensor:
    """log ∏ᵢ₌₁ᵗ (1 − ½qⁱ) for q = 0.96^ψ.

    Expanding each logarithm and summing over i leaves a series in k that at least halves with each term.
    So it takes the same time for any t.
    """
    log_q = psi * math.log(0.96)
    if not log_q:
        return t * math.log(0.5)
    total = 0.0
    for k in range(1, 51):
        size = (0.5 * math.exp(log_q)) ** k / k
        if size > 1e-17:
            total = total - size / math.expm1(k * log_q) * xp.expm1(k * log_q * t)
    return total


def warmed_momentum(xp: Namespace, h: Any, ahead: int = 0) -> Tensor:
    """Nadam's μ at this update, or at one `ahead`."""
    return h.beta_1 * (1 - 0.5 * xp.power(0.96, h.momentum_decay * (h.t + ahead)))


def steady_momentum_product(xp: Namespace, h: Any) -> Tensor:
    """μ₁⋯μₜ₋₁ for constant β₁ and ψ."""
    return xp.power(h.beta_1, h.t - 1) * xp.exp(log_momentum_warmup(xp, h.momentum_decay, h.t - 1))


class Nadam(TwoMoments):
    """Adam with Nesterov's look-ahead, and a momentum that warms up."""

    momentum_decay: float = option(NON_NEGATIVE, "ψ, the speed of the warm-up.", default=0.004, static=True)
    momentum_warmup: bool = option(flag, "False: μₜ is β₁ throughout.", default=True, kw_only=True)

    equation = (
        MOMENTS + "μₜ = β₁(1 − ½·0.96^(ψt)),  Pₜ = μ₁⋯μₜ,  v̂ = v / (1 − β₂ᵗ)\n"
        "w ← w − η[μₜ₊₁m / (1 − Pₜ₊₁) + (1 − μₜ)g / (1 − Pₜ)] / (√v̂ + ε)"
    )
    paper = "Dozat (2016), Incorporating Nesterov Momentum into Adam"
    conventions = {
        "torch": {"learning_rate": 0.002},
        "keras": {"epsilon": 1e-7, "momentum_decay": 1.0},
        "paddle": {"learning_rate": 0.002},
        "optax": {"momentum_warmup": False},
        "tf2": {"epsilon": 1e-7},
    }

    @staticmethod
    def running(h: Any) -> dict[str, Running]:
        product = Running(steady=steady_momentum_product, negligible=1e-20)  # it is taken from 1
        return {"mu_product": product} if h.momentum_warmup else {}

    @staticmethod
    def advance(xp: Namespace, h: Any) -> dict[str, Tensor]:
        return {"mu_product": h.mu_product * warmed_momentum(xp, h)}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        _, c2 = moments(xp, g, s, h)
        if h.momentum_warmup:
            mu, mu_next = warmed_momentum(xp, h), warmed_momentum(xp, h, ahead=1)
            product = h.mu_product * mu
        else:
            mu, mu_next, product = h.beta_1, h.beta_1, xp.power(h.beta_1, h.t)
        step = h.lr * mu_next / (1 - product * mu_next) * s.m + h.lr * (1 - mu) / (1 - product) * g
        return w - step / (xp.sqrt(s.v / c2) + h.epsilon)


def rectification(xp: Namespace, h: Any) -> tuple[Tensor, Tensor]:
    """Whether RAdam trusts the second moment at this step, and its factor r."""

    def spread(rho: Tensor) -> Tensor:
        rho = xp.maximum(rho, 5.0)  # below 5 the result is unused, and its root would not be real
        return (rho - 4) * (rho - 2) / rho

    c2 = bias_correction(xp, h.beta_2, h.t)
    rho_limit = 2 / (1 - h.beta_2) - 1
    rho = rho_limit - 2 * h.t * (1 - c2) / c2
    return rho > 5, xp.sqrt(spread(rho) / spread(rho_limit))


class RAdam(TwoMoments):
    """Plain momentum until the second moment is reliable, then Adam with a growing step."""

    epsilon_mode: str = same_as(Adam, "epsilon_mode", default="before_correction", kw_only=True)

    equation = (
        CORRECTED_MOMENTS + "ρ∞ = 2/(1 − β₂) − 1,  ρ = ρ∞ − 2tβ₂ᵗ/(1 − β₂ᵗ)\n"
        "r = √[(ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ)]\n"
        "w ← w − ηrm̂ / (√v̂ + ε/√(1 − β₂ᵗ)) if ρ > 5, else w − ηm̂"
    )
    paper = "Liu et al. (2020), On the Variance of the Adaptive Learning Rate and Beyond"
    conventions = {"torch": {}, "paddle": {}, "optax": {"epsilon_mode": "after_correction"}}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        c1, c2 = moments(xp, g, s, h)
        adapts, r = rectification(xp, h)
        return w - h.lr / c1 * s.m * xp.where(adapts, r / divisor(xp, s.v / c2, c2, h), 1.0)
