"""torch tensors, modules and autograd."""

import functools
import importlib.util
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unifiedopt.adapters.base import Array, Backend, Derivative, Objective, Spec, Watch, bfloat16, watch_attributes
from unifiedopt.adapters.capabilities import Interop
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.engines.native import Native
from unifiedopt.weights.sparse import DenseRows, SparseRows

from ..keras import support_when_imported
from . import shards
from .around_products import AroundProducts
from .execution import TorchExecution
from .foreach import ForeachRunner
from .memory import PRIVATE, TorchMemory, empty_like, sharing
from .models import TorchAutodiff, TorchModels
from .sharded_runner import ShardedRunner
from .triton_engine import TRITON

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_AROUND_PRODUCTS = AroundProducts(TRITON)


class TorchBackend(Backend):
    name = "torch"
    version = str(torch.__version__)
    math = shards.MathOnShards(torch)
    tensor_types = (torch.Tensor,)
    models, autodiff, execution, interop = TorchModels(), TorchAutodiff(), TorchExecution(), Interop(__package__)
    device_memory = TorchMemory("cuda")

    @functools.cached_property
    def memory(self) -> Memory | None:  # type: ignore[override]
        return attempt(PRIVATE, lambda: TorchMemory().works(*torch.ones(2, 3, dtype=torch.float32, device="cpu")))

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        tensor = sharing(np.array(array, order="C"))
        return tensor.to(torch.get_default_device() if like is None else like.device)

    def variable(self, array: Array) -> Tensor:
        return torch.nn.Parameter(self.tensor(array))

    def to_numpy(self, tensor: Tensor) -> Array:
        copy = shards.whole(tensor).detach().to("cpu", copy=True)
        if copy.dtype is torch.bfloat16:
            return copy.view(torch.int16).numpy().view(bfloat16())  # type: ignore[no-any-return]
        return copy.numpy(force=True)  # type: ignore[no-any-return]

    def peek(self, tensor: Tensor) -> Array:
        if not (self.memory and self.memory.strides(tensor)) or not tensor.is_floating_point() or tensor.itemsize == 1:
            return self.to_numpy(tensor)
        # Unlike .numpy(), this leaves the storage resizable.
        bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))
        return np.from_dlpack(bits).view(bfloat16() if tensor.dtype is torch.bfloat16 else self.describe(tensor).dtype)

    def describe(self, tensor: Tensor) -> Spec:
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        if shards.is_sharded(tensor):
            device += shards.placement(tensor)
        return Spec(tuple(tensor.shape), str(tensor.dtype)[6:], device)

    def is_on_host(self, tensor: Tensor) -> bool:
        return bool(tensor.is_cpu) and not torch.compiler.is_compiling()

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        if isinstance(value, torch.Tensor):
            return value.to(like.device, getattr(torch, dtype))
        # Kernels on any device take a CPU scalar by value, with no transfer.
        return torch.scalar_tensor(value, dtype=getattr(torch, dtype), device="cpu")

    def is_variable(self, tensor: Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)

    def is_frozen(self, weight: Tensor) -> bool:
        return not weight.requires_grad

    def why_read_only(self, weight: Tensor) -> str | None:
        if not weight.is_leaf:
            return "it is computed from other tensors; pass the leaf that it comes from"
        if weight.layout is not torch.strided:
            return f"its layout is {weight.layout}"
        if weight.is_inference():
            return "it was made in inference mode"
        if weight.numel() and any(s == 0 and n > 1 for s, n in zip(weight.stride(), weight.shape)):
            return "it is an expanded view, whose elements share memory"
        return None

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        if not tensors:
            return operator.not_
        if any(map(shards.is_sharded, tensors)):
            same, specs = self.watch(list(map(shards.local, tensors))), list(map(shards.spec, tensors))
            return lambda values: list(map(shards.spec, values)) == specs and same(list(map(shards.local, values)))
        has_repeats = len(set(map(id, tensors))) < len(tensors)  # which torch's guards never accept
        return (None if has_repeats else attempt(PRIVATE, lambda: _guards(tensors))) or watch_attributes(
            tensors, _layout
        )

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        weight, kind = weight.detach(), getattr(torch, dtype)
        with torch.inference_mode(False):
            if shards.is_sharded(weight):
                slot = shards.empty_slot(weight, kind, shape)
            else:
                slot = empty_like(weight, dtype) if weight.shape == shape else weight.new_empty(shape, dtype=kind)
            if isinstance(initial, float | complex):
                return slot.fill_(initial)
            return slot.copy_(weight) if initial is None else self.assign(slot, initial)

    def read(self, cell: Tensor) -> Tensor:
        return cell.detach() if cell.requires_grad else cell

    def copy(self, cell: Tensor) -> Tensor:
        return cell.detach().clone()

    def write(self, cell: Tensor, value: Tensor) -> Tensor:
        if shards.is_sharded(cell):
            shards.write(cell, value)
        else:
            self.read(cell).copy_(value)
        return cell

    def assign(self, cell: Tensor, array: Array) -> Tensor:
        shareable = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
        return self.write(cell, sharing(array if shareable else np.array(array, array.dtype.name, order="C")))

    def sparse_rows(self, gradient: Tensor) -> SparseRows | DenseRows | None:
        if gradient.layout is torch.strided:
            return None
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            return SparseRows(gradient._indices()[0], gradient._values(), height=gradient.shape[0])
        return DenseRows(gradient.to_dense())

    def sum_rows(self, values: Tensor, indices: Array, count: int) -> Tensor:
        total = values.new_zeros((count, *values.shape[1:]))
        return total.index_add_(0, self.tensor(indices, values), values)

    def scatter(self, cell: Tensor, indices: Array, rows: Tensor) -> Tensor:
        self.read(cell).index_copy_(0, self.tensor(indices, cell), rows)
        return cell

    def differentiate(self, objective: Objective, weights: list[Tensor], retain_graph: bool = False) -> Derivative:
        with torch.enable_grad():
            loss, aux = objective(weights)
            return loss, aux, self.autodiff.of_value(loss, weights, retain_graph)

    def native(self, h: Any, weights: list[Tensor]) -> Any:
        module = attempt("torch's own optimizers", lambda: importlib.import_module(".native", __package__))
        return module and module.find_kernel(h, weights)

    def engines(self, device: str | None) -> Sequence[Any]:
        if shards.PLACED in str(device):
            return (ShardedRunner,)
        if str(device).startswith("cuda"):
            return *[TRITON, _AROUND_PRODUCTS] * _HAS_TRITON, Native(), ForeachRunner
        return () if device == "cpu" else (ForeachRunner,)


def _guards(tensors: Sequence[Tensor]) -> Watch | None:
    """What torch.compile checks its inputs with: type, dispatch keys, dtype, device, sizes and strides."""
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check, count = guards.check, len(tensors)
    return (lambda values: len(values) == count and check(*values)) if check(*tensors) else None


def _layout(tensor: Tensor) -> Any:
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.device, tensor.is_neg(), tensor.is_conj(), tensor.requires_grad


support_when_imported("torch")
