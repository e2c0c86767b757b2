"""`as_optax`: the ordinary step, with its state in the form of an optax state."""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from unifiedopt.adapters.base import Spec
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.interop.link import override_all
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.program.slots import MASTER
from unifiedopt.program.stages import weight_change
from unifiedopt.program.task import totals_of
from unifiedopt.program.tracing import trace
from unifiedopt.rates import check_rate_value
from unifiedopt.schedules import Schedule
from unifiedopt.step import interrupts
from unifiedopt.step.averaging import average_of, has_average
from unifiedopt.step.counting import kept_numbers
from unifiedopt.step.recipes import Recipes, check_engine
from unifiedopt.step.recoding import recoded
from unifiedopt.step.restore import check_saved, check_traceable
from unifiedopt.step.state import Progress
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.checks import WORKING_DTYPES, check_weight
from unifiedopt.weights.tree import flat_tree, listed

from . import nnx_values
from .optax_state import (
    BACKEND,
    ExtendedState,
    UnifiedState,
    as_pure,
    as_state,
    by_name,
    entries_of,
    flatten,
    is_array,
    is_extended,
    is_routed,
    like,
    named,
    parts_of,
    routed,
    sharing,
)

_supplied: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
"""The `learning_rate` with which each optimizer's pure form last made an update, for `uo.save`."""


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
        return stepper_of(self._rule(**self._given)).recipes

    def _recipes_for(self, params: Any, by_model: bool) -> Recipes:
        recipes = self._recipes
        recipes.origins = routed(recipes, self._loaded[0], params) if by_model else self._loaded[0]
        return recipes

    def init(self, source: Stepper, params: Any) -> UnifiedState | ExtendedState:
        """The state that `source` has, and first values for the rest."""
        names, weights, layout = flatten(params)
        check_engine(self._recipes)
        known, progress = dict(source.state.waiting), Progress()
        if weights:  # optax calls `init` without any to learn which parts of the state mirror the parameters
            source.check_backend(BACKEND)
            known |= {name: source.state.saved(e) for name, e in source.state.by_name().items() if e.spec}
            progress = source.state.host_progress()
            if lost := sorted(known.keys() - set(names)):
                raise InvalidValueError(
                    f"this optimizer has state for {listed(lost)}, but the parameters are {listed(names)}; nest them "
                    "as they were, or start afresh with type(opt)(**opt.given).as_optax()"
                )
        recipes = self._recipes_for(params, by_model=not known)  # a weight that has state goes on as it began
        if weights:
            recipes.check_patterns(names)
        absent = None if any(origin.matrix for origin in recipes.origins.values()) else optax.MaskedNode()
        columns: dict[str, list[Any]] = {slot: [absent] * len(weights) for slot in recipes.slot_names()}
        masters, counts, running, extends = {}, {}, {}, is_extended(recipes)
        factors: dict[str, dict[str, Tensor]] = {}
        usual: dict[Any, dict[str, float]] = {}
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
                elif extends and declared.over_axis is not None:
                    factors.setdefault(name, {})[slot] = cell
                else:
                    columns.setdefault(slot, [absent] * len(weights))[position] = cell
            count = saved.count if saved else 0
            numbers = running[name] = kept_numbers(recipe, saved.running if saved else {})
            if count != progress.step or recipe.choice.lazy or usual.setdefault(recipe, numbers) != numbers:
                counts[name] = _counter(count)
        state = UnifiedState(
            count=_counter(progress.step),
            slots={slot: layout.unflatten(cells) for slot, cells in columns.items()},
            # Without parameters, empty dicts would look to optax like parts that mirror them. An array does not.
            masters=masters if weights else _counter(0),
            lazy_counts=counts if weights else _counter(0),
            pending=_counter(progress.pending) if recipes.window > 1 else None,
            skipped=_counter(progress.skipped) if recipes.skips else None,
            global_norm=_counter(math.nan if progress[3] is None else progress[3]) if recipes.measures else None,
        )
        if not extends:
            return state
        holders = dict.fromkeys(sharing(recipes, names, counts).values())
        kept = {name: {key: _counter(float(x)) for key, x in running[name].items()} for name in holders}
        return ExtendedState(*state, *(own if weights else _counter(0) for own in (kept, factors)))

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def update(self, gradients: Any, state: Any, params: Any, rate: Tensor) -> tuple[Any, Any]:
        model = gradients if params is None else params
        names, weights, layout = flatten(model)
        if not weights:
            return gradients, state
        given, schedule = like(layout, "the gradients", gradients), self._schedule
        recipes = self._recipes_for(model, is_routed(state, layout))
        if params is None:
            weights = [jnp.zeros_like(g, WORKING_DTYPES.get(g.dtype.name, g.dtype)) for g in given]
        stepper, given_keys = Stepper(recipes), {key for own in by_name(state).values() for key in own}
        state = named(state, set(names))
        stepper.state, stepper.stage = as_state(recipes, state, names, weights, layout), weight_change
        for own, override in zip(recipes.rates, self._loaded[1]):
            own.override = override
        if schedule or rate is not None:  # in the default float, since float32 would narrow all that it meets
            override_all(recipes, lambda step: jnp.asarray(schedule(step) if schedule else rate, float), None)
        with interrupts.held():
            results = stepper.step(flat_tree(weights, names), list(map(_accepted, given, weights))) or weights
        for own in recipes.rates:
            own.override = None
        for batch in stepper.plan.batches if params is None and stepper.plan else ():
            tasks = [batch.task, *([totals_of(batch.task)] if batch.task.total_names else [])]
            if any("weight" in trace(task).inputs for task in tasks):
                raise InvalidValueError(
                    f"with these options {batch.task.rule.__name__} reads the weights; "
                    "call update(gradients, state, params)"
                )

        updates = list(map(_as_update, results, weights, given, [params is not None] * len(weights)))
        return layout.unflatten(updates), named(as_pure(stepper.state, state, names, layout), given_keys)

    def eval_params(self, state: Any, params: Any) -> Any:
        nesting, nnx = jax.tree.structure(params), sys.modules.get("flax.nnx")
        if nnx:  # `nnx.Optimizer` holds the state in variables of another type than the parameters'
            state, params = jax.tree.map(
                lambda x: nnx_values.read(x) if isinstance(x, nnx.Variable) else x,
                (state, params),
                is_leaf=lambda node: isinstance(node, nnx.Variable),
            )
        (names, weights, layout), parts = flatten(params), parts_of(state)
        if not parts:
            raise InvalidTypeError("eval_params takes the state first, and this holds none of as_optax")
        stepper = Stepper(self._recipes_for(params, by_model=False))
        own = [part for part in parts if part.slots.keys() >= set(stepper.recipes.slot_names())]
        if len(own) != 1:
            raise InvalidValueError(f"{len(own)} parts of the state fit this transformation; pass just its own")
        stepper.state.backend, entries = BACKEND, entries_of(named(own[0], set(names)), names, layout)
        if not any(has_average(stepper, entry) for entry in entries):
            raise UnsupportedError("this optimizer keeps no averages, so evaluate with the parameters as they are")
        pairs = zip(entries, map(jnp.asarray, weights))
        return nesting.unflatten(average_of(stepper, e, w) if has_average(stepper, e) else w for e, w in pairs)


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    def eval_params(self, state: Any, params: Any) -> Any:
        """The parameters to evaluate with, as `opt.averaged` gives them. `state` may be a whole chain's."""
        return self.init.func.__self__.eval_params(state, params)


