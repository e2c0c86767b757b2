"""Making and replacing an optimizer's state outside a step: for users, bridges, checkpoints and take-over."""

from collections.abc import Callable, Mapping

from unifiedopt.adapters.base import Backend
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.program.slots import AVERAGE, MASTER
from unifiedopt.step import replacement, restore
from unifiedopt.step.state import Entry, Progress, Saved, check_same_shape, complete
from unifiedopt.step.statistics import with_statistics
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.checks import check_weight
from unifiedopt.weights.tree import Tree, listed


def init(stepper: Stepper, tree: Tree, afresh: bool, of_statistics: bool = True) -> None:
    """Make the state that the trainable weights lack or, `afresh`, all of it anew."""
    backend = tree.backend()
    backend.models.resolve(tree.leaves)
    with stepper.changing(backend) as state:
        entries = stepper.find(tree, follows=not afresh)
        weights = dict(zip(entries, tree.leaves))
        trained = {e: recipe for e, w in weights.items() if (recipe := stepper.recipes.of(e.name))}
        specs = {e: check_weight(backend, e.name, weights[e]) for e in trained if not backend.is_frozen(weights[e])}
        stepper.recipes.check_patterns([entry.name for entry in entries])
        if afresh:
            restore.prepared(
                state,
                stepper.recipes,
                backend,
                [(entry, entry.name, weight, None) for entry, weight in weights.items()],
            )()
            state.history.forget(tree.names)
            state.expired.clear()
            state.is_torn = state.is_unclaimed = False
            stepper.continues_elsewhere = None
        replacement.check_claimed(state, entries)
        for entry, spec in specs.items():
            check_same_shape(entry, spec)
        state.keep(backend, entries)
        for entry, spec in specs.items():
            complete(backend, entry, weights[entry], spec, trained[entry].slots(spec.shape, spec.dtype))
        if of_statistics and not backend.in_place:  # a loop's state cannot grow in its first step
            whole = with_statistics(stepper.recipes, tree)
            for name, statistic in list(zip(whole.names, whole.leaves))[len(entries) :]:
                spec, entry = backend.describe(statistic), state.entries.setdefault(name, Entry(name))
                declared = stepper.recipes.of_no_group().slots(spec.shape, spec.dtype)
                complete(backend, entry, statistic, spec, {n: declared[n] for n in (MASTER, AVERAGE) if n in declared})


def replace(
    stepper: Stepper, backend: Backend, states: Mapping[Entry, Saved | None], progress: Progress | None = None
) -> None:
    """Give these in-place weights other state, None for none, or refuse and change nothing."""
    with stepper.changing(backend) as state:
        _check_window(stepper, progress)
        restore.prepared(
            state,
            stepper.recipes,
            backend,
            [(entry, entry.name, entry.weight, saved) for entry, saved in states.items()],
        )()
        if progress:
            state.progress, state.is_torn = progress, False


def prepare_load(
    stepper: Stepper, tree: Tree | None, saved: Mapping[str, Saved], progress: Progress
) -> Callable[[], None]:
    """Check and convert the whole state, and return the function that puts it in place and cannot be refused.

    `saved` is keyed by the names of `tree`. A weight that it leaves out starts afresh. With no tree, the state
    waits for its weights. Call both inside `Stepper.changing`.
    """
    _check_window(stepper, progress)
    saved = {name: one for name, one in saved.items() if one.count or one.slots}
    state, fresh = stepper.state, Stepper(stepper.recipes)
    if tree is None:
        if state.traced and saved:
            raise UnsupportedError("this optimizer's step is traced, so state can be loaded only with its weights")
        for name, one in saved.items():
            restore.check_saved(None, name, one, stepper.recipes.of(name))
    fresh.state.waiting, fresh.state.counters = saved, progress
    if not state.traced:
        if tree is not None:
            fresh.state.keep(tree.backend(), fresh.find(tree))
        fresh.state.is_unclaimed = bool(saved) and tree is not None
        return lambda: vars(state).update(vars(fresh.state))

    # Traced steps hold on to their cells, so these get the new values.
    assert state.backend
    names = dict(zip(reversed(stepper.find(tree, follows=False)), reversed(tree.names))) if tree else {}
    if missing := [name for name in saved if name not in names.values()]:
        raise InvalidValueError(f"state was loaded for {listed(missing)}, which the weights lack")
    changes = [(entry, name, entry.weight, saved.get(name)) for entry, name in names.items()]
    for entry, name in names.items():
        if (
            name in saved
            and saved[name].accumulated_kind
            and stepper.traced_names
            and entry.name not in stepper.traced_names
        ):
            raise UnsupportedError(
                f"the state has accumulated gradients for {name!r}, which the traced step would never apply; "
                "load it into an optimizer that has not been traced"
            )
    changes += [(entry, entry.name, entry.weight, None) for entry in state.entries.values() if entry not in names]
    put = restore.prepared(state, stepper.recipes, state.backend, changes)

    def commit() -> None:
        put()
        state.progress = progress

    return commit


def _check_window(stepper: Stepper, progress: Progress | None) -> None:
    if progress and progress.pending >= stepper.recipes.window:
        raise InvalidValueError(
            f"the state has accumulated {progress.pending} gradients, "
            f"too many for accumulate_steps={stepper.recipes.window}"
        )
