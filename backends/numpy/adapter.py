"""NumPy arrays, differentiated by the autograd package."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autograd.core import make_vjp
from autograd.extend import defvjp, primitive
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.tracer import getval, isbox

from unifiedopt.adapters.base import Array, Backend, Derivative, Objective, Spec, Watch, dtype_name, watch_attributes
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory, array_addresses
from unifiedopt_backends.numpy.math import MATH

_SIGNATURE = operator.attrgetter("shape", "strides", "dtype", "flags.writeable", "flags.aligned")


class NumpyMemory(Memory):
    addresses = staticmethod(array_addresses)

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        if type(tensor) not in (np.ndarray, np.memmap) or not (tensor.flags.aligned and tensor.dtype.isnative):
            return None
        if any(stride % tensor.itemsize for stride in tensor.strides):
            return None
        return tuple(stride // tensor.itemsize for stride in tensor.strides)

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        dtype = tensor.dtype.newbyteorder("=")
        copy = np.empty(tensor.shape, dtype) if like is None else np.empty_like(like, dtype, subok=False)
        copy[...] = tensor
        return copy

    def adopt(self, array: Any, like: Tensor | None) -> Tensor | None:
        return array if like is None or array.strides == like.strides else None


class NumpyBackend(Backend):
    name = "numpy"
    version = np.__version__
    math = MATH
    memory = NumpyMemory()
    tensor_types = (np.ndarray, np.generic, ArrayBox)

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        return np.array(array)

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.array(getval(tensor))

    def peek(self, tensor: Tensor) -> Array:
        return np.asarray(getval(tensor))

    def describe(self, tensor: Tensor) -> Spec:
        return Spec(tensor.shape, dtype_name(tensor.dtype), "cpu")

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        return np.dtype(dtype).type(value)

    def why_read_only(self, weight: Tensor) -> str | None:
        if not isinstance(weight, np.ndarray):
            return "it is a NumPy scalar, not an array; make it with uo.variables"
        return None if weight.flags.writeable else "the array is read-only"

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        return watch_attributes(tensors, _SIGNATURE)

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        return np.full_like(weight, weight if initial is None else initial, dtype, subok=False, shape=shape)

    def write(self, cell: Tensor, value: Tensor) -> Tensor:
        cell[...] = value
        return cell

    assign = write  # type: ignore[assignment]

    def scatter(self, cell: Tensor, indices: Array, rows: Tensor) -> Tensor:
        cell[indices] = rows
        return cell

    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative:
        # One dummy variable is traced, and each weight hangs from it. So the gradient of a weight that is not
        # used stays None, where autograd would fill in zeros.
        gradients: dict[int, Tensor] = {}
        results: list[Any] = []

        def traced(anchor: Tensor) -> Tensor:
            boxes = {id(weight): _attached(anchor, weight, gradients) for weight in weights}
            results.extend(objective([boxes[id(weight)] for weight in weights]))
            return results[0] if isbox(results[0]) else anchor

        backward, value = make_vjp(traced, 0.0)
        backward(np.ones_like(value))
        _separate(gradients)
        gradients |= {key: np.array(g.conj()) for key, g in gradients.items() if g.dtype.kind == "c"}  # as torch's are
        return np.asarray(getval(results[0])), _unboxed(results[1]), [gradients.get(id(w)) for w in weights]


@primitive  # type: ignore[untyped-decorator]
def _attached(anchor: Tensor, weight: Array, gradients: dict[int, Tensor]) -> Array:
    return weight


def _collect(result: Array, anchor: Tensor, weight: Array, gradients: dict[int, Tensor]) -> Callable[[Any], float]:
    def backward(gradient: Any) -> float:
        gradients[id(weight)] = np.asarray(gradient, weight.dtype)
        return 0.0

    return backward


defvjp(_attached, _collect)


def _separate(gradients: dict[int, Tensor]) -> None:
    """autograd gives both terms of a sum the same memory, so editing one gradient would edit the other."""
    seen: set[int] = set()
    for key, gradient in gradients.items():
        owner = id(gradient if gradient.base is None else gradient.base)
        if owner in seen:
            gradients[key] = gradient.copy()
        seen.add(owner)


def _unboxed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unboxed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = map(_unboxed, value)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return getval(value)
