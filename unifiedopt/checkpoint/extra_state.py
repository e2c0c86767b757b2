"""What a torch module's `get_extra_state()` gives, as JSON data and arrays. A checkpoint never holds a pickle."""

import contextlib
import copy
import math
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.math import Tensor
from unifiedopt.checkpoint.snapshot import Snapshot
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.weights.tree import MAX_DEPTH


def encoded(name: str, module: Any, backend: Backend) -> dict[str, Any]:
    """The module's extra state as `value`, which refers to copies of its tensors by their index in `arrays`."""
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
        if isinstance(value, backend.tensor_types):
            with contextlib.suppress(TypeError, NotImplementedError):  # sparse, quantized or without values
                arrays.append(backend.to_numpy(value))
                return {"tensor" if backend.is_on_host(value) else "device_tensor": len(arrays) - 1}
        raise InvalidTypeError(
            f"a checkpoint cannot hold the {kind.__name__} in {name!r}; get_extra_state() may give dense tensors, "
            f"None, bools, numbers and strings, in plain lists, tuples and dicts up to {MAX_DEPTH} deep"
        )

    return {"value": encode(module.get_extra_state(), 0), "arrays": arrays}


def decoded(name: str, snapshot: Snapshot, backend: Backend, like: Tensor) -> Any:
    """The inverse of `encoded`. A tensor that was on an accelerator goes to the device of `like`."""
    state = snapshot.extra_state[name]

    def decode(node: Any) -> Any:
        if node is None or isinstance(node, bool | int | float | str):
            return node
        ((kind, content),) = node.items()
        if kind in ("tensor", "device_tensor"):
            return backend.tensor(state["arrays"][content], None if kind == "tensor" else like)
        if kind == "scalar":
            return state["arrays"][content][()]
        make = {"float": float, "complex": complex, "list": list, "tuple": tuple, "dict": dict}[kind]
        return make(content if isinstance(content, str) else map(decode, content))

    try:
        return decode(state["value"])
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidValueError(f"the checkpoint is damaged: {name!r} is malformed ({error!r})") from None


def install(states: list[tuple[Any, Any]], values: list[tuple[Tensor, Array]], backend: Backend) -> None:
    """Give tensors their values and then modules their extra states, or leave all as they were.

    `set_extra_state` may read the new weights, and may refuse its state, which nothing can check beforehand.
    """
    old_values, old_states = [(tensor, backend.to_numpy(tensor)) for tensor, _ in values], []
    for module, _ in states:
        with contextlib.suppress(Exception):  # a new module may have no extra state to give yet
            old_states.append((module, copy.deepcopy(module.get_extra_state())))

    def put(states: list[tuple[Any, Any]], values: list[tuple[Tensor, Array]]) -> None:
        for tensor, value in values:
            backend.assign(tensor, value)
        for module, state in states:
            module.set_extra_state(state)

    try:
        put(states, values)
    except BaseException:
        put(old_states, old_values)
        raise
