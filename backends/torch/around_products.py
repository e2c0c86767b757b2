"""Generated kernels before and after the matrix products of a rule, which run on stacks in between.

Operation by operation, what surrounds Muon's products moves nearly three times as many bytes.
"""

import dataclasses
import math
from collections import ChainMap
from typing import Any

import torch

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.engines import stacking
from unifiedopt.engines.batch import Batch
from unifiedopt.engines.loops.runner import Kernels
from unifiedopt.engines.replay import replay
from unifiedopt.engines.runner import COMPILING, Runner, Write, joint_norm
from unifiedopt.program.sections import sections
from unifiedopt.program.slots import OPERAND
from unifiedopt.program.task import slots_with_own_shape
from unifiedopt.program.tracing import trace


@dataclasses.dataclass(frozen=True)
class AroundProducts:
    kernels: Kernels
    serves = COMPILING

    def takes(self, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        """The space for a stack is kept between steps, so a matrix that is larger than any stack is left out."""
        task = batch.task
        fits = task.form == "dense" and 0 < weight.numel() <= stacking.VALUES_ON_ACCELERATOR
        own = sections(task) if fits and not (traced or slots_with_own_shape(task) or task.total_names) else ()
        parts = [dataclasses.replace(batch, task=section) for section in own[::2]]
        return bool(parts) and all(self.kernels.takes(backend, part, weight, traced) for part in parts)

    def __call__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> Runner:
        return StackRunner(self.kernels, backend, batches, weights, gradients, xp)


class StackRunner(Runner):
    """All stacks take turns in one space, whose addresses the kernels therefore keep."""

    def __init__(
        self,
        kernels: Kernels,
        backend: Backend,
        batches: list[Batch],
        weights: list[Tensor],
        gradients: list[Any],
        xp: Namespace,
    ) -> None:
        super().__init__(backend, batches, weights, gradients, xp)
        self.kernel, self._xp = kernels.name, stacking.Stacked(backend.math)
        self._stacks: list[tuple[Runner, Any, Tensor, Runner]] = []
        shapes = [(min(len(b.positions), stacking.most_at_once(b.task)), *(b.task.shape or ())) for b in batches]
        dtypes = [getattr(torch, sections(batch.task)[0].section.dtype) for batch in batches]
        size = max(math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes))
        with torch.inference_mode(False):
            space = weights[self.positions[0]].detach().new_empty(size, dtype=torch.uint8)
            for batch, shape, dtype in zip(batches, shapes, dtypes):
                before, middle, after = sections(batch.task)
                whole = space[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
                for start in range(0, len(batch.positions), len(whole)):
                    part = slice(start, start + len(whole))
                    stack = whole[: len(batch.positions[part])]
                    slots: Any = [ChainMap(own, {OPERAND: one}) for own, one in zip(batch.slots[part], stack)]
                    own = dataclasses.replace(batch, positions=batch.positions[part], slots=slots)
                    first, last = (
                        kernels(backend, [dataclasses.replace(own, task=task)], weights, gradients, xp)
                        for task in (before, after)
                    )
                    self._stacks.append((first, replay(trace(middle)), stack, last))

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        return joint_norm(self.backend, [first.measure(weights, gradients) for first, *_ in self._stacks])

    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, in_turn: bool) -> Write:
        call = weights, gradients, norm, in_turn
        writes = [(first.prepare(*call), last.prepare(*call)) for first, *_, last in self._stacks]

        def write() -> None:
            for (before, after), (_, products, stack, _) in zip(writes, self._stacks):
                before()
                stack.copy_(products(self._xp, {OPERAND: stack}, ())[OPERAND])
                after()

        return write
