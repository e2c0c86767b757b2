"""`as_optax`: the ordinary step, traced with its state taken from and put back into a pytree."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import Mixed, Tensor
from unifiedopt.engines import choose
from unifiedopt.engines.program import trace
from unifiedopt.errors import InvalidTypeError, InvalidValueError, warn
from unifiedopt.optimizer import Optimizer
from unifiedopt.rates import check_rate_value
from unifiedopt.schedules import Schedule
from unifiedopt.step.clock import TracedClock
from unifiedopt.step.displacement import displacement
from unifiedopt.step.plan import Plan
from unifiedopt.step.recipes import Recipe, Recipes
from unifiedopt.step.state import Entry
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.checks import WORKING_DTYPES, check_weight
from unifiedopt.weights.tree import Tree, distinct, flat_tree

BACKEND = registry.load("jax")
XP = Mixed(BACKEND.math, jnp.asarray)
ABSENT = optax.MaskedNode()


class UnifiedState(NamedTuple):
    """What an option does not need is None, which costs a jitted step nothing."""

    count: Tensor
    """Updates applied."""
    slots: dict[str, Any]
    """By slot name, a tree like the parameters, with `optax.MaskedNode()` where a weight has no such slot."""
    masters: dict[str, Tensor] | Tensor
    """By weight name, the float32 values of half-precision weights."""
    lazy_counts: dict[str, Tensor] | Tensor
    """By weight name, the updates that lazy weights have had."""
    pending: Tensor
    skipped: Tensor
    global_norm: Tensor


class _Supplied(Schedule):
    """The rate that was passed to `as_optax`. As an optimizer's option, it marks where that rate applies."""

    def __init__(self, function: Callable[[Tensor], Tensor] | None = None) -> None:
        self.function: Any = function

    def rate(self, xp: Any, step: Tensor) -> Tensor:
        return jnp.asarray(self.function(step), jnp.result_type(float))  # float32 would narrow all that it meets


class _Clock(TracedClock):
    def __init__(self, state: UnifiedState, supplied: Callable[[Tensor], Tensor]) -> None:
        super().__init__(BACKEND, XP)
        self.step, self.pending, self.skipped = state.count, state.pending, state.skipped
        self.global_norm, self._supplied = state.global_norm, _Supplied(supplied)

    def rate(self, recipe: Recipe) -> Tensor:
        if isinstance(recipe.rate.source, _Supplied):
            return dataclasses.replace(recipe.rate, source=self._supplied).at(XP, self.step)
        return super().rate(recipe)

    def count(self, entries: Sequence[Entry]) -> Tensor:
        return entries[0].count  # a lazy weight has a count and a batch of its own, and all others share one

    def advance(self, entries: Sequence[Entry], gate: Tensor) -> None:
        count = XP.where(gate, entries[0].count + 1, entries[0].count)
        for entry in entries:
            entry.count = count


class _Displacer(Stepper):
    """Returns each weight's change where a stepper returns its new value."""

    has_weights = True

    def _plan_for(self, tree: Tree, gradients: list[Any]) -> Plan:
        plan = super()._plan_for(tree, gradients)
        for batch in plan.batches:
            if batch.task.stored_dtype == batch.task.dtype:
                batch.task = batch.task._replace(stage=displacement)
            if not self.has_weights and "weight" in trace(batch.task).inputs:
                raise InvalidValueError(
                    f"with these options {batch.task.rule.__name__} reads the weights; "
                    "call update(gradients, state, params)"
                )
        return plan


