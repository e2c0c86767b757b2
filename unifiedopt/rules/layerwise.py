"""Rules for large batches: each tensor's step is scaled to the size of that tensor."""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import NON_NEGATIVE, POSITIVE, flag, one_of, option, same_as
from unifiedopt.patterns import Patterns, check_patterns
from unifiedopt.rules.adam import CORRECTED_MOMENTS, TwoMoments, moments
from unifiedopt.rules.parts import momentum_step
from unifiedopt.rules.sgd import SGD
from unifiedopt.shared_options import DECAY_MODES


def unless_zero(xp: Namespace, ratio: Tensor, weight_norm: Tensor, step_norm: Tensor) -> Tensor:
    """The trust ratio, or 1 where a norm is 0, so that a tensor of zeros can start to move."""
    return xp.where(xp.minimum(weight_norm, step_norm) == 0, 1.0, ratio)


class Layerwise(Optimizer, enrol=False):
    """The options that choose which weights get a trust ratio."""

    exclude_from_layer_adaptation: Patterns = option(
        check_patterns, "Weights whose trust ratio is 1.", default=(), kw_only=True
    )
    always_adapt: bool = option(
        flag, "False: a weight that does not decay has no trust ratio either.", default=True, kw_only=True
    )


class Lamb(Layerwise):
    """Adam's direction, with a length in proportion to the tensor's norm."""

    weight_decay: float = same_as(Optimizer, "weight_decay", default=0.01)
    beta_1: float = same_as(TwoMoments, "beta_1", default=0.9)
    beta_2: float = same_as(TwoMoments, "beta_2", default=0.999)
    epsilon: float = same_as(TwoMoments, "epsilon", default=1e-6)
    weight_decay_mode: str = option(
        one_of("direction", *DECAY_MODES),
        "direction: u ← u + λw. The others are as for every optimizer.",
        default="direction",
        kw_only=True,
    )

    synonyms = {"lamb_weight_decay": "weight_decay"}
    equation = CORRECTED_MOMENTS + "u = m̂ / (√v̂ + ε) + λw\nw ← w − ηu‖w‖ / ‖u‖"
    paper = "You et al. (2020), Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes"
    conventions = {
        "keras": {"weight_decay": 0.0, "epsilon": 1e-7},
        "paddle": {"always_adapt": False},
        "optax": {"weight_decay": 0.0},
    }
    slots = staticmethod(TwoMoments.slots)

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        c1, c2 = moments(xp, g, s, h)
        u = s.m / c1 / (xp.sqrt(s.v / c2) + h.epsilon)
        if h.weight_decay and h.weight_decay_mode == "direction":
            u = u + h.weight_decay * h.decaying_weight
        if not h.adapts:
            return w - h.lr * u
        weight_norm, step_norm = xp.norm(w), xp.norm(u)
        h.trust_ratio = unless_zero(xp, weight_norm / step_norm, weight_norm, step_norm)
        return w - h.lr * h.trust_ratio * u


class LARS(Layerwise):
    """Momentum, with a rate for each tensor in proportion to its norm over its gradient's."""

    momentum: float = same_as(SGD, "momentum", default=0.9)
    trust_coefficient: float = option(POSITIVE, "κ, the factor on the trust ratio.", default=0.001)
    epsilon: float = option(NON_NEGATIVE, "ε, added to the gradient's norm.", default=0.0)
    nesterov: bool = option(flag, "Look one momentum step ahead.", default=False)
    norm_mode: str = option(
        one_of("sum_of_norms", "norm_of_sum"), "‖g‖ + λ‖w‖, or ‖g + λw‖.", default="sum_of_norms", kw_only=True
    )
    classic_momentum: bool = option(
        flag, "False: the trust ratio scales the buffer's output, not its input.", default=True, kw_only=True
    )

    equation = "r = κ‖w‖ / (‖g‖ + λ‖w‖ + ε)\nb ← μb + ηr(g + λw)\nw ← w − b"
    paper = "You, Gitman and Ginsburg (2017), Large Batch Training of Convolutional Networks"
    conventions = {"paddle": {"weight_decay": 5e-4, "always_adapt": False}, "optax": {"norm_mode": "norm_of_sum"}}
    slots = staticmethod(SGD.slots)

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        def rate(direction: Tensor, l2: float = 0.0) -> Tensor:
            if not h.adapts:
                return h.lr
            weight_norm, step_norm = xp.norm(w), xp.norm(direction)
            ratio = h.trust_coefficient * weight_norm / (step_norm + l2 * weight_norm + h.epsilon)
            h.trust_ratio = unless_zero(xp, ratio, weight_norm, step_norm)
            return h.lr * h.trust_ratio

        if not h.classic_momentum:
            u = momentum_step(g, 1.0, s, h.momentum, h.nesterov, inside=False)
            return w - rate(u) * u
        apart = h.norm_mode == "sum_of_norms" and h.weight_decay_mode == "l2"
        local_rate = rate(h.gradient_before_decay, h.weight_decay) if apart else rate(g)
        return w - momentum_step(g, local_rate, s, h.momentum, h.nesterov, inside=True)
