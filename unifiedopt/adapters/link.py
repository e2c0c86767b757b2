"""What the bridges to the frameworks' trainers share: whose state they use, their groups, and saving by weight."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.errors import InvalidValueError, UnsupportedError, warn
from unifiedopt.groups import Group, first_match
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import COUNT
from unifiedopt.rates import check_rate_value
from unifiedopt.schedules import Schedule
from unifiedopt.step.clock import COUNTERS
from unifiedopt.step.recipes import Rate, Recipes
from unifiedopt.step.state import Entry
from unifiedopt.weights.checks import WORKING_DTYPES, check_weight
from unifiedopt.weights.tree import Tree, flat_tree


class Trainer(Protocol):
    """The part of a bridge that a framework's schedulers and callbacks write to."""

    def departs(self) -> bool:
        """Whether it holds a setting that is not the optimizer's and not yet, or never, among the laid-over groups."""


_trainers: weakref.WeakValueDictionary[int, Trainer] = weakref.WeakValueDictionary()
"""By the id of its optimizer, the trainer that last laid its groups over it."""


def claim(optimizer: Optimizer, weights: Sequence[Tensor]) -> Optimizer:
    """The optimizer behind a new bridge: this one or, if it is busy with other weights, a fresh copy.

    Two models must not share a step count, or each would run through the schedule twice as fast.
    """
    entries = optimizer._stepper.state.entries
    if not entries or any(id(weight) in entries for weight in weights):
        return optimizer
    if optimizer.step_count:
        warn("this optimizer has trained other weights, so the bridge starts afresh with its settings")
    return type(optimizer)(**optimizer.given)


def warn_of_trainer_settings(optimizer: Optimizer) -> None:
    """A checkpoint holds the optimizer's own settings, and not what a trainer has laid over them."""
    recipes, plain = optimizer._stepper.recipes, Recipes(optimizer)
    plain.origins = recipes.origins

    def settings(source: Recipes, name: str) -> Any:
        recipe = source.of(name)
        if recipe is None:
            return None
        rate = recipe.rate
        return recipe.values, (rate.source, rate.multiplier) if callable(rate.source) else rate.at(HOST, 0)

    names = [entry.name for entry in optimizer._stepper.state.entries.values()] if recipes.overlay else []
    trainer = _trainers.get(id(optimizer))
    departs = optimizer._stepper.clock.overrides_rates or (trainer is not None and trainer.departs())
    if departs or any(settings(recipes, name) != settings(plain, name) for name in names):
        warn(
            "a scheduler, callback or param group has changed settings, and this checkpoint does not hold those "
            "changes; save the trainer's checkpoint too, or use uo.schedules and uo.Group"
        )


def follows_rate(group: Group, optimizer: Optimizer) -> bool:
    """Whether the group takes its rate from the optimizer."""
    own = group.optimizer or "learning_rate" in group.options
    return not own and group.resolve(optimizer)[1]["learning_rate"] == optimizer.learning_rate


def scale_to(rate: Any, scheduled: float, factor: float) -> float:
    """The factor on a schedule that makes its present value, `scheduled`, into `rate`. `factor` is the last one."""
    rate = check_rate_value("the learning rate", rate)
    if rate and not scheduled:
        raise UnsupportedError("a rate that is set by hand scales the schedule, which is 0 at this step")
    return rate / scheduled if scheduled else factor


class Section(NamedTuple):
    """Weights that are in one group of the trainer and in one group of the optimizer."""

    names: frozenset[str]
    place: int
    """The index of the optimizer's group."""
    options: dict[str, Any]
    """What the trainer sets differently."""


