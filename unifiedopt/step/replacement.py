"""Where weights change in place, state follows the object. This finds the state of an object that replaces another.

A new weight may as well belong to a second model that has the same names, and must then start afresh. So it takes
the state of an earlier one of its name and shape only if it is in the same model, or has the earlier one's values,
or the earlier one is discarded and their values are related.
"""

import gc
import sys
from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from unifiedopt.adapters.base import Backend
from unifiedopt.errors import InvalidValueError
from unifiedopt.step.history import sample
from unifiedopt.step.state import Entry, State, key_of
from unifiedopt.weights.tree import listed

ORPHAN_STEPS = 32
"""The state of a discarded weight waits this long, since its replacement may come in a call of its own."""
COMPARED = 8
"""Of many earlier weights with one name and shape, the values of only the latest are compared."""
ENOUGH_VALUES = 64
"""Fewer could correlate by chance, or fail to after an edit."""


def predecessors(
    backend: Backend, state: State, new: Sequence[Entry], given: Sequence[Entry], by_discarding: bool
) -> dict[Entry, Entry]:
    """For some of the `new` entries, the earlier one whose weight it replaces. `given` are the call's others."""
    taken, names = set(given), {entry.name for entry in new}
    earlier: dict[tuple[str, tuple[int, ...]], list[Entry]] = {}
    for old in (*state.orphans, *state.entries.values()):
        if old.name in names and old.spec and old not in taken:
            earlier.setdefault((old.name, old.spec.shape), []).append(old)
    candidates = {entry: olds for entry in new if (olds := earlier.get((entry.name, tuple(entry.weight.shape))))}

    found = {
        entry: old
        for entry, olds in candidates.items()
        for old in olds
        if entry.model and old.model and entry.model() is old.model()
    }
    doubtful = {entry: olds for entry, olds in candidates.items() if entry not in found}
    can_read = not backend.execution.is_tracing()
    if doubtful and can_read and (by_discarding or state.is_unclaimed):
        best = {
            entry: max(((_likeness(backend, entry, old), old) for old in olds[: -COMPARED - 1 : -1]), key=itemgetter(0))
            for entry, olds in doubtful.items()
        }
        # Biases of zeros are alike in any two models, so the weights of a call are judged together.
        scores = [score for score, _ in best.values()]
        if min(scores) > 0 and max(scores) > 1:
            return found | {entry: old for entry, (_, old) in best.items()}
    if not by_discarding:
        return found
    if any(old.model and not is_discarded(old) for olds in doubtful.values() for old in olds):
        gc.collect()  # layers refer to each other, and the result must not depend on when Python frees them
    discarded = {entry: gone[-1] for entry, olds in doubtful.items() if (gone := list(filter(is_discarded, olds)))}
    if can_read and _are_unrelated(backend, discarded):  # as in the next fold of a cross-validation
        for old in discarded.values():
            old.spec, old.slots = None, {}
        return found
    for entry in (entry for entry in discarded if len(doubtful[entry]) > 1):
        if any(old.slots for old in doubtful[entry]):
            raise InvalidValueError(
                f"weight {entry.name!r} is a new object, and several earlier weights had its name and shape, so it is "
                "not clear whose state it gets. Change weights in place, or drop every reference to one that you "
                "replace. If it is a new weight, call opt.reset(weights) first"
            )
    return found | discarded


def hand_over(state: State, replaced: dict[Entry, Entry], new: Sequence[Entry]) -> None:
    """Each earlier entry goes on with the weight that replaces its own."""
    returned = {id(old.weight) for old in state.superseded}
    if name := next((entry.name for entry in new if id(entry.weight) in returned and entry not in replaced), None):
        raise InvalidValueError(
            f"the state of weight {name!r} has gone to a copy of it, which came later under the same name. To train "
            "both, call opt.reset(copy) before the copy's first step, or give it an optimizer of its own"
        )
    lost = (e.name for e in new if e not in replaced and (e.name, tuple(e.weight.shape)) in state.expired)
    if name := next(lost, None):
        raise InvalidValueError(
            f"weight {name!r} may replace one that was discarded more than {ORPHAN_STEPS} updates ago, whose state is "
            "freed. List it in every call, with None as its gradient. If it is new, call opt.reset(weights) first"
        )
    for entry, old in replaced.items():
        if state.orphans.pop(old, None) is None:
            del state.entries[id(old.weight)]
            state.superseded += [Entry(old.name, old.weight)] if old.slots else []
        old.weight, old.model = entry.weight, entry.model
        state.entries[id(old.weight)] = old


