"""A weight's state, declared as data: the rule's slots, and those of the stages around the rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.errors import InvalidValueError

MASTER, AVERAGE, ACCUMULATED = "master", "average", "accumulated"
NORMS = "tracked_gradient", "tracked_update", "tracked_weight", "tracked_trust_ratio"
"""Under `track_norms`, one number each. No step reads them, so they are not saved."""
STAGE_SLOTS = MASTER, AVERAGE, ACCUMULATED, *NORMS
RESERVED = (
    *STAGE_SLOTS, "weight", "new_weight", "gradient", "present", "norm", "global_norm", "step", "accumulated_kind",
)  # fmt: skip
"""Programs and the bridges' state dicts keep these beside a rule's slots."""


@dataclass(frozen=True)
class Slot:
    """One array of a weight's state."""

    initial: Any = 0.0
    """A number, or None for the weight's value."""
    shape: tuple[int, ...] | None = None
    """None: the weight's."""


@dataclass(frozen=True)
class Product:
    """A number of a weight's state that each update multiplies. The rule reads its last value from `h`."""

    factor: Callable[[Namespace, Any], Tensor]
    """That of update `h.t`."""
    steady: Callable[[Namespace, Any], Tensor]
    """Its value before update `h.t` if no option has ever changed. This stands in where it is not stored."""
    negligible: float = 0.0
    """Below this it can no longer matter, and is left as it is."""


def rule_slots(rule: Any, h: Any) -> dict[str, Slot]:
    slots: dict[str, Slot] = rule.slots(h)
    for name in slots:
        if name in RESERVED or not name.isidentifier():
            raise InvalidValueError(
                f"{rule.__name__} cannot call a slot {name!r}; use an identifier other than {', '.join(RESERVED)}"
            )
    return slots


def stage_slots(h: Any) -> dict[str, Slot]:
    slots = {}
    if h.stored_dtype != h.dtype:
        slots[MASTER] = Slot()  # 0 does not round to the weight, so the first update starts from the weight
    if h.ema_decay is not None:
        slots[AVERAGE] = Slot(None if h.ema_init == "weights" else 0.0)
    if h.accumulate_steps > 1:
        slots[ACCUMULATED] = Slot()
    if h.track_norms:
        slots |= dict.fromkeys(NORMS, Slot(-1.0, ()))
    return slots