def bridge(optimizer: Optimizer, learning_rate: Any = None) -> Any:
    schedule = rate = None
    if callable(learning_rate):
        schedule = learning_rate
    elif isinstance(learning_rate, jax.Array) and learning_rate.shape == ():
        rate = learning_rate
    elif learning_rate is not None:
        rate = check_rate_value("learning_rate", learning_rate)
    pure, source = _Pure(optimizer, schedule), stepper_of(optimizer)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        # A chain hands every member the extra arguments of all members.
        source.forget_plans()
        source.continues_elsewhere = (
            "as_optax has made the steps; pass their state, as in uo.save(..., state=state) and "
            "tx.eval_params(state, params)"
        )
        # A checkpoint takes a traced rate for a function, which it asks for when it is loaded.
        _supplied[optimizer] = _traced_rate if isinstance(rate, jax.Array) else schedule or rate
        return pure.update(updates, state, params, rate)

    return Transformation(functools.partial(pure.init, source), update)


def _traced_rate(step: int) -> float:
    raise UnsupportedError("this rate was a traced value; pass learning_rate=")


def holding(optimizer: Optimizer, params: Any, state: Any) -> Optimizer:
    """A new optimizer with these settings and the state of their pure form, which may be part of a chain's."""
    parts = parts_of(state)
    if len(parts) != 1 or len(jax.tree.leaves(state)) != len(jax.tree.leaves(parts)):
        raise InvalidTypeError(
            "state must be that of as_optax, and a checkpoint cannot hold the state of other transformations; "
            "pass just our part of it, and save the rest by other means"
        )
    rate, own = _supplied.get(optimizer), stepper_of(optimizer).recipes
    holder = type(optimizer)(**optimizer.given | ({} if rate is None else {"learning_rate": rate}))
    stepper = stepper_of(holder)
    names, weights, layout = flatten(params)
    stepper.recipes.origins = routed(own, own.origins, params) if is_routed(parts[0], layout) else own.origins
    for new, old in zip(stepper.recipes.rates, own.rates if rate is None else ()):
        new.override = old.override
    stepper.state = as_state(stepper.recipes, named(parts[0], set(names)), names, weights, layout)
    return holder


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
    if not is_array(gradient):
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
