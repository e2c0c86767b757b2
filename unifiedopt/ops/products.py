"""Matrix products, and attention."""

import math
from typing import Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.ops.arguments import as_tensor, fits
from unifiedopt.ops.dispatch import INEXACT, backend_of, call, dtype_of, promote, shape_of
from unifiedopt.ops.elementwise import cast, where


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As NumPy's, vectors and batches included."""
    left, right = shape_of(a), shape_of(b)
    if not (left and right and fits(left[-1:], right[-2:][:1])):
        raise InvalidValueError(f"matmul cannot multiply shapes {left} and {right}")
    dtype = promote(map(dtype_of, (a, b)))
    return call("matmul", a, b) if dtype in INEXACT else cast(call("integer_matmul", a, b), dtype)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """softmax(scale · query · keyᵀ) · value, on (..., length, depth). `scale` is 1 / √depth unless given.

    A query sees the keys where `mask`, which broadcasts to (..., queries, keys), is true. With `causal`, query i sees
    at most keys 0 to i. A query that sees no key gives zeros.
    """
    xp = backend_of(query, key, value).math
    q, k, v = map(shape_of, (query, key, value))
    if len(q) < 2 or not (fits(k, (*q[:-2], None, q[-1])) and fits(v, (*k[:-1], None))) or k[-2] == 0:
        raise InvalidValueError(
            "attention takes (..., queries, depth), (..., keys, depth) and (..., keys, any depth), with the same "
            f"leading axes and at least one key; got {q}, {k} and {v}"
        )
    sees_any = None
    if mask is not None:
        mask = _as_mask(as_tensor(mask, query), (*q[:-1], k[-2]))
        if causal:
            mask, causal = xp.logical_and(mask, xp.causal_mask(query, key)), False
        # The softmax of an empty row is NaN, which would reach every gradient. So that row is opened, and zeroed later.
        sees_any = xp.any(mask, axis=-1, keepdims=True)
        mask = xp.logical_or(mask, xp.logical_not(sees_any))
    scale = 1 / math.sqrt(q[-1]) if scale is None else float(scale)
    result = call("attention", query, key, value, floating=True, mask=mask, causal=bool(causal), scale=scale)
    return result if sees_any is None else where(sees_any, result, 0.0)


def _as_mask(mask: Tensor, scores: tuple[Any, ...]) -> Tensor:
    """With the rank of the scores."""
    if dtype_of(mask) != "bool":
        raise InvalidTypeError(f"mask must be bool, and true where a query sees a key; got {dtype_of(mask)}")
    shape = shape_of(mask)
    missing = len(scores) - len(shape)
    if missing < 0 or not fits([None if length == 1 else length for length in shape], scores[missing:]):
        raise InvalidValueError(f"mask must broadcast to shape {scores}, got {shape}")
    return mask[(None,) * missing] if missing else mask
