"""The iteration that pushes the singular values of a matrix of norm 1 towards 1."""

import functools
from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.rules.parts import product_dtype

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
HALF_SCALE = 64.0
"""A large matrix of norm 1 has values below 6e-5, where float16 starts to lose bits. So it is held this many times
as large. Its products with itself still fit, as long as no singular value passes 4."""
GRAM_LEAST_SIDE = 32
"""For a shorter side the iteration on the Gram matrix saves less than its further launches cost."""


def magnified(h: Any) -> float:
    """The factor on the matrix that `newton_schulz` takes and returns."""
    return HALF_SCALE if product_dtype(h) == "float16" else 1.0


def newton_schulz(xp: Namespace, x: Tensor, shape: tuple[int, ...], h: Any) -> Tensor:
    """X ← (aI + bR + cR²)X, where R is the Gram matrix of the shorter side.

    R itself follows as R ← PRP, for P = aI + bR + cR². So several iterations can run on small square matrices, and
    touch X only at their start and end. That magnifies R's rounding errors, so it starts afresh every two or three.
    """
    (a, b, c), dtype, (short, long) = h.ns_coefficients, product_dtype(h), sorted(shape)
    gemm, is_tall = functools.partial(xp.gemm, dtype=dtype), shape[0] > shape[1]
    on_gram = dtype == "float16" and long >= 2 * short >= 2 * GRAM_LEAST_SIDE and (a, b, c) == NEWTON_SCHULZ

    def oriented(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """The factors of a product as it is written for a wide X."""
        return (right, left) if is_tall else (left, right)

    for count in _runs(h.ns_steps) if on_gram else [1] * h.ns_steps:
        r = gemm(*oriented(x, xp.transpose(x, (1, 0))), alpha=magnified(h) ** -2)
        z = gemm(r, r, r, alpha=c, beta=b)
        if count == 1:
            x = gemm(*oriented(z, x), x, beta=a)
            continue
        together = xp.add_to_diagonal(z, dtype=dtype, value=a)
        for _ in range(count - 1):
            r = gemm(r, z, r, beta=a)
            r = gemm(z, r, r, beta=a)
            z = gemm(r, r, r, alpha=c, beta=b)
            together = gemm(*oriented(z, together), together, beta=a)
        x = gemm(*oriented(together, x))
    return x


def _runs(steps: int) -> list[int]:
    """The iterations between fresh starts. The first run is shorter, since it meets the smallest singular values."""
    return [min(2, steps), *(min(3, steps - done) for done in range(2, steps, 3))]
