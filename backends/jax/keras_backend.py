"""The backend of Keras's variables on JAX.

They change in place, so state follows the variable and not its name, as on TensorFlow. The state is kept in Keras
variables too, and a stateless scope makes a step pure as it does a forward pass.
"""

import copyreg
from collections.abc import Sequence
from typing import Any

import jax
import keras

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array, Backend, Derivative, Objective, Spec, Watch
from unifiedopt.adapters.capabilities import Autodiff
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Slots
from unifiedopt.errors import UnsupportedError

from ..keras.models import KerasModels
from . import keras_variables as variables
from .compiled import JitRunner
from .keras_execution import KerasExecution
from .keras_variables import Recording, current, is_carried, new_variable, outside_trace

JAX = registry.load("jax")


class Layers(KerasModels):
    has_layers = True


class KerasJitRunner(JitRunner):
    def norm_of(self, gradients: list[Any], slots: list[Slots], numbers: list[Any]) -> Tensor:
        return super().norm_of(list(map(current, gradients)), list(map(_values, slots)), numbers)

    def apply(
        self, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: list[Any], norm: Tensor
    ) -> list[Tensor]:
        values = list(map(_values, slots))
        updated = super().apply(list(map(current, weights)), list(map(current, gradients)), values, numbers, norm)
        for weight, new, cells, new_slots in zip(weights, updated, slots, values):
            weight._direct_assign(new)
            for name, cell in cells.items():
                cell._direct_assign(new_slots[name])
        return weights


def _values(slots: Slots) -> Slots:
    return {name: current(cell) for name, cell in slots.items()}


class KerasBackend(Backend):
    name, version, math = JAX.name, JAX.version, JAX.math
    tensor_types = (keras.Variable, jax.Array)
    models, autodiff, execution = Layers(), Autodiff(), KerasExecution()

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        return JAX.tensor(array, current(like))

    def to_numpy(self, tensor: Tensor) -> Array:
        return JAX.to_numpy(current(tensor))

    def peek(self, tensor: Tensor) -> Array:
        return JAX.peek(current(tensor))

    def describe(self, tensor: Tensor) -> Spec:
        return JAX.describe(current(tensor))

    def is_on_host(self, tensor: Tensor) -> bool:
        return not self.execution.is_tracing() and JAX.is_on_host(current(tensor))

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        return JAX.scalar(value, dtype, like)

    def is_variable(self, tensor: Tensor) -> bool:
        return isinstance(tensor, keras.Variable)

    def is_frozen(self, weight: Tensor) -> bool:
        return self.is_variable(weight) and not weight.trainable

    def is_deleted(self, tensor: Tensor) -> bool:
        return JAX.is_deleted(current(tensor))

    def why_read_only(self, weight: Tensor) -> str | None:
        return None if self.is_variable(weight) else "it is an array among Keras variables; make it a keras.Variable"

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        same = JAX.watch(list(map(current, tensors)))
        return lambda values: same(list(map(current, values)))

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        with outside_trace():
            return new_variable(JAX.new_slot(current(weight), initial, dtype, shape), weight)

    def read(self, cell: Tensor) -> Tensor:
        return variables.read(cell)

    def copy(self, cell: Tensor) -> Tensor:
        return JAX.copy(current(cell))

    def write(self, cell: Tensor, value: Tensor) -> Tensor:
        if not self.is_variable(cell):  # in `KerasJitRunner`'s compiled function
            return value
        variables.write(cell, value)
        return cell

    def sum_rows(self, values: Tensor, indices: Array, count: int) -> Tensor:
        return JAX.sum_rows(values, indices, count)

    def scatter(self, cell: Tensor, indices: Array, rows: Tensor) -> Tensor:
        return self.write(cell, self.read(cell).at[indices].set(rows))

    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative:
        """Whatever else the loss assigns, such as statistics, seeds and metrics, is kept."""
        trained = list({id(weight): weight for weight in weights if weight.trainable}.values())
        assigned: list[Tensor] = []

        def of_values(values: list[Tensor]) -> tuple[Tensor, Any]:
            with Recording(zip(trained, values)) as scope:
                loss, aux = objective(weights)
                assigned[:] = scope.assigned.values()
                return current(loss), (jax.tree.map(current, aux), list(map(current, assigned)))

        loss, (aux, values), gradients = JAX.differentiate(of_values, list(map(current, trained)))
        if self.execution.is_tracing() and not all(map(is_carried, (*trained, *assigned))):
            raise UnsupportedError("a function that JAX traces cannot follow Keras's variables; use opt.compile(loss)")
        for variable, value in zip(assigned, values):
            variable.assign(value)
        by_id = dict(zip(map(id, trained), gradients))
        return loss, aux, [by_id.get(id(weight)) for weight in weights]

    def engines(self, device: str | None) -> Sequence[Any]:
        return (KerasJitRunner,)


BACKEND = KerasBackend()
copyreg.pickle(KerasBackend, lambda backend: "BACKEND")  # a process has one
