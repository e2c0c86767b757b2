"""`opt.compile` as one jitted function."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifiedopt.adapters.capabilities import Compiler, Packing
from unifiedopt.adapters.math import Tensor

from .pytree import is_tracing

LARGEST_PACKED = 1024
"""Values. Passing a smaller array in and out takes longer than copying it."""


class JaxCompiler(Compiler):
    def can_start(self) -> bool:
        return not is_tracing()

    def is_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array | np.ndarray | np.generic)

    def form(self, array: Tensor) -> Any:
        return array.shape, array.dtype, _spread(array)

    def number(self, value: float, like: Tensor) -> Tensor:
        return value  # as it is, JAX gives it the dtype of what it meets

    def numbers(self, values: list[float]) -> Tensor:
        return jnp.array(np.array(values)) if values else None

    def own(self, cell: Tensor) -> Tensor:
        return jnp.array(cell)  # it will be donated, and a copy of the optimizer may share it

    def packing(self, cells: list[Tensor]) -> Packing:
        return packing_of(cells)

    def compile(self, function: Callable[..., Any], given: Sequence[Any]) -> Callable[..., Any]:
        # Left alone, XLA would give a new weight or slot the sharding of whatever it was computed from.
        homes = [list(map(_spread, arrays)) for arrays in given[:2]]
        grows: list[bool] = []

        def step(*inputs: Any) -> Any:
            weights, state, *rest = function(*inputs)
            grows[:] = [[cell.shape for cell in state] != [cell.shape for cell in inputs[1]]]
            # Donated memory goes to the first result of its shape. Were that a weight, each slot would be copied.
            state = state if grows[0] else list(map(_placed, state, homes[1]))
            return state, list(map(_placed, weights, homes[0])), *rest

        jitted = jax.jit(step, donate_argnums=1)
        jitted.trace(*given)
        jitted = jax.jit(step) if grows[0] else jitted
        jitted.lower(*given).compile()  # now, while Ctrl-C is not held back

        def call(*inputs: Any) -> Any:
            state, weights, others, results = jitted(*inputs)
            return weights, state, others, results

        return call


def packing_of(cells: list[Tensor]) -> Packing:
    devices = {device for cell in cells if getattr(cell, "committed", False) for device in cell.devices()}
    limit = LARGEST_PACKED if len(devices) < 2 else -1
    return _Packed(tuple((cell.shape, cell.dtype.name if cell.size <= limit else None) for cell in cells))


@dataclass(frozen=True)
class _Packed(Packing):
    """The small cells of each dtype in one array, after the large ones."""

    cells: tuple[tuple[tuple[int, ...], str | None], ...]
    """Each one's shape and, if it is packed, dtype."""

    def _dtypes(self) -> list[str]:
        return sorted({dtype for _, dtype in self.cells if dtype})

    def pack(self, cells: list[Tensor]) -> list[Tensor]:
        small = [[cell for cell, (_, own) in zip(cells, self.cells) if own == dtype] for dtype in self._dtypes()]
        return [*(jnp.asarray(c) for c, (_, dtype) in zip(cells, self.cells) if not dtype), *map(_joined, small)]

    def unpack(self, bundle: list[Tensor]) -> list[Tensor]:
        large, dtypes = iter(bundle), self._dtypes()
        parts = {
            dtype: iter(_split(array, tuple(shape for shape, own in self.cells if own == dtype)))
            for dtype, array in zip(dtypes, bundle[len(bundle) - len(dtypes) :])
        }
        return [next(parts[dtype] if dtype else large) for _, dtype in self.cells]


@functools.partial(jax.jit, inline=True)
def _joined(cells: list[Tensor]) -> Tensor:
    return jnp.concatenate([cell.ravel() for cell in cells])


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _split(array: Tensor, shapes: tuple[tuple[int, ...], ...]) -> list[Tensor]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    return [array[start:end].reshape(shape) for start, end, shape in zip([0, *ends], ends, shapes)]


def _spread(array: Tensor) -> Any:
    """The sharding of an array that is on several devices."""
    return array.sharding if len(array.sharding.device_set) > 1 else None


def _placed(array: Tensor, home: Any) -> Tensor:
    if array is None or home is None:
        return array
    is_explicit = any(kind == jax.sharding.AxisType.Explicit for kind in getattr(home.mesh, "axis_types", ()))
    return (jax.sharding.reshard if is_explicit else jax.lax.with_sharding_constraint)(array, home)
