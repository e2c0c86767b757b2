"""Adam in the eigenbases of Shampoo's preconditioners."""

import math
from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import IDENTITY, Optimizer, Slot
from unifiedopt.options import BELOW_ONE, COUNT, POSITIVE, POSITIVE_COUNT, flag, option, optional, same_as
from unifiedopt.rules.adam import TwoMoments, moments
from unifiedopt.rules.parts import average, axis_order

EARLY_REFRESHES = 3
"""The bases start far from the eigenvectors, so each of this many first updates refreshes them."""
LEAST_TRACE = 1e-30


def preconditioned(h: Any) -> dict[int, int]:
    """The axes that have a basis, and the number in the names of each one's slots."""
    if 0 in h.shape or (len(h.shape) < 2 and not h.precondition_1d):
        return {}
    return {axis: number for number, axis in enumerate(axis_order(h)) if 1 < h.shape[axis] <= h.max_precondition_dim}


def along_axes(xp: Namespace, x: Tensor, matrices: dict[int, Tensor], h: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """`x` times a matrix along each of some axes, and the rows that each product has met."""
    rows = {}
    for axis in sorted(matrices):
        before, length, after = math.prod(h.shape[:axis]), h.shape[axis], math.prod(h.shape[axis + 1 :])
        if after == 1:
            rows[axis] = xp.reshape(x, (before, length))
            x = xp.gemm(rows[axis], matrices[axis], dtype=h.dtype)
        else:
            x = xp.reshape(x, (length, after) if before == 1 else (before, length, after))
            rows[axis] = xp.reshape(xp.transpose(x, (1, 0) if before == 1 else (0, 2, 1)), (before * after, length))
            if before == 1:
                x = xp.gemm(xp.transpose(matrices[axis]), x, dtype=h.dtype)
            else:
                x = xp.reshape(xp.gemm(rows[axis], matrices[axis], dtype=h.dtype), (before, after, length))
                x = xp.transpose(x, (0, 2, 1))
    return xp.reshape(x, h.shape), rows


def refreshed(xp: Namespace, statistics: Tensor, basis: Tensor, size: int, h: Any) -> Tensor:
    """One round of orthogonal iteration. The shift changes no eigenvector, but keeps rounding from choosing those of
    the smallest eigenvalues, which Adam would then magnify."""
    product = xp.gemm(statistics, basis, dtype=h.dtype)
    trace = xp.maximum(xp.sum(basis * product), LEAST_TRACE)
    return xp.qr(size / trace * product + h.shift * basis)


class SOAP(TwoMoments):
    """Adam, in the bases in which the gradient's rows and columns are uncorrelated. Vectors get AdamW."""

    learning_rate: Any = same_as(Optimizer, "learning_rate", default=0.003)
    beta_1: float = same_as(TwoMoments, "beta_1", default=0.95)
    beta_2: float = same_as(TwoMoments, "beta_2", default=0.95)
    weight_decay: float = same_as(Optimizer, "weight_decay", default=0.01, kw_only=True)
    weight_decay_mode: str = same_as(TwoMoments, "weight_decay_mode", default="decoupled", kw_only=True)
    shampoo_beta: float | None = option(
        optional(BELOW_ONE), "βₛ, the decay of L and R. None: `beta_2`.", default=None, kw_only=True
    )
    precondition_frequency: int = option(
        POSITIVE_COUNT, "f, the updates from one refresh of the bases to the next.", default=10, kw_only=True
    )
    max_precondition_dim: int = option(
        COUNT, "A longer axis gets no basis. One of length n takes 2n² values.", default=10000, kw_only=True
    )
    precondition_1d: bool = option(flag, "Vectors get a basis too.", default=False, kw_only=True)
    shift: float = option(
        POSITIVE, "δ, as a share of the mean eigenvalue. It makes runs repeat.", default=0.01, kw_only=True
    )

    equation = (
        "G′ = QₗᵀGQᵣ,  m ← β₁m + (1 − β₁)G′,  v ← β₂v + (1 − β₂)G′²\n"
        "w ← (1 − ηλ)w − η·√(1 − β₂ᵗ)/(1 − β₁ᵗ)·Qₗ[m / (√v + ε)]Qᵣᵀ\n"
        "L ← βₛL + (1 − βₛ)GGᵀ,  R ← βₛR + (1 − βₛ)GᵀG\n"
        "if t ≤ 3 or f divides t: Qₗ ← QR((L + δ·tr(L)/n·I)Qₗ), likewise Qᵣ, and m moves to the new bases"
    )
    paper = "Vyas et al. (2025), SOAP: Improving and Stabilizing Shampoo using Adam"
    uses_shape = follows_axis_order = True

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        axes = preconditioned(h)
        slots = {"m": Slot(rotated=tuple(axes)), "v": Slot(nonnegative=True, rotated=tuple(axes))}
        for axis, number in axes.items():
            square = h.shape[axis], h.shape[axis]
            slots[f"statistics_{number}"] = Slot(0.0, square, over_axis=axis)
            slots[f"basis_{number}"] = Slot(IDENTITY, square, over_axis=axis, rotated=(1,))
        return slots

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        slots, axes = vars(s), preconditioned(h)
        bases = {axis: slots[f"basis_{number}"] for axis, number in axes.items()}
        inverses = {axis: xp.transpose(basis) for axis, basis in bases.items()}
        rotated, rows = along_axes(xp, g, bases, h)
        c1, c2 = moments(xp, rotated, s, h)
        step = along_axes(xp, s.m / (xp.sqrt(s.v) + h.epsilon), inverses, h)[0]

        is_due = (h.t <= EARLY_REFRESHES) | (h.t % h.precondition_frequency == 0)
        beta = h.beta_2 if h.shampoo_beta is None else h.shampoo_beta
        for axis, number in axes.items():
            # Rotations along the other axes do not change this product.
            gram = xp.gemm(xp.transpose(rows[axis]), rows[axis], dtype=h.dtype)
            statistics = slots[f"statistics_{number}"] = average(slots[f"statistics_{number}"], gram, beta)
            new = refreshed(xp, statistics, bases[axis], h.shape[axis], h)
            slots[f"basis_{number}"] = xp.where(is_due, new, bases[axis])
        if axes:
            new_bases = {axis: slots[f"basis_{number}"] for axis, number in axes.items()}
            s.m = xp.where(is_due, along_axes(xp, along_axes(xp, s.m, inverses, h)[0], new_bases, h)[0], s.m)
        return w - h.lr * xp.sqrt(c2) / c1 * step