class _Pure:
    """`init` and `update` for the settings that an optimizer has now. Equal ones share their compilations."""

    def __init__(self, optimizer: Optimizer, schedule: Callable[[Tensor], Tensor] | None, supplied: bool) -> None:
        self._settings = optimizer._values  # replaced, never changed, when an option is set
        self._schedule, self._key = schedule, (id(self._settings), id(schedule), supplied)
        self._rule, self._given = type(optimizer), optimizer.given
        if supplied:
            self._given["learning_rate"] = _Supplied()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pure) and self._key == other._key

    @functools.cached_property
    def _recipes(self) -> Recipes:
        return self._rule(**self._given)._stepper.recipes

    def init(self, params: Any) -> UnifiedState:
        recipes, stepper = self._recipes, Stepper(self._recipes)
        settings = recipes.optimizer
        choose.check_engine(settings.engine, traced=True)
        names, weights, layout = _flatten(params)
        columns: dict[str, list[Any]] = {slot: [ABSENT] * len(weights) for slot in recipes.slot_names()}
        masters, lazy_counts = {}, {}
        for position, (name, weight) in enumerate(zip(names, weights)):
            if (recipe := recipes.of(name)) is None:
                continue
            weight = jnp.zeros_like(weight) if isinstance(weight, jax.ShapeDtypeStruct) else jnp.asarray(weight)
            shape, stored_dtype, _ = check_weight(BACKEND, name, weight)
            for slot, (initial, own_shape) in recipe.slots(shape, stored_dtype).items():
                cell = _filled(weight, initial, WORKING_DTYPES[stored_dtype], own_shape)
                if slot == "master":
                    masters[name] = cell
                else:
                    columns.setdefault(slot, [ABSENT] * len(weights))[position] = cell
            if recipe.choice.lazy:
                lazy_counts[name] = _counter()
        if weights:
            recipes.warn_of_unused_patterns(names)
        return UnifiedState(
            count=_counter(),
            slots={slot: layout.unflatten(cells) for slot, cells in columns.items()},
            # optax finds out which parts mirror the parameters from an `init` without any. A leaf says: not these.
            masters=masters if weights else _counter(),
            lazy_counts=lazy_counts if weights else _counter(),
            pending=_counter() if settings.accumulate_steps > 1 else None,
            skipped=_counter() if settings.skip_nonfinite else None,
            global_norm=jnp.full((), math.nan, jnp.result_type(float)) if stepper.measures else None,
        )

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def update(self, gradients: Any, state: UnifiedState, params: Any, rate: Tensor) -> tuple[Any, UnifiedState]:
        names, weights, layout = _flatten(gradients if params is None else params)
        if not weights:
            return gradients, state
        if not isinstance(state, UnifiedState):
            raise InvalidTypeError(f"state must be what init or update returned, got {type(state).__name__}")
        given = _like(layout, "the gradients", gradients)
        columns = {slot: _like(layout, "the state", cells) for slot, cells in state.slots.items()}
        if params is None:
            weights = [jnp.zeros_like(g, WORKING_DTYPES.get(g.dtype.name, g.dtype)) for g in given]

        stepper = _Displacer(self._recipes)
        stepper.has_weights = params is not None
        schedule = self._schedule
        stepper.clock = clock = _Clock(state, lambda step: schedule(step.astype(jnp.int32)) if schedule else rate)
        entries = [Entry(name, count=state.lazy_counts.get(name, state.count)) for name in names]
        for position, (entry, weight) in enumerate(zip(entries, weights)):
            entry.slots = {slot: cells[position] for slot, cells in columns.items() if _is_array(cells[position])}
            if entry.name in state.masters:
                entry.slots["master"] = state.masters[entry.name]
            self._check_fits(entry, weight)
        stepper.state.keep(BACKEND, entries)
        results = stepper.apply(flat_tree(weights, names), list(map(_accepted, given, weights))) or weights

        updates = list(map(_as_update, results, weights, given, [params is not None] * len(weights)))
        by_name = dict(zip(names, entries))
        return layout.unflatten(updates), UnifiedState(
            count=clock.step,
            slots={slot: layout.unflatten([e.slots.get(slot, ABSENT) for e in entries]) for slot in columns},
            masters={name: by_name[name].slots.get("master", old) for name, old in state.masters.items()},
            lazy_counts={name: by_name[name].count for name in state.lazy_counts},
            pending=clock.pending,
            skipped=clock.skipped,
            global_norm=clock.global_norm,
        )

    def _check_fits(self, entry: Entry, weight: Tensor) -> None:
        """The step would make a missing slot anew in every call, and broadcast one of another shape."""
        if recipe := self._recipes.of(entry.name):
            shape, dtype, _ = check_weight(BACKEND, entry.name, weight)
            for slot, (_, own_shape) in recipe.slots(shape, dtype).items():
                if slot not in entry.slots or entry.slots[slot].shape != (own_shape or shape):
                    raise InvalidValueError(
                        f"the state has no {slot!r} that fits weight {entry.name!r} ({dtype}, shape {shape}); "
                        "make it with this transformation's init, from these parameters"
                    )


