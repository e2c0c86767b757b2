"""Reading and writing Keras's variables on JAX, where a stateless scope or `fit` may hold their values."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import get_stateless_scope

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.interop.replicas import instances

from .pytree import is_tracing

_constants: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""Variables whose value is part of a trace, since nothing passed them in: a group's own rate under `fit`."""
_models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Recording(keras.StatelessScope):  # type: ignore[misc]
    """Notes which other variables a function reads and assigns, such as those of a model that it closes over."""

    def __init__(self, values: Iterable[tuple[Tensor, Tensor]], carries_all: bool = False) -> None:
        super().__init__(collect_losses=True, initialize_variables=not carries_all)
        self.carries_all = carries_all
        """Whether the caller traces the function again, with the others as arguments too."""
        self.state_mapping.update((id(variable), value) for variable, value in values)
        self.others: dict[int, Tensor] = {}
        self.assigned: dict[int, Tensor] = {}

    def get_current_value(self, variable: Tensor) -> Tensor:
        if id(variable) in self.state_mapping:
            return self.state_mapping[id(variable)]
        self.others[id(variable)] = variable
        value = self.original_scope.get_current_value(variable) if self.original_scope else None
        return stored(variable) if value is None else value

    def add_update(self, update: tuple[Tensor, Tensor]) -> None:
        self.assigned[id(update[0])] = update[0]
        super().add_update(update)


def stored(variable: Tensor) -> Tensor:
    """The value outside any scope. `fit` takes it away during an epoch, and gives it back when its model is asked."""
    if variable._value is None and variable._initializer is None:
        _sync(_models.values())
        if variable._value is None:
            _models.update((id(model), model) for model in instances([keras.Model]))
            _sync(_models.values())
        if variable._value is None:
            raise UnsupportedError(f"{variable.path!r} has no value, as after a `fit` that failed in a step")
    return variable._value


def _sync(models: Iterable[Any]) -> None:
    with outside_trace():
        for model in list(models):
            model.jax_state_sync()


def current(cell: Tensor) -> Tensor:
    """The value of a variable in its own dtype, whatever mixed precision is on. An array stays as it is."""
    if not isinstance(cell, keras.Variable):
        return cell
    scope = get_stateless_scope()
    value = None if scope is None else scope.get_current_value(cell)
    return stored(cell) if value is None else value


def read(cell: Tensor) -> Tensor:
    if isinstance(cell, keras.Variable) and is_tracing() and not is_carried(cell):
        _constants[id(cell)] = cell
    return current(cell)


def write(variable: Tensor, value: Tensor) -> None:
    if get_stateless_scope() is None:
        before = stored(variable)  # or else `fit` would go on from the value that it holds
        if id(variable) in _constants and not np.array_equal(before, value, equal_nan=True):
            forget_traces()
    variable.assign(value)


def forget_traces() -> None:
    """JAX has no way to drop only the traces that depend on a value."""
    _constants.clear()
    jax.clear_caches()


def is_carried(variable: Tensor) -> bool:
    """Whether the function that JAX is tracing can take its value in and return the new one."""
    scope = get_stateless_scope()
    while isinstance(scope, Recording) and id(variable) not in scope.state_mapping and not scope.carries_all:
        scope = scope.original_scope
    return scope is not None and (isinstance(scope, Recording) or id(variable) in scope.state_mapping)


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """A block in which variables can be made and set, even while a step is traced."""
    scope = get_stateless_scope()
    global_state.set_global_attribute("stateless_scope", None)
    try:
        with jax.core.eval_context():
            yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def new_variable(value: Tensor, like: Tensor = None) -> Tensor:
    """Under a `keras.distribution`, it is laid out as `like` is, or else replicated."""
    layout = getattr(like, "_layout", None) if like is not None and like.shape == value.shape else None
    with outside_trace():
        return keras.Variable(value, trainable=False, autocast=False, name="state", layout=layout)
