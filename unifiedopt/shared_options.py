"""The options that every optimizer takes, and how `like=` fills them in."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from unifiedopt.errors import InvalidValueError
from unifiedopt.groups import Group, check_groups
from unifiedopt.options import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_COUNT,
    UP_TO_ONE,
    Configurable,
    Number,
    flag,
    one_of,
    option,
    optional,
)
from unifiedopt.patterns import Patterns, check_patterns
from unifiedopt.rates import LearningRate, check_learning_rate

ENGINES = ("auto", "fused", "native", "ops", "reference")
DECAY_MODES = ("l2", "decoupled", "unscaled")
SPARSE_UPDATES = ("dense", "lazy", "lazy_decay")
AVERAGE_DETAILS = ("ema_warmup", "ema_start_step", "ema_init", "ema_covers")

FRAMEWORK_CONVENTIONS: dict[str, dict[str, Any]] = {
    "torch": {},
    "keras": {"step_counting": "shared", "weight_decay_mode": "decoupled"},
    "paddle": {},
    "optax": {"step_counting": "shared"},
    "mlx": {"step_counting": "shared"},
    "tf1": {"step_counting": "shared", "sparse_update": "lazy"},
    "tf2": {"step_counting": "shared"},
    "djl": {"step_counting": "shared", "schedule_origin": 1},
}
"""What `like=` sets for all of a framework's optimizers. Each class adds its own in `conventions`."""


def _check_lazy(name: str, value: Any) -> Any:
    return flag(name, value) if isinstance(value, bool | np.bool_ | None) else check_patterns(name, value)


def _check_clip_value(name: str, value: Any) -> Any:
    if not (isinstance(value, list | tuple) and len(value) == 2):
        return POSITIVE(name, value)
    low, high = (Number("a pair of finite numbers", lambda x: True)(name, limit) for limit in value)
    if not low < high:
        raise InvalidValueError(f"{name} must have its lower limit first, got {value!r}")
    return high if low == -high else (low, high)


