"""Steps on Keras's variables under JAX's traces: those of Keras's trainer, and that of `opt.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

from unifiedopt.adapters.capabilities import Execution, Packing
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step import interrupts
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

from .compiler import JaxCompiler
from .execution import JaxExecution
from .keras_variables import Recording, current, is_carried, new_variable, outside_trace, stored
from .pytree import is_tracing


class KerasCompiler(JaxCompiler):
    def can_start(self) -> bool:
        return not (is_tracing() or in_stateless_scope())

    def is_array(self, value: Any) -> bool:
        return isinstance(value, keras.Variable) or super().is_array(value)

    def own(self, cell: Tensor) -> Tensor:
        return cell

    def packing(self, cells: list[Tensor]) -> Packing:
        return Packing()

    def compile(self, function: Callable[..., Any], given: Sequence[Any]) -> Callable[..., Any]:
        program = _Program(function)
        program.until_complete(lambda *inputs: program.jitted.lower(*inputs).compile(), *given[3:])
        return program


class _Incomplete(Exception):
    """The trace has met variables that it was not passed."""


class _Program:
    """A jitted function that is passed every variable that it uses. Tracing it shows which those are."""

    def __init__(self, function: Callable[..., Any]) -> None:
        known: dict[int, Tensor] = {}

        def pure(values: list[Tensor], arrays: Any, numbers: Tensor) -> tuple[Any, list[Tensor | None]]:
            with Recording(zip(known.values(), values), carries_all=True) as scope:
                result = jax.tree.map(current, function((), None, (), arrays, numbers))
            if missing := {key: one for key, one in (scope.others | scope.assigned).items() if key not in known}:
                known.update(missing)
                raise _Incomplete
            return result, [scope.state_mapping[key] if key in scope.assigned else None for key in known]

        self.jitted, self._variables = jax.jit(pure), known.values()

    def until_complete(self, call: Callable[..., Any], arrays: list[Any], numbers: Tensor) -> Any:
        while True:
            try:
                return call(list(map(stored, self._variables)), list(map(current, arrays)), numbers)
            except _Incomplete:
                with keras.StatelessScope():  # leaving it initializes the variables that the trace has made
                    pass

    def __call__(self, *inputs: Any) -> Any:
        result, values = self.until_complete(self.jitted, *inputs[3:])
        for variable, value in zip(self._variables, values):
            if value is not None:
                variable._direct_assign(value)
        return result


class KerasExecution(Execution):
    xp, largest_count, compiler = JaxExecution.xp, JaxExecution.largest_count, KerasCompiler()
    is_tracing = staticmethod(is_tracing)

    def counter(self, value: Any) -> Tensor:
        with outside_trace():
            return new_variable(jnp.asarray(JaxExecution().counter(value)))

    def run(self, stepper: Stepper, tree: Tree, gradients: list[Any]) -> None:
        if not (is_tracing() or in_stateless_scope()):
            self.settle(stepper)
        elif not stepper.is_compiling:
            _check_is_carried(stepper, tree)
        stepper.step(tree, gradients)

    def settle(self, stepper: Stepper) -> None:
        """A bridge counts in variables for good. The programs of `opt.compile` can be given new counts."""
        if stepper.state.traced and stepper.on_change is None and not is_tracing():
            with stepper.turns.taken(), interrupts.held():
                stepper.state.count_on_host()
                stepper.traced_names = set()


def _check_is_carried(stepper: Stepper, tree: Tree) -> None:
    entries = [stepper.state.entries.get(id(weight)) for weight in tree.leaves]
    counts = [cell for entry in entries if entry and entry.row for cell in entry.row.vectors.values()]
    if not all(map(is_carried, (stepper.state.counters.step, *counts))):
        raise UnsupportedError(
            "the state of this step would be lost: it is not among the variables that the traced function takes and "
            "returns. Use opt.compile(loss), or stateless_apply of the latest opt.as_keras()"
        )
