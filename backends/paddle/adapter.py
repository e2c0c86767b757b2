"""Paddle tensors, layers and autograd."""

import ctypes
import functools
import importlib
import operator
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle

from unifiedopt.adapters.base import Array, Backend, Derivative, Objective, Spec, Watch, bfloat16, watch_attributes
from unifiedopt.adapters.capabilities import Autodiff, Execution, Interop, Members, Models
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.layers import Watcher
from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.native import Native
from unifiedopt.errors import UnsupportedError
from unifiedopt.weights.sparse import DenseRows, SparseRows
from unifiedopt.weights.tree import without_wrappers

from . import distributed, example, layouts
from .math import MATH

PRIVATE = "Paddle's private interfaces"
WRAPPERS = ("_layers",)
PLAIN_TYPES = (paddle.Tensor, paddle.base.framework.EagerParamBase)
_ONLY_CPU = paddle.device.get_all_device_type() in ([], ["cpu"])
_DTYPE_NAMES: dict[Any, str] = {}
_has_process_group = paddle.distributed.is_initialized


class PaddleMemory(Memory):
    lends_slots = False  # until a bridge's state_dict does

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        plain = type(tensor) in PLAIN_TYPES and tensor.is_dense() and tensor.place.is_cpu_place()
        return tuple(tensor.strides) if plain and tensor.is_contiguous() else None

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(paddle.Tensor.data_ptr, tensors))

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        return _row_major(tensor).clone()

    def written(self, weights: Sequence[Tensor]) -> None:
        deque(map(paddle.Tensor._bump_inplace_version, weights), 0)

    def aliases(self, slots: Sequence[Tensor]) -> list[Tensor]:
        return [slot.detach() for slot in slots]


class PaddleModels(Models):
    has_layers = True

    def members(self, container: Any) -> Members | None:
        if not isinstance(container, paddle.nn.Layer):
            return None

        def names() -> list[str]:
            return [without_wrappers(name, WRAPPERS) for name, _ in container.named_parameters()]

        return Members(container.parameters(), names, lambda weights: container)

    def parts(self, model: Any) -> list[Part]:
        return layouts.parts(model, WRAPPERS)

    def evaluating(self, model: Any, watcher: Watcher) -> AbstractContextManager[tuple[Any, Any]]:
        return example.evaluating(model, watcher, WRAPPERS)

    def statistics(self, model: Any) -> list[Tensor]:
        found = []
        for layer in model.sublayers(include_self=True):
            found += [layer._parameters.get(name) for name in ("_mean", "_variance")]  # batch norm's are parameters
            found += [
                one for name, one in layer._buffers.items() if name not in layer._non_persistable_buffer_names_set
            ]
        return [one for one in found if one is not None and one.is_floating_point()]

    def is_layer_weight(self, tensor: Tensor) -> bool:
        return bool(tensor.name.startswith(("linear_", "conv")))

    def resolve(self, weights: list[Tensor]) -> None:
        if _has_process_group():
            distributed.keep_gradients_reducible(weights)


def main_gradient(weight: Tensor) -> Tensor | None:
    """Fleet's mixed-precision wrapper moves each gradient here, in float32."""
    return getattr(weight, "__dict__", {}).get("main_grad")


class PaddleAutodiff(Autodiff):
    frees_graph = True

    def clear(self, weights: list[Tensor]) -> None:
        for weight in weights:
            weight.clear_gradient(False)
            if main_gradient(weight) is not None:
                weight.main_grad = None

    def of_value(self, loss: Tensor, weights: list[Tensor], retain_graph: bool = False) -> list[Tensor | None]:
        if not loss.stop_gradient:
            # Unlike paddle.grad, this runs the all-reduce of data-parallel training.
            loss.backward(retain_graph=retain_graph)
        return self.kept(weights)

    def kept(self, weights: list[Tensor]) -> list[Tensor | None]:
        kept = {
            id(w): _own_handle(g) if g.is_dense() else _sparse_rows(g) for w in weights if (g := w.grad) is not None
        }
        return [kept[id(weight)] if id(weight) in kept else main_gradient(weight) for weight in weights]


class PaddleExecution(Execution):
    def run(self, stepper: Any, tree: Any, gradients: list[Any]) -> Any:
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("the step cannot be part of a static Paddle graph; call it outside to_static")
        if _has_process_group():
            distributed.check_replicas(stepper, tree, gradients)
        return stepper.step(tree, gradients)


