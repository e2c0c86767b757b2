"""A second moment that is stored as row and column means."""

import math
from typing import Any

import numpy as np

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Slot
from unifiedopt.options import COUNT, NON_NEGATIVE, NON_POSITIVE, POSITIVE, flag, one_of, option
from unifiedopt.rules.parts import DecoupledDecay, average, axis_order


def _check_epsilon_1(name: str, value: Any) -> Any:
    return value if isinstance(value, str) and value == "machine" else NON_NEGATIVE(name, value)


def factored_axes(h: Any) -> tuple[int, int] | None:
    """The axes that index rows and columns, or None if the weight keeps a full second moment."""
    order = axis_order(h)
    axes = list(order)
    if h.factored_axes == "largest":
        axes.sort(key=lambda axis: h.shape[axis])
    if len(axes) < 2 or min(h.shape[axis] for axis in axes[-2:]) < h.min_dim_size_to_factor:
        return None
    return min(axes[-2:], key=order.index), max(axes[-2:], key=order.index)


def decays_with_the_step(h: Any) -> bool:
    return bool(h.relative_decay and h.weight_decay and h.weight_decay_mode == "decoupled")


class Adafactor(DecoupledDecay):
    """RMSprop in almost no memory, with steps relative to the size of the weight."""

    beta_2_decay: float = option(NON_POSITIVE, "c: the newest gradient has the share tᶜ.", default=-0.8)
    epsilon_1: float | str = option(
        _check_epsilon_1, "ε₁, which guards the divisor. 'machine': the dtype's precision.", default="machine"
    )
    epsilon_2: float = option(NON_NEGATIVE, "ε₂, the least size that a weight counts as.", default=1e-3)
    clip_threshold: float = option(POSITIVE, "d, the limit on the direction's root mean square.", default=1.0)
    epsilon_mode: str = option(
        one_of("floor", "added"), "ε₁ is a floor under √V, or is added to g².", default="floor", kw_only=True
    )
    relative_step: bool = option(flag, "Cap the rate at 1/√t.", default=True, kw_only=True)
    size_after_decay: bool = option(flag, "Take rms(w) after the weight decay.", default=False, kw_only=True)
    factored_axes: str = option(one_of("last", "largest"), "Which two axes are factored.", default="last", kw_only=True)
    min_dim_size_to_factor: int = option(
        COUNT, "Factor only if both axes are at least this long.", default=0, kw_only=True
    )
    relative_decay: bool = option(
        flag,
        "A decoupled decay has the step's factor in place of η, and comes after rms(w) is taken.",
        default=False,
        kw_only=True,
        native=False,
    )

    equation = (
        "R ← (1 − tᶜ)R + tᶜ·row means of g²,  C likewise for columns\n"
        "u = g / max(√(RC / mean(R)), ε₁)\n"
        "w ← (1 − ηλ)w − min(η, 1/√t)·max(ε₂, rms(w))·u / max(1, rms(u)/d)"
    )
    paper = "Shazeer and Stern (2018), Adafactor: Adaptive Learning Rates with Sublinear Memory Cost"
    conventions = {
        "torch": {"learning_rate": 0.01},
        "keras": {"epsilon_1": 1e-30, "epsilon_mode": "added", "size_after_decay": True},
        "optax": {
            "learning_rate": 1.0,
            "epsilon_1": 1e-30,
            "epsilon_mode": "added",
            "relative_step": False,
            "weight_decay_mode": "unscaled",
            "factored_axes": "largest",
            "min_dim_size_to_factor": 128,
        },
        "mlx": {"learning_rate": 0.01, "epsilon_1": 1e-30, "epsilon_mode": "added", "relative_decay": True},
    }
    uses_shape = follows_axis_order = True

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        def without(axis: int) -> Slot:
            return Slot(shape=(*h.shape[:axis], 1, *h.shape[axis + 1 :]))

        axes = factored_axes(h)
        return {"row": without(axes[1]), "column": without(axes[0])} if axes else {"v": Slot(nonnegative=True)}

    @staticmethod
    def decay_strength(h: Any) -> Any:
        return 0.0 if decays_with_the_step(h) else h.weight_decay

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        def rms(x: Tensor) -> Tensor:
            return xp.norm(x) / math.sqrt(max(math.prod(h.shape), 1))

        def mean(x: Tensor, axis: int) -> Tensor:
            return xp.sum(x, axis=axis, keepdims=True) / max(h.shape[axis], 1)

        def floored(x: Tensor) -> Tensor:
            return xp.maximum(x, epsilon) if h.epsilon_mode == "floor" else x

        epsilon = float(np.finfo(h.dtype).eps) if isinstance(h.epsilon_1, str) else h.epsilon_1
        square = g * g + epsilon if h.epsilon_mode == "added" else g * g
        decay = 1 - xp.power(h.t, h.beta_2_decay)
        if axes := factored_axes(h):
            s.row = average(s.row, mean(square, axes[1]), decay)
            s.column = average(s.column, mean(square, axes[0]), decay)
            # Two roots, because the product of two tiny means underflows.
            root = xp.sqrt(s.row / floored(mean(s.row, axes[0]))) * xp.sqrt(s.column)
        else:
            s.v = average(s.v, square, decay)
            root = xp.sqrt(s.v)
        u = g / floored(root)
        rate = xp.minimum(h.lr, 1 / xp.sqrt(h.t)) if h.relative_step else h.lr
        size = xp.maximum(rms(w if h.size_after_decay else h.weight_before_decay), h.epsilon_2)
        if decays_with_the_step(h):
            w = w - rate * h.weight_decay * size * h.decaying_weight
        return w - rate * size / xp.maximum(rms(u) / h.clip_threshold, 1.0) * u