class Link:
    """An optimizer, with a trainer's groups laid over its own. Its settings stay as the user wrote them."""

    def __init__(self, optimizer: Optimizer, backend: Backend) -> None:
        self.optimizer, self.backend = optimizer, backend
        self.sections: list[Section] = []
        self._overlay: list[Group] = []
        self._settings: Any = None
        self._entries: Any = None
        self._claimed = False

    def enrol(self, weights: list[Tensor], names: Sequence[str] | None = None) -> list[Entry]:
        """The entries of these weights. A new one gets its name, or else its position, made unlike the others."""
        if not weights:
            return []
        if not self._claimed:
            self.optimizer, self._claimed = claim(self.optimizer, weights), True
        state = self.optimizer._stepper.state
        names = names or [str(len(state.entries) + position) for position in range(len(weights))]
        entries = state.find(flat_tree(weights, names))
        taken = {entry.name for entry in state.entries.values()}
        for entry in dict.fromkeys(entries):
            if id(entry.weight) not in state.entries:
                stem, repeat = entry.name, 1
                while entry.name in taken:
                    repeat += 1
                    entry.name = f"{stem}#{repeat}"
                taken.add(entry.name)
        state.keep(self.backend, entries)
        return entries

    @contextlib.contextmanager
    def enrolling(self) -> Iterator[None]:
        """Weights that are enrolled in a block that fails are forgotten, so a refused bridge claims nothing."""
        state = self.optimizer._stepper.state
        before = {"entries": dict(state.entries), "backend": state.backend, "waiting": state.waiting}
        try:
            yield
        except Exception:
            vars(state).update(before)
            raise

    def entry(self, weight: Tensor) -> Entry | None:
        return self.optimizer._stepper.state.entries.get(id(weight))

    def tree(self, weights: list[Tensor]) -> Tree:
        return flat_tree(weights, [entry.name for entry in self.enrol(weights)])

    # Groups

    def name(self, entry: Entry) -> str:
        """The name that patterns see."""
        return self.optimizer._stepper.recipes.known_as(entry.name)

    def place(self, entry: Entry) -> int:
        return first_match(self.optimizer.groups, self.name(entry))

    def own_rate(self, place: int) -> Rate:
        """The rate that the optimizer's settings give one of its groups."""
        return self.optimizer._stepper.recipes.rates[place - len(self.optimizer.groups) - 1]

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
        stepper = self.optimizer._stepper
        return (
            self.optimizer._values is self._settings
            and stepper.recipes.overlay is self._overlay
            and stepper.state.entries is self._entries
        )

    def lay_over(self, sections: list[Section], trainer: Trainer) -> None:
        """Put these groups in force. If one is refused, nothing changes."""
        # A predicate that stays the same object keeps the plans valid.
        matches = {section.names: group.match for section, group in zip(self.sections, self._overlay)}
        overlay = []
        for names, place, options in sections:
            group = self.group(place)
            match = matches.get(names, names.__contains__)
            overlay.append(group.replace(match=match, **({} if group.frozen else options)))
        stepper = self.optimizer._stepper
        previous, stepper.recipes.overlay = stepper.recipes.overlay, overlay
        try:
            stepper.settings_changed("groups")
        except Exception:
            stepper.recipes.overlay = previous
            stepper.settings_changed("groups")
            raise
        self.sections, self._overlay, self._settings = sections, overlay, self.optimizer._values
        self._entries, _trainers[id(self.optimizer)] = stepper.state.entries, trainer

    def set_rate(self, index: int, rate: float | None, multiplier: float) -> None:
        """The fast way to give a section a constant rate, or (None) another multiplier on the rate that it has."""
        group, live = self._overlay[index], self.optimizer._stepper.recipes.rates[index]
        if group.frozen:
            return
        vars(group)["learning_rate_multiplier"] = live.multiplier = multiplier
        if rate is not None:
            group._options["learning_rate"] = live.source = rate
            if live.by_name:
                self.optimizer._stepper.settings_changed("groups")

    def set_numbers(self, index: int, options: Mapping[str, Any]) -> bool:
        """The fast way to give a section other values of some options. False if they need `lay_over`."""
        return self._overlay[index].frozen or self.optimizer._stepper.recipes.follow_numbers(index, options)

    # State

    def counters(self) -> tuple[int, ...]:
        return tuple(int(getattr(self.optimizer._stepper.clock, name)) for name in COUNTERS)

    def set_counters(self, counters: Sequence[int]) -> None:
        for name, value in zip(COUNTERS, counters):
            setattr(self.optimizer._stepper.clock, name, value)

    @staticmethod
    def checked_counters(counters: Sequence[Any]) -> list[int]:
        if len(counters) != len(COUNTERS):
            raise InvalidValueError(f"the saved counters must be {', '.join(COUNTERS)}; got {counters!r}")
        return [int(COUNT(f"the saved counter {name!r}", value)) for name, value in zip(COUNTERS, counters)]

    def state_of(self, entry: Entry) -> dict[str, Any]:
        """A weight's count as "step", and its slots, which are not copied. Empty before its first gradient."""
        if entry.spec is None:
            return {}
        shapes = self._slot_shapes(entry)
        state = {"step": entry.count} | {n: cell for n, cell in entry.slots.items() if shapes is None or n in shapes}
        return state | ({"accumulated_kind": entry.accumulated_kind} if entry.accumulated_kind else {})

    def staged(self, entry: Entry, state: Mapping[str, Any]) -> Entry:
        """What `state_of` gave, checked and copied into a new entry for `restore`."""
        if not state:
            return Entry(entry.name, entry.weight)
        backend, shapes = self.backend, self._slot_shapes(entry)
        spec = check_weight(backend, entry.name, entry.weight)
        count, dtype = float(state.get("step", 0)), WORKING_DTYPES[spec.dtype]
        if not (count >= 0 and count.is_integer()):
            raise InvalidValueError(f"the step of weight {entry.name!r} must be an integer >= 0, got {count}")
        staged = Entry(entry.name, entry.weight, spec, int(count), {}, state.get("accumulated_kind"))
        for name, value in _slots(state):
            if name == "master" and dtype == spec.dtype:
                continue
            if shapes is not None and name not in shapes:
                raise InvalidValueError(
                    f"{type(self.optimizer).__name__} with these options keeps no {name!r} for weight "
                    f"{entry.name!r}; to go on from a framework's own optimizer, use uo.from_native"
                )
            shape = backend.describe(value).shape if isinstance(value, backend.tensor_types) else None
            wanted = shape if shapes is None else shapes[name]
            if shape is None or shape != wanted:
                raise InvalidValueError(
                    f"{name!r} of weight {entry.name!r} must be a tensor of shape {wanted}, "
                    f"got {type(value).__name__ if shape is None else shape}"
                )
            cell = backend.new_slot(entry.weight, 0.0, dtype, shape)
            staged.slots[name] = backend.write(cell, backend.math.cast(backend.read(value), dtype))
        if staged.accumulated_kind and "accumulated" not in staged.slots:
            raise InvalidValueError(f"the state of weight {entry.name!r} lacks its accumulated gradients")
        return staged

    def restore(self, staged: Sequence[Entry]) -> None:
        stepper = self.optimizer._stepper
        stepper.state.keep(self.backend, staged)
        stepper.forget_plans()

    def _slot_shapes(self, entry: Entry) -> dict[str, tuple[int, ...]] | None:
        """None for a frozen weight, which keeps what it has."""
        recipe = self.optimizer._stepper.recipes.of(entry.name)
        if recipe is None:
            return None
        shape, dtype, _ = self.backend.describe(entry.weight)
        return {name: own or shape for name, (_, own) in recipe.slots(shape, dtype).items()}


def _slots(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in state.items() if name not in ("step", "accumulated_kind"))
