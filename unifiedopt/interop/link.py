"""What the bridges to the frameworks' trainers share: whose state they use, their groups, and their rates."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.layout import Matrix
from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.errors import InvalidValueError, UnsupportedError, warn
from unifiedopt.groups import Group, first_match
from unifiedopt.interop.following import Follower
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.options import COUNT, is_same
from unifiedopt.patterns import Names
from unifiedopt.program.slots import AVERAGE, MASTER, scale_of
from unifiedopt.rates import Override, Rate, check_rate_value
from unifiedopt.schedules import Schedule
from unifiedopt.step import editing, replacement
from unifiedopt.step.recipes import NO_ORIGIN, Recipes
from unifiedopt.step.state import Entry, Progress, Saved, check_running
from unifiedopt.step.statistics import with_statistics
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree, flat_tree, flatten, listed

COUNTERS = Progress._fields[:3]
TRAINING_WEIGHT = "training_weight"
"""The key of schedule-free's y in a weight's part of a state dict."""


class Trainer(Protocol):
    def sync(self) -> None:
        """Pass on what schedulers and callbacks have written since the last step."""


def claim(optimizer: Optimizer, tree: Tree) -> Optimizer:
    """The optimizer behind a new bridge: this one or, if it is busy with other weights, a fresh copy.

    Two models must not share a step count, or each would run through the schedule twice as fast.
    """
    stepper = stepper_of(optimizer)
    if stepper.state.entries or stepper.state.orphans:
        entries = set(stepper.find(tree, by_discarding=False))
        replacement.check_claimed(stepper.state, list(entries))
        is_known = any(id(entry.weight) in stepper.state.entries for entry in entries)
        if not is_known or _is_another_model(stepper, entries):
            if optimizer.step_count:
                warn("this optimizer has trained other weights, so the bridge starts afresh with its settings")
            return type(optimizer)(**optimizer.given)
    return optimizer


def _is_another_model(stepper: Stepper, entries: set[Entry]) -> bool:
    """For weights that overlap with the last bridge's. After some steps, a bridge with more or fewer goes on."""
    if stepper.bridged is None or entries == (earlier := stepper.bridged):
        return False
    has_not_begun = not any(stepper.state.host_progress()[:3])
    return has_not_begun or not (entries < earlier or earlier < entries)


def model_behind(params: Any, model_class: type) -> Any:
    """The model of a `parameters()` or `named_parameters()` that has not begun, also behind a filter, or else None."""
    if isinstance(params, filter):
        return model_behind(params.__reduce__()[1][1], model_class)
    if not (inspect.isgenerator(params) and inspect.getgeneratorstate(params) == inspect.GEN_CREATED):
        return None
    given = inspect.getgeneratorlocals(params)
    if ".0" in given:  # what a generator expression goes over
        return model_behind(given[".0"], model_class)
    is_whole = given.get("recurse", True) and given.get("include_sublayers", True)
    is_models = params.gi_code.co_name in ("parameters", "named_parameters") and isinstance(
        given.get("self"), model_class
    )
    return given["self"] if is_whole and is_models else None


def follows_rate(group: Group, optimizer: Optimizer) -> bool:
    """Whether the group takes its rate from the optimizer."""
    own = group.optimizer or "learning_rate" in group.options
    return not own and is_same(group.resolve(optimizer)[1]["learning_rate"], optimizer.learning_rate)


def override_all(recipes: Recipes, rate: Any, factor: Any, followers: Sequence[bool] | None = None) -> None:
    """For trainers with one rate for all weights. Each is a number, a function of the step, or None for no change.

    `rate` replaces the optimizer's own, and `factor` scales the groups for which it does not.
    """
    followers = followers or [follows_rate(group, recipes.optimizer) for group in (*recipes.groups, Group(""))]
    for own, follows in zip(recipes.rates, followers):
        if follows and rate is not None:
            own.override = Override(rate, False, own.multiplier)
        elif factor is not None:
            own.override = Override(factor, True)


def unchanged_rate(optimizer: Optimizer) -> float:
    """What a trainer's one rate starts from: the optimizer's own or, beside a schedule, the factor on that."""
    rates = stepper_of(optimizer).recipes.rates
    factors = {float(rate.overriding(0)) if rate.override and rate.override.scales else 1.0 for rate in rates}
    if callable(optimizer.learning_rate):
        if len(factors) > 1:
            raise UnsupportedError(
                "a scheduler has scaled each group's schedule by its own factor, and this trainer has one for all; "
                "set opt.learning_rate, which drops them"
            )
        return factors.pop()
    return optimizer.learning_rate


