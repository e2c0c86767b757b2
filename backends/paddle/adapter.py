"""Paddle tensors, layers and autograd."""

import ctypes
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle

from unifiedopt.adapters.base import (
    Array,
    Backend,
    Derivative,
    GradOwners,
    Members,
    Objective,
    Spec,
    Watch,
    bfloat16,
    watch_attributes,
)
from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.errors import UnsupportedError
from unifiedopt.weights.sparse import DenseRows, SparseRows
from unifiedopt.weights.tree import Tree, without_wrappers

from . import distributed
from .math import MATH

if TYPE_CHECKING:
    from unifiedopt.engines.native import NativeKernel
    from unifiedopt.optimizer import Optimizer
    from unifiedopt.step.stepper import Stepper
    from unifiedopt.step.update import Hyper
    from unifiedopt.takeover.snapshot import Handover, Snapshot

WRAPPERS = ("_layers",)
PLAIN_TYPES = (paddle.Tensor, paddle.base.framework.EagerParamBase)
_ONLY_CPU = paddle.device.get_all_device_type() in ([], ["cpu"])
_DTYPE_NAMES: dict[Any, str] = {}
_GRAD_OWNERS = GradOwners()
_has_process_group = paddle.distributed.is_initialized


class PaddleMemory(Memory):
    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        plain = type(tensor) in PLAIN_TYPES and tensor.is_dense() and tensor.place.is_cpu_place()
        return tuple(tensor.strides) if plain and tensor.is_contiguous() else None

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(paddle.Tensor.data_ptr, tensors))

    def arranged(self, tensor: Tensor, like: Tensor | None) -> Tensor:
        return _row_major(tensor).clone()

    def written(self, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            weight._bump_inplace_version()


class PaddleBackend(Backend):
    name = "paddle"
    version = paddle.__version__
    math = MATH
    has_layers = True
    memory = PaddleMemory()
    tensor_types = (paddle.Tensor,)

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
        if tensor.dtype in (paddle.float32, paddle.float64) and self.memory.strides(tensor) and tensor.size:
            return np.from_dlpack(tensor.detach())
        return self.to_numpy(tensor)

    def describe(self, tensor: Tensor) -> Spec:
        dtype, place = tensor.dtype, tensor.place
        name = _DTYPE_NAMES.get(dtype) or _DTYPE_NAMES.setdefault(dtype, str(dtype).removeprefix("paddle."))
        return Spec(tuple(tensor.shape), name, "cpu" if place.is_cpu_place() else str(place))

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        if isinstance(value, paddle.Tensor):
            return value.astype(dtype)
        return paddle._C_ops.full([], float(value), getattr(paddle, dtype), like.place)

    def members(self, container: Any) -> Members | None:
        if not isinstance(container, paddle.nn.Layer):
            return None

        def names() -> list[str]:
            return [without_wrappers(name, WRAPPERS) for name, _ in container.named_parameters()]

        return Members(container.parameters(), names, lambda weights: container)

    def parts(self, model: Any) -> list[Part]:
        from .layouts import parts

        return parts(model, WRAPPERS)

    def is_layer_weight(self, tensor: Tensor) -> bool:
        return bool(tensor.name.startswith(("linear_", "conv")))

    def resolve(self, weights: list[Tensor]) -> None:
        if _has_process_group():
            distributed.keep_gradients_reducible(weights)

    def is_variable(self, tensor: Tensor) -> bool:
        # `stop_gradient` cannot tell: it is False on a `.grad` too.
        return isinstance(tensor, PLAIN_TYPES[1]) or (tensor.is_leaf and tensor.grad is not None)

    def is_frozen(self, weight: Tensor) -> bool:
        return bool(weight.stop_gradient)

    def why_read_only(self, weight: Tensor) -> str | None:
        distributed.check_weight(weight)
        return None if weight.is_leaf else "it is computed from other tensors; pass the leaf that it comes from"

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        readers = [paddle.Tensor.is_dense, paddle.Tensor.is_contiguous, operator.attrgetter("shape", "dtype")]
        return watch_attributes(tensors, *readers, *([] if _ONLY_CPU else [lambda tensor: str(tensor.place)]))

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        if isinstance(initial, float):
            return paddle._C_ops.full(list(shape), initial, getattr(paddle, dtype), weight.place)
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
        cell._bump_inplace_version()
        return cell

    def sparse_rows(self, gradient: Tensor) -> SparseRows | DenseRows | None:
        if gradient.is_selected_rows():
            rows = gradient.get_selected_rows()
            values = gradient._get_tensor_from_selected_rows()
            return SparseRows(np.array(rows.rows(), np.int64), values, height=rows.height())
        return DenseRows(gradient.to_dense()) if gradient.is_sparse() else None

    def sum_rows(self, values: Tensor, indices: Array, count: int) -> Tensor:
        total = paddle._C_ops.full([count, *values.shape[1:]], 0.0, values.dtype, values.place)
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
        cell._bump_inplace_version()
        return cell

    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative:
        with paddle.enable_grad():
            loss, aux = objective(weights)
            return loss, aux, self.differentiate_value(loss, weights)

    def differentiate_value(self, loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        for weight in _GRAD_OWNERS.replace(weights):
            weight.clear_gradient(False)
        if not loss.stop_gradient:
            loss.backward()  # unlike paddle.grad, this runs the all-reduce of data-parallel training
        # The next clearing empties `.grad` and all that is detached from it, so another tensor takes its memory.
        kept = {
            id(w): paddle._C_ops.share_data(g.detach()) if g.is_dense() else self.sparse_rows(g)
            for w in weights
            if (g := w.grad) is not None
        }
        return [kept.get(id(weight)) for weight in weights]

    def run_step(self, stepper: "Stepper", tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("the step cannot be part of a static Paddle graph; call it outside to_static")
        if _has_process_group():
            distributed.check_replicas(stepper, tree, gradients)
        return stepper.step(tree, gradients)

    def native(self, h: "Hyper", weights: list[Tensor]) -> "NativeKernel | None":
        from .native import find_kernel

        return find_kernel(h, weights)

    def prefers_native(self, device: str | None) -> bool:
        return device != "cpu"

    def take_over(self, handover: "Handover") -> "Snapshot | None":
        from .takeover import snapshot

        return snapshot(handover)

    def bridge(self, optimizer: "Optimizer", weights: Any) -> Any:
        from .bridge import bridge

        return bridge(optimizer, weights)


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
