"""`as_optax`: the ordinary step, with its state in the form of an optax state."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.interop.link import override_all
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.program.slots import MASTER
from unifiedopt.program.stages import weight_change
from unifiedopt.program.tracing import trace
from unifiedopt.rates import check_rate_value
from unifiedopt.schedules import Schedule
from unifiedopt.step import interrupts
from unifiedopt.step.recipes import Recipes, check_engine
from unifiedopt.step.recoding import recoded, stored_as
from unifiedopt.step.restore import check_saved, check_traceable
from unifiedopt.step.state import COUNT, Entry, Progress, Row, State
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.checks import WORKING_DTYPES, check_weight
from unifiedopt.weights.tree import distinct, flat_tree, listed

BACKEND = registry.load("jax")
ABSENT = optax.MaskedNode()

_supplied: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
"""The `learning_rate` with which each optimizer's pure form last made an update, for `uo.save`."""


class UnifiedState(NamedTuple):
    """What an option does not need is None, which costs a jitted step nothing."""

    count: Tensor
    """Updates applied."""
    slots: dict[str, Any]
    """By slot name, a tree like the parameters, with `optax.MaskedNode()` where a weight has no such slot."""
    masters: dict[str, Tensor] | Tensor
    """By weight name, the float32 values of half-precision weights."""
    lazy_counts: dict[str, Tensor] | Tensor
    """By weight name, the updates of the weights that do not go by `count`."""
    pending: Tensor
    skipped: Tensor
    global_norm: Tensor


