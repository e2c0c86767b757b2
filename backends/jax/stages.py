"""An optax transformation as a flat list of stages. It is a pair of closures, so its settings are read from them."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import optax

from unifiedopt.interop.takeover.spelling import cannot_carry

NOT_OPTAX = "your own"
CHOICE_BY_FUNCTION = "choice by function"
"""A stage without members. It marks a mask whose answer for some weights says nothing about others."""
MASKABLE = ("add_decayed_weights", "scale_by_trust_ratio")
"""A mask on one of these excludes weights from a part of their rule."""


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: dict[str, Any]
    state: Any
    members: frozenset[int]
    """The positions of the weights whose update passes through this stage."""
    excluded: frozenset[int] = frozenset()


def opened(function: Any) -> tuple[str, dict[str, Any]]:
    """The name of the optax function that made this closure, and the values that it holds."""
    if not (inspect.isfunction(function) and function.__module__.startswith("optax.")):
        return f"{NOT_OPTAX} {getattr(function, '__qualname__', type(function).__name__)}", {}
    held = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # a variable that was never set
            held[name] = cell.cell_contents
    maker = function.__qualname__.partition(".")[0]
    for value in list(held.values()):  # a setting may be held only by a helper that the same function made
        if value is not function and getattr(value, "__qualname__", "").startswith(f"{maker}.<locals>._"):
            held = opened(value)[1] | held
    return maker, held


def unpack(init: Any, update: Any, state: Any, weights: Any, positions: Any) -> Iterator[Stage]:
    """`positions` is `weights` with each weight's position in its place."""
    name, held = opened(update)
    members = frozenset(jax.tree.leaves(positions))
    choice = held.get("mask", held.get("param_labels"))
    if callable(choice) and opened(choice)[0].startswith(NOT_OPTAX):
        yield Stage(CHOICE_BY_FUNCTION, {}, None, frozenset())
    match name:
        case "identity":
            pass
        case "with_extra_args_support":
            yield from unpack(held["tx"].init, held["tx"].update, state, weights, positions)
        case "chain":
            for parts in zip(opened(init)[1]["init_fns"], held["update_fns"], state):
                yield from unpack(*parts, weights, positions)
        case "masked":
            stages = _masked(held["inner"], _resolved(held["mask"], weights), state, weights, positions)
            if len(stages) == 1 and stages[0].name in MASKABLE:
                stages = [
                    replace(stages[0], members=members, excluded=members - stages[0].members | stages[0].excluded)
                ]
            yield from stages
        case "partition" | "multi_transform":
            labels = _resolved(held["param_labels"], weights)
            for label, inner in held["transforms"].items():
                mask = jax.tree.map(lambda other, label=label: other == label, labels)
                yield from _masked(inner, mask, state.inner_states[label], weights, positions)
        case "inject_hyperparams":
            values = {key: value.item() for key, value in state.hyperparams.items()}
            for key, schedule in held["sched_hps"].items():
                if key != "learning_rate" or not hasattr(schedule, "schedule_fn"):
                    raise cannot_carry(f"the schedule of {key}", "only the rate can follow one, and only by the step")
                values[key] = schedule.schedule_fn
            yield Stage(name, {}, state, frozenset())  # for its count
            inner = held["inner_factory"](**held["other_hps"], **values)
            yield from unpack(inner.init, inner.update, state.inner_state, weights, positions)
        case _:
            arguments = opened(init)[1] | held
            _check_matrices(_resolved(arguments.pop("weight_dimension_numbers", None), weights))
            yield Stage(name, arguments, state, members)


def _resolved(tree_or_function: Any, weights: Any) -> Any:
    """A model that serves as a mask can be callable too."""
    is_function = callable(tree_or_function) and all(map(callable, jax.tree.leaves(tree_or_function)))
    return tree_or_function(weights) if is_function else tree_or_function


def _masked(inner: Any, mask: Any, state: Any, *trees: Any) -> list[Stage]:
    chosen = [jax.tree.map(lambda on, part: part if on else optax.MaskedNode(), mask, tree) for tree in trees]
    return list(unpack(inner.init, inner.update, state.inner_state, *chosen))


def _check_matrices(layouts: Any) -> None:
    for layout in jax.tree.leaves(layouts, is_leaf=lambda node: hasattr(node, "reduction_axis")):
        if (layout.reduction_axis, layout.output_axis) != (0, 1):
            raise cannot_carry(f"Muon's {layout}", "unifiedopt orthogonalises matrices as they are")
