"""Pieces that several rules share."""

from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import same_as


class DecoupledDecay(Optimizer, enrol=False):
    """Base of the rules whose papers decay the weight directly."""

    weight_decay_mode: str = same_as(Optimizer, "weight_decay_mode", default="decoupled", kw_only=True)


def average(old: Tensor, new: Tensor, decay: float) -> Tensor:
    return decay * old + (1 - decay) * new


def bias_correction(xp: Namespace, beta: float, t: Tensor) -> Tensor:
    """1 − βᵗ, in a form that stays accurate for β near 1."""
    return -xp.expm1(t * xp.log(beta)) if beta else 1.0


def momentum_step(
    direction: Tensor, rate: Tensor, s: Any, momentum: float, nesterov: bool, inside: bool, share: Tensor = None
) -> Tensor:
    """The step after `direction`, or a `share` of it, has passed through the buffer `s.b`. The rate may be `inside`."""
    if not momentum:
        return rate * direction
    push = rate * direction if inside else direction
    s.b = momentum * s.b + (push if share is None else share * push)
    step = push + momentum * s.b if nesterov else s.b
    return step if inside else rate * step


def axis_order(h: Any) -> tuple[int, ...]:
    """The weight's axes, in the order that they had before any checkpoint transposed it for another framework."""
    return getattr(h, "axis_order", None) or tuple(range(len(h.shape)))


def product_dtype(h: Any) -> str:
    """The dtype of the matrix products of a rule that has `matmul_precision`."""
    is_half = h.on_accelerator if h.matmul_precision == "auto" else h.matmul_precision == "float16"
    return "float16" if is_half and h.dtype == "float32" else str(h.dtype)