class _Pure:
    """`init` and `update` for the settings that an optimizer has now. Equal ones share their compilations."""

    def __init__(self, optimizer: Optimizer, schedule: Callable[[Tensor], Tensor] | None) -> None:
        self._settings = optimizer._values  # replaced, never changed, when an option is set
        self._schedule, self._key = schedule, (id(self._settings), id(schedule))
        self._rule, self._given, own = type(optimizer), optimizer.given, stepper_of(optimizer).recipes
        self._loaded = own.origins, [rate.override for rate in own.rates]
        if isinstance(schedule, Schedule):
            self._schedule, self._given["learning_rate"] = None, schedule

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pure) and (self._key, self._loaded) == (other._key, other._loaded)

    @functools.cached_property
    def _recipes(self) -> Recipes:
        recipes = stepper_of(self._rule(**self._given)).recipes
        recipes.origins = self._loaded[0]
        return recipes

    def init(self, source: Stepper, params: Any) -> UnifiedState:
        """The state that `source` has, and first values for the rest."""
        recipes, (names, weights, layout) = self._recipes, _flatten(params)
        check_engine(recipes)
        known, progress = dict(source.state.waiting), Progress()
        if weights:  # optax calls `init` without any to learn which parts of the state mirror the parameters
            source.check_backend(BACKEND)
            recipes.check_patterns(names)
            known |= {name: source.state.saved(e) for name, e in source.state.by_name().items() if e.spec}
            progress = source.state.host_progress()
            if lost := sorted(known.keys() - set(names)):
                raise InvalidValueError(
                    f"this optimizer has state for {listed(lost)}, but the parameters are {listed(names)}; nest them "
                    "as they were, or start afresh with type(opt)(**opt.given).as_optax()"
                )
        columns: dict[str, list[Any]] = {slot: [ABSENT] * len(weights) for slot in recipes.slot_names()}
        masters, counts = {}, {}
        for position, (name, weight) in enumerate(zip(names, weights)):
            if (recipe := recipes.of(name)) is None:
                continue
            weight = jnp.zeros_like(weight) if isinstance(weight, jax.ShapeDtypeStruct) else jnp.asarray(weight)
            shape, stored_dtype, _ = check_weight(BACKEND, name, weight)
            if saved := known.get(name):
                saved.shape = shape
                check_saved(BACKEND, name, saved, recipe)
                check_traceable(name, saved.count, saved.running, recipe)
            wanted, given = recipe.slots(shape, stored_dtype), saved.slots if saved else {}
            given = recoded(BACKEND, weight, Spec(shape, stored_dtype, None), given, wanted) or given
            for slot, declared in wanted.items():
                initial = given.get(slot, declared.start())
                own = declared.shape_beside(shape) if declared.per_block else declared.shape
                cell = _filled(weight, initial, declared.dtype or WORKING_DTYPES[stored_dtype], own)
                if slot == MASTER:
                    masters[name] = cell
                else:
                    columns.setdefault(slot, [ABSENT] * len(weights))[position] = cell
            if (count := saved.count if saved else 0) != progress.step or recipe.choice.lazy:
                counts[name] = _counter(count)
        return UnifiedState(
            count=_counter(progress.step),
            slots={slot: layout.unflatten(cells) for slot, cells in columns.items()},
            # Without parameters, empty dicts would look to optax like parts that mirror them. An array does not.
            masters=masters if weights else _counter(0),
            lazy_counts=counts if weights else _counter(0),
            pending=_counter(progress.pending) if recipes.window > 1 else None,
            skipped=_counter(progress.skipped) if recipes.skips else None,
            global_norm=_counter(math.nan if progress[3] is None else progress[3]) if recipes.measures else None,
        )

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def update(self, gradients: Any, state: UnifiedState, params: Any, rate: Tensor) -> tuple[Any, UnifiedState]:
        names, weights, layout = _flatten(gradients if params is None else params)
        if not weights:
            return gradients, state
        given, recipes, schedule = _like(layout, "the gradients", gradients), self._recipes, self._schedule
        if params is None:
            weights = [jnp.zeros_like(g, WORKING_DTYPES.get(g.dtype.name, g.dtype)) for g in given]
        stepper = Stepper(recipes)
        stepper.state, stepper.stage = _as_state(recipes, state, names, weights, layout), weight_change
        for own, override in zip(recipes.rates, self._loaded[1]):
            own.override = override
        if schedule or rate is not None:  # in the default float, since float32 would narrow all that it meets
            override_all(recipes, lambda step: jnp.asarray(schedule(step) if schedule else rate, float), None)
        with interrupts.held():
            results = stepper.step(flat_tree(weights, names), list(map(_accepted, given, weights))) or weights
        for own in recipes.rates:
            own.override = None
        for batch in stepper.plan.batches if params is None and stepper.plan else ():
            if "weight" in trace(batch.task).inputs:
                raise InvalidValueError(
                    f"with these options {batch.task.rule.__name__} reads the weights; "
                    "call update(gradients, state, params)"
                )

        updates = list(map(_as_update, results, weights, given, [params is not None] * len(weights)))
        entries, (count, *others) = stepper.state.by_name(), stepper.state.counters
        return layout.unflatten(updates), UnifiedState(
            count,
            {slot: layout.unflatten([entries[n].slots.get(slot, ABSENT) for n in names]) for slot in state.slots},
            {name: entries[name].slots.get(MASTER, old) for name, old in state.masters.items()},
            {name: entries[name].row.vectors[COUNT][0] for name in state.lazy_counts},  # type: ignore[union-attr]
            *others,
        )


