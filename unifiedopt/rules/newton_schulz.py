"""The iteration that pushes the singular values of a matrix of norm 1 towards 1."""

import functools
from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.options import FINITE
from unifiedopt.rules.parts import product_dtype

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
"""Amsel et al. (2025), The Polar Express: the best polynomial for each iteration, for singular values above 1e-3."""
SAFETY = 1.01
"""As in that paper, X is divided by this at the start, and in each iteration before the last of that list."""
HALF_SCALE = 64.0
"""A large matrix of norm 1 has values below 6e-5, where float16 starts to lose bits. So it is held this many times
as large. Its products with itself still fit, as long as no singular value passes 4."""
GRAM_LEAST_SIDE = 32
"""For a shorter side the iteration on the Gram matrix saves less than its further launches cost."""


def check_coefficients(name: str, value: Any) -> Any:
    def three(numbers: Any) -> tuple[float, ...]:
        if not isinstance(numbers, list | tuple) or len(numbers) != 3:
            raise InvalidValueError(f"{name} must be three numbers, a list of those, or 'polar_express', got {value!r}")
        return tuple(FINITE(name, number) for number in numbers)

    if isinstance(value, str) and value == "polar_express":
        return value
    is_list = isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple)
    return tuple(map(three, value)) if is_list else three(value)


def coefficients(h: Any) -> list[tuple[float, ...]]:
    """Those of each iteration. The last of a list repeats."""
    given = h.ns_coefficients
    if given == "polar_express":
        divisors = [SAFETY**2, *[SAFETY] * (len(POLAR_EXPRESS) - 2), 1.0]
        given = [(a / by, b / by**3, c / by**5) for (a, b, c), by in zip(POLAR_EXPRESS, divisors)]
    given = given if isinstance(given[0], tuple) else [given]
    return [given[min(step, len(given) - 1)] for step in range(h.ns_steps)]


def magnified(h: Any) -> float:
    """The factor on the matrix that `newton_schulz` takes and returns."""
    return HALF_SCALE if product_dtype(h) == "float16" else 1.0


def newton_schulz(xp: Namespace, x: Tensor, shape: tuple[int, ...], h: Any) -> Tensor:
    """X ← (aI + bR + cR²)X, where R is the Gram matrix of the shorter side. `x` may be a stack.

    R itself follows as R ← PRP, for P = aI + bR + cR². So several iterations can run on small square matrices, and
    touch X only at their start and end. That magnifies R's rounding errors, so it starts afresh every few.
    """
    dtype, (short, long), polynomials = product_dtype(h), sorted(shape[-2:]), iter(coefficients(h))
    gemm, is_tall = functools.partial(xp.gemm, dtype=dtype), shape[-2] > shape[-1]
    swap = (1, 0) if len(shape) == 2 else (0, 2, 1)

    def oriented(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """The factors of a product as it is written for a wide X."""
        return (right, left) if is_tall else (left, right)

    for count in _runs(short, long, h):
        a, b, c = next(polynomials)
        r = gemm(*oriented(x, xp.transpose(x, swap)), alpha=magnified(h) ** -2)
        z = gemm(r, r, r, alpha=c, beta=b)
        if count == 1:
            x = gemm(*oriented(z, x), x, beta=a)
            continue
        together = xp.add_to_diagonal(z, dtype=dtype, value=a)
        for _ in range(count - 1):
            r = gemm(r, z, r, beta=a)
            r = gemm(z, r, r, beta=a)
            a, b, c = next(polynomials)
            z = gemm(r, r, r, alpha=c, beta=b)
            together = gemm(*oriented(z, together), together, beta=a)
        x = gemm(*oriented(together, x))
    return x


def _runs(short: int, long: int, h: Any) -> list[int]:
    """The iterations between fresh starts. The first run is shorter, since it meets the smallest singular values."""
    is_half, steps = product_dtype(h) == "float16", h.ns_steps
    # Polar Express has larger coefficients, which magnify the rounding more. Those of a user may be of any size.
    longest = {NEWTON_SCHULZ: 3, "polar_express": 1 if is_half else 2}.get(h.ns_coefficients, 1)
    least_ratio = 2 if is_half or h.on_accelerator else 1.5  # a CPU computes only half of a symmetric product
    if longest == 1 or short < GRAM_LEAST_SIDE or long < least_ratio * short:
        return [1] * steps
    return [min(longest - 1, steps), *(min(longest, steps - done) for done in range(longest - 1, steps, longest))]
