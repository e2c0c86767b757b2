"""From a live optimizer and its weights to a snapshot."""

import copy
import math
from collections.abc import Callable
from typing import Any

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.link import warn_of_trainer_settings
from unifiedopt.adapters.math import Tensor
from unifiedopt.checkpoint import extra_state, settings
from unifiedopt.checkpoint.contents import Contents
from unifiedopt.checkpoint.snapshot import Snapshot, WeightRecord
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.optimizer import Optimizer
from unifiedopt.step.recipes import NO_ORIGIN, Origin
from unifiedopt.step.restore import Progress
from unifiedopt.step.state import Entry, Saved, check_same_shape
from unifiedopt.weights.tree import flat_tree, flatten, listed


def capture(optimizer: Optimizer, weights: Any, copies: bool) -> Snapshot:
    """A snapshot of the run. Without `copies`, its arrays may share the run's memory."""
    stepper, clock = optimizer._stepper, optimizer._stepper.clock
    if weights is not None and stepper.averages_are_in:
        raise UnsupportedError(
            "the weights hold their averages here, and a run resumed from them would differ; save outside "
            "opt.averaged(...): the checkpoint holds the averages anyway"
        )
    norm = math.nan if clock.global_norm is None else float(clock.global_norm)
    progress = Progress(int(clock.step), int(clock.pending), int(clock.skipped), norm if math.isfinite(norm) else None)
    config, functions = settings.stored(optimizer)
    warn_of_trainer_settings(optimizer)
    reader = _Reader(optimizer, copies, accumulating=progress.pending > 0)
    if weights is None:
        return Snapshot(config, functions, progress, reader.state_alone(), None, {})
    contents = Contents(flatten(weights))
    extra = {name: extra_state.encoded(name, module, contents.backend) for name, module in contents.modules.items()}
    return Snapshot(config, functions, progress, reader.with_weights(contents), contents.structure, extra)


class _Reader:
    def __init__(self, optimizer: Optimizer, copies: bool, accumulating: bool) -> None:
        self._state, self._recipes = optimizer._stepper.state, optimizer._stepper.recipes
        self._copies, self._accumulating = copies, accumulating

    def state_alone(self) -> dict[str, WeightRecord]:
        state, backend = self._state, self._state.backend
        records = {
            name: WeightRecord(None, copy.deepcopy(saved), self._origin(name), name)
            for name, saved in state.waiting.items()
        }
        for name, entry in state.by_name().items():
            if backend and entry.spec:
                origin = self._origin(entry.name)
                records[name] = WeightRecord(None, self._saved(backend, entry, entry.spec.shape, origin), origin, name)
        return records

    def with_weights(self, contents: Contents) -> dict[str, WeightRecord]:
        backend, items = contents.backend, contents.items
        self._state.find(contents.tree)  # state that is waiting goes by the names that a step would see
        entries = self._state.find(flat_tree([item.tensor for item in items], [item.live_name for item in items]))
        included = set(entries)
        if left := [name for name, entry in self._state.by_name().items() if entry.spec and entry not in included]:
            raise InvalidValueError(
                f"the optimizer has state for {listed(left)}, but the weights to save do not include them; "
                "pass all the weights that it trains, in a list or dict if there are several models"
            )
        records, step_names = {}, {entry: name for name, entry in self._state.by_name().items()}
        for item, entry in zip(items, entries):
            spec = backend.describe(item.tensor)
            check_same_shape(entry, spec)
            origin = self._origin(entry.name)
            origin = origin._replace(frozen=origin.frozen or item.frozen, layout=item.layout or origin.layout)
            value = self._reader(backend)(item.tensor)
            records[item.name] = WeightRecord(
                value, self._saved(backend, entry, value.shape, origin), origin, step_names.get(entry, entry.name)
            )
        return records

    def _origin(self, name: str) -> Origin:
        origin = self._recipes.origins.get(name, NO_ORIGIN)
        layout = origin.layout and origin.layout._replace(carried=True)
        return origin._replace(name=self._recipes.known_as(name), layout=layout)

    def _reader(self, backend: Backend) -> Callable[[Tensor], Array]:
        return backend.to_numpy if self._copies else backend.peek

    def _saved(self, backend: Backend, entry: Entry, shape: tuple[int, ...], origin: Origin) -> Saved:
        kind, read = entry.accumulated_kind if self._accumulating else None, self._reader(backend)
        slots = {name: read(cell) for name, cell in entry.slots.items() if kind or name != "accumulated"}
        count = int(entry.count)
        framework = origin.layout.framework if origin.layout else backend.name if backend.has_layers else None
        return Saved(shape, count, slots, kind, framework if len(shape) > 1 else None)
