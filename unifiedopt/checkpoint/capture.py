"""From a live optimizer and its weights to a snapshot."""

import copy
import dataclasses
import math
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.checkpoint import extra_state, settings, trainer_settings
from unifiedopt.checkpoint.contents import Contents
from unifiedopt.checkpoint.snapshot import Snapshot, WeightRecord
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.program.slots import ACCUMULATED
from unifiedopt.step.recipes import NO_ORIGIN, Origin
from unifiedopt.step.state import Entry, Saved, check_same_shape
from unifiedopt.step.statistics import with_statistics
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import flat_tree, flatten, listed


def capture(optimizer: Optimizer, weights: Any, copies: bool) -> Snapshot:
    """A snapshot of the run. Without `copies` its arrays may share the run's memory, so hold the stepper's lock."""
    stepper = stepper_of(optimizer)
    stepper.check_whole()
    if stepper.continues_elsewhere:
        raise UnsupportedError(f"this optimizer does not hold the state of its run: {stepper.continues_elsewhere}")
    if weights is not None and stepper.averages_are_in:
        raise UnsupportedError(
            "the weights hold their averages here, and a run resumed from them would differ; save outside "
            "opt.averaged(...): uo.load(path, evaluation=True) then gives the averages"
        )
    in_force, factors = trainer_settings.in_force(optimizer)
    config, functions = settings.stored(in_force)
    progress = stepper.state.host_progress()
    if not math.isfinite(progress.global_norm or 0):
        progress = progress._replace(global_norm=None)
    if weights is None:
        return Snapshot(config, functions, progress, _state_alone(stepper, copies), None, {}, factors)
    contents = Contents(flatten(weights))
    extra = {name: extra_state.encoded(name, module) for name, module in contents.modules.items()}
    records = _with_weights(stepper, contents, copies)
    return Snapshot(config, functions, progress, records, contents.structure, extra, factors)


def _state_alone(stepper: Stepper, copies: bool) -> dict[str, WeightRecord]:
    state = stepper.state
    records = {
        name: WeightRecord(None, copy.deepcopy(saved), _origin(stepper, name), name)
        for name, saved in state.waiting.items()
    }
    for name, entry in state.by_name().items():
        if state.backend and entry.spec:
            origin = _origin(stepper, entry.name)
            saved = _saved(stepper, state.backend, entry, entry.spec.shape, origin, copies)
            records[name] = WeightRecord(None, saved, origin, name)
    return records


def _with_weights(stepper: Stepper, contents: Contents, copies: bool) -> dict[str, WeightRecord]:
    backend, items, tree = contents.backend, contents.items, contents.tree
    # Waiting state, and that of replaced weights, goes by the names that a step sees.
    of_step = stepper.find(with_statistics(stepper.recipes, tree))
    stepper.state.history.check_current(tree.leaves, tree.names)
    entries = stepper.find(flat_tree([item.tensor for item in items], [item.live_name for item in items]), False)
    if left := stepper.left_out(of_step + entries):
        raise InvalidValueError(
            f"the optimizer has state for {listed(left)}, but the weights to save do not include them; "
            "pass all the weights that it trains, in a list or dict if there are several models"
        )
    records, step_names = {}, {entry: name for name, entry in stepper.state.by_name().items()}
    for item, entry in zip(items, entries):
        check_same_shape(entry, backend.describe(item.tensor))
        origin = _origin(stepper, entry.name)
        origin = origin._replace(frozen=origin.frozen or item.frozen, layout=item.layout or origin.layout)
        value = (backend.to_numpy if copies else backend.peek)(item.tensor)
        saved = _saved(stepper, backend, entry, value.shape, origin, copies)
        records[item.name] = WeightRecord(value, saved, origin, step_names.get(entry, entry.name))
    return records


def _origin(stepper: Stepper, name: str) -> Origin:
    origin = stepper.recipes.origins.get(name, NO_ORIGIN)
    layout = origin.layout and origin.layout._replace(carried=True)
    recipes = stepper.recipes
    return origin._replace(name=recipes.known_as(name), layout=layout, multiplier=recipes.trainer_multiplier(name))


def _saved(stepper: Stepper, backend: Backend, entry: Entry, shape: Any, origin: Origin, copies: bool) -> Saved:
    saved = stepper.state.saved(entry) if entry.spec else Saved(shape)
    read, cells = backend.to_numpy if copies else backend.peek, saved.slots if saved.shape == shape else {}
    slots = {name: read(cell) for name, cell in cells.items() if saved.accumulated_kind or name != ACCUMULATED}
    framework = origin.layout.framework if origin.layout else backend.name if backend.models.has_layers else None
    return dataclasses.replace(saved, shape=shape, slots=slots, framework=framework if len(shape) > 1 else None)
