"""`tf.Module`s as weights, and gradient tapes."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from unifiedopt.adapters.capabilities import Autodiff, Members, Models
from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError

from ..keras.models import KerasModels
from ..keras.names import structural_names
from .variables import unwrapped


class Modules(Models):
    has_layers = True

    def members(self, container: Any) -> Members | None:
        if not isinstance(container, tf.Module):
            return None
        weights = list(container.trainable_variables)
        return Members(weights, lambda: _names(weights), lambda values: container)

    def parts(self, model: Any) -> list[Part]:
        variables, trained = model.variables, set(map(id, model.trainable_variables))
        return [Part(name, v, id(v) in trained) for name, v in zip(_names(variables), variables)]

    def statistics(self, model: Any) -> list[Tensor]:
        trained = set(map(id, model.trainable_variables))
        return [v for v in model.variables if id(v) not in trained and "float" in str(v.dtype)]

    def constrain(self, weights: list[Tensor], trained: Callable[[], list[Tensor]]) -> None:
        for weight in filter(_constraint, trained() if any(map(_constraint, weights)) else ()):
            weight.assign(weight.constraint(tf.convert_to_tensor(weight)))


class LayersAndModules(KerasModels, Modules):
    """For a Keras that runs on TensorFlow."""

    def constrain(self, weights: list[Tensor], trained: Callable[[], list[Tensor]]) -> None:
        """Few models have constraints, and telling the two kinds of variable apart is slow."""
        if any(map(getattr, weights, itertools.repeat("constraint"), itertools.repeat(None))):
            super().constrain(weights, trained)


def _names(variables: Sequence[Tensor]) -> list[str]:
    """A module may hold Keras layers."""
    if all(isinstance(variable, keras.Variable) for variable in variables):
        return structural_names(variables)
    return [variable.name.removesuffix(":0") for variable in variables]


def _constraint(weight: Tensor) -> Any:
    return None if isinstance(weight, keras.Variable) else getattr(weight, "constraint", None)


class Tapes(Autodiff, threading.local):
    def __init__(self) -> None:
        self._open: Any = None
        self._latest: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Each optimizer's last tape, oldest first."""

    def of_value(self, loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        for tape in reversed(list(self._latest.values())):
            gradients = gradients_from(tape, loss, weights)
            if any(gradient is not None for gradient in gradients):
                return gradients
        raise InvalidValueError(
            "this loss was not recorded, or depends on no trainable weight; compute all of it inside "
            "`with opt.record():`, or pass a function of the weights"
        )

    def traceable(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        if tf.executing_eagerly():
            return loss
        autograph = tf.__internal__.autograph
        return autograph.tf_convert(loss, autograph.control_status_ctx())  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def record(self, owner: object) -> Iterator[None]:
        outer = self._open  # nested blocks share a tape, or the inner one would miss part of a loss
        self._latest.pop(owner, None)
        tape = self._latest[owner] = self._open = outer or tf.GradientTape(persistent=True)
        try:
            with contextlib.nullcontext() if outer else tape:
                yield
        finally:
            self._open = outer


def gradients_from(tape: Any, loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
    sources = {id(weight): unwrapped(weight) for weight in weights if weight.trainable}
    gradients = dict(zip(sources, tape.gradient(loss, list(sources.values())))) if sources else {}
    return [gradients.get(id(weight)) for weight in weights]
