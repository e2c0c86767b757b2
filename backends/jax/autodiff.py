"""The derivatives of jitted losses."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from unifiedopt.adapters.base import Derivative
from unifiedopt.adapters.capabilities import Autodiff
from unifiedopt.adapters.math import Tensor

_JITTED = type(jax.jit(abs))


class JaxAutodiff(Autodiff):
    def __init__(self) -> None:
        self._derivatives: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def staged(self, loss: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any] | None:
        if not hasattr(loss, "lower"):  # the mark of jax.stages.Wrapped, for which isinstance takes 20 µs
            return None
        # Any other argument may be one that the loss takes as static.
        if not all(isinstance(leaf, (np.ndarray, jax.Array)) for leaf in jax.tree_util.tree_leaves(args)):
            return None
        compiled = self._derivatives.setdefault(loss, {})

        def stage(derivative: Callable[..., Derivative], key: Any) -> Callable[..., Derivative]:
            if key not in compiled:
                compiled[key] = _Staged()
            return functools.partial(compiled[key], derivative)

        return stage

    def uncompiled(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        return loss.__wrapped__ if isinstance(loss, _JITTED) else loss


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
