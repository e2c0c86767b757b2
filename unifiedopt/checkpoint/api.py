"""`save`, `load`, `state_dict` and `load_state_dict`."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from unifiedopt.adapters import registry
from unifiedopt.checkpoint.capture import capture
from unifiedopt.checkpoint.contents import Contents
from unifiedopt.checkpoint.example import recorded
from unifiedopt.checkpoint.file import read, write
from unifiedopt.checkpoint.resume import Resumption
from unifiedopt.checkpoint.snapshot import Snapshot, from_data, to_data
from unifiedopt.config import from_config
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnifiedOptError, warn
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.options import flag, optional
from unifiedopt.step import averaging
from unifiedopt.step.recipes import Recipes
from unifiedopt.weights.tree import flatten

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
NO_MEMORY = r"(?i)can(no|')t allocate memory|out of memory|OOM when|RESOURCE_EXHAUSTED|bad_alloc|failed to map segment"
TRAINING_WEIGHTS = (
    "a schedule-free run's checkpoint holds its training weights, which are worse for inference; pass "
    "evaluation=True to get those to evaluate with, or evaluation=False to resume without this warning"
)


def _with_memory_errors(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The frameworks and the system report a lack of memory with errors of their own, known only by their text."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, UnifiedOptError) else error
            if re.search(NO_MEMORY, text := str(getattr(cause, "strerror", cause))):
                raise MemoryError(text) from error
            raise

    return call


@contextlib.contextmanager
def _saving(optimizer: Optimizer) -> Iterator[None]:
    """No step comes in between, and the weights are those that are trained, whatever mode a bridge is in."""
    stepper = stepper_of(_checked(optimizer))
    with stepper.turns.taken(), stepper.modes.training() if stepper.modes else contextlib.nullcontext():
        yield


def state_dict(optimizer: Optimizer, weights: Any = None) -> dict[str, Any]:
    """A copy of the settings, counters and state, and of `weights` if they are given, as plain data and arrays."""
    with _saving(optimizer):
        return to_data(capture(optimizer, weights, copies=True))


def load_state_dict(optimizer: Optimizer, state: Mapping[str, Any], weights: Any = None) -> Any:
    """Replace the optimizer's settings, but for its engine, and all its state. Returns `weights`.

    These get their saved values if `state` has them. Without `weights`, the state goes by name to those that the
    optimizer has trained or, if there are none, to the first that it gets.
    """
    resumption = Resumption(from_data(state, "the state"), _checked(optimizer), {})
    return resumption.state_alone() if weights is None else resumption.into(weights)


@_with_memory_errors
def save(
    path: str | os.PathLike[str],
    optimizer: Optimizer,
    weights: Any,
    *,
    state: Any = None,
    example: Any = None,
    forward: Callable[..., Any] | None = None,
) -> None:
    """Write the whole run to one safetensors file. Whatever happens, a previous file at `path` stays whole.

    `state` is that of `optimizer.as_optax()`, for a run that was made through it. `example` is an input of the model,
    or a tuple of them. It is saved with its output, which `load` checks. `forward(weights, *example)` gives that
    output where the weights cannot simply be called.
    """
    if weights is None:
        raise InvalidTypeError("weights must be the weights or the model that the optimizer trains, got None")
    _check_forward(forward, example is not None, "example=, which is missing")
    optimizer, drop_in = _unwrapped(optimizer)
    beside = {"scheduler": drop_in.scheduler_state()} if drop_in else {}
    if state is not None and (interop := registry.load("jax").interop):
        optimizer = interop.bridge.holding(_checked(optimizer), weights, state)
    with _saving(optimizer):
        file, weights = _path(path), flatten(weights).source  # a generator can be read only once
        recording = None if example is None else recorded(Contents(flatten(weights)), example, forward)
        snapshot = dataclasses.replace(capture(optimizer, weights, copies=False), example=recording)
        write(file, to_data(snapshot) | beside)


@_with_memory_errors
def load(
    path: str | os.PathLike[str],
    into: Any = None,
    *,
    mapping: Mapping[str | None, Any] | None = None,
    optimizer: Optimizer | None = None,
    forward: Callable[..., Any] | None = None,
    check_example: bool = True,
    evaluation: bool | None = None,
    **options: Any,
) -> tuple[Optimizer, Any]:
    """The optimizer and the weights of a saved run.

    The weights are new ones on the selected backend, or `into`: a model of any framework, or any nesting of
    weights. `mapping` gives some of its weights, by name, a saved name, `(saved name, axes)`,
    `(saved name or names, function)`, or None to leave it as it is; its key None lists saved arrays to leave out.
    A saved example is run on `into`, or by `forward(weights, *example)`, and must give the saved output.
    `optimizer` is one to load into, in place of a new one. `options` override the saved settings, and supply
    those that were Python functions. With `evaluation`, the weights are those of `opt.averaged`, and their state
    starts afresh.
    """
    evaluation = optional(flag)("evaluation", evaluation)
    if into is None and mapping is not None:
        raise InvalidValueError("mapping pairs saved names with the weights of into=, which is missing")
    snapshot = from_data(data := read(_path(path)), str(path))
    optimizer, drop_in = _unwrapped(optimizer)
    resume_scheduler = drop_in and drop_in.prepare_scheduler(data.get("scheduler"), options.get("learning_rate"))
    del data  # the arrays are freed one by one as they are loaded
    checks = flag("check_example", check_example) and snapshot.example is not None
    _check_forward(forward, checks, "the saved example, but there is none or check_example is False")
    for record in snapshot.records.values():
        record.state.disposable = True
    resumption = Resumption(snapshot, None if optimizer is None else _checked(optimizer), options)
    _check_evaluation(snapshot, evaluation, options, resumes=optimizer is not None)
    weights = resumption.new_weights(forward) if into is None else resumption.into(into, mapping, forward, checks)
    if resume_scheduler:
        resume_scheduler()
    if evaluation:
        weights = averaging.made_final(stepper_of(resumption.optimizer), flatten(weights))
        resumption.optimizer.reset(weights)
    return drop_in or resumption.optimizer, weights


def _check_evaluation(snapshot: Snapshot, evaluation: bool | None, options: Mapping[str, Any], resumes: bool) -> None:
    harmless = {"engine", "learning_rate", *(path.partition("/")[0] for path in snapshot.functions)}
    if evaluation and (changed := sorted(options.keys() - harmless)):
        raise InvalidValueError(
            f"the evaluation weights follow from the saved settings; set {changed[0]} after the load"
        )
    if evaluation is False or (not evaluation and resumes and "groups" not in options):
        return
    recipes = Recipes(from_config(snapshot.settings))
    if evaluation:
        averaging.require_averaging(recipes)
    elif snapshot.progress.step and any(rule.evaluation for rule in recipes.rules()):
        warn(TRAINING_WEIGHTS)


def _unwrapped(optimizer: Any) -> tuple[Any, Any]:
    """The optimizer itself and, if it came in one, the drop-in that has its scheduler."""
    return (optimizer.unified, optimizer) if hasattr(optimizer, "scheduler_state") else (optimizer, None)


def _checked(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        advice = "; pass its attribute `unified`" if hasattr(optimizer, "unified") else ""
        if not advice and any(hasattr(optimizer, name) for name in ("param_groups", "apply_gradients", "update")):
            advice = "; uo.from_native converts a framework's own" * (not isinstance(optimizer, Mapping))
        raise InvalidTypeError(f"optimizer must be one such as uo.Adam(), got {type(optimizer).__name__}{advice}")
    return optimizer


def _check_forward(forward: Any, is_used: bool, example: str) -> None:
    if forward is not None and not callable(forward):
        raise InvalidTypeError(f"forward must be a function of the weights and the example, got {forward!r}")
    if forward is not None and not is_used:
        raise InvalidValueError(f"forward runs {example}")


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"path must be a file's name, got {type(path).__name__}")
    return Path(path)
