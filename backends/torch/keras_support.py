"""Keras on torch. A step sees the parameter inside each variable, and Keras sees views of the ordinary state."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope

from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.interop.fixed_settings import FixedSettings
from unifiedopt.program.slots import ACCUMULATED
from unifiedopt.step.state import COUNT, Entry, complete
from unifiedopt.weights.tree import HOLDERS

from ..keras import bridge, steps  # noqa: F401  (the bridge now, so that Keras can load a model that has one)
from ..keras.models import KerasModels
from ..keras.names import subclasses
from .adapter import TorchBackend
from .models import TorchModels


class Parameters(KerasModels, TorchModels):
    def __init__(self) -> None:
        self._variables: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def weight_of(self, variable: Tensor) -> Tensor:
        if not isinstance(variable, keras.Variable):
            return variable
        if self.variable_of(weight := variable._value) is not variable:
            self._variables[id(weight)] = variable
        return weight

    def variable_of(self, weight: Tensor) -> Tensor | None:
        variable = self._variables.get(id(weight))
        return variable if variable is not None and variable._value is weight else None

    def parts(self, model: Any) -> list[Part]:
        parts = super().parts(model)
        if not isinstance(model, keras.Layer):
            return parts
        # Keras makes no variables of the buffers of a torch module that it wraps.
        return parts + [
            part._replace(name=f"torch_module.{number}/{part.name}", layout=None)
            for number, module in enumerate(_wrapped(model))
            for part in self.parts(module)
            if not isinstance(part.tensor, torch.nn.Parameter)
        ]

    def statistics(self, model: Any) -> list[Tensor]:
        modules = _wrapped(model) if isinstance(model, keras.Layer) else []
        return super().statistics(model) + [one for module in modules for one in self.statistics(module)]


def _wrapped(model: Any) -> list[Any]:
    return [layer.module for layer in model._flatten_layers() if isinstance(layer, keras.layers.TorchModuleWrapper)]


class View(keras.Variable):  # type: ignore[misc]
    """A variable that holds nothing. The counts are Python numbers, and a load may replace any slot."""

    def __init__(self, read: Callable[[], Tensor], write: Callable[[Tensor], Any], name: str) -> None:
        self._read, self._direct_assign, value = read, write, read()
        super().__init__("zeros", tuple(value.shape), value.dtype, trainable=False, name=name)

    def _initialize_with_initializer(self, initializer: Any) -> None:
        pass

    @property
    def _value(self) -> Tensor:
        return self._read()

    @_value.setter
    def _value(self, value: None) -> None:
        """Keras clears this in a variable that is made in a stateless scope."""


class Steps(steps.Steps):
    @staticmethod
    def new_rate(optimizer: Any) -> Tensor:
        with keras.device("cpu"):  # each step reads it, and must not wait for an accelerator
            return steps.Steps.new_rate(optimizer)

    def start(self, trained: list[Entry]) -> None:
        stepper = self.stepper
        stepper.traced_settings = stepper.traced_settings or FixedSettings(stepper.recipes, steps.BUILT)

    def new_cell(self, value: float) -> Tensor:
        return _numbers(value)

    def counter(self, name: str) -> Tensor:
        def read() -> Tensor:
            value = getattr(self.stepper.state.counters, name)
            return _numbers(np.nan if value is None else float(value))

        def write(value: Tensor) -> None:
            number = int(value) if name != "global_norm" else None if value.isnan() else float(value)
            with self.stepper.changing() as state:
                state.counters = state.counters._replace(**{name: number})

        return View(read, write, name)

    def column(self, entries: Sequence[Entry], name: str) -> Tensor:
        weights, kept = [entry.weight for entry in entries], self.stepper.recipes.running_names(entries, steady=False)

        def read() -> Tensor:
            own = map(self._entry, weights)
            return _numbers([entry.count if name == COUNT else entry.running.get(name, np.nan) for entry in own])

        def write(values: Tensor) -> None:
            with self.stepper.changing():
                for entry, value in zip(map(self._entry, weights), values.tolist()):
                    numbers = {COUNT: entry.count} | entry.running | {name: value}
                    entry.count = int(numbers[COUNT])
                    entry.running = {key: x for key, x in numbers.items() if key in kept and not np.isnan(x)}

        return View(read, write, steps.column_name(name))

    def slot(self, entry: Entry, name: str) -> Tensor:
        weight = entry.weight

        def write(value: Tensor) -> None:
            with self.stepper.changing():
                self.backend.write((entry := self._entry(weight)).slots[name], value.detach())
                if name == ACCUMULATED:
                    entry.accumulated_kind = "dense" if value.any() else None

        return View(lambda: self._entry(weight).slots[name], write, f"{entry.name}/{name}".replace("/", "_"))

    def _entry(self, weight: Tensor) -> Entry:
        """With all its slots, which it lacks after a load of a run in which it had no step."""
        entry, spec = self.stepper.state.entries[id(weight)], self.backend.describe(weight)
        if recipe := self.stepper.recipes.of(entry.name):
            complete(self.backend, entry, weight, spec, recipe.slots(spec.shape, spec.dtype))
        return entry

    def variable(self, cell: Tensor, name: str) -> Tensor:
        return cell

    def runner(self, step: Callable[[list[Any]], None], own: list[Tensor]) -> Callable[[list[Any]], None]:
        variables = [*self.tree.source, *own]

        def run(gradients: list[Any]) -> None:
            if not in_stateless_scope():
                step(gradients)
                return
            # The kernels write in place, so the variables hold the scope's values for the length of the step.
            given, kept = ([x.detach().clone() for x in values] for values in zip(*map(_both_values, variables)))
            try:
                _put(variables, given)
                step(gradients)
                results = [variable._value.detach().clone() for variable in variables]
            finally:
                _put(variables, kept)
            for variable, result in zip(variables, results):
                variable.assign(result)

        return run


def _both_values(variable: Tensor) -> tuple[Tensor, Tensor]:
    return variable.value, variable._value


def _put(variables: list[Tensor], values: list[Tensor]) -> None:
    for variable, value in zip(variables, values):
        if isinstance(variable, View):
            variable._direct_assign(value)
        else:  # older versions of Keras would write to the scope's value
            variable._value.detach().copy_(value)


def _numbers(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


TorchBackend.models = MODELS = Parameters()
HOLDERS.update(dict.fromkeys(subclasses(keras.Variable), MODELS.weight_of))
