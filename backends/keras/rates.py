"""Keras's one `learning_rate` variable, in force over an optimizer's rates."""

import numpy as np

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.groups import Group
from unifiedopt.interop.link import follows_rate, override_all, unchanged_rate
from unifiedopt.optimizer import Optimizer

from .steps import Steps


def as_written(array: Tensor) -> float:
    """0.001 as it was written, not its float32 neighbour."""
    return float(str(np.asarray(array)[()]))


class KerasRate:
    """Puts the variable in force: as the rate itself or, under a schedule, as a factor on it."""

    def __init__(self, optimizer: Optimizer, steps: Steps, cell: Tensor) -> None:
        self._optimizer, self._stepper, self._backend, self._cell = optimizer, steps.stepper, steps.backend, cell
        self._source, self._followers = optimizer.learning_rate, _followers(optimizer)
        self._unchanged = steps.new_cell(1.0 if callable(self._source) else float(self._source))

    def put_in_force(self) -> None:
        rate = None if callable(self._source) else lambda step: self._read(self._cell)
        override_all(self._stepper.recipes, rate, self._factor)
        self._stepper.on_change = self._follow

    def _factor(self, step: Tensor) -> Tensor:
        xp, unchanged = self._stepper.state.xp, self._read(self._unchanged)
        return xp.where(unchanged > 0, self._read(self._cell) / xp.where(unchanged > 0, unchanged, 1.0), 1.0)

    def _read(self, cell: Tensor) -> Tensor:
        backend = self._backend
        return backend.read(cell) if backend.execution.is_tracing() else as_written(backend.peek(cell))

    def _follow(self, option: str) -> None:
        source = self._optimizer.learning_rate
        if source != self._source and (callable(source) or callable(self._source)):
            raise UnsupportedError("a Keras optimizer that is built can change its rate only from a number to a number")
        if _followers(self._optimizer) != self._followers:
            raise UnsupportedError("in a Keras optimizer that is built, only a group's own learning_rate can change")
        value = unchanged_rate(self._optimizer) if option == "learning_rate" or source != self._source else None
        self.put_in_force()
        self._stepper.traced_settings(option)
        if value is not None:
            self._source, backend = source, self._backend
            for cell, number in (self._cell, value), (self._unchanged, 1.0 if callable(source) else source):
                backend.assign(cell, np.array(number, backend.describe(cell).dtype))


def _followers(optimizer: Optimizer) -> dict[int, float]:
    """The multiplier of each group whose rate is Keras's variable itself."""
    groups = () if callable(optimizer.learning_rate) else enumerate([*optimizer.groups, Group("")])
    return {index: group.learning_rate_multiplier for index, group in groups if follows_rate(group, optimizer)}