class PaddleBackend(Backend):
    name = "paddle"
    version = paddle.__version__
    math = MATH
    tensor_types = (paddle.Tensor,)
    models, autodiff, execution, interop = PaddleModels(), PaddleAutodiff(), PaddleExecution(), Interop(__package__)

    @functools.cached_property
    def memory(self) -> Memory | None:  # type: ignore[override]
        return attempt(PRIVATE, lambda: PaddleMemory().works(*(self.tensor(np.ones(3, np.float32)) for _ in "wg")))

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        array = np.asarray(array, order="C")
        if array.dtype.name == "bfloat16":
            array = array.view(np.uint16)  # Paddle's name for bfloat16
        return paddle.to_tensor(array, place=None if like is None else like.place)

    def variable(self, array: Array) -> Tensor:
        return paddle.base.framework.EagerParamBase.from_tensor(self.tensor(array))

    def to_numpy(self, tensor: Tensor) -> Array:
        array: Array = _row_major(tensor).numpy()
        return array.view(bfloat16()) if tensor.dtype == paddle.bfloat16 else array

    def peek(self, tensor: Tensor) -> Array:
        if (
            tensor.dtype in (paddle.float32, paddle.float64)
            and self.memory
            and self.memory.strides(tensor)
            and tensor.size
        ):
            return np.from_dlpack(tensor.detach())
        return self.to_numpy(tensor)

    def describe(self, tensor: Tensor) -> Spec:
        dtype, place = tensor.dtype, tensor.place
        name = _DTYPE_NAMES.get(dtype) or _DTYPE_NAMES.setdefault(dtype, str(dtype).removeprefix("paddle."))
        return Spec(tuple(tensor.shape), name, "cpu" if place.is_cpu_place() else str(place))

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        if isinstance(value, paddle.Tensor):
            return value.astype(dtype)
        return _full([], float(value), dtype, like)

    def is_variable(self, tensor: Tensor) -> bool:
        # `stop_gradient` cannot tell: it is False on a `.grad` too.
        return isinstance(tensor, PLAIN_TYPES[1]) or (tensor.is_leaf and tensor.grad is not None)

    def is_frozen(self, weight: Tensor) -> bool:
        return bool(weight.stop_gradient)

    def why_read_only(self, weight: Tensor) -> str | None:
        distributed.check_weight(weight)
        return None if weight.is_leaf else "it is computed from other tensors; pass the leaf that it comes from"

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        readers = [paddle.Tensor.is_dense, paddle.Tensor.is_contiguous, *map(operator.attrgetter, ("shape", "dtype"))]
        return watch_attributes(tensors, *readers, *([] if _ONLY_CPU else [lambda tensor: str(tensor.place)]))

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        if isinstance(initial, float):
            return _full(shape, initial, dtype, weight)
        return self.copy(weight).astype(dtype) if initial is None else super().new_slot(weight, initial, dtype, shape)

    def read(self, cell: Tensor) -> Tensor:
        return cell.detach()  # always a new handle: some operations rearrange a strided argument in place

    def copy(self, cell: Tensor) -> Tensor:
        return _row_major(cell).clone()

    def write(self, cell: Tensor, value: Tensor) -> Tensor:
        if cell.is_contiguous():
            paddle.assign(_row_major(value), cell.detach())
        else:
            cell.detach()[...] = value
        _note_change(cell)
        return cell

    def sparse_rows(self, gradient: Tensor) -> SparseRows | DenseRows | None:
        return _sparse_rows(gradient)

    def sum_rows(self, values: Tensor, indices: Array, count: int) -> Tensor:
        total = _full([count, *values.shape[1:]], 0.0, values.dtype, values)
        return paddle.index_add_(total, self.tensor(indices, values), 0, values) if len(indices) else total

    def gather(self, cell: Tensor, indices: Array) -> Tensor:
        if _lacks_row_kernels(cell):
            return self.tensor(_half_bits(cell)[indices]).view(cell.dtype)
        return super().gather(cell, indices)

    def scatter(self, cell: Tensor, indices: Array, rows: Tensor) -> Tensor:
        if not len(indices):
            return cell
        if not cell.is_contiguous():
            return super().scatter(cell, indices, rows)
        if _lacks_row_kernels(cell):
            _half_bits(cell)[indices] = rows.view("int16").numpy()
        else:
            paddle.scatter_(cell.detach(), self.tensor(indices, cell), rows)
        _note_change(cell)
        return cell

    def differentiate(self, objective: Objective, weights: list[Tensor], retain_graph: bool = False) -> Derivative:
        with paddle.enable_grad():
            loss, aux = objective(weights)
            return loss, aux, self.autodiff.of_value(loss, weights, retain_graph)

    def native(self, h: Any, weights: list[Tensor]) -> Any:
        module = attempt("Paddle's own kernels", lambda: importlib.import_module(".native", __package__))
        return module and module.find_kernel(h, weights)

    def engines(self, device: str | None) -> Sequence[Any]:
        return () if device == "cpu" else (Native(),)


def _full(shape: Sequence[int], value: float, dtype: Any, like: Tensor) -> Tensor:
    return paddle.full(list(shape), value, dtype, device=like.place)


def _note_change(tensor: Tensor) -> None:
    attempt(PRIVATE, lambda: tensor._bump_inplace_version() or True)


def _own_handle(gradient: Tensor) -> Tensor:
    """The next clearing empties `.grad` and all that is detached from it, so another tensor takes its memory."""
    shared = attempt(PRIVATE, lambda: paddle._C_ops.share_data(gradient.detach()))
    return gradient.detach().clone() if shared is None else shared


def _sparse_rows(gradient: Tensor) -> SparseRows | DenseRows | None:
    if gradient.is_selected_rows():
        rows = gradient.get_selected_rows()
        values = gradient._get_tensor_from_selected_rows()
        return SparseRows(np.array(rows.rows(), np.int64), values, height=rows.height())
    return DenseRows(gradient.to_dense()) if gradient.is_sparse() else None


def _row_major(tensor: Tensor) -> Tensor:
    """Not `contiguous`, which also moves the tensor that it is called on, even through a detached handle."""
    return tensor.detach() if tensor.is_contiguous() else tensor.detach().clone()


def _lacks_row_kernels(cell: Tensor) -> bool:
    return cell.dtype in (paddle.float16, paddle.bfloat16) and cell.place.is_cpu_place() and cell.is_contiguous()


def _half_bits(cell: Tensor) -> Array:
    """A writable view of a contiguous half-precision tensor on the CPU. An older NumPy's DLPack views are read-only."""
    memory = (ctypes.c_int16 * int(np.prod(cell.shape))).from_address(cell.data_ptr())
    bits: Array = np.ctypeslib.as_array(memory).reshape(cell.shape)
    return bits
