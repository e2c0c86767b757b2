"""Continue the run of a live torch, Keras, Paddle or optax optimizer."""

from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import COUNT
from unifiedopt.rates import check_learning_rate
from unifiedopt.takeover import assembly
from unifiedopt.takeover.snapshot import Handover, Snapshot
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
    snapshot = read(Handover(optimizer, None if weights is None else flatten(weights), state, scheduler, rate, step))
    if step is not None:
        if step < snapshot.step or (snapshot.counted and step != snapshot.step):
            raise InvalidValueError(f"step is {step}, but the optimizer's state shows {snapshot.step} updates")
        snapshot.step = step
    elif callable(rate) and not snapshot.counted:
        raise InvalidValueError("this optimizer does not count its updates, which learning_rate needs; pass step=")
    ours = assembly.configure(snapshot, options)
    assembly.install(ours, snapshot)
    return ours


def read(handover: Handover) -> Snapshot:
    kind = type(handover.optimizer)
    for backend in registry.in_use(kind.__module__.partition(".")[0]):
        if snapshot := backend.take_over(handover):
            return snapshot
    raise InvalidTypeError(
        f"optimizer must be a torch, Keras or Paddle optimizer or an optax transformation, got {kind.__name__}; "
        "an optax state holds no settings, so pass from_native(transformation, weights, state=state)"
    )
