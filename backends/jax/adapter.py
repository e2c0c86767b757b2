"""JAX arrays and pytrees."""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.array import ArrayImpl
from jax._src.core import trace_state_clean  # its public counterparts differ between the supported versions

from unifiedopt.adapters.base import Array, Backend, Derivative, Members, Objective, Spec, Watch, watch_attributes
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.weights.tree import Tree

from .compiled import JitRunner
from .math import MATH
from .memory import JaxMemory

if TYPE_CHECKING:
    from unifiedopt.engines.native import NativeKernel
    from unifiedopt.engines.ops import OpsRunner
    from unifiedopt.engines.runner import Runner
    from unifiedopt.optimizer import Optimizer
    from unifiedopt.step.stepper import Stepper
    from unifiedopt.step.update import Hyper
    from unifiedopt.takeover.snapshot import Handover, Snapshot

_AND = " and "
"""Between the devices of an array that is on several."""
_ARRAYS = ArrayImpl, np.ndarray, jax.Array
_FORM = operator.attrgetter("aval", "_committed")
_PLACEMENT = operator.attrgetter("aval", "_sharding", "_committed")
_LAYOUT = operator.attrgetter("_pjrt_layout")


class JaxBackend(Backend):
    name = "jax"
    version = jax.__version__
    math = MATH
    memory = JaxMemory()
    tensor_types = (jax.Array,)
    in_place = False

    def __init__(self) -> None:
        self._derivatives: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        copy = np.array(array, narrow)  # device_put may use this memory as it is
        if narrow != array.dtype and (array.dtype.kind not in "iu" or not np.array_equal(copy, array)):
            error = InvalidValueError if array.dtype.kind in "iu" else InvalidTypeError
            raise error(f"JAX would narrow this {array.dtype} data to {narrow}; convert it, or set JAX_ENABLE_X64=1")
        if not _is_committed(like):
            return jax.device_put(copy)
        if like.shape == copy.shape or len(like.devices()) == 1:
            return jax.device_put(copy, like.sharding)
        return jax.device_put(copy)

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.array(tensor)

    def peek(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)

    def describe(self, tensor: Tensor) -> Spec:
        device = _AND.join(sorted(map(str, tensor.devices()))) if _is_committed(tensor) else None
        return Spec(tensor.shape, _dtype_name(tensor.dtype), device)

    def is_on_host(self, tensor: Tensor) -> bool:
        return self.memory.strides(tensor) is not None

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        # Operations take a NumPy scalar as it is, and making an array of it costs more than they do.
        return np.dtype(dtype).type(value) if type(value) is float else jnp.asarray(value, dtype)

    def members(self, container: Any) -> Members | None:
        if isinstance(container, dict | list | tuple):
            return None
        leaves, layout = jax.tree_util.tree_flatten(container)
        if not leaves or leaves[0] is container:
            return None

        def names() -> list[str]:
            paths = jax.tree_util.tree_flatten_with_path(container)[0]
            return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths]

        return Members(leaves, names, layout.unflatten, layout)

    def why_read_only(self, weight: Tensor) -> str | None:
        if _is_committed(weight) and not weight.is_fully_addressable:
            raise UnsupportedError("arrays that span several processes are not supported here; use opt.as_optax()")
        return None

    def is_deleted(self, tensor: Tensor) -> bool:
        return type(tensor) is ArrayImpl and tensor.is_deleted()

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        if not set(map(type, tensors)) <= {ArrayImpl}:
            return lambda values: False
        # Only committed arrays differ in layout, which only the Numba kernels notice.
        laid_out = any(tensor.committed and self.is_on_host(tensor) for tensor in tensors)
        can_move = jax.device_count() > 1 or any(tensor.committed for tensor in tensors)  # shardings compare slowly
        return watch_attributes(tensors, _PLACEMENT if can_move else _FORM, ArrayImpl.is_deleted, *[_LAYOUT] * laid_out)

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        if trace_state_clean():
            if _is_committed(weight) and len(weight.devices()) > 1 and shape == weight.shape:
                if initial is None:  # made on the devices, since the whole of it may not fit the host
                    return jnp.array(weight, dtype)
                if isinstance(initial, float):
                    return jnp.full(shape, initial, dtype, device=weight.sharding)
            return super().new_slot(weight, initial, dtype, shape)
        return jnp.full_like(weight, weight if initial is None else initial, dtype, shape)

    def read(self, cell: Tensor) -> Tensor:
        return jnp.array(cell) if type(cell) is np.ndarray else cell  # a Numba kernel may write to that one again

    def copy(self, cell: Tensor) -> Tensor:
        return jnp.array(cell)  # the slot itself may be donated

    def write(self, cell: Tensor, value: Tensor) -> Tensor:
        return value

    def sum_rows(self, values: Tensor, indices: Array, count: int) -> Tensor:
        if count < len(values) and self.is_on_host(values):  # each new count would be compiled anew
            return super().sum_rows(values, indices, count)
        return jax.ops.segment_sum(values, indices, count)

    def gather(self, cell: Tensor, indices: Array) -> Tensor:
        return jax.device_put(np.asarray(cell)[indices])  # only reached on the CPU, where this is a view

    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative:
        unused: set[int] = set(range(len(weights)))

        # JAX fills in zeros for a weight that the loss does not use, and the other frameworks give None.
        def backward(_: None, cotangents: list[Any]) -> tuple[list[Any]]:
            used = [not isinstance(c, jax.custom_derivatives.SymbolicZero) for c in cotangents]
            unused.difference_update(place for place, is_used in enumerate(used) if is_used)
            return ([cotangent if is_used else None for cotangent, is_used in zip(cotangents, used)],)

        watched = jax.custom_vjp(lambda leaves: leaves)
        watched.defvjp(lambda leaves: ([leaf.value for leaf in leaves], None), backward, symbolic_zeros=True)

        def scalar_objective(leaves: list[Tensor]) -> tuple[Tensor, Any]:
            loss, aux = objective(watched(leaves))
            return loss.reshape(()), aux

        (loss, aux), gradients = jax.value_and_grad(scalar_objective, has_aux=True)(list(weights))
        return loss, aux, [None if place in unused else gradient for place, gradient in enumerate(gradients)]

    def staged(self, loss: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any] | None:
        if not hasattr(loss, "lower"):  # the mark of jax.stages.Wrapped, for which isinstance takes 20 µs
            return None
        # Any other argument may be one that the loss takes as static.
        if not all(isinstance(leaf, _ARRAYS) for leaf in jax.tree_util.tree_leaves(args)):
            return None
        compiled = self._derivatives.setdefault(loss, {})

        def stage(derivative: Callable[..., Derivative], key: Any) -> Callable[..., Derivative]:
            if key not in compiled:
                compiled[key] = _Staged()
            return functools.partial(compiled[key], derivative)

        return stage

    def run_step(self, stepper: "Stepper", tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
        if not (stepper.clock.traced or trace_state_clean()):
            raise UnsupportedError(
                "apply_gradients keeps state, which a JAX transformation such as jax.jit cannot hold; call it "
                "outside, where it is compiled already, or use the pure form, opt.as_optax()"
            )
        return stepper.step(tree, gradients)

    def native(self, h: "Hyper", weights: list[Tensor]) -> "NativeKernel | None":
        from .native import find_kernel

        return find_kernel(h, weights)

    def sharded_runner(self, device: str | None) -> "type[Runner] | None":
        if _AND not in str(device):
            return None
        from .distributed import ShardedRunner

        return ShardedRunner

    def compiled_runner(self, device: str | None) -> "type[OpsRunner] | None":
        return JitRunner

    def take_over(self, handover: "Handover") -> "Snapshot | None":
        if "optax" not in sys.modules:
            return None
        from .takeover import snapshot

        return snapshot(handover)

    def bridge(self, optimizer: "Optimizer", argument: Any) -> Any:
        from .bridge import bridge

        return bridge(optimizer, learning_rate=argument)


class _Staged:
    """A jitted derivative that holds the loss and the weights only during a call, so that both can be freed."""

    def __init__(self) -> None:
        self._current: list[Callable[..., Derivative]] = []
        current = self._current
        self._compiled = jax.jit(lambda weights, args: current[-1](weights, args))

    def __call__(self, derivative: Callable[..., Derivative], weights: list[Tensor], args: Any) -> Derivative:
        self._current.append(derivative)
        try:
            return self._compiled(weights, args)  # type: ignore[no-any-return]
        finally:
            self._current.remove(derivative)


def _is_committed(tensor: Tensor) -> bool:
    return isinstance(tensor, jax.Array) and not isinstance(tensor, jax.core.Tracer) and tensor.committed


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype.name)
