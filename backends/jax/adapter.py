"""JAX arrays and pytrees."""

import functools
import importlib
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifiedopt.adapters.base import Array, Backend, Derivative, Objective, Spec, Watch, dtype_name, watch_attributes
from unifiedopt.adapters.capabilities import Interop
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.errors import InvalidTypeError, InvalidValueError

from ..keras import support_when_imported
from . import distributed
from .autodiff import JaxAutodiff
from .compiled import JitRunner
from .execution import JaxExecution
from .math import MATH
from .models import Pytrees, is_key

PRIVATE = "JAX's private interfaces"
_FORM = operator.attrgetter("aval", "_committed")
_PLACEMENT = operator.attrgetter("aval", "_sharding", "_committed")
_LAYOUT = operator.attrgetter("_pjrt_layout")
_PUBLIC = operator.attrgetter("shape", "dtype", "committed", "format")


class JaxBackend(Backend):
    name = "jax"
    version = jax.__version__
    math = MATH
    tensor_types = (jax.Array,)
    in_place = False
    models, autodiff, execution, interop = Pytrees(), JaxAutodiff(), JaxExecution(), Interop(__package__)

    @functools.cached_property
    def memory(self) -> Memory | None:  # type: ignore[override]
        def trial() -> Any:
            with jax.core.eval_context():
                memory = importlib.import_module(".memory", __package__).JaxMemory()
                return memory.works(*(jax.device_put(np.ones(3, np.float32)) for _ in "wg"))

        return attempt("Numba on JAX's memory", trial)

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        if is_key(like):
            return jax.random.wrap_key_data(self.tensor(array), impl=jax.random.key_impl(like))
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
        return np.array(self.peek(tensor))

    def peek(self, tensor: Tensor) -> Array:
        return np.asarray(distributed.whole(_numbers(tensor)))

    def describe(self, tensor: Tensor) -> Spec:
        tensor = _numbers(tensor)
        device = " and ".join(sorted(map(str, tensor.devices()))) if _is_committed(tensor) else None
        return Spec(tensor.shape, dtype_name(tensor.dtype), device)

    def is_on_host(self, tensor: Tensor) -> bool:
        if isinstance(tensor, jax.core.Tracer):
            return False
        return type(tensor) is np.ndarray or (len(tensor.sharding.device_set) == 1 and jax.default_backend() == "cpu")

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        # Operations take a NumPy scalar as it is, and making an array of it costs more than they do.
        return np.dtype(dtype).type(value) if type(value) is float else jnp.asarray(value, dtype)

    def is_deleted(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, jax.core.Tracer) and tensor.is_deleted()

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        if not tensors or any(isinstance(tensor, jax.core.Tracer) for tensor in tensors):
            return operator.not_
        # Only committed arrays differ in layout, which only the Numba kernels notice.
        laid_out = any(tensor.committed and self.is_on_host(tensor) for tensor in tensors)
        can_move = jax.device_count() > 1 or any(tensor.committed for tensor in tensors)  # shardings compare slowly
        readers = type(tensors[0]).is_deleted, _PLACEMENT if can_move else _FORM, *[_LAYOUT] * laid_out
        fast = attempt(PRIVATE, lambda: watch_attributes(tensors, *readers))
        return fast or watch_attributes(tensors, readers[0], _PUBLIC)

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        if not self.execution.is_tracing():
            if _is_committed(weight) and len(weight.devices()) > 1 and shape == weight.shape:
                if initial is None:  # made on the devices, since the whole of it may not fit the host
                    return jnp.array(weight, dtype)
                if isinstance(initial, float):
                    return jnp.full(shape, initial, dtype, device=weight.sharding)
            return super().new_slot(weight, initial, dtype, shape)
        if isinstance(initial, np.ndarray):
            return jnp.array(initial, dtype)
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
        # Only the conjugate points uphill, and the other frameworks give that.
        gradients = [g.conj() if g.dtype.kind == "c" else g for g in gradients]
        return loss, aux, [None if place in unused else gradient for place, gradient in enumerate(gradients)]

    def native(self, h: Any, weights: list[Tensor]) -> Any:
        from .native import find_kernel

        return find_kernel(h, weights)

    def engines(self, device: str | None) -> Sequence[Any]:
        return (JitRunner,)


def _numbers(tensor: Tensor) -> Tensor:
    return jax.random.key_data(tensor) if is_key(tensor) else tensor


def _is_committed(tensor: Tensor) -> bool:
    return isinstance(tensor, jax.Array) and not isinstance(tensor, jax.core.Tracer) and tensor.committed


support_when_imported("jax")
