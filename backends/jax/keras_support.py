"""Keras on JAX: `keras_backend` takes its variables, and the bridge hands the state's own variables to Keras."""

from collections.abc import Sequence

import jax.numpy as jnp
import keras

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.interop.fixed_settings import TracedSettings
from unifiedopt.rates import TensorRate
from unifiedopt.step.state import COUNT, Entry

from ..keras import bridge, steps  # noqa: F401  (the bridge now, so that Keras can load a model that has one)
from ..keras.models import KerasModels
from ..keras.names import subclasses
from .adapter import JaxBackend
from .keras_backend import BACKEND
from .keras_variables import forget_traces, outside_trace
from .models import Pytrees


class PytreesAndLayers(KerasModels, Pytrees):
    """JAX's own backend is the one that is asked whether an object is a model."""


class Steps(steps.Steps):
    outside_trace = staticmethod(outside_trace)

    @staticmethod
    def new_rate(optimizer: keras.Optimizer) -> Tensor:
        return optimizer.add_variable((), "zeros", jnp.result_type(float).name, name="learning_rate")

    def start(self, trained: list[Entry]) -> None:
        stepper, state = self.stepper, self.stepper.state
        if any(isinstance(rate.source, TensorRate) for rate in stepper.recipes.rates):
            raise UnsupportedError(
                "on JAX, Keras's step would not see a variable that is given as learning_rate change; give a number, "
                "and set the learning_rate of the Keras optimizer"
            )
        if stepper.on_change is None:
            BACKEND.execution.settle(stepper)
            state.count_in_cells(BACKEND)
            stepper.on_change = stepper.traced_settings = TracedSettings(stepper.recipes, steps.BUILT, BACKEND)
            stepper.forget_plans()
        rows = [entry.row for entry in trained if entry.row]
        vectors, places = {id(row.vectors) for row in rows}, [row.place for row in rows]
        if rows and (len(vectors), places, *rows[0].vectors[COUNT].shape) != (1, [*range(len(trained))], len(trained)):
            # A trace gets only Keras's variables, so the counts move to one in the order of the weights.
            for entry in (entry for entry in trained if entry.row):
                saved = state.saved(entry)
                entry.count, entry.running, entry.row = saved.count, saved.running, None
            forget_traces()
        self.give_rows(trained)

    def column(self, entries: Sequence[Entry], name: str) -> Tensor:
        assert entries[0].row
        return self.variable(entries[0].row.vectors[name], steps.column_name(name))

    def variable(self, cell: Tensor, name: str) -> Tensor:
        cell._name, cell._path = name, f"{cell.path.rpartition('/')[0]}/{name}".removeprefix("/")
        return cell


JaxBackend.models = MODELS = PytreesAndLayers()
registry.owners.update(dict.fromkeys(subclasses(keras.Variable), BACKEND))