def _as_state(recipes: Recipes, pure: UnifiedState, names: list[str], weights: list[Tensor], layout: Any) -> State:
    if not isinstance(pure, UnifiedState):
        raise InvalidTypeError(f"state must be what init or update returned, got {type(pure).__name__}")
    columns = {slot: _like(layout, "the state", cells) for slot, cells in pure.slots.items()}
    state, shared = State(), {COUNT: pure.count.reshape(1)}
    state.backend, state.traced, state.xp = BACKEND, True, BACKEND.execution.xp
    state.counters = Progress(pure.count, pure.pending, pure.skipped, pure.global_norm)
    for position, (name, weight) in enumerate(zip(names, weights)):
        entry = state.entries[name] = Entry(name)
        entry.slots = {slot: cells[position] for slot, cells in columns.items() if _is_array(cells[position])}
        entry.slots |= {MASTER: pure.masters[name]} if name in pure.masters else {}
        entry.row = Row({COUNT: pure.lazy_counts[name].reshape(1)} if name in pure.lazy_counts else shared, 0)
        if recipe := recipes.of(name):  # the step would make a missing slot anew in every call
            shape, dtype, _ = check_weight(BACKEND, name, weight)
            entry.spec = Spec(shape, dtype, None)
            for slot, declared in recipe.slots(shape, dtype).items():
                cell = entry.slots.get(slot)
                if (
                    cell is None
                    or cell.shape != declared.shape_beside(shape)
                    or stored_as(BACKEND, cell) != declared.dtype
                ):
                    raise InvalidValueError(
                        f"the state has no {slot!r} that fits weight {name!r} ({dtype}, shape {shape}); "
                        "make it with this transformation's init, from these parameters"
                    )
    return state


def bridge(optimizer: Optimizer, learning_rate: Any = None) -> Any:
    schedule = rate = None
    if callable(learning_rate):
        schedule = learning_rate
    elif isinstance(learning_rate, jax.Array) and learning_rate.shape == ():
        rate = learning_rate
    elif learning_rate is not None:
        rate = check_rate_value("learning_rate", learning_rate)
    pure, source = _Pure(optimizer, schedule), stepper_of(optimizer)

    def update(updates: Any, state: UnifiedState, params: Any = None, **extra_args: Any) -> Any:
        # A chain hands every member the extra arguments of all members.
        source.forget_plans()
        source.continues_elsewhere = "as_optax has made the steps; pass their state, as uo.save(..., state=state)"
        # A checkpoint takes a traced rate for a function, which it asks for when it is loaded.
        _supplied[optimizer] = _traced_rate if isinstance(rate, jax.Array) else schedule or rate
        return pure.update(updates, state, params, rate)

    return optax.GradientTransformationExtraArgs(functools.partial(pure.init, source), update)


def _traced_rate(step: int) -> float:
    raise UnsupportedError("this rate was a traced value; pass learning_rate=")


def holding(optimizer: Optimizer, params: Any, state: Any) -> Optimizer:
    """A new optimizer with these settings and the state of their pure form, which may be part of a chain's."""
    parts = jax.tree.leaves(state, lambda node: isinstance(node, UnifiedState))
    if len(parts) != 1 or not isinstance(parts[0], UnifiedState):
        raise InvalidTypeError(
            "state must be that of as_optax, and a checkpoint cannot hold the state of other transformations; "
            "pass just our part of it, and save the rest by other means"
        )
    rate, own = _supplied.get(optimizer), stepper_of(optimizer).recipes
    holder = type(optimizer)(**optimizer.given | ({} if rate is None else {"learning_rate": rate}))
    stepper = stepper_of(holder)
    stepper.recipes.origins = own.origins
    for new, old in zip(stepper.recipes.rates, own.rates if rate is None else ()):
        new.override = old.override
    stepper.state = _as_state(stepper.recipes, parts[0], *_flatten(params))
    return holder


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
    return isinstance(value, jax.Array | np.ndarray) and value.dtype != jax.dtypes.float0


def _counter(value: float) -> Tensor:
    return jnp.asarray(BACKEND.execution.counter(value))


def _filled(weight: Tensor, initial: Any, dtype: str, shape: tuple[int, ...] | None) -> Tensor:
    """A new buffer, so that it can be donated, and sharded as the weight is."""
    if initial is None:
        return jnp.array(weight, dtype)
    if shape is not None and len(shape) == weight.ndim and all(n in (1, m) for n, m in zip(shape, weight.shape)):
        weight = jnp.sum(weight, [axis for axis in range(weight.ndim) if shape[axis] == 1], keepdims=True)
    blank = jnp.full_like(weight, 0 if np.ndim(initial) else initial, dtype, None if shape == weight.shape else shape)
    return blank + jnp.array(initial, dtype) if np.ndim(initial) else blank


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
