"""How far a scheduler has come, as plain data. Ours and those of TensorLayerX's backends share these attributes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.dropin.tensorlayerx.lr import is_scheduler, number
from unifiedopt.errors import InvalidValueError
from unifiedopt.options import COUNT, NON_NEGATIVE, Check, Number, optional


def _metric(name: str, value: Any) -> float:
    return float(value) if value in ("nan", "inf", "-inf") else _FINITE(name, value)


_FINITE = Number("a finite number", lambda x: True)
FIELDS: dict[str, Check] = {
    "last_epoch": lambda name, value: value if type(value) is int else _FINITE(name, value),
    "last_lr": NON_NEGATIVE,
    "best": optional(_metric),
    "num_bad_epochs": COUNT,
    "cooldown_counter": COUNT,
}
INNER = "learning_rate"
"""The scheduler that follows a warm-up."""


def read(scheduler: Any) -> dict[str, Any]:
    saved: dict[str, Any] = {"type": type(scheduler).__name__}
    for name in filter(lambda name: hasattr(scheduler, name), FIELDS):
        value = getattr(scheduler, name)
        value = value if value is None or type(value) is int else number(name, value)
        saved[name] = value if value is None or math.isfinite(value) else repr(value)  # JSON has no NaN
    inner = getattr(scheduler, INNER, None)
    return saved | ({INNER: read(inner)} if is_scheduler(inner) else {})


def prepare(scheduler: Any, saved: Any) -> Callable[[], None]:
    """Check that `saved` is a position of such a scheduler, and return the function that moves it there."""
    own = read(scheduler)
    if not (isinstance(saved, Mapping) and saved.get("type") == own["type"] and saved.keys() == own.keys()):
        raise InvalidValueError(
            f"the saved scheduler, {saved!r}, does not fit this optimizer's {own['type']}; give the optimizer the "
            "same scheduler, or load it with a number as lr and set opt.lr afterwards"
        )
    values = {name: check(f"the saved {name}", saved[name]) for name, check in FIELDS.items() if name in own}
    move_inner = prepare(getattr(scheduler, INNER), saved[INNER]) if INNER in own else None

    def move() -> None:
        for name, value in values.items():
            old = getattr(scheduler, name)
            if name == "last_lr" and (backend := registry.owner(old)) and not isinstance(old, np.generic):
                backend.assign(old, np.asarray(value, backend.describe(old).dtype))
            else:
                setattr(scheduler, name, value)
        if move_inner:
            move_inner()

    return move
