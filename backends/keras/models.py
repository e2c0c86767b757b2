"""Keras models and variables as weights."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras

from unifiedopt.adapters.capabilities import Members, Models
from unifiedopt.adapters.layers import Watcher
from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Tensor

from .example import evaluating
from .layouts import layouts
from .names import structural_names


def _dropout(layer: Any) -> float | None:
    rate = vars(layer).get("rate")
    return rate if type(rate) in (int, float) else None


class KerasModels(Models):
    """To be mixed in before a framework's own `Models`, which get every other model."""

    def weight_of(self, variable: Tensor) -> Tensor:
        """What the step updates for a Keras variable."""
        return variable

    def variable_of(self, weight: Tensor) -> Tensor | None:
        """The inverse of `weight_of`. None for a weight that is not Keras's."""
        return weight if isinstance(weight, keras.Variable) else None

    def members(self, container: Any) -> Members | None:
        if not isinstance(container, keras.Layer):
            return super().members(container)
        variables = list(container.trainable_variables)
        return Members(list(map(self.weight_of, variables)), lambda: self._names(variables), lambda values: container)

    def mode(self, value: Any) -> Any:
        """A frozen batch norm uses its moving statistics."""
        if not isinstance(value, keras.Layer):
            return super().mode(value)
        return [(layer.trainable, _dropout(layer)) for layer in value._flatten_layers()]

    def label(self, weights: Sequence[Tensor]) -> list[str] | None:
        are_ours = all(isinstance(weight, keras.Variable) for weight in weights)
        return structural_names(weights) if are_ours else super().label(weights)

    def parts(self, model: Any) -> list[Part]:
        if not isinstance(model, keras.Layer):
            return super().parts(model) or []
        trained, meanings = set(map(id, model.trainable_variables)), layouts(model)
        return [
            Part(name, self.weight_of(variable), id(variable) in trained, meanings.get(id(variable)))
            for name, variable in zip(self._names(model.weights), model.weights)
        ]

    def evaluating(self, model: Any, watcher: Watcher) -> AbstractContextManager[tuple[Any, Any]]:
        return evaluating(model, watcher) if isinstance(model, keras.Layer) else super().evaluating(model, watcher)

    def statistics(self, model: Any) -> list[Tensor]:
        if not isinstance(model, keras.Layer):
            return super().statistics(model)
        trained = set(map(id, model.trainable_variables))
        return [self.weight_of(v) for v in model.weights if id(v) not in trained and "float" in str(v.dtype)]

    def laid_out_by(self, tensor: Tensor) -> str | None:
        """Checkpoints call Keras's layouts TensorFlow's, whatever it runs on."""
        return None if self.variable_of(tensor) is None else "tensorflow"

    def is_layer_weight(self, tensor: Tensor) -> bool:
        if (variable := self.variable_of(tensor)) is None:
            return super().is_layer_weight(tensor)
        return "/" in variable.path and variable.name.endswith("kernel")

    def resolve(self, weights: list[Tensor]) -> None:
        super().resolve(weights)

    def constrain(self, weights: list[Tensor], trained: Callable[[], list[Tensor]]) -> None:
        super().constrain(weights, trained)
        for weight in filter(self._constraint, trained() if any(map(self._constraint, weights)) else ()):
            variable: Any = self.variable_of(weight)
            variable.assign(variable.constraint(keras.ops.convert_to_tensor(variable)))

    def _constraint(self, weight: Tensor) -> Any:
        return getattr(self.variable_of(weight), "constraint", None)

    def _names(self, variables: Sequence[Tensor]) -> list[str]:
        """On TensorFlow, a layer that wraps a `tf.Module` may hold plain variables."""
        return self.label(variables) or [variable.name.removesuffix(":0") for variable in variables]
