"""MLX arrays. They are lazy, and only their Python handles ever change, so state follows names."""

import copyreg
import functools
import operator
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from unifiedopt.adapters.base import Array, Backend, Derivative, Objective, Spec, Watch, bfloat16, watch_attributes
from unifiedopt.adapters.capabilities import Interop
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.errors import InvalidTypeError

from . import native
from .compiled import CompiledRunner
from .execution import MlxExecution
from .math import DTYPES, MATH, NAMES, on_cpu
from .memory import MlxMemory
from .models import Modules
from .pickling import reduce_array
from .transforms import evaluate

_FORM = operator.attrgetter("shape", "dtype")
copyreg.pickle(mx.array, reduce_array)


class MlxBackend(Backend):
    name = "mlx"
    version = mx.__version__
    math = MATH
    tensor_types = (mx.array,)
    in_place = False
    models, execution, interop = Modules(), MlxExecution(), Interop(__package__)
    native_options = native.OPTIONS

    @functools.cached_property
    def memory(self) -> Memory | None:  # type: ignore[override]
        return attempt("Numba on MLX's memory", lambda: MlxMemory().works(mx.ones(3), mx.ones(3)))

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        if array.dtype.name not in DTYPES:
            raise InvalidTypeError(f"MLX has no {array.dtype}; convert this data to one of {', '.join(DTYPES)}")
        # Left to itself, MLX would narrow float64.
        return mx.array(np.asarray(array, array.dtype.newbyteorder("="), "C"), DTYPES[array.dtype.name])

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.array(self.peek(tensor))

    def peek(self, tensor: Tensor) -> Array:
        is_bfloat16 = NAMES.get(tensor.dtype) == "bfloat16"
        return np.asarray(tensor.view(mx.uint16)).view(bfloat16()) if is_bfloat16 else np.asarray(tensor)

    def describe(self, tensor: Tensor) -> Spec:
        return Spec(tensor.shape, NAMES.get(tensor.dtype) or tensor.dtype.name, None)  # all devices share the memory

    def is_on_host(self, tensor: Tensor) -> bool:
        return on_cpu() and evaluate(tensor)

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        return mx.array(value, DTYPES[dtype])

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        if not (on_cpu() and evaluate(tensors)):
            return watch_attributes(tensors, _FORM)
        unchanged = watch_attributes(tensors, _FORM, lambda x: memoryview(x).c_contiguous)  # as Numba needs them
        return lambda others: evaluate(others) and unchanged(others)

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        if isinstance(initial, np.ndarray):
            return super().new_slot(weight, initial, dtype, shape)
        return mx.full(shape, weight if initial is None else initial, DTYPES[dtype])

    def copy(self, cell: Tensor) -> Tensor:
        return self.tensor(cell) if type(cell) is np.ndarray else mx.array(cell)  # a new handle to the same values

    read = copy

    def write(self, cell: Tensor, value: Tensor) -> Tensor:
        return value

    def sum_rows(self, values: Tensor, indices: Array, count: int) -> Tensor:
        return mx.zeros((count, *values.shape[1:]), values.dtype).at[mx.array(indices)].add(values)

    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative:
        used: set[int] = set()
        results: list[Any] = []

        def scalar_objective(leaves: list[Tensor]) -> Tensor:
            results.extend(objective([_watched(leaf, place, used) for place, leaf in enumerate(leaves)]))
            return results[0].reshape(())

        gradients = mx.grad(scalar_objective)(list(weights))
        evaluate(results)  # a loss that is kept, or a running statistic, would hold on to the whole forward pass
        loss, aux = results
        return loss.reshape(()), aux, [g if place in used else None for place, g in enumerate(gradients)]

    def native(self, h: Any, weights: list[Tensor]) -> Any:
        return native.find_kernel(h)

    def engines(self, device: str | None) -> Sequence[Any]:
        return (CompiledRunner,)


@mx.custom_function  # type: ignore[untyped-decorator]
def _watched(weight: Tensor, place: int, used: set[int]) -> Tensor:
    """MLX fills in zeros for a weight that the loss does not use, and the other frameworks give None."""
    return weight


@_watched.vjp  # type: ignore[untyped-decorator]
def _note_use(arguments: tuple[Tensor, int, set[int]], gradient: Tensor, output: Tensor) -> Any:
    arguments[2].add(arguments[1])
    return gradient, None, None
