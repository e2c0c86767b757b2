"""Sums over all weights, which a rule such as Prodigy reads as numbers in the same update."""

import dataclasses
import functools
import operator
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.engines import choose
from unifiedopt.engines.batch import Batch, Numbers
from unifiedopt.program import stages
from unifiedopt.program.task import totals_of

RESULT = "totals"
"""In `Batch.scalars`: the vector from which a device's formulas read the totals."""


class Totals:
    """Those of one rule. They take a pass of their own, on the engines of the update."""

    def __init__(
        self,
        backend: Backend,
        batches: list[Batch],
        weights: list[Tensor],
        gradients: list[Any],
        xp: Namespace,
        apart: bool,
    ) -> None:
        self._backend, self._batches, self._xp = backend, batches, xp
        summing = [dataclasses.replace(batch, task=totals_of(batch.task)) for batch in batches]
        self._on_device = batches[0].scalars.get(RESULT)
        for batch in summing if self._on_device is not None else ():  # to a runner, this is its measuring
            batch.scalars = batch.scalars | {stages.measure: batch.scalars[stages.totals]}
        self._names, self._apart = summing[0].task.total_names, apart
        self._runners = choose.runners(backend, summing, weights, gradients, xp, apart)[0]

    def add_to_numbers(self, weights: list[Tensor], gradients: list[Any], norm: Tensor) -> None:
        """`norm` is the global norm. Outside a trace, this waits for the device."""
        backend, runners, is_traced = self._backend, self._runners, self._xp is not HOST
        if self._apart:
            runners = [runner for runner in runners if any(gradients[place] is not None for place in runner.positions)]
        if not runners:
            return
        if norm is not None and self._on_device is None:
            self._tell({"global_norm": norm if is_traced else float(norm)})
        parts = [runner.measure(weights, gradients) for runner in runners]
        if is_traced:
            dtype = backend.math.widest(parts[0])
            vector = functools.reduce(operator.add, (backend.math.cast(part, dtype) for part in parts))
            if self._on_device is not None:
                backend.write(self._on_device, vector)
                return
            totals = [vector[place] for place in range(len(self._names))]
        else:
            on_host = (backend.peek(part) if isinstance(part, backend.tensor_types) else part for part in parts)
            totals = list(map(sum, zip(*(part.tolist() for part in on_host))))
        self._tell(dict(zip(self._names, totals)))

    def _tell(self, values: dict[str, Any]) -> None:
        for batch in self._batches:
            distinct: dict[int, Numbers] = {id(numbers): numbers for numbers in batch.each or () if numbers}
            for numbers in [batch.numbers] if batch.each is None else distinct.values():
                numbers[0] = numbers[0] | values
