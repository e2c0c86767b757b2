"""The yardstick: the update's own source, run directly on NumPy. Nothing is traced or rewritten."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unifiedopt.adapters.math import Math, Mixed, Tensor
from unifiedopt.engines.batch import Slots
from unifiedopt.engines.ops import Evaluate, OpsRunner
from unifiedopt.program import stages
from unifiedopt.program.slots import ACCUMULATED
from unifiedopt.program.task import Task


class _Numpy(Math):
    def mean(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        """NumPy's own warns of a lazy gradient that has no rows."""
        return (np.mean if np.size(x) else np.sum)(x, axis, keepdims=keepdims)


NUMPY = _Numpy(np)


class ReferenceRunner(OpsRunner):
    engine = kernel = "reference"
    serves = ("reference",)
    stacks = False

    def used(self, task: Task, cells: Slots) -> list[str]:
        reads_gradients_alone = task.stage in (stages.accumulate, stages.measure) and "weight" not in cells
        return [name for name in cells if name == ACCUMULATED or not reads_gradients_alone]

    def numbers(self, tasks: list[Task]) -> list[Sequence[Any]]:
        return [batch.numbers for batch in self.batches]

    def evaluator(self, task: Task, numbers: Sequence[Any], like: Tensor, count: int) -> Evaluate:
        backend, xp = self.backend, Mixed(NUMPY, np.dtype(task.dtype).type)
        on_host = backend.name == "numpy"

        def evaluate(place: int, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
            inputs = arrays if on_host else {name: backend.to_numpy(value) for name, value in arrays.items()}
            outputs = task.stage(xp, inputs, task.hyper(*numbers))
            for name in outputs.keys() & inputs.keys():
                if not np.ndim(outputs[name]):  # a slot that is set to one number
                    outputs[name] = np.full_like(inputs[name], outputs[name])
                elif getattr(outputs[name], "base", None) is not None:  # a view, perhaps of an array that is written
                    outputs[name] = outputs[name].copy()
            if on_host:
                return outputs
            beside = arrays.get("weight", like)
            return {name: backend.tensor(np.asarray(value), beside) for name, value in outputs.items()}

        return evaluate