def overridden(given: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` over `given`. Turning the moving average off takes its other options with it."""
    dropped = AVERAGE_DETAILS if changes.get("ema_decay", True) is None else ()
    return {name: value for name, value in given.items() if name not in dropped} | dict(changes)


def _check_state_bits(name: str, value: Any) -> int:
    if (bits := int(POSITIVE_COUNT(name, value))) not in (8, 16, 32):
        raise InvalidValueError(f"{name} must be 32, 16 or 8, got {value!r}")
    return bits


class SharedOptions(Configurable):
    learning_rate: LearningRate = option(
        check_learning_rate, "A number, a schedule, or a function of (step) or of (weight name, step).", default=0.001
    )
    like: str | None = option(
        optional(one_of(*FRAMEWORK_CONVENTIONS)), "Take this framework's formula and defaults.",
        default=None, kw_only=True,
    )  # fmt: skip
    engine: str = option(
        one_of(*ENGINES), "What runs the update.",
        default="auto", kw_only=True, spans_groups=True,
    )  # fmt: skip
    state_bits: int = option(
        _check_state_bits, "Store the rule's slots in 16 or 8 bits, rounded without bias. 32 keeps them exact.",
        default=32, kw_only=True, native=False,
    )  # fmt: skip
    weight_decay: float = option(NON_NEGATIVE, "λ, the strength of the decay.", default=0.0, kw_only=True)
    weight_decay_mode: str = option(
        one_of(*DECAY_MODES), "l2: g ← g + λw. decoupled: w ← (1 − ηλ)w. unscaled: w ← (1 − λ)w.",
        default="l2", kw_only=True,
    )  # fmt: skip
    include_in_weight_decay: Patterns = option(
        check_patterns, "Weights that decay even if excluded. Given alone: the only ones that decay.",
        default=(), kw_only=True,
    )  # fmt: skip
    exclude_from_weight_decay: Patterns = option(
        check_patterns, "Weights that do not decay.",
        default=(), kw_only=True,
    )  # fmt: skip
    cautious: bool = option(
        flag, "Move only the values whose step goes down the gradient, and those further by as much.",
        default=False, kw_only=True, native=False,
    )  # fmt: skip
    gradient_scale: float = option(NON_NEGATIVE, "Factor on every gradient.", default=1.0, kw_only=True)
    maximize: bool = option(flag, "Step up the gradient.", default=False, kw_only=True)
    clip_value: float | tuple[float, float] | None = option(
        optional(_check_clip_value), "Limit on each gradient value, on both sides, or its (lowest, highest).",
        default=None, kw_only=True,
    )  # fmt: skip
    clip_norm: float | None = option(
        optional(POSITIVE), "Limit on the norm of each gradient.",
        default=None, kw_only=True,
    )  # fmt: skip
    global_clip_norm: float | None = option(
        optional(POSITIVE), "Limit on the norm of all gradients together.",
        default=None, kw_only=True, spans_groups=True,
    )  # fmt: skip
    clip_after_decay: bool = option(
        flag, "An l2 decay is added first, so that g + λw is what is clipped and measured.",
        default=False, kw_only=True, native=False,
    )  # fmt: skip
    track_global_norm: bool = option(
        flag, "Measure `global_norm` even when no other option needs it.",
        default=False, kw_only=True, spans_groups=True,
    )  # fmt: skip
    track_norms: bool = option(
        flag, "Measure each weight's gradient, update, value and trust ratio, for `norms()`.",
        default=False, kw_only=True, spans_groups=True, native=False,
    )  # fmt: skip
    accumulate_steps: int = option(
        POSITIVE_COUNT, "Update once in this many calls, with the mean of their gradients.",
        default=1, kw_only=True, spans_groups=True,
    )  # fmt: skip
    skip_nonfinite: bool = option(
        flag, "Skip an update whose gradients hold NaN or infinity.",
        default=False, kw_only=True, spans_groups=True,
    )  # fmt: skip
    ema_decay: float | None = option(
        optional(UP_TO_ONE), "Keep a moving average of the weights, with this decay.",
        default=None, kw_only=True, spans_groups=True,
    )  # fmt: skip
    ema_warmup: bool = option(
        flag, "Cap the average's decay at (1 + k)/(10 + k), k updates after its start.",
        default=False, kw_only=True, spans_groups=True,
    )  # fmt: skip
    ema_start_step: int = option(
        COUNT, "Until this many updates are done, the average is the weight itself.",
        default=0, kw_only=True, spans_groups=True,
    )  # fmt: skip
    ema_init: str = option(
        one_of("weights", "zero"), "What the average starts from.",
        default="weights", kw_only=True, spans_groups=True,
    )  # fmt: skip
    ema_covers: str | None = option(
        optional(one_of("model", "weights", "updated")),
        "What is averaged in an update: the weights and a model's running statistics, the weights, or those that have "
        "a gradient. None: the first or, under `like`, what that framework averages.",
        default=None, kw_only=True, spans_groups=True,
    )  # fmt: skip
    lazy: bool | Patterns = option(
        _check_lazy, "Weights (True: all) of which only the rows that have a gradient are updated.",
        default=False, kw_only=True,
    )  # fmt: skip
    sparse_update: str = option(
        one_of(*SPARSE_UPDATES),
        "A sparse gradient of a weight that is not `lazy` acts as the dense one, lazily, or decays only its rows.",
        default="dense", kw_only=True,
    )  # fmt: skip
    step_counting: str = option(
        one_of("per_weight", "shared"), "The t of bias corrections: the weight's own updates, or the optimizer's.",
        default="per_weight", kw_only=True,
    )  # fmt: skip
    schedule_origin: int = option(
        COUNT, "The step that the learning rate is read at for the first update.",
        default=0, kw_only=True,
    )  # fmt: skip
    groups: list[Group] | tuple[Group, ...] = option(
        check_groups, "Weights with their own options, rate or optimizer, or frozen.",
        default=(), kw_only=True, spans_groups=True,
    )  # fmt: skip

    conventions: ClassVar[dict[str, dict[str, Any]]] = {}
    """For each `like=` that has this optimizer, the options that it changes."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = vars(cls).get("conventions")
        if own is not None:
            cls.conventions = {like: FRAMEWORK_CONVENTIONS[like] | values for like, values in own.items()}

    @classmethod
    def resolved(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every option's value: the default, unless `like` changes it, unless it is given."""
        like = given.get("like")
        if like is not None and like not in cls.conventions:
            others = ", ".join(map(repr, cls.conventions)) or "none"
            raise InvalidValueError(f"like={like!r} has no {cls.__name__}; those that have it: {others}")
        values = {name: declared.default for name, declared in cls.options.items()}
        values |= cls.conventions[like] if like else {}
        values |= given
        for name in AVERAGE_DETAILS:
            if values["ema_decay"] is None and values[name] != cls.options[name].default:
                raise InvalidValueError(f"{name} needs ema_decay, which turns the moving average on")
        return values
