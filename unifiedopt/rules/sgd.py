"""Gradient descent: plain, with momentum, and averaged."""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer, Slot
from unifiedopt.options import NON_NEGATIVE, UP_TO_ONE, flag, option, same_as
from unifiedopt.rules.parts import momentum_step


class SGD(Optimizer):
    """Step against the gradient, optionally through a momentum buffer."""

    momentum: float = option(UP_TO_ONE, "μ, the share of the buffer that is kept.", default=0.0)
    nesterov: bool = option(flag, "Step along g + μb instead of b.", default=False)
    rate_in_buffer: bool = option(
        flag, "The buffer holds ηg, so a new rate takes effect gradually.", default=False, kw_only=True
    )
    dampening: float = option(
        UP_TO_ONE, "τ. After its first step, the buffer gets (1 − τ)g.", default=0.0, kw_only=True, native=False
    )
    dampens_first_step: bool = option(flag, "The first step is dampened too.", default=False, kw_only=True)

    equation = "w ← w − ηg"
    paper = "Robbins and Monro (1951), A Stochastic Approximation Method"
    conventions = {
        "torch": {},
        "keras": {"learning_rate": 0.01, "rate_in_buffer": True},
        "paddle": {},
        "optax": {},
        "mlx": {"dampens_first_step": True},
        "tf1": {},
        "tf2": {"learning_rate": 0.01, "rate_in_buffer": True, "sparse_update": "lazy"},
    }

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"b": Slot()} if h.momentum else {}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        share = 1 - h.dampening if h.dampening else None
        if h.dampening and not h.dampens_first_step:
            share = xp.where(h.t == 1, 1.0, share)
        return w - momentum_step(g, h.lr, s, h.momentum, h.nesterov, h.rate_in_buffer, share)


class Momentum(SGD):
    """Gradient descent with a buffer that remembers earlier gradients."""

    momentum: float = same_as(SGD, "momentum", default=0.9)

    equation = "b ← μb + g\nw ← w − ηb"
    paper = "Polyak (1964), Some Methods of Speeding Up the Convergence of Iteration Methods"


class ASGD(Optimizer):
    """Gradient descent at a falling rate, with the mean of the later weights kept in the slot `ax`."""

    lambd: float = option(NON_NEGATIVE, "λ₀, which shrinks the weight and lowers the rate.", default=1e-4)
    alpha: float = option(NON_NEGATIVE, "α, the power with which the rate falls.", default=0.75)
    t0: float = option(NON_NEGATIVE, "t₀, the update from which the mean is taken.", default=1e6)
    rate_lags: bool = option(
        flag, "A change of the learning rate acts one update late. That takes a slot.", default=False, kw_only=True
    )

    equation = "r = η / (1 + λ₀η(t − 1))^α\nw ← (1 − λ₀r)w − rg\nax ← ax + (w − ax) / max(1, t − 1 − t₀)"
    paper = "Polyak and Juditsky (1992), Acceleration of Stochastic Approximation by Averaging"
    conventions = {"torch": {"learning_rate": 0.01, "rate_lags": True}}

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"ax": Slot(exact=True)} | ({"eta": Slot(-1.0, exact=True)} if h.rate_lags else {})

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        def rate_after(updates: Tensor) -> Tensor:
            return h.lr / xp.power(1 + h.lambd * h.lr * updates, h.alpha)

        rate = rate_after(h.t - 1)
        if h.rate_lags:
            rate, s.eta = xp.where(s.eta < 0, rate, s.eta), rate_after(h.t)
        new = w - rate * (h.lambd * w + g)
        s.ax = s.ax + (new - s.ax) / xp.maximum(h.t - 1 - h.t0, 1.0)
        return new
