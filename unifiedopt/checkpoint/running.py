"""A forward pass that leaves no trace: in inference mode, on any values, and with a note of each layer's call."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.adapters.math import Tensor
from unifiedopt.checkpoint import extra_state
from unifiedopt.checkpoint.contents import Contents, Item
from unifiedopt.checkpoint.snapshot import SUMMARY_LENGTH
from unifiedopt.weights.tree import flatten

TOLERANCE, ON_ACCELERATOR, IN_HALF_PRECISION = 1e-4, 1e-2, 5e-2
"""As shares of an output's largest value. Accelerators may multiply float32 matrices with 10 bits of precision."""
QUANTILES = np.linspace(0, 1, SUMMARY_LENGTH)


class Call(NamedTuple):
    """A layer's first call. The summaries are quantiles, which no order of axes changes; None if they are unknown."""

    path: str
    input: list[float] | None
    output: list[float] | None


class Run(NamedTuple):
    outputs: list[Array]
    calls: list[Call]
    """In the order in which they began."""
    tolerance: float


def is_runnable(contents: Contents) -> bool:
    return callable(contents.tree.source)


def run(
    contents: Contents,
    values: Mapping[Item, Array],
    states: extra_state.States,
    inputs: Callable[[], Any],
    forward: Any,
    times: int = 1,
) -> list[Run]:
    """`forward(weights, *inputs())`, or the model's own call, with these values and extra states."""
    backend, runs = contents.backend, []
    with _holding(contents, values, states) as weights, contextlib.ExitStack() as stack:
        log = _Log()
        call = None
        for prefix, model in flatten(weights).owners or [("", weights)]:
            ready, own = stack.enter_context(backend.models.evaluating(model, log.watcher(prefix)))
            if model is weights:
                weights, call = ready, own
        for _ in range(times):
            result = forward(weights, *inputs()) if forward else (call or weights)(*inputs())
            outputs = list(map(log.read, _tensors(result)))
            runs.append(Run(outputs, list(log.calls.values()), log.tolerance))
    if not backend.is_on_host(backend.read(contents.tree.leaves[0])):
        return [one._replace(tolerance=max(one.tolerance, ON_ACCELERATOR)) for one in runs]
    return runs


@contextlib.contextmanager
def _holding(contents: Contents, values: Mapping[Item, Array], states: extra_state.States) -> Iterator[Any]:
    backend, tree = contents.backend, contents.tree
    if not backend.in_place:
        new = {item: backend.assign(item.tensor, value) for item, value in values.items()}
        with tree.lent(*contents.arrays(new)) as (weights, _):
            yield weights
        return
    # A forward pass may change a buffer even in inference mode.
    kept = {item: backend.to_numpy(item.tensor) for item in contents.items if item in values or item.position is None}
    old_states = extra_state.present([(module, None) for module in contents.modules.values()])
    try:
        for item, value in values.items():
            backend.assign(item.tensor, value)
        extra_state.give(states)
        yield tree.source
    finally:
        for item, value in kept.items():
            if item in values or backend.peek(item.tensor).tobytes() != value.tobytes():
                backend.assign(item.tensor, value)
        extra_state.give(old_states)


class _Log:
    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}
        self.tolerance = TOLERANCE

    def watcher(self, prefix: str) -> Callable[[str, Any, Callable[[], Any]], Any]:
        def watch(path: str, arguments: Any, call: Callable[[], Any]) -> Any:
            if (path := prefix + path) in self.calls:
                return call()
            self.calls[path] = Call(path, self._summary(arguments), None)
            result = call()
            self.calls[path] = self.calls[path]._replace(output=self._summary(result))
            return result

        return watch

    def read(self, tensor: Tensor) -> Array:
        owner = registry.owner(tensor)
        array = owner.to_numpy(tensor) if owner else np.asarray(tensor)
        if array.dtype.name in ("float16", "bfloat16"):
            self.tolerance = IN_HALF_PRECISION
        return array

    def _summary(self, value: Any) -> list[float] | None:
        try:
            array = self.read(next(_tensors(value))).real.astype(np.float64)
            finite = array[np.isfinite(array)]
            return [float(f"{number:.7g}") for number in np.quantile(finite, QUANTILES)]
        except Exception:  # it has no tensor, or a traced one, as inside a scan
            return None


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _tensors(inner)
    elif isinstance(value, np.number) or registry.owner(value):
        yield value
