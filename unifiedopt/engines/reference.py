"""The yardstick: the update's own source, run directly on NumPy. Nothing is traced or rewritten."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unifiedopt.adapters.math import Math, Mixed, Tensor
from unifiedopt.engines.ops import Evaluate, OpsRunner
from unifiedopt.step.batch import Task

NUMPY = Math(np)


class ReferenceRunner(OpsRunner):
    engine = kernel = "reference"

    def numbers(self, tasks: list[Task]) -> list[Sequence[Any]]:
        return [(batch.recipe.values, *batch.numbers) for batch in self.batches]

    def evaluator(self, task: Task, numbers: Sequence[Any], like: Tensor, count: int) -> Evaluate:
        backend, xp = self.backend, Mixed(NUMPY, np.dtype(task.dtype).type)
        on_host = backend.name == "numpy"

        def evaluate(place: int, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
            inputs = arrays if on_host else {name: backend.to_numpy(value) for name, value in arrays.items()}
            outputs = task.stage(xp, inputs, task.hyper(*numbers))
            if on_host:
                return outputs
            beside = arrays.get("weight", like)
            return {name: backend.tensor(np.asarray(value), beside) for name, value in outputs.items()}

        return evaluate
