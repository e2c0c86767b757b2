"""Running a case, and measuring how far two runs are apart."""

import contextlib
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array, Backend
from unifiedopt.conformance import model
from unifiedopt.conformance.case import Case
from unifiedopt.data import to_numpy
from unifiedopt.engines.choose import NATIVE_BY_NAME
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt.engines.reference import NUMPY
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.program import compact
from unifiedopt.program.slots import AVERAGE, MASTER
from unifiedopt.step.recoding import without_codes
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.sparse import SparseRows

UNBOUNDED = sys.float_info.max
"""The error of a value that is missing, misshapen or not finite. JSON has no infinity."""
COMPILED = "compiled"
"""Passes for an engine here: `fused` without Numba. So a CPU can try the compiler that other devices get."""
COUNTERS = ("step_count", "skipped_steps", "global_norm")
WHOLE = "(optimizer)"
"""Stands in for a weight's name where a value belongs to none."""


class Place(NamedTuple):
    weight: str
    slot: str
    """A slot or running number of the state, "weight", "evaluated" (the weight that a rule is evaluated at),
    "gradient" (which no step may change), or one of `COUNTERS`."""


Snapshot: TypeAlias = dict[Place, Array]
"""Whatever starts from the weight's value is held as its change."""


@dataclass
class Observation:
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """By the number of calls made."""
    kernels: dict[str, set[str]] = field(default_factory=dict)
    """By engine."""
    rounded: set[str] = field(default_factory=set)
    """The weights that went through a native kernel which rounds its hyperparameters."""
    offers_native: bool = False
    """Whether the framework has a kernel of its own for any weight. Only a run of `fused` looks."""


def observe(case: Case, backend_name: str, engine: str, steps: Collection[int]) -> Observation:
    """Run `case`, and look at everything after each of `steps`."""
    seen = Observation()
    with registry.use_backend(backend_name), _without_numba() if engine == COMPILED else contextlib.nullcontext():
        backend, optimizer = registry.current(), case.optimizer("fused" if engine == COMPILED else engine)
        initial = {weight.name: weight.initial() for weight in case.weights}
        weights = {name: backend.variable(value) for name, value in initial.items()}
        for step in range(1, max(steps) + 1):
            gradients = _gradients(case, backend, optimizer, weights, step - 1)
            weights = optimizer.apply_gradients(gradients, weights)
            if step in steps:
                seen.snapshots[step] = dict(_look(optimizer, initial, weights, gradients))
                _note_kernels(optimizer, seen)
                seen.offers_native |= engine == "fused" and _offers_native(backend, optimizer, weights)
    return seen


def hides_compiler(backend: Backend) -> bool:
    """Whether `fused` takes Numba on the default device, although the framework has a compiler for it."""
    weight = backend.variable(np.zeros(1, np.float32))
    device, memory = backend.describe(weight).device, backend.memory
    compilers = [engine for engine in backend.engines(device) if "fused" in engine.serves]
    return bool(compilers) and memory is not None and memory.weight_strides(weight) is not None


def error(actual: Array | None, expected: Array | None) -> float:
    """max|actual − expected| / max|expected|."""
    if actual is None or expected is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return UNBOUNDED
    if np.array_equal(actual, expected):
        return 0.0
    with np.errstate(all="ignore"):
        ratio = np.abs(actual - expected).max() / np.abs(expected).max()
    return float(ratio) if np.isfinite(ratio) else UNBOUNDED


def errors(actual: Snapshot, expected: Snapshot) -> dict[Place, float]:
    return {place: error(actual.get(place), expected.get(place)) for place in expected | actual}


def _without_numba() -> contextlib.AbstractContextManager[Any]:
    from unittest import mock

    return mock.patch.object(NUMBA, "takes", lambda *_: False)


def _gradients(
    case: Case, backend: Backend, optimizer: Optimizer, weights: dict[str, Any], call: int
) -> dict[str, Any]:
    if case.differentiates:
        pairs = optimizer.gradient(model.loss, weights, backend.tensor(model.IDS), backend.tensor(model.LABELS))
        return dict(zip(pairs.tree.names, pairs.flat_gradients))

    def moved(gradient: Array | SparseRows) -> Any:
        if isinstance(gradient, SparseRows):
            return SparseRows(gradient.indices.copy(), backend.tensor(gradient.values))
        return backend.tensor(gradient)

    tensors = {source: moved(source.gradient(call)) for source in {weight.source for weight in case.weights}}
    return {weight.name: tensors[weight.source] for weight in case.weights}


