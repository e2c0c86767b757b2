"""The traced update under `jax.jit`, for accelerators, sharded arrays and rules that Numba does not take."""

from typing import Any

import jax
import numpy as np

from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.ops import OpsRunner, Slots
from unifiedopt.engines.program import trace
from unifiedopt.step.batch import Task


class _Shape:
    """A runner as a static argument. Runners that run the same operations share one compilation."""

    def __init__(self, runner: OpsRunner) -> None:
        self.runner = OpsRunner.__new__(OpsRunner)  # it must not keep the state alive in JAX's cache
        spans = runner.spans
        vars(self.runner).update(
            backend=runner.backend, xp=runner.xp, spans=spans, updating=runner.updating, measuring=runner.measuring
        )
        self._key = tuple(runner.updating), tuple(span.stop for span in spans)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shape) and self._key == other._key


def _squared_norm(shape: _Shape, gradients: list[Any], numbers: list[Tensor]) -> Tensor:
    return shape.runner.squared_norm(gradients, [list(vector) for vector in numbers])


def _apply(
    shape: _Shape, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: list[Tensor], norm: Tensor
) -> tuple[list[Tensor], list[Slots]]:
    return shape.runner.apply(weights, gradients, slots, [list(vector) for vector in numbers], norm), slots


_compiled_squared_norm = jax.jit(_squared_norm, static_argnums=0)
_compiled_apply = jax.jit(_apply, static_argnums=0, donate_argnums=3)  # the slots; the caller's arrays stay valid


class JitRunner(OpsRunner):
    kernel = "xla"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._shape = _Shape(self)
        self._written = [
            [name for name in trace(batch.task).outputs if name != "weight"]
            for batch in self.batches
            for _ in batch.entries
        ]

    def numbers(self, tasks: list[Task]) -> list[Any]:
        return [np.array(scalars, task.dtype) for task, scalars in zip(tasks, super().numbers(tasks))]

    def squared_norm(self, gradients: list[Any], numbers: list[Any]) -> Tensor:
        return _compiled_squared_norm(self._shape, gradients, numbers)

    def apply(
        self, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: list[Any], norm: Tensor
    ) -> list[Tensor]:
        own = [{name: state[name] for name in names} for state, names in zip(slots, self._written)]
        updated, own = _compiled_apply(self._shape, weights, gradients, own, numbers, norm)
        for state, new in zip(slots, own):
            state.update(new)
        return updated  # type: ignore[no-any-return]