def bridge(optimizer: Optimizer, learning_rate: Any = None) -> Any:
    if optimizer.step_count:
        warn(f"the pure form starts afresh: it does not take over this optimizer's {optimizer.step_count} updates")
    schedule = rate = None
    if isinstance(learning_rate, Schedule):
        optimizer, learning_rate = type(optimizer)(**optimizer.given | {"learning_rate": learning_rate}), None
    elif callable(learning_rate):
        schedule = learning_rate
    elif isinstance(learning_rate, jax.Array) and learning_rate.shape == ():
        rate = learning_rate
    elif learning_rate is not None:
        rate = check_rate_value("learning_rate", learning_rate)
    pure = _Pure(optimizer, schedule, supplied=learning_rate is not None)

    def update(updates: Any, state: UnifiedState, params: Any = None, **extra_args: Any) -> Any:
        # A chain hands every member the extra arguments of all members.
        return pure.update(updates, state, params, rate)

    return optax.GradientTransformationExtraArgs(pure.init, update)


def _flatten(tree: Any) -> tuple[list[str], list[Tensor], Any]:
    pairs, layout = jax.tree_util.tree_flatten_with_path(tree)
    names = distinct(jax.tree_util.keystr(path, simple=True, separator="/") or "weight" for path, _ in pairs)
    return names, [leaf for _, leaf in pairs], layout


def _like(layout: Any, what: str, tree: Any) -> list[Any]:
    try:
        return layout.flatten_up_to(tree)  # type: ignore[no-any-return]
    except ValueError as error:
        raise InvalidValueError(f"{what} must match the parameters: {error}") from None


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.dtype != jax.dtypes.float0


def _counter() -> Tensor:
    return jnp.zeros((), jnp.int32)


def _filled(weight: Tensor, initial: float | None, dtype: str, shape: tuple[int, ...] | None) -> Tensor:
    """A new buffer, so that it can be donated, and sharded as the weight is."""
    if initial is None:
        return jnp.array(weight, dtype)
    if shape is None or not weight.shape:
        return jnp.full_like(weight, initial, dtype, shape)
    reduced = [axis for axis, length in enumerate(shape) if length != weight.shape[axis]]
    return jnp.full_like(jnp.sum(weight, reduced, keepdims=True), initial, dtype)


def _accepted(gradient: Any, weight: Tensor) -> Any:
    """Mixed-precision training, and other members of a chain, hand over gradients of any floating dtype."""
    if not _is_array(gradient):
        return None if isinstance(gradient, jax.Array) else gradient
    converts = gradient.dtype != weight.dtype and {gradient.dtype.name, weight.dtype.name} <= WORKING_DTYPES.keys()
    return gradient.astype(WORKING_DTYPES[weight.dtype.name]) if converts else gradient


def _as_update(result: Tensor, weight: Tensor, gradient: Tensor, knows_dtype: bool) -> Tensor:
    if result is weight:
        return jnp.zeros_like(weight if knows_dtype else gradient)
    if weight.dtype.name == WORKING_DTYPES[weight.dtype.name]:
        return result if knows_dtype else result.astype(gradient.dtype)
    # `result` is a new half-precision weight. The master copy holds only while `weight + update` lands on it
    # exactly, so XLA must not skip its rounding, as it may between two conversions.
    kind = jnp.finfo(weight.dtype)
    rounded = jax.lax.reduce_precision(result.astype(jnp.float32), 8, kind.nmant)
    change = rounded - weight.astype(jnp.float32)
    return change.astype(weight.dtype) if gradient.dtype == weight.dtype else change