def scale_to(rate: Any, scheduled: float, factor: float) -> float:
    """The factor on a schedule that makes its present value, `scheduled`, into `rate`. `factor` is the last one."""
    rate = check_rate_value("the learning rate", rate)
    if rate and not scheduled:
        raise UnsupportedError("a rate that is set by hand scales the schedule, which is 0 at this step")
    return rate / scheduled if scheduled else factor


class Section(NamedTuple):
    """Weights that are in one group of the trainer and in one group of the optimizer."""

    names: Names
    place: int
    """The index of the optimizer's group."""
    options: dict[str, Any]
    """What the trainer sets differently."""


class Link:
    """An optimizer, with a trainer's groups laid over its own. Its settings stay as the user wrote them."""

    has_updated = False
    """A backward pass has made the update that the trainer's next step would."""
    follower: Follower | None = None
    """Set if some weights are schedule-free."""
    sources: Sequence[Any] = ()
    """The models whose `parameters()` were given."""

    def __init__(self, optimizer: Optimizer, backend: Backend) -> None:
        self.optimizer, self.stepper, self.backend = optimizer, stepper_of(optimizer), backend
        self.sections: list[Section] = []
        self._in_force: tuple[Any, ...] = None, None, None
        self._entries: set[Entry] | None = None
        self.models: list[tuple[str, Any]] = []
        """As `Tree.owners`."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the bridge takes the models along only if it needs them."""
        # The state copies its own entries.
        unshared: dict[str, Any] = {"_entries": self._entries and set(), "_in_force": (None,) * 3, "sources": ()}
        return vars(self) | unshared | ({} if self.stepper.recipes.averages == "model" else {"models": []})

    def enrol(self, weights: list[Tensor], names: Sequence[str] | None = None) -> list[Entry]:
        """The entries of these weights. A new one gets its name, or else its position, made unlike the others."""
        if not weights:
            return []
        tree = flat_tree(weights, names or [str(len(self.stepper.state.entries) + p) for p in range(len(weights))])
        if self._entries is None:
            self.optimizer = claim(self.optimizer, tree)
            self.stepper = stepper_of(self.optimizer)
            self._entries = self.stepper.bridged = set()
        state, entries = self.stepper.state, self.stepper.find(tree, follows=False)
        taken = {entry.name for entry in state.entries.values()}
        for entry in dict.fromkeys(entries):
            if id(entry.weight) not in state.entries:
                stem, repeat = entry.name, 1
                while entry.name in taken:
                    repeat += 1
                    entry.name = f"{stem}#{repeat}"
                taken.add(entry.name)
        state.keep(self.backend, entries)
        self._entries.update(entries)
        return entries

    @contextlib.contextmanager
    def enrolling(self) -> Iterator[None]:
        """Weights that are enrolled in a block that fails are forgotten, so a refused bridge claims nothing."""
        state = self.stepper.state
        before = {"entries": {*state.entries.values()}, "backend": state.backend, "waiting": state.waiting}
        stepper, bridged = self.stepper, self.stepper.bridged
        try:
            yield
        except Exception:
            stepper.bridged = bridged
            kept = {key: entry for key, entry in state.entries.items() if entry in before["entries"]}  # type: ignore[operator]
            vars(state).update(before, entries=kept)
            raise

    def learn(self, weights: list[Tensor]) -> None:
        """Note what their models make of these enrolled weights. A generator's model counts only if that leaves no
        weight unexplained, since its last layer might otherwise be taken for the output layer."""

        def tree_of(owners: list[tuple[str, Any]]) -> Tree:
            # A number in a name would mark the model as a block of a larger one.
            named = {prefix.rstrip("/") or "m" * (place + 1): model for place, (prefix, model) in enumerate(owners)}
            return flatten(named)

        if not any(rule.reads_models() for rule in self.stepper.recipes.rules()):
            return
        owners = [*self.models, *(("", model) for model in self.sources)]
        owners = [one for one in owners if (members := self.backend.models.members(one[1])) and members.weights]
        if owners and not set(map(id, weights)) <= set(map(id, tree_of(owners).leaves)):
            owners = [one for one in owners if one in self.models]
        if owners:
            self.stepper.learn(tree_of(owners))

    def known_models(self) -> list[Any]:
        return [*(model for _, model in self.models), *self.sources]

    def entry(self, weight: Tensor) -> Entry | None:
        return self.stepper.state.entries.get(id(weight))

    def tree(self, weights: list[Tensor]) -> Tree:
        tree = flat_tree(weights, [entry.name for entry in self.enrol(weights)])
        tree.owners = self.models
        return tree

    # Groups

    def name(self, entry: Entry) -> str:
        """The name that patterns see."""
        return self.stepper.recipes.known_as(entry.name)

    def place(self, entry: Entry) -> int:
        return first_match(self.optimizer.groups, self.name(entry))

    def own_rate(self, place: int) -> Rate:
        """The rate that the optimizer's settings give one of its groups."""
        return self.stepper.recipes.rates[place - len(self.optimizer.groups) - 1]

    def rate_now(self, place: int, name: str, ahead: int = 0) -> float:
        """`own_rate` at the next update. A function may end with the run, so it is read at the last one."""
        rate, step = self.own_rate(place), self.optimizer.step_count + ahead
        return float(rate.at(HOST, step if isinstance(rate.source, Schedule) else max(step - 1, ahead), name))

    def group(self, place: int) -> Group:
        """One of the optimizer's groups or, past the last, the group of all other weights."""
        groups = self.optimizer.groups
        return groups[place] if place < len(groups) else Group("")

    @property
    def is_current(self) -> bool:
        """False after a change of the optimizer's settings, a load, or if another bridge has used it since."""
        settings, overlay, entries = self._in_force
        stepper = self.stepper
        return (
            self.optimizer._values is settings
            and stepper.recipes.overlay is overlay
            and stepper.state.entries is entries
        )

    def lay_over(self, sections: list[Section], trainer: Trainer) -> None:
        """Put these groups in force. If one is refused, nothing changes."""
        if self._entries and self.stepper.bridged not in (None, self._entries):
            raise UnsupportedError(
                "a later bridge over other weights has taken over this optimizer, and the two would share one step "
                "count and schedule; give each model an optimizer of its own"
            )
        groups = [(self.group(section.place), section) for section in sections]
        overlay = [own.replace(match=names, **({} if own.frozen else options)) for own, (names, _, options) in groups]
        self.stepper.lay_over(overlay)
        recipes = self.stepper.recipes
        recipes.trainer, recipes.was_loaded_from_trainer = weakref.ref(trainer), False
        if not self.follower and any(rule.evaluation for rule in recipes.rules()):
            self.follower = Follower(self.stepper)
        self.sections, self._in_force = sections, (self.optimizer._values, overlay, self.stepper.state.entries)

    # State

    def counters(self) -> tuple[int, ...]:
        return self.stepper.state.host_progress()[:3]

    @staticmethod
    def progress(counters: Sequence[Any]) -> Progress:
        if len(counters) != len(COUNTERS):
            raise InvalidValueError(f"the saved counters must be {', '.join(COUNTERS)}; got {counters!r}")
        return Progress(*(int(COUNT(f"the saved counter {name!r}", value)) for name, value in zip(COUNTERS, counters)))

    def as_dict(self, entry: Entry) -> dict[str, Any]:
        """A weight's state as trainers hold it, with its count as "step". Empty before its first gradient."""
        if entry.spec is None:
            return {}
        saved, known = self.stepper.state.saved(entry), self.keys(entry)
        recipe = self.stepper.recipes.of(entry.name)
        running, t = saved.running, saved.count + 1.0
        if recipe:  # a number that must be kept is there from the start
            running = recipe.departures(recipe.assumed_running(HOST, t) | running, t)
        state = {"step": saved.count, **running, **saved.slots}
        state = {name: value for name, value in state.items() if known is None or name in known}
        return state | ({"accumulated_kind": saved.accumulated_kind} if saved.accumulated_kind else {})

    def statistics(self, tree: Tree) -> dict[str, Tensor]:
        """The moving averages of the models' running statistics, by name."""
        return {name: e.slots[AVERAGE] for name, e in self._statistics(tree).items() if AVERAGE in e.slots}

    def statistics_states(self, tree: Tree, averages: Mapping[str, Tensor]) -> dict[Entry, dict[str, Any]]:
        """The inverse of `statistics`, for `restore`."""
        entries = self._statistics(tree)
        if lost := sorted(averages.keys() - entries.keys()):
            raise InvalidValueError(
                f"the state has moving averages of {listed(lost)}; "
                "make the bridge from the model, with the same ema_* options"
            )
        return {entry: {AVERAGE: averages[name]} if name in averages else {} for name, entry in entries.items()}

    def _statistics(self, tree: Tree) -> dict[str, Entry]:
        longer = with_statistics(self.stepper.recipes, tree)
        return {} if longer is tree else dict(list(zip(longer.names, self.stepper.find(longer)))[longer.weight_count :])

    def restore(self, states: Mapping[Entry, Mapping[str, Any]], progress: Progress | None = None) -> None:
        """The inverse of `as_dict`, for several weights at once."""
        saved = {entry: self._saved(entry, state) if state else None for entry, state in states.items()}
        with self.in_any_mode():
            editing.replace(self.stepper, self.backend, saved, progress)

    @contextlib.contextmanager
    def in_any_mode(self) -> Iterator[None]:
        """Trainers make, load and move state while a schedule-free optimizer is in eval mode too."""
        modes, self.stepper.modes = self.stepper.modes, None
        try:
            yield
        finally:
            self.stepper.modes = modes

    def routes(self, entries: Sequence[Entry]) -> list[tuple[Any, Any]]:
        """For each weight, what its model made of it and how a checkpoint has turned it, as plain data."""
        origins = (self.stepper.recipes.origins.get(entry.name, NO_ORIGIN) for entry in entries)
        return [(origin.matrix and tuple(origin.matrix), origin.axis_order) for origin in origins]

    @contextlib.contextmanager
    def loading(self, routes: Mapping[Entry, Any], mode: str, values: Mapping[Entry, Tensor]) -> Iterator[None]:
        """A block that restores a state dict, whose weights go on as they were routed there: without a route, by
        their rank. `mode` and `values` are those of `Modes.saved`."""
        recipes = self.stepper.recipes
        before, origins = recipes.origins, dict(recipes.origins)
        for entry, route in routes.items():
            origin = origins.pop(entry.name, NO_ORIGIN)
            matrix, order = route or (None, origin.axis_order)
            origin = origin._replace(matrix=matrix and Matrix(*matrix), axis_order=order and tuple(order))
            origins |= {} if origin == NO_ORIGIN else {entry.name: origin}
            if (value := values.get(entry)) is not None and tuple(value.shape) != tuple(entry.weight.shape):
                raise InvalidValueError(
                    f"weight {entry.name!r} has shape {tuple(entry.weight.shape)}, but the loaded state has "
                    f"{tuple(value.shape)}"
                )
        recipes.origins = before if origins == before else origins
        try:
            yield
        except Exception:
            recipes.origins = before
            raise
        if self.follower:
            self.follower.load(mode, values)

    def _saved(self, entry: Entry, state: Mapping[str, Any]) -> Saved:
        saved, known = (
            Saved(tuple(entry.weight.shape), accumulated_kind=state.get("accumulated_kind")),
            self.keys(entry),
        )
        for name, value in state.items():
            what = f"{name!r} of weight {entry.name!r}"
            if known is not None and name not in known:
                raise InvalidValueError(
                    f"{type(self.optimizer).__name__} with these options keeps no {what}; "
                    "make the optimizer as it was when the state was saved"
                )
            if name == "step":
                saved.count = int(COUNT(what, int(value) if float(value).is_integer() else float(value)))
            elif known and known[name] is float:
                saved.running[name] = check_running(what, float(value))
            elif isinstance(value, self.backend.tensor_types):
                saved.slots[name] = value
            elif name != "accumulated_kind":
                raise InvalidValueError(f"{what} must be a tensor, got {type(value).__name__}")
        return saved

    def keys(self, entry: Entry) -> dict[str, Any] | None:
        """What a weight's dict can hold, with `float` for each product. None for a frozen one, which keeps all."""
        if recipe := self.stepper.recipes.of(entry.name):
            slots = recipe.slots(*self.backend.describe(entry.weight)[:2])
            resting = ["b"] * (recipe.values.get("momentum") == 0)
            scales = map(scale_of, [*slots, *resting])  # the state may be from another `state_bits`
            arrays = dict.fromkeys(("step", "accumulated_kind", MASTER, *slots, *resting, *scales))
            return arrays | dict.fromkeys(recipe.running, float)
        return None
