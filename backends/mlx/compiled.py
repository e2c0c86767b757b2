"""The traced update under `mx.compile`: on a GPU, and for what Numba does not take."""

from typing import Any

import mlx.core as mx

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Batch, Slots
from unifiedopt.engines.ops import OpsRunner
from unifiedopt.engines.replay import branches
from unifiedopt.engines.runner import COMPILING
from unifiedopt.program.task import Task
from unifiedopt.program.tracing import trace

from .math import DTYPES
from .transforms import can_compile


class CompiledRunner(OpsRunner):
    serves = COMPILING
    kernel = "mx.compile"
    computes_ahead, writes_at_once = False, True

    @classmethod
    def takes(cls, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        """Compiled, both arms of a branch would run in every step."""
        return not traced and batch.task.form != "rows" and not branches(trace(batch.task)) and can_compile()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        plain = OpsRunner(*args)
        self._norm_of = mx.compile(lambda *inputs: plain.norm_of(*inputs))
        self._apply = mx.compile(lambda weights, g, slots, *rest: (plain.apply(weights, g, slots, *rest), slots))

    def numbers(self, tasks: list[Task]) -> list[Any]:
        """As arrays, since each new Python number would be compiled anew."""
        return [[mx.array(x, DTYPES[task.dtype]) for x in own] for task, own in zip(tasks, super().numbers(tasks))]

    def norm_of(self, gradients: list[Any], slots: list[Slots], numbers: list[Any]) -> Tensor:
        return self._norm_of(gradients, self._used(self.measuring, slots), numbers)

    def apply(
        self, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: list[Any], norm: Tensor
    ) -> list[Tensor]:
        if type(norm) is float:
            norm = mx.array(norm, DTYPES[max(task.dtype for task in self.updating)])
        updated, own = self._apply(weights, gradients, self._used(self.updating, slots), numbers, norm)
        for state, new in zip(slots, own):
            state.update(new)
        return updated  # type: ignore[no-any-return]

    def _used(self, tasks: list[Task], slots: list[Slots]) -> list[Slots]:
        """The others may be NumPy arrays that Numba's kernels keep."""
        names = [self.used(task, slots[span.start]) for task, span in zip(tasks, self.spans)]
        return [{name: own[name] for name in used} for used, span in zip(names, self.spans) for own in slots[span]]
