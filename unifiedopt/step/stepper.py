"""An optimizer's settings, state and plans. Every step, and every change of the state, goes through here."""

import contextlib
import functools
import gc
import importlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.groups import Group
from unifiedopt.program import stages
from unifiedopt.step import interrupts, replacement, restore, routing
from unifiedopt.step.recipes import Recipes
from unifiedopt.step.state import Entry, State, key_of
from unifiedopt.step.statistics import with_statistics
from unifiedopt.step.turns import Turns
from unifiedopt.weights.tree import Tree, listed


class Stepper:
    stage: stages.Stage = staticmethod(stages.update)
    on_change: Callable[[str], None] | None = None
    """Passes a change of an option on to steps that are already traced, or refuses it."""
    traced_settings: Any = None
    """The backend's part of `on_change`, for a bridge that adds its own."""

    bridged: set[Entry] | None = None
    """The weights of the latest bridge."""
    checks_replicas = True
    modes: Any = None
    """The `Modes` of a schedule-free rule behind a bridge."""

    loan: Any = None
    """The last `Loan` of the state to compiled steps."""
    is_compiling = False
    """`opt.compile` is tracing the step, and follows later changes by itself."""
    revision = 0
    """Counts the changes of the settings."""

    scaling: tuple[Tensor, Tensor] | None = None
    """During a call under a loss scaler: the scale, None if that is taken out already, and the flag of an overflow."""
    scaled: bool | None = None
    """During such a call: whether there is a scale."""
    returns = 0
    """How often the counts have had to come back from the device."""

    def __init__(self, recipes: Recipes) -> None:
        self.__setstate__({"recipes": recipes, "state": State(), "averages_are_in": False})

    def __getstate__(self) -> dict[str, Any]:
        self.check_whole()
        return {name: getattr(self, name) for name in ("recipes", "state", "averages_are_in", "modes")}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.recipes: Recipes = saved["recipes"]
        self.state: State = saved["state"]
        self.averages_are_in: bool = saved["averages_are_in"]
        self.trained_values: dict[Entry, Tensor] = {}
        """What the weights that hold their averages get back."""
        self.modes = saved.get("modes")
        self.turns = Turns()
        self.traced_names: set[str] = set()
        """Under `accumulate_steps`, the weights that traced steps have had gradients for."""
        self.continues_elsewhere: str | None = None
        """If the run has gone on in a copy of the state: how to save that. The next step or load ends this."""
        self.plan: Any = None
        """That of the last update."""
        self.forget_plans()

    def forget_plans(self) -> None:
        self.plan = None
        self.buckets: Any = None
        """They hold the plans of updates during the backward pass."""
        self.plans: list[Any] = []
        """Most recent first."""

    def settings_changed(self, option: str) -> None:
        with self.turns.lock:
            recipes = self.recipes
            if recipes.optimizer.accumulate_steps != recipes.window and self.state.host_progress().pending:
                raise UnsupportedError("accumulate_steps can change only right after an update")
            self.revision += 1
            if not recipes.follow(option):
                self.forget_plans()
            if self.on_change:
                self.on_change(option)

    def lay_over(self, overlay: Sequence[Group]) -> None:
        """Put a trainer's groups before the optimizer's own. If one is refused, nothing changes."""
        previous, self.recipes.overlay = self.recipes.overlay, overlay
        try:
            self.settings_changed("groups")
        except Exception:
            self.recipes.overlay = previous
            self.settings_changed("groups")
            raise

    def check_whole(self) -> None:
        if self.state.is_in_backward and self.state.is_torn:
            raise UnsupportedError("the update is not complete inside in_backward; step or save after the block")
        if self.state.is_torn:
            raise UnsupportedError(
                "the framework failed while the last step was being written, so some weights had that update and "
                "some did not; load a checkpoint, or call opt.reset(weights) to go on with fresh state"
            )

    def check_can_step(self) -> None:
        if self.averages_are_in or self.state.is_torn:
            self.check_whole()
            raise UnsupportedError("the weights hold their averages here; apply gradients outside opt.averaged(...)")
        if self.modes:
            self.modes.check_can_step()

    def report(self, counter: str) -> Any:
        """A counter for the user: a number, or a tensor under a trace."""
        state = self.state
        if not state.traced:
            value = getattr(state.counters, counter)
            return value if value is None or counter != "global_norm" else float(value)
        assert state.backend
        value = getattr(state.progress, counter)
        if not state.backend.execution.is_tracing():
            return getattr(state.host_progress(), counter)
        is_count = counter != "global_norm" and "int" not in state.backend.describe(value).dtype
        return state.backend.math.cast(value, "int64") if is_count else value

    # The step

    def apply(self, tree: Tree, gradients: list[Any], constrains: bool = False) -> Any:
        """Make a step, and return the weights in their nesting."""
        backend = tree.backend()
        try:
            updated = backend.execution.run(self, tree, gradients)
            if constrains:
                backend.models.constrain(tree.leaves, lambda: self._trained(tree, gradients))
            return tree.source if updated is None else tree.rebuild(updated)
        finally:
            # New arrays would be lost with an exception, although the state has moved on.
            interrupts.release(not backend.in_place)

    def apply_scaled(self, tree: Tree, gradients: list[Any], scale: Tensor, overflow: Tensor) -> None:
        """`apply`, with the gradients divided by `scale`. If `overflow` is not 0, the call counts as skipped."""
        with self.turns.lock:
            try:
                self.scaling, self.scaled = (scale, overflow), scale is not None
                self.apply(tree, gradients)
            finally:
                self.scaling = self.scaled = None

    def step(self, tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
        """Returns the new weights where arrays are immutable. Signals stay held until `apply` ends."""
        self.turns.give_way()
        with self.turns.lock:
            interrupts.hold()
            self.check_can_step()
            return _planning().step(self, tree, gradients)  # type: ignore[no-any-return]

    def _trained(self, tree: Tree, gradients: list[Any]) -> list[Tensor]:
        given = {entry: w for entry, w, g in zip(self.find(tree), tree.leaves, gradients) if g is not None}
        return [weight for entry, weight in given.items() if self.recipes.of(entry.name)]

    @property
    def recent_ids(self) -> list[int]:
        """The ids of the last call's weights, if those change in place."""
        return self.plans[0].identity if self.plans and self.plans[0].backend.in_place else []

    # Which state belongs to which weight

    def find(self, tree: Tree, follows: bool = True, by_discarding: bool = True) -> list[Entry]:
        """The entry of each weight. One that `follows` gets that of the weight which it replaces.

        Other new entries are not remembered until they are passed to `State.keep`.
        """
        entries = self._entries(tree, follows, by_discarding)
        if routing.learn(self.recipes, self.state, tree, entries):
            self.forget_plans()
        return entries

    def learn(self, tree: Tree) -> None:
        """For a bridge whose steps get a model's weights without the model."""
        self.find(tree, follows=False)

    def _entries(self, tree: Tree, follows: bool, by_discarding: bool) -> list[Entry]:
        backend, state = tree.backend(), self.state
        self.check_backend(backend)
        if state.waiting:
            self._claim_waiting(backend, with_statistics(self.recipes, tree))
        if not backend.in_place:
            return [state.entries.get(name) or Entry(name) for name in tree.names]
        new: dict[int, Entry] = {}
        found = [
            state.entries.get(id(weight)) or new.setdefault(id(weight), Entry(name, weight))
            for name, weight in zip(tree.names, tree.leaves)
        ]
        for entry, model in zip(found, tree.models()):
            entry.model = entry.model if model is None else weakref.ref(model)
        if not (new and follows and (state.entries or state.orphans)):
            return found
        with self.turns.taken(), interrupts.held():
            self.forget_plans()  # a framework's compiled functions may hold the weights that these replace
            tensors = [entry for entry in new.values() if isinstance(entry.weight, backend.tensor_types)]
            replaced = replacement.predecessors(backend, state, tensors, found, by_discarding)
            replacement.hand_over(state, replaced, tensors)
        return [replaced.get(entry, entry) for entry in found]

    def check_backend(self, backend: Backend) -> None:
        if (own := self.state.backend) and own is not backend and self.state.entries:
            raise InvalidTypeError(
                f"this optimizer holds state for {own.name} weights, and got {backend.name} weights; "
                "make another optimizer, or move the run with uo.save and uo.load"
            )

    def left_out(self, entries: list[Entry]) -> list[str]:
        """The names of the weights that have state, are still in use, and are not among these."""
        given, models = set(entries), [entry.model() for entry in entries if entry.model]

        def others() -> Iterator[str]:
            for name, entry in self.state.by_name().items():
                has_left_model = entry.model and any(entry.model() is model for model in models)
                is_gone = entry.weight is not None and (has_left_model or replacement.is_discarded(entry))
                if entry.spec and entry not in given and not is_gone:
                    yield name

        if any(others()):
            self.forget_plans()
            gc.collect()
        return list(others())

    def _claim_waiting(self, backend: Backend, tree: Tree) -> None:
        waiting, weights = self.state.waiting, dict(zip(tree.names, tree.leaves))
        if missing := [name for name in waiting if name not in weights]:
            raise InvalidValueError(
                f"state was loaded for {listed(missing)}, but the weights are {listed(tree.names)}; "
                "pass all the weights, under the names they were saved with, to load_state_dict"
            )
        for name, saved in waiting.items():
            is_foreign = saved.framework not in (None, backend.name) and backend.models.has_layers
            if is_foreign and tree.holds_model():
                raise InvalidValueError(
                    f"the state of {name!r} comes from {saved.framework}, whose layers lay their weights out "
                    "differently; pass the model to both state_dict and load_state_dict, so that it can be rearranged"
                )
        entries = {name: Entry(name, weights[name] if backend.in_place else None) for name in waiting}
        if len(set(map(key_of, entries.values()))) < len(entries):
            raise InvalidValueError("state was loaded for separate weights, but some of them are now one tensor")
        restore.prepared(
            self.state,
            self.recipes,
            backend,
            [(entry, name, weights[name], waiting[name]) for name, entry in entries.items()],
        )()
        self.state.waiting = {}

    @contextlib.contextmanager
    def changing(self, backend: Backend | None = None) -> Iterator[State]:
        """A block that changes the state from outside a step, with no step or signal in between."""
        if self.averages_are_in:
            raise UnsupportedError("the weights hold their averages here; change state outside opt.averaged(...)")
        if self.modes:
            self.modes.check_training()
        with self.turns.taken(), interrupts.held():
            if self.state.is_in_backward:
                self.check_whole()
            if backend := backend or self.state.backend:
                backend.execution.settle(self)
            try:
                yield self.state
            finally:
                self.forget_plans()


@functools.cache
def _planning() -> Any:
    """The engines are slow to import, and most commands make no step."""
    return importlib.import_module("unifiedopt.step.plans")
