"""Rules that divide each coordinate's step by the size of its past gradients."""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer, Slot
from unifiedopt.options import NON_NEGATIVE, UP_TO_ONE, flag, one_of, option, same_as
from unifiedopt.rules.parts import average, momentum_step
from unifiedopt.rules.sgd import SGD
from unifiedopt.shared_options import SPARSE_UPDATES


def guarded_root(xp: Namespace, x: Tensor, epsilon: float, inside: bool) -> Tensor:
    return xp.sqrt(x + epsilon) if inside else xp.sqrt(x) + epsilon


class Adagrad(Optimizer):
    """Divide by the root of the sum of all squared gradients so far."""

    initial_accumulator_value: float = option(NON_NEGATIVE, "What the sum starts from.", default=0.0)
    epsilon: float = option(NON_NEGATIVE, "ε, which keeps the divisor from 0.", default=1e-6)
    epsilon_mode: str = option(
        one_of("outside_root", "inside_root"), "√a + ε, or √(a + ε).", default="outside_root", kw_only=True
    )
    lr_decay: float = option(
        NON_NEGATIVE, "γ. Update t has the rate η / (1 + γ(t − 1)).", default=0.0, kw_only=True, native=False
    )

    equation = "a ← a + g²\nw ← w − ηg / (√a + ε)"
    paper = "Duchi, Hazan and Singer (2011), Adaptive Subgradient Methods for Online Learning"
    conventions = {
        "torch": {"learning_rate": 0.01, "epsilon": 1e-10},
        "keras": {"initial_accumulator_value": 0.1, "epsilon": 1e-7, "epsilon_mode": "inside_root"},
        "paddle": {},
        "optax": {"initial_accumulator_value": 0.1, "epsilon": 1e-7, "epsilon_mode": "inside_root"},
        "mlx": {"epsilon": 1e-8},
        "tf1": {"initial_accumulator_value": 0.1, "epsilon": 0.0},
        "tf2": {"initial_accumulator_value": 0.1, "epsilon": 1e-7},
    }

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"a": Slot(h.initial_accumulator_value, nonnegative=True)}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        s.a = s.a + g * g
        rate = h.lr / (1 + h.lr_decay * (h.t - 1)) if h.lr_decay else h.lr
        return w - rate * g / guarded_root(xp, s.a, h.epsilon, h.epsilon_mode == "inside_root")


class Adadelta(Optimizer):
    """Scale the gradient by the ratio of recent step sizes to recent gradient sizes."""

    epsilon: float = option(NON_NEGATIVE, "ε, which also sets the size of the first steps.", default=1e-6)
    rho: float = option(UP_TO_ONE, "ρ, the decay of both averages.", default=0.95)

    equation = "a ← ρa + (1 − ρ)g²\nd = g √(s + ε) / √(a + ε)\ns ← ρs + (1 − ρ)d²\nw ← w − ηd"
    paper = "Zeiler (2012), ADADELTA: An Adaptive Learning Rate Method"
    conventions = {
        "torch": {"learning_rate": 1.0, "rho": 0.9},
        "keras": {"epsilon": 1e-7},
        "paddle": {},
        "optax": {"learning_rate": 1.0, "rho": 0.9},
        "mlx": {"rho": 0.9},
        "tf1": {"epsilon": 1e-8},
        "tf2": {"epsilon": 1e-7, "sparse_update": "lazy"},
    }

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return {"a": Slot(nonnegative=True), "s": Slot(nonnegative=True)}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        s.a = average(s.a, g * g, h.rho)
        d = g * xp.sqrt((s.s + h.epsilon) / (s.a + h.epsilon))
        s.s = average(s.s, d * d, h.rho)
        return w - h.lr * d


def epsilon_is_inside_root(h: Any) -> bool:
    return bool(h.epsilon_mode == "inside_root" or (h.epsilon_mode != "outside_root" and h.momentum))


class RMSprop(Optimizer):
    """Divide by the root of a moving average of squared gradients."""

    rho: float = option(UP_TO_ONE, "ρ, the decay of the average.", default=0.95)
    epsilon: float = same_as(Adagrad, "epsilon", default=1e-6)
    momentum: float = same_as(SGD, "momentum", default=0.0)
    centered: bool = option(flag, "Divide by the gradient's deviation, not its magnitude.", default=False)
    epsilon_mode: str = option(
        one_of("inside_root", "outside_root", "inside_root_with_momentum"),
        "√(a + ε), √a + ε, or the first only when there is momentum.",
        default="inside_root",
        kw_only=True,
    )
    rate_in_buffer: bool = option(
        flag, "The buffer holds the rate, so a new rate takes effect gradually.", default=True, kw_only=True
    )
    initial_accumulator_value: float = option(NON_NEGATIVE, "What the average starts from.", default=0.0, kw_only=True)
    sparse_update: str = option(
        one_of(*SPARSE_UPDATES, "lazy_with_momentum"),
        "As for every optimizer. The last is lazy if there is momentum, and otherwise dense.",
        default="dense",
        kw_only=True,
    )

    equation = "a ← ρa + (1 − ρ)g²\nw ← w − ηg / √(a + ε)"
    paper = "Tieleman and Hinton (2012), Neural Networks for Machine Learning, lecture 6.5"
    conventions = {
        "torch": {
            "learning_rate": 0.01,
            "rho": 0.99,
            "epsilon": 1e-8,
            "epsilon_mode": "outside_root",
            "rate_in_buffer": False,
        },
        "keras": {"rho": 0.9, "epsilon": 1e-7},
        "paddle": {},
        "optax": {"rho": 0.9, "epsilon": 1e-8},
        "mlx": {"rho": 0.99, "epsilon": 1e-8, "epsilon_mode": "outside_root"},
        "tf1": {"rho": 0.9, "epsilon": 1e-10, "initial_accumulator_value": 1.0},
        "tf2": {
            "rho": 0.9,
            "epsilon": 1e-7,
            "epsilon_mode": "inside_root_with_momentum",
            "sparse_update": "lazy_with_momentum",
        },
    }

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        optional = {"mean": h.centered, "b": h.momentum}
        # Centring subtracts two nearly equal numbers, and rounding would decide the result.
        slots = {"a": Slot(h.initial_accumulator_value, nonnegative=True, exact=h.centered)}
        return slots | {name: Slot(exact=name != "b") for name, on in optional.items() if on}

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        variance = s.a = average(s.a, g * g, h.rho)
        if h.centered:
            s.mean = average(s.mean, g, h.rho)
            variance = xp.maximum(s.a - s.mean * s.mean, 0.0)  # rounding can take it below 0
        d = g / guarded_root(xp, variance, h.epsilon, epsilon_is_inside_root(h))
        return w - momentum_step(d, h.lr, s, h.momentum, False, h.rate_in_buffer)
