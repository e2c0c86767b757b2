"""A weight's state, declared as data: the rule's slots, and those of the stages around the rule."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unifiedopt.adapters.base import bfloat16, dtype_name
from unifiedopt.adapters.math import Namespace, Tensor, blocks_shape
from unifiedopt.errors import InvalidValueError

MASTER, AVERAGE, ACCUMULATED = "master", "average", "accumulated"
NORMS = "tracked_gradient", "tracked_update", "tracked_weight", "tracked_trust_ratio"
"""Under `track_norms`, one number each. No step reads them, so they are not saved."""
STAGE_SLOTS = MASTER, AVERAGE, ACCUMULATED, *NORMS
OPERAND = "matrix_operand"
"""What the sections of a program hand on to each other. It is no part of the state."""
RESERVED = (
    *STAGE_SLOTS, "weight", "new_weight", "gradient", "present", "norm", "global_norm", "step", "accumulated_kind",
    OPERAND,
)  # fmt: skip
"""Programs and the bridges' state dicts keep these beside a rule's slots."""
IDENTITY = "identity"
LEVELS = {"int8": 127, "uint8": 255}
"""The largest code of each 8-bit dtype."""
COMPACT_DTYPES = "bfloat16", "int16", *LEVELS


@dataclass(frozen=True)
class Slot:
    """One array of a weight's state."""

    initial: Any = 0.0
    """A number, `IDENTITY` for that matrix, or None for the weight's value."""
    shape: tuple[int, ...] | None = None
    """None: the weight's."""
    nonnegative: bool = False
    """Its 8-bit codes need no sign, and so are twice as fine."""
    exact: bool = False
    """`state_bits` leaves it as it is, as it does a slot that starts from the weight or has a shape of its own."""
    over_axis: int | None = None
    """Set for a square matrix over that axis of the weight. It stays as it is when the weight is transposed."""
    rotated: tuple[int, ...] = ()
    """Those of its axes that index a basis of the rule's own, and not the weight's values along that axis."""
    dtype: str | None = None
    """Set by `state_bits`. None: that of the arithmetic."""
    per_block: bool = False
    """Set by `state_bits`: it holds the scales of another slot's codes."""

    def shape_beside(self, weight: tuple[int, ...]) -> tuple[int, ...]:
        return blocks_shape(weight) if self.per_block else weight if self.shape is None else self.shape

    def start(self) -> Any:
        """`initial` as `Backend.new_slot` takes it."""
        return np.eye(self.shape[0]) if self.initial is IDENTITY and self.shape else self.initial

    def has_rows_of(self, weight: tuple[int, ...] | None) -> bool:
        if 0 in self.rotated or self.over_axis is not None:
            return False
        return self.shape is None or bool(weight and self.shape[:1] == weight[:1])


@dataclass(frozen=True)
class Running:
    """A number of a weight's state. The rule reads its last value from `h`, and its `advance` gives the next."""

    initial: float = 0.0
    shared: bool = False
    """It has one value for all the weights that get this rule."""
    steady: Callable[[Namespace, Any], Tensor] | None = None
    """Its value before update `h.t` if no option has ever changed. While that holds, it need not be stored."""
    negligible: float = -math.inf
    """Below this it can no longer matter, and is left as it is."""


def rule_slots(rule: Any, h: Any) -> dict[str, Slot]:
    slots: dict[str, Slot] = rule.slots(h)
    for name in slots:
        if name in RESERVED or not name.isidentifier():
            raise InvalidValueError(
                f"{rule.__name__} cannot call a slot {name!r}; use an identifier other than {', '.join(RESERVED)}"
            )
    return slots


def scale_of(name: str) -> str:
    return f"{name}_scale"


def compact_dtype(slot: Slot, bits: int) -> str | None:
    if bits == 32 or slot.exact or slot.initial is None or slot.shape is not None:
        return None
    return dtype_name(bfloat16()) if bits == 16 else "uint8" if slot.nonnegative else "int8"


def as_stored(slots: dict[str, Slot], bits: int) -> dict[str, Slot]:
    """The arrays that hold a rule's slots. `compact` has the codes."""
    stored = {}
    for name, slot in slots.items():
        dtype = compact_dtype(slot, bits)
        stored[name] = replace(slot, dtype=dtype)
        if dtype in LEVELS:
            if scale_of(name) in slots:
                raise InvalidValueError(f"with state_bits=8, {scale_of(name)!r} holds the scales of the slot {name!r}")
            stored[name] = replace(stored[name], initial=float(LEVELS[dtype]))
            stored[scale_of(name)] = Slot(slot.initial * LEVELS[dtype] ** -4.0, per_block=True)
    return stored


def stage_slots(h: Any) -> dict[str, Slot]:
    slots = {}
    if h.stored_dtype != h.dtype:
        # A master of 0 does not round to the weight, so the first update starts from the weight, as with no remainder.
        slots[MASTER] = Slot(dtype=None if h.state_bits == 32 else "int16")
    if h.ema_decay is not None:
        slots[AVERAGE] = Slot(None if h.ema_init == "weights" else 0.0)
    if h.accumulate_steps > 1:
        slots[ACCUMULATED] = Slot()
    if h.track_norms:
        slots |= dict.fromkeys(NORMS, Slot(-1.0, ()))
    return slots
