"""What a weight, a gradient and a loss must be."""

import math
from collections.abc import Sequence
from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Backend, Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError

WORKING_DTYPES = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "float64": "float64"}
"""For each dtype that a weight can have, that of its state and its arithmetic."""
COMPLEX_DTYPES = {"float32": "complex64", "float64": "complex128"}
REAL_DTYPES = {pair: real for real, pair in COMPLEX_DTYPES.items()}
WORKING_DTYPES |= {pair: pair for pair in REAL_DTYPES}


def shapes_agree(first: Sequence[int], second: Sequence[int]) -> bool:
    """Under a trace a length can be unknown."""
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second))


def check_owner(backend: Backend, what: str, value: Any) -> None:
    if not isinstance(value, backend.tensor_types):
        other = registry.owner(value)
        came = f"a {other.name} tensor" if other else type(value).__name__
        raise InvalidTypeError(f"{what} must be a {backend.name} tensor, got {came}")
    if backend.is_deleted(value):
        raise InvalidValueError(f"{what} was deleted, or donated to a compiled function")


def check_weight(backend: Backend, name: str, weight: Tensor) -> Spec:
    check_owner(backend, f"weight {name!r}", weight)
    spec = backend.describe(weight)
    if spec.dtype not in WORKING_DTYPES:
        raise InvalidTypeError(f"weight {name!r} must be {', '.join(WORKING_DTYPES)}; got {spec.dtype}")
    if reason := backend.why_read_only(weight):
        raise InvalidValueError(f"weight {name!r} cannot be updated: {reason}")
    return spec


def check_gradient(backend: Backend, name: str, gradient: Tensor, weight: Spec) -> None:
    what = f"the gradient of {name!r}"
    check_owner(backend, what, gradient)
    shape, dtype, device = backend.describe(gradient)
    if not shapes_agree(shape, weight.shape):
        raise InvalidValueError(f"{what} must have shape {weight.shape}, got {shape}")
    if dtype not in (weight.dtype, WORKING_DTYPES[weight.dtype]):
        raise InvalidTypeError(f"{what} must have dtype {weight.dtype}, got {dtype}")
    if device != weight.device and None not in (device, weight.device):
        raise InvalidValueError(f"{what} must be on {weight.device}, as its weight is; got {device}")


def check_loss(backend: Backend, loss: Any) -> None:
    if isinstance(loss, tuple):
        raise InvalidTypeError("the loss must be a scalar, got a tuple; to return (loss, aux), pass has_aux=True")
    if isinstance(loss, int | float) and not isinstance(loss, backend.tensor_types):
        raise unrelated_loss()
    check_owner(backend, "the loss", loss)
    shape, dtype, _ = backend.describe(loss)
    if None in shape or math.prod(shape) != 1:
        raise InvalidValueError(f"the loss must be a scalar, got shape {shape}; reduce it, as with uo.ops.mean")
    if dtype not in WORKING_DTYPES or dtype in REAL_DTYPES:
        raise InvalidTypeError(f"the loss must be a floating-point scalar, got {dtype}")


def unrelated_loss() -> InvalidValueError:
    return InvalidValueError(
        "the loss depends on no trainable weight; compute it from the weights that the function is passed, "
        "not from ones that it closes over, and do not turn them into plain numbers on the way"
    )
