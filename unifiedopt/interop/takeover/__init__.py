"""Continue the run of a live torch, Keras, Paddle or optax optimizer."""

import sys
from collections.abc import Iterator
from typing import Any

from unifiedopt.adapters import keras, registry
from unifiedopt.adapters.capabilities import Interop
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.interop.takeover import assembly
from unifiedopt.interop.takeover.snapshot import Handover, Snapshot
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import COUNT
from unifiedopt.rates import check_learning_rate
from unifiedopt.weights.tree import flatten

__all__ = ["from_native"]


def from_native(
    optimizer: Any,
    weights: Any = None,
    *,
    state: Any = None,
    scheduler: Any = None,
    learning_rate: Any = None,
    step: int | None = None,
    **options: Any,
) -> Optimizer:
    """An optimizer of ours with the formula, settings and state of `optimizer`, which is left as it is.

    `weights` gives the weights their names; optax needs them, and its `state`. `scheduler` is a torch scheduler
    that is stepped after each update. `learning_rate` replaces the native rate or schedule. `step` is the number of
    updates so far, for an optimizer that counts none. `options`, such as `engine`, are set on the result.
    What cannot be carried raises `UnsupportedError`.
    """
    if scheduler is not None and learning_rate is not None:
        raise InvalidTypeError("pass scheduler or learning_rate, not both")
    if fixed := [name for name in ("groups", "like") if name in options]:
        raise InvalidTypeError(f"from_native takes {fixed[0]} from the native optimizer")
    rate = None if learning_rate is None else check_learning_rate("learning_rate", learning_rate)
    step = None if step is None else int(COUNT("step", step))
    snapshot = _read(Handover(optimizer, None if weights is None else flatten(weights), state, scheduler, rate, step))
    if step is not None:
        if step < snapshot.step or (snapshot.counted and step != snapshot.step):
            raise InvalidValueError(f"step is {step}, but the optimizer's state shows {snapshot.step} updates")
        snapshot.step = step
    elif callable(rate) and not snapshot.counted:
        raise InvalidValueError("this optimizer does not count its updates, which learning_rate needs; pass step=")
    ours = assembly.configure(snapshot, options)
    assembly.install(ours, snapshot)
    return ours


def settings_of(optimizer: Any) -> tuple[Optimizer, dict[str, tuple[int, ...]]]:
    """`from_native` without the state, whichever backend is selected, and the shapes of the weights by name."""
    for backend, interop in _candidates(optimizer):
        with registry.use_backend(backend):
            if snapshot := interop.takeover.snapshot(Handover(optimizer, settings_only=True)):
                shapes = {name: tuple(item.weight.shape) for name, item in assembly.by_name(snapshot).items()}
                return assembly.configure(snapshot, {}), shapes
    raise _not_an_optimizer(optimizer)


def _read(handover: Handover) -> Snapshot:
    for _, interop in _candidates(handover.optimizer):
        if snapshot := interop.takeover.snapshot(handover):
            return snapshot  # type: ignore[no-any-return]
    raise _not_an_optimizer(handover.optimizer)


def _candidates(optimizer: Any) -> Iterator[tuple[str, Interop]]:
    """The backends that the optimizer may run on, each with what reads it."""
    if isinstance(getattr(optimizer, "unified", None), Optimizer):
        raise InvalidTypeError(
            f"this {type(optimizer).__name__} already runs on unifiedopt, so there is nothing to convert: "
            "use optimizer.unified, which has its settings and state"
        )
    if isinstance(optimizer, getattr(sys.modules.get("keras"), "Optimizer", ())):
        yield sys.modules["keras"].backend.backend(), keras.interop()
    for backend in registry.in_use(type(optimizer).__module__.partition(".")[0]):
        # optax is a package of its own, and if it is not imported, this is none of its optimizers.
        if backend.interop and (backend.name != "jax" or "optax" in sys.modules):
            yield backend.name, backend.interop


def _not_an_optimizer(value: Any) -> InvalidTypeError:
    if isinstance(value, Optimizer):
        return InvalidTypeError(f"this {type(value).__name__} is a unifiedopt optimizer already: use it as it is")
    hint = "; an optax state holds no settings, so pass from_native(transformation, weights, state=state)"
    return InvalidTypeError(
        "optimizer must be a torch, Keras, Paddle or MLX optimizer or an optax transformation, "
        f"got {type(value).__name__}{hint if isinstance(value, tuple) else ''}"
    )