def check_claimed(state: State, entries: list[Entry]) -> None:
    """Loaded state must not be passed over because the weights have come under other names."""
    if state.is_unclaimed and not any(key_of(entry) in state.entries for entry in entries):
        loaded = [entry.name for entry in state.entries.values() if entry.spec]
        given = [entry.name for entry in entries]
        raise InvalidValueError(
            f"the loaded state of {listed(loaded)} belongs to none of the weights {listed(given)}. Load into the "
            "weights that you train, nested as you pass them: uo.load(path, into=weights), with mapping= if their "
            "names differ. If these are other weights, call opt.reset(weights) first"
        )


def free_discarded(state: State, given: Sequence[Entry]) -> bool:
    """Let go of the weights that nobody else holds, and that therefore cannot come again. True if there were any."""
    state.superseded = [old for old in state.superseded if not is_discarded(old)]
    if state.traced:  # traces hold on to their weights and state
        return False
    step, present = state.counters.step, set(given)
    gone = [entry for entry in state.entries.values() if entry not in present and is_discarded(entry)]
    models = {entry.model() for entry in given if entry.model} if gone else ()
    for entry in gone:
        del state.entries[id(entry.weight)]
        entry.weight = None
        if entry.spec and not (entry.model and entry.model() in models):  # a model would have shown a replacement
            state.orphans[entry] = step
    for entry in [entry for entry, since in state.orphans.items() if step - since > ORPHAN_STEPS]:
        del state.orphans[entry]
        state.expired += [(entry.name, entry.spec.shape)] if entry.spec and entry.slots else []
    return bool(gone)


def is_discarded(entry: Entry) -> bool:
    return entry.weight is None or _holders(entry) == _ONLY_ITS_ENTRY


def _holders(entry: Entry) -> int:
    """Not a weak reference, because torch refuses to swap the contents of a tensor that has one."""
    return sys.getrefcount(entry.weight)


def _likeness(backend: Backend, new: Entry, old: Entry) -> int:
    """2 if `new` is a copy of `old`, clipped or scaled. 1 if it would pass for one anyway, having only one value."""
    if old.weight is None or tuple(old.weight.shape) != tuple(new.weight.shape) or 0 in new.weight.shape:
        return 0
    values, earlier = backend.peek(new.weight), backend.peek(old.weight)
    earlier, low, high = earlier.astype(values.dtype, copy=False), values.min(), values.max()
    if low == high:
        return 2 if values.size == 1 and low != 0 and earlier == low else 1
    if np.array_equal(np.clip(earlier, low, high), values):
        return 2
    with np.errstate(all="ignore"):
        largest = np.abs(earlier).argmax()
        return 2 * np.allclose(values.flat[largest] / earlier.flat[largest] * earlier, values, 1e-5, 0)


def _are_unrelated(backend: Backend, pairs: dict[Entry, Entry]) -> bool:
    """Whether the new weights were made anew, and not from the earlier ones. A few plain values cannot tell."""
    held = [(new.weight, old.weight) for new, old in pairs.items() if old.weight is not None]
    held = [pair for pair in held if tuple(pair[0].shape) == tuple(pair[1].shape)]
    if not held:
        return False
    values, earlier = (np.concatenate([sample(backend, weight) for weight in side]) for side in zip(*held))
    if len(values) < ENOUGH_VALUES and not all(new.model and old.model for new, old in pairs.items()):
        return False
    with np.errstate(all="ignore"):
        correlation = np.corrcoef(values, earlier)[0, 1] if len(values) > 2 else 0.0
    return not correlation > (0.9 if len(values) < ENOUGH_VALUES else 0.5)


_ONLY_ITS_ENTRY = _holders(Entry("", object()))
