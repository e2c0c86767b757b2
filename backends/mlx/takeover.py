"""Reading a live optimizer of `mlx.optimizers`."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx import optimizers
from mlx.utils import tree_flatten

from unifiedopt.errors import InvalidValueError
from unifiedopt.interop.takeover.snapshot import Handover, Snapshot, Trained, identify
from unifiedopt.rates import LearningRate
from unifiedopt.rules import Adafactor
from unifiedopt.weights.tree import flatten


def snapshot(handover: Handover) -> Snapshot | None:
    optimizer, tree = handover.optimizer, handover.tree
    if not isinstance(optimizer, optimizers.Optimizer):
        return None
    handover.takes("MLX")
    native, step = identify("mlx", optimizer, ("mlx.optimizers",)), int(optimizer.step)
    if tree is None and not handover.settings_only:
        raise InvalidValueError("an MLX optimizer knows no weights; pass the model or the parameters as weights")
    values = {name: getattr(optimizer, name) for name in (*native.spelled, *native.only) if name != "learning_rate"}
    options = native.read(values)
    options["learning_rate"] = _rate(optimizer) if handover.learning_rate is None else handover.learning_rate
    if tree is None:
        return Snapshot(flatten(weight := mx.zeros((2, 2))), [Trained(weight, native, options)], step)

    state = {path: x for path, x in tree_flatten(optimizer.state) if path not in ("step", "learning_rate")}
    trained = []
    for name, weight in zip(tree.names, tree.leaves):
        path = name.replace("/", ".")
        slots = {ours: state.pop(key) for field, ours in native.slots.items() if (key := f"{path}.{field}") in state}
        trained.append(Trained(weight, native, options, count=step if slots else 0, slots=slots))
    if state:
        raise InvalidValueError(
            f"the optimizer has state for {next(iter(state)).rpartition('.')[0]!r}, which is not among the trainable "
            "weights; pass the model or the parameters that it has been updating"
        )
    return Snapshot(tree, trained, step)


class MlxRate:
    """One of MLX's schedules, which are closures, as a function of our step."""

    def __init__(self, schedule: Any) -> None:
        self._schedule = schedule

    def __call__(self, step: int) -> float:
        return float(self._schedule(mx.array(step, mx.uint64)))

    def __repr__(self) -> str:
        return "<a schedule of MLX>"


def _rate(optimizer: Any) -> LearningRate:
    if getattr(optimizer, "relative_step", False):  # it then reads no rate
        return Adafactor.conventions["mlx"]["learning_rate"]  # type: ignore[no-any-return]
    if schedule := optimizer._schedulers.get("learning_rate"):
        return MlxRate(schedule)
    return float(str(np.array(optimizer.learning_rate)))  # 0.001 as it was written, not its float32 neighbour
