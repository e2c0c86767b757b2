"""The traced update under `jax.jit`, for accelerators, sharded arrays and rules that Numba does not take.

A call costs microseconds for each array that it is passed or returns, which for most models is more than the
arithmetic takes on an accelerator. So a step is one call, with all its numbers in one array and its small slots packed.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.capabilities import Packing
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Batch, Slots, picker
from unifiedopt.engines.ops import OpsRunner
from unifiedopt.engines.runner import COMPILING, Write
from unifiedopt.program import stages
from unifiedopt.program.task import Task
from unifiedopt.program.tracing import trace

from .compiler import packing_of

Names = tuple[tuple[str, ...], ...]
"""For each weight, the slots that a call is passed."""


class _Shape:
    """What a runner's programs depend on. Runners that run the same operations share their compilations."""

    def __init__(self, runner: OpsRunner) -> None:
        self.runner = OpsRunner.__new__(OpsRunner)  # it must not keep the state alive in a cache
        needed = "backend", "read", "xp", "spans", "updating", "measuring", "measures_weights"
        vars(self.runner).update({name: getattr(runner, name) for name in needed})
        self._key = runner.backend, tuple(runner.updating), tuple(span.stop for span in runner.spans)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shape) and self._key == other._key


@functools.lru_cache(maxsize=256)
def _compiled_norm(shape: _Shape, names: Names) -> Callable[..., Tensor]:
    def norm(gradients: list[Any], cells: list[Tensor], numbers: Tensor) -> Tensor:
        return shape.runner.norm_of(gradients, _nested(names, cells), _by_task(shape.runner.measuring, numbers))

    return jax.jit(norm)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _compiled_update(shape: _Shape, names: Names, packing: Packing | None, measures: bool) -> Callable[..., Any]:
    runner, form = shape.runner, packing or Packing()

    def update(weights: list[Tensor], gradients: list[Any], bundle: list[Tensor], numbers: Tensor, norm: Tensor) -> Any:
        slots, count = _nested(names, form.unpack(bundle)), len(runner.updating)
        scalars = _by_task(runner.updating + runner.measuring * measures, numbers)
        if measures:
            cells = [own | {"weight": w} for own, w in zip(slots, weights)] if runner.measures_weights else slots
            norm = runner.norm_of(gradients, cells, scalars[count:])
        updated = runner.apply(weights, gradients, slots, scalars[:count], norm)
        if runner.updating[0].stage in (stages.accumulate, stages.average):  # returning the weights would copy them
            updated = []
        # Donated memory goes to the first result of its shape, so the slots come first.
        return form.pack(_flat(names, slots)), updated, norm if measures else None

    return jax.jit(update, donate_argnums=2)  # type: ignore[no-any-return]  # the caller's arrays stay valid


class JitRunner(OpsRunner):
    serves = COMPILING
    kernel = "xla"
    computes_ahead, writes_at_once, borrows = False, True, True

    @classmethod
    def takes(cls, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        return not traced and batch.task.form != "rows"  # the user's own jit compiles a traced step

    def __init__(self, backend: Backend, batches: list[Batch], weights: list[Tensor], *args: Any) -> None:
        super().__init__(backend, batches, weights, *args)
        self._shape, self._pick = _Shape(self), picker(self.positions, len(weights))
        self._dtype = max(task.dtype for task in self.updating)
        self._used = self._names(self.updating)
        self._update = _compiled_update(self._shape, self._used, None, False)
        self._bundle: list[Tensor] | None = None
        """The slots, while they are borrowed."""

    def _names(self, tasks: list[Task], *more: str) -> Names:
        pairs = zip(tasks, self.batches)
        return tuple((*self.used(task, slots), *more) for task, batch in pairs for slots in batch.slots)

    def numbers(self, tasks: list[Task]) -> Any:
        """One array for all batches, since each is a transfer to the device."""
        return self._vector(super().numbers(tasks))

    def _vector(self, numbers: list[Any]) -> Any:
        return np.fromiter(itertools.chain(*numbers), self._dtype)

    @functools.cached_property
    def _measuring(self) -> tuple[Callable[..., Tensor], Names]:
        names = self._names(self.measuring, *["weight"] * self.measures_weights)
        return _compiled_norm(self._shape, names), names

    def norm_of(self, gradients: list[Any], slots: list[Slots], numbers: Any) -> Tensor:
        compiled, names = self._measuring
        return compiled(gradients, _flat(names, slots), numbers)

    def apply(
        self, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: Any, norm: Tensor
    ) -> list[Tensor]:
        cells, updated, _ = self._update(weights, gradients, _flat(self._used, slots), numbers, norm)
        _fill(self._used, slots, cells)
        return updated or weights

    def borrow(self, measures: bool) -> None:
        cells = _flat(self._used, self.slots)
        self._packing, self.measures_itself = packing_of(cells), measures
        self._borrowing_update = _compiled_update(self._shape, self._used, self._packing, measures)
        self._bundle = self._packing.pack(cells)
        _fill(self._used, self.slots, [None] * len(cells))

    def give_back(self) -> None:
        if self._bundle is not None:
            with jax.core.eval_context():  # the user's trace may be what asks for the state
                _fill(self._used, self.slots, self._packing.unpack(self._bundle))
            self._bundle, self.measures_itself = None, False

    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, in_turn: bool) -> Write:
        if self._bundle is None:
            return super().prepare(weights, gradients, norm, in_turn)
        numbers = super().numbers(self.updating) + (super().numbers(self.measuring) if self.measures_itself else [])
        call = self._pick(weights), self._pick(gradients), self._bundle, self._vector(numbers), norm

        def write() -> None:
            self._bundle, updated, self.norm = self._borrowing_update(*call)
            self.hand_back(weights, updated)

        return write


def _by_task(tasks: list[Task], numbers: Tensor) -> list[Any]:
    scalars = iter(numbers)
    return [[next(scalars) for _ in trace(task).scalar_nodes] for task in tasks]


def _flat(names: Names, slots: list[Slots]) -> list[Tensor]:
    return [cells[name] for own, cells in zip(names, slots) for name in own]


def _nested(names: Names, cells: list[Tensor]) -> list[Slots]:
    given = iter(cells)
    return [dict(zip(own, given)) for own in names]


def _fill(names: Names, slots: list[Slots], cells: list[Tensor]) -> None:
    given = iter(cells)
    for own, holder in zip(names, slots):
        holder.update(zip(own, given))
