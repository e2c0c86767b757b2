"""Nested Python values with tensors among them, as JSON data and arrays. A checkpoint never holds a pickle."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.weights.tree import MAX_DEPTH


def encoded(whole: Any, what: str, allowed: str, takes_arrays: bool) -> dict[str, Any]:
    """As `value`, which refers to copies of the tensors by their index in `arrays`. `allowed` starts a message."""
    arrays: list[Array] = []

    def encode(value: Any, depth: int) -> Any:
        kind = type(value)  # a subclass would come back as its base class
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind in (float, complex):  # JSON has no NaN, infinity or complex number
            return {kind.__name__: repr(value)}
        if kind in (list, tuple, dict) and depth < MAX_DEPTH:
            return {kind.__name__: [encode(child, depth + 1) for child in (value.items() if kind is dict else value)]}
        if isinstance(value, np.number | np.bool_):
            arrays.append(np.array(value))
            return {"scalar": len(arrays) - 1}
        if (takes_arrays or not isinstance(value, np.ndarray)) and (backend := registry.owner(value)):
            with contextlib.suppress(TypeError, NotImplementedError):  # sparse, quantized or without values
                arrays.append(backend.to_numpy(value))
                return {"tensor" if backend.is_on_host(value) else "device_tensor": len(arrays) - 1}
        raise InvalidTypeError(
            f"a checkpoint cannot hold the {kind.__name__} in {what}; {allowed}, "
            f"None, bools, numbers and strings, in plain lists, tuples and dicts up to {MAX_DEPTH} deep"
        )

    return {"value": encode(whole, 0), "arrays": arrays}


def decoded(data: Mapping[str, Any], what: str, tensor: Callable[[Array, bool], Tensor]) -> Any:
    """The inverse of `encoded`. `tensor` is also told whether the array was on the host."""

    def decode(node: Any) -> Any:
        if node is None or isinstance(node, bool | int | float | str):
            return node
        ((kind, content),) = node.items()
        if kind in ("tensor", "device_tensor"):
            return tensor(data["arrays"][content], kind == "tensor")
        if kind == "scalar":
            return data["arrays"][content][()]
        make = {"float": float, "complex": complex, "list": list, "tuple": tuple, "dict": dict}[kind]
        return make(content if isinstance(content, str) else map(decode, content))

    try:
        return decode(data["value"])
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidValueError(f"the checkpoint is damaged: {what} is malformed ({error!r})") from None