def _look(
    optimizer: Optimizer, initial: Mapping[str, Array], weights: dict[str, Any], gradients: dict[str, Any]
) -> Iterator[tuple[Place, Array]]:
    """In the order of cause and effect: a weight's gradient, then its state, then the weight."""
    state, looked_at, running = optimizer.state(), set(), _running_numbers(optimizer)
    evaluated = _evaluated(optimizer, weights)
    for name, weight in to_numpy(weights).items():
        gradient, slots = gradients[name], dict(sorted(_decoded(state.get(name, {}), weight).items()))
        if gradient is not None and id(gradient) not in looked_at:
            looked_at.add(id(gradient))
            yield Place(name, "gradient"), _dense(to_numpy(gradient), weight)
        if MASTER in slots and state[name][MASTER].dtype == np.int16:  # the weight is a part of that master
            weight = slots[MASTER]
        elif MASTER in slots:
            # Masters that agree can round to neighbouring values, so a weight is held to its own master.
            master = slots[MASTER]
            weight = master + (weight.astype(master.dtype) - master.astype(weight.dtype).astype(master.dtype))
        values = slots | running.get(name, {}) | {"weight": weight}
        values |= {"evaluated": evaluated[name]} if evaluated and MASTER not in slots else {}
        for slot, value in values.items():
            moves = slot in ("weight", "evaluated", MASTER) or (slot == AVERAGE and optimizer.ema_init == "weights")
            yield Place(name, slot), value - initial[name].astype(value.dtype) if moves else value
    for counter in COUNTERS:
        if (number := getattr(optimizer, counter)) is not None:
            yield Place(WHOLE, counter), np.array(number, np.float64)


def _running_numbers(optimizer: Optimizer) -> dict[str, dict[str, Array]]:
    """Those that do not follow from the count, by weight."""
    stepper, found = stepper_of(optimizer), {}
    for name, entry in stepper.state.by_name().items():
        if (recipe := stepper.recipes.of(name)) and recipe.kept:
            running = stepper.state.saved(entry).running
            found[name] = {key: np.array(running[key], np.float64) for key in recipe.kept if key in running}
    return found


def _evaluated(optimizer: Optimizer, weights: dict[str, Any]) -> dict[str, Array]:
    """A moving average would take their place, and that is a slot."""
    if type(optimizer).evaluation is None or optimizer.ema_decay is not None:
        return {}
    with optimizer.averaged(weights) as averaged:
        return dict(to_numpy(averaged))


def _decoded(slots: Mapping[str, Array], weight: Array) -> dict[str, Array]:
    """The values that compact state stands for. Neighbouring codes are close only as values."""
    values = {
        name: slot.astype(WORKING_DTYPES[weight.dtype.name]) if slot.dtype.name == "bfloat16" else slot
        for name, slot in without_codes(slots).items()
    }
    if MASTER in values and values[MASTER].dtype == np.int16:
        values[MASTER] = compact.joined(NUMPY, weight, values[MASTER], weight.dtype.name)
    return values


def _dense(gradient: Array | SparseRows, weight: Array) -> Array:
    """One framework's embedding has a sparse gradient where another's has a dense one."""
    table = np.zeros(weight.shape, WORKING_DTYPES[weight.dtype.name])
    if isinstance(gradient, SparseRows):
        np.add.at(table, gradient.indices, gradient.values)
        return table
    return gradient.astype(table.dtype)


def _offers_native(backend: Backend, optimizer: Optimizer, weights: dict[str, Any]) -> bool:
    plan = stepper_of(optimizer).plan
    return plan is not None and any(
        NATIVE_BY_NAME.takes(backend, batch, weights[plan.names[position]], False)
        for batch in plan.batches
        for position in batch.positions
    )


def _note_kernels(optimizer: Optimizer, seen: Observation) -> None:
    plan = stepper_of(optimizer).plan
    if plan is None:
        return
    for runner in plan.runners:
        seen.kernels.setdefault(runner.engine, set()).add(runner.kernel)
        if runner.rounds_hyperparameters:
            seen.rounded.update(plan.names[position] for position in runner.positions)
