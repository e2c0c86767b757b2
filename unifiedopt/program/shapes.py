"""The shape of each operation's result, so that a rule can read it, and a misfit is reported alike on every engine."""

from typing import Any

import numpy as np

from unifiedopt.adapters.math import Lengths, blocks_shape
from unifiedopt.errors import RuleError


def result_shape(op: str, shapes: list[Lengths], detail: Any) -> Lengths:
    first = shapes[0]
    try:
        match op:
            case "sum":
                return *first[:detail], 1, *first[detail + 1 :]
            case "transpose":
                return _blank(first).transpose(detail).shape
            case "reshape":
                return tuple(_blank(first).reshape(detail).shape)
            case "matmul" | "gemm":
                return _product_shape(first, shapes[1])
            case "qr" if len(first) < 2:
                raise ValueError("it takes a matrix")
            case "qr":
                return *first[:-1], min(first[-2:])
            case "block_max":
                return blocks_shape(first)
            case "spread":
                return shapes[1]
        return np.broadcast_shapes(*shapes)
    except (ValueError, IndexError) as error:
        raise RuleError(f"a rule's {op} does not fit the shapes {', '.join(map(str, shapes))}: {error}") from None


def _blank(shape: Lengths) -> np.ndarray[Lengths, Any]:
    """An array that takes no memory."""
    return np.broadcast_to(np.False_, shape)


def _product_shape(a: Lengths, b: Lengths) -> Lengths:
    if not (a and b) or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError("their inner lengths differ")
    return *np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())
