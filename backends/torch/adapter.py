"""torch tensors, modules and autograd."""

import importlib.util
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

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
    dtype_name,
)
from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.weights.sparse import DenseRows, SparseRows
from unifiedopt.weights.tree import Tree, without_wrappers

from . import distributed, fsdp, shards
from .math import MATH
from .memory import TorchMemory, empty_like

if TYPE_CHECKING:
    from unifiedopt.engines.loops.runner import LoopRunner
    from unifiedopt.engines.native import NativeKernel
    from unifiedopt.engines.ops import OpsRunner
    from unifiedopt.engines.runner import Runner
    from unifiedopt.optimizer import Optimizer
    from unifiedopt.step.stepper import Stepper
    from unifiedopt.step.update import Hyper
    from unifiedopt.takeover.snapshot import Handover, Snapshot

WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")
_GRADIENT = operator.attrgetter("grad")
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_GRAD_OWNERS = GradOwners()
_has_process_group = torch.distributed.is_initialized if torch.distributed.is_available() else bool


class TorchBackend(Backend):
    name = "torch"
    version = str(torch.__version__)
    math = MATH
    has_layers = True
    memory = TorchMemory()
    tensor_types = (torch.Tensor,)

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        tensor = _sharing(np.array(array, order="C"))
        return tensor.to(torch.get_default_device() if like is None else like.device)

    def variable(self, array: Array) -> Tensor:
        return torch.nn.Parameter(self.tensor(array))

    def adopt_variable(self, array: Array) -> Tensor:
        return torch.nn.Parameter(_sharing(array).to(torch.get_default_device()))

    def to_numpy(self, tensor: Tensor) -> Array:
        copy = shards.whole(tensor).detach().to("cpu", copy=True)
        if copy.dtype is torch.bfloat16:
            return copy.view(torch.int16).numpy().view(bfloat16())  # type: ignore[no-any-return]
        return copy.numpy(force=True)  # type: ignore[no-any-return]

    def peek(self, tensor: Tensor) -> Array:
        if self.memory.strides(tensor) is None or not tensor.is_floating_point() or tensor.itemsize == 1:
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

    def members(self, container: Any) -> Members | None:
        if not isinstance(container, torch.nn.Module):
            return None

        def names() -> list[str]:
            return [without_wrappers(name, WRAPPERS) for name, _ in container.named_parameters()]

        return Members(_parameters(container), names, lambda weights: container)

    def parts(self, model: Any) -> list[Part]:
        from .layouts import parts

        if _has_process_group():
            weights = _parameters(model)
            fsdp.use_sharded(weights)
            fsdp.drop_gathered(weights)
        return parts(model, WRAPPERS)

    def resolve(self, weights: list[Tensor]) -> None:
        if _has_process_group():
            distributed.resolve(weights)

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
        # What torch.compile checks its inputs with: type, dispatch keys, dtype, device, sizes and strides.
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check, count = guards.check, len(tensors)
        return lambda values: len(values) == count and check(*values)

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        weight, kind = weight.detach(), getattr(torch, dtype)
        with torch.inference_mode(False):
            if shards.is_sharded(weight):
                slot = shards.empty_slot(weight, kind, shape)
            else:
                slot = empty_like(weight, dtype) if weight.shape == shape else weight.new_empty(shape, dtype=kind)
            if isinstance(initial, float):
                return slot.fill_(initial)
            return slot.copy_(weight) if initial is None else self.assign(slot, initial)

    def adopt_slot(self, weight: Tensor, array: Array, dtype: str) -> Tensor:
        if type(array) is np.ndarray and array.dtype == dtype and array.shape == weight.shape:
            with torch.inference_mode(False):
                slot = torch.from_numpy(array)
            if slot.stride() == self.memory.strides(weight):
                return slot
        return super().adopt_slot(weight, array, dtype)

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
        return self.write(cell, _sharing(array if shareable else np.array(array, array.dtype.name, order="C")))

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

    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative:
        _clear(weights)  # before the forward pass, which can then reuse the memory
        with torch.enable_grad():
            loss, aux = objective(weights)
            return loss, aux, _backward(loss, weights)

    def differentiate_value(self, loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        _clear(weights)
        return _backward(loss, weights)

    def run_step(self, stepper: "Stepper", tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
        if torch.compiler.is_compiling():  # the step is compiled already, and works on addresses
            return torch.compiler.disable(self.run_step)(stepper, tree, gradients)  # type: ignore[no-any-return]
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a CUDA graph would repeat this step's rate and count for ever; apply the gradients outside it"
            )
        if _has_process_group():
            gradients = distributed.prepare(stepper, tree, gradients)
        if torch._C._is_any_autocast_enabled():  # it would take a rule's matrix products to half precision
            with torch._C._DisableAutocast():
                return stepper.step(tree, gradients)
        return stepper.step(tree, gradients)

    def native(self, h: "Hyper", weights: list[Tensor]) -> "NativeKernel | None":
        from .native import find_kernel

        return find_kernel(h, weights)

    def prefers_native(self, device: str | None) -> bool:
        return str(device).startswith("cuda")

    def sharded_runner(self, device: str | None) -> "type[Runner] | None":
        if shards.PLACED not in str(device):
            return None
        from .sharded_runner import ShardedRunner

        return ShardedRunner

    def loop_runner(self, device: str | None) -> "type[LoopRunner] | None":
        if not (str(device).startswith("cuda") and _HAS_TRITON):
            return None
        from .triton_runner import TritonRunner

        return TritonRunner

    def compiled_runner(self, device: str | None) -> "type[OpsRunner] | None":
        from .foreach import ForeachRunner

        return None if device == "cpu" else ForeachRunner

    def take_over(self, handover: "Handover") -> "Snapshot | None":
        from .takeover import snapshot

        return snapshot(handover)

    def bridge(self, optimizer: "Optimizer", weights: Any) -> Any:
        from .bridge import bridge

        return bridge(optimizer, weights)


def _sharing(array: Array) -> Tensor:
    if dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _parameters(module: Any) -> list[Tensor]:
    """`list(module.parameters())`, several times faster: this runs in every step."""
    found: dict[int, Tensor] = {}
    seen, waiting = set(), [module]
    while waiting:
        current = waiting.pop()
        if current is not None and id(current) not in seen:
            seen.add(id(current))
            for parameter in current._parameters.values():
                if parameter is not None:
                    found[id(parameter)] = parameter
            if current._modules:
                waiting += reversed(current._modules.values())
    return list(found.values())


def _clear(weights: list[Tensor]) -> None:
    for weight in _GRAD_OWNERS.replace(weights):
        weight.grad = None


def _backward(loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
    if has_group := _has_process_group():
        fsdp.require_reduction(weights)
    if loss.requires_grad:
        loss.backward()  # unlike torch.autograd.grad, this runs the all-reduce of data-parallel training
    gradients = list(map(_GRADIENT, weights))
    if has_group:
        # A view is part of a data-parallel bucket, which the next backward pass overwrites.
        return [g.clone() if type(g) is torch.Tensor and g._is_view() else g for g in gradients]
    return gradients
