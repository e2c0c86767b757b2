"""The traced update under `jax.jit`, for accelerators, sharded arrays and rules that Numba does not take."""

from typing import Any

import jax
import numpy as np

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Batch, Slots
from unifiedopt.engines.ops import OpsRunner
from unifiedopt.engines.runner import COMPILING
from unifiedopt.program.task import Task


class _Shape:
    """A runner as a static argument. Runners that run the same operations share one compilation."""

    def __init__(self, runner: OpsRunner) -> None:
        self.runner = OpsRunner.__new__(OpsRunner)  # it must not keep the state alive in JAX's cache
        needed = "backend", "read", "xp", "spans", "updating", "measuring"
        vars(self.runner).update({name: getattr(runner, name) for name in needed})
        self._key = tuple(runner.updating), tuple(span.stop for span in runner.spans)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shape) and self._key == other._key


def _norm(shape: _Shape, gradients: list[Any], slots: list[Slots], numbers: list[Tensor]) -> Tensor:
    return shape.runner.norm_of(gradients, slots, [list(vector) for vector in numbers])


def _apply(
    shape: _Shape, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: list[Tensor], norm: Tensor
) -> tuple[list[Tensor], list[Slots]]:
    return shape.runner.apply(weights, gradients, slots, [list(vector) for vector in numbers], norm), slots


_compiled_norm = jax.jit(_norm, static_argnums=0)
_compiled_apply = jax.jit(_apply, static_argnums=0, donate_argnums=3)  # the slots; the caller's arrays stay valid


class JitRunner(OpsRunner):
    serves = COMPILING
    kernel = "xla"
    computes_ahead, writes_at_once = False, True

    @classmethod
    def takes(cls, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        return not traced and batch.task.form != "rows"  # the user's own jit compiles a traced step

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._shape = _Shape(self)
        self._used, self._measured = (
            [self.used(task, slots) for task, batch in zip(tasks, self.batches) for slots in batch.slots]
            for tasks in (self.updating, self.measuring)
        )

    def numbers(self, tasks: list[Task]) -> list[Any]:
        return [np.array(scalars, task.dtype) for task, scalars in zip(tasks, super().numbers(tasks))]

    def norm_of(self, gradients: list[Any], slots: list[Slots], numbers: list[Any]) -> Tensor:
        names = [[*own, "weight"] for own in self._measured] if self.measures_weights else self._measured
        return _compiled_norm(self._shape, gradients, _only(names, slots), numbers)

    def apply(
        self, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: list[Any], norm: Tensor
    ) -> list[Tensor]:
        updated, own = _compiled_apply(self._shape, weights, gradients, _only(self._used, slots), numbers, norm)
        for state, new in zip(slots, own):
            state.update(new)
        return updated  # type: ignore[no-any-return]


def _only(names: list[list[str]], slots: list[Slots]) -> list[Slots]:
    return [{name: state[name] for name in own} for own, state in zip(names, slots)]
