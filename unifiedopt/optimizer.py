"""The interface that every optimizer shares, and the options that all of them take."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnifiedOptError
from unifiedopt.groups import Group, check_groups
from unifiedopt.options import (
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_COUNT,
    UP_TO_ONE,
    Configurable,
    flag,
    one_of,
    option,
    optional,
)
from unifiedopt.patterns import Patterns, check_patterns
from unifiedopt.rates import LearningRate, check_learning_rate
from unifiedopt.step import averaging
from unifiedopt.step.recipes import Recipes
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.gradient import Differentiator
from unifiedopt.weights.pairs import Pairs, check_argument_order, split_pairs
from unifiedopt.weights.tree import flatten

RULES: dict[str, type["Optimizer"]] = {}
"""Every optimizer by its lower-case name, simplest first. Defining a subclass adds it."""

ENGINES = ("auto", "fused", "native", "ops", "reference")
DECAY_MODES = ("l2", "decoupled", "unscaled")

FRAMEWORK_CONVENTIONS: dict[str, dict[str, Any]] = {
    "torch": {},
    "keras": {"step_counting": "shared", "weight_decay_mode": "decoupled"},
    "paddle": {},
    "optax": {"step_counting": "shared"},
    "tf1": {"step_counting": "shared", "sparse_update": "lazy"},
    "tf2": {"step_counting": "shared"},
    "djl": {"step_counting": "shared", "schedule_origin": 1},
}
"""What `like=` sets for all of a framework's optimizers. Each class adds its own in `conventions`."""


@dataclass(frozen=True)
class Slot:
    """One array of a rule's state."""

    initial: float = 0.0
    shape: tuple[int, ...] | None = None
    """None: the weight's."""


def _check_lazy(name: str, value: Any) -> Any:
    return value if isinstance(value, bool) else check_patterns(name, flag(name, value) if value is None else value)


class Optimizer(Configurable):
    """Base of every optimizer. A subclass declares its options, `slots` and `update`, and nothing else."""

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
    gradient_scale: float = option(NON_NEGATIVE, "Factor on every gradient.", default=1.0, kw_only=True)
    clip_value: float | None = option(
        optional(POSITIVE), "Limit on each gradient value, on both sides.",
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
    track_global_norm: bool = option(
        flag, "Measure `global_norm` even when no other option needs it.",
        default=False, kw_only=True, spans_groups=True,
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
    lazy: bool | Patterns = option(
        _check_lazy, "Weights (True: all) of which only the rows that have a gradient are updated.",
        default=False, kw_only=True,
    )  # fmt: skip
    sparse_update: str = option(
        one_of("dense", "lazy", "lazy_decay"),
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

    equation: ClassVar[str]
    paper: ClassVar[str]
    conventions: ClassVar[dict[str, dict[str, Any]]] = {}
    """For each `like=` that has this optimizer, the options that it changes."""
    uses_shape: ClassVar[bool] = False
    """The rule reads `h.shape` or works along axes, so it cannot be applied to some rows alone."""
    follows_axis_order: ClassVar[bool] = False
    """The rule takes its axes from `rules.parts.axis_order`, so it can go on after a checkpoint turned a weight."""

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        """The state that the rule keeps for one weight, given the options `h`."""
        return {}

    @staticmethod
    def decay_strength(h: Any) -> Any:
        """This weight's λ. Any other option that it reads must have a name that ends in `weight_decay`."""
        return h.weight_decay

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        """The rule: rebind the slots of `s` and return the new weight. See `step.update.Hyper` for `h`."""
        raise NotImplementedError

    def __init_subclass__(cls, enrol: bool = True) -> None:
        super().__init_subclass__()
        own = vars(cls).get("conventions")
        if own is not None:
            cls.conventions = {like: FRAMEWORK_CONVENTIONS[like] | values for like, values in own.items()}
        if enrol:
            RULES.setdefault(cls.__name__.lower(), cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if self.update is Optimizer.update:
            raise InvalidTypeError(f"{type(self).__name__} has no rule; use an optimizer such as uo.Adam")
        self._given = self.checked(args, kwargs)
        self._values = self.resolved(self._given)
        self._stepper = Stepper(Recipes(self))
        self._differentiate = Differentiator()

    # Settings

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
        for name in ("ema_warmup", "ema_start_step", "ema_init"):
            if values["ema_decay"] is None and values[name] != cls.options[name].default:
                raise InvalidValueError(f"{name} needs ema_decay, which turns the moving average on")
        return values

    @property
    def given(self) -> dict[str, Any]:
        """The options that were passed or set explicitly."""
        return dict(self._given)

    def settings(self) -> dict[str, Any]:
        """The value of every option."""
        return dict(self._values)

    def _set_option(self, name: str, value: Any) -> None:
        given = self._given | {name: value}
        values = self._values | {name: value} if name == "learning_rate" else self.resolved(given)
        self._change_settings(name, given, values)

    def _change_settings(self, name: str, given: dict[str, Any], values: dict[str, Any]) -> None:
        previous = self._given, self._values
        self._given, self._values = given, values
        try:
            self._stepper.settings_changed(name)
        except UnifiedOptError:
            self._given, self._values = previous
            self._stepper.settings_changed(name)
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        # `opt.lr = 0.1` must not pass for a change of the rate.
        if name[0] != "_" and not hasattr(type(self), name):
            raise InvalidTypeError(self.unknown_option(name))
        object.__setattr__(self, name, value)

    def set_group(self, index: int, **changes: Any) -> None:
        """Change some arguments of one group, such as its `learning_rate`."""
        groups = list(self.groups)
        if COUNT("index", index) >= len(groups):
            raise InvalidValueError(f"index is {index}, but this optimizer has {len(groups)} groups")
        groups[index] = groups[index].replace(**changes)
        self.groups = groups

    def learning_rate_at(self, step: int, name: str | None = None) -> float:
        """The rate of update number `step`, the first being 0. With `name`: that weight's rate."""
        name = name and self._stepper.recipes.known_as(name)
        return float(self._stepper.recipes.rate_of(name).at(HOST, int(COUNT("step", step)), name))

    def __copy__(self) -> "Optimizer":
        """An independent optimizer, with a copy of the state, for the same weights."""
        return copy.deepcopy(self, {id(entry.weight): entry.weight for entry in self._stepper.state.entries.values()})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"

    # Training

    def gradient(self, loss: Callable[..., Any] | Tensor, weights: Any, *args: Any, has_aux: bool = False) -> Pairs:
        """The (weight, gradient) pairs of `loss(weights, *args)`, or of a loss that is already computed.

        With `has_aux`, the callable returns `(loss, aux)`, and `aux` is kept as `pairs.aux`.
        """
        return self._differentiate(loss, flatten(weights), args, flag("has_aux", has_aux))

    def apply_gradients(self, gradients: Any, weights: Any = None) -> Any:
        """Apply pairs, or `gradients` to `weights`, and return the weights in the structure they came in."""
        if weights is not None:
            tree = flatten(weights)
            flat = tree.flatten_gradients(gradients)
            if not self._stepper.state.entries:
                check_argument_order(tree, flat)
        elif type(gradients) is Pairs:
            tree, flat = gradients.tree, gradients.flat_gradients
        else:
            tree, flat = split_pairs(gradients, self._differentiate.recent, self._stepper.state)
        updated = self._stepper.apply(tree, flat)
        if backend := self._stepper.state.backend:
            backend.constrain(self._stepper, tree, flat)
        self._differentiate.recent = None
        return tree.source if updated is None else tree.rebuild(updated)

    def record(self) -> contextlib.AbstractContextManager[Any]:
        """Compute a loss inside this block to pass it to `gradient` on TensorFlow. Harmless elsewhere."""
        return registry.recording(self)

    # What the steps leave behind

    @property
    def step_count(self) -> int:
        """Updates applied so far. Skipped ones, and calls that only accumulate, do not count."""
        return self._stepper.clock.report("step", int)  # type: ignore[no-any-return]

    @property
    def skipped_steps(self) -> int:
        return self._stepper.clock.report("skipped", int)  # type: ignore[no-any-return]

    @property
    def global_norm(self) -> float | None:
        """The norm of all gradients of the last update, before global clipping, if it was measured."""
        return self._stepper.clock.report("global_norm", float) if self._stepper.measures else None

    @property
    def engine_in_use(self) -> str | None:
        """The engine of the last update; "fused+native" where the weights were split between them."""
        plan = self._stepper.plan
        return "+".join(sorted({runner.engine for runner in plan.runners})) or None if plan else None

    @property
    def kernels_in_use(self) -> list[str]:
        """What ran the last update, in more detail: "numba", "xla", "ops", or a native optimizer's name."""
        plan = self._stepper.plan
        return sorted({runner.kernel for runner in plan.runners}) if plan else []

    def state(self) -> dict[str, dict[str, np.ndarray[Any, Any]]]:
        """A copy of each weight's state, by weight name and slot name. It is the same for every engine."""
        return self._stepper.state.to_numpy()

    def averages(self) -> dict[str, Tensor]:
        """A copy of the moving averages, by weight name."""
        return averaging.averages(self._stepper)

    @contextlib.contextmanager
    def averaged(self, weights: Any) -> Iterator[Any]:
        """Yield `weights` holding their moving averages. The trained values are back when the block ends."""
        with averaging.swapped_in(self._stepper, flatten(weights)) as averaged:
            yield averaged

    # Moving in and out. These modules import this one, and most runs need none of them.

    def to_config(self) -> dict[str, Any]:
        """The settings as plain data, which `uo.from_config` reads back."""
        from unifiedopt.config import to_config

        return to_config(self)

    def state_dict(self, weights: Any = None) -> dict[str, Any]:
        """What a checkpoint holds, in memory."""
        from unifiedopt.checkpoint import state_dict

        return state_dict(self, weights)

    def load_state_dict(self, state: Mapping[str, Any], weights: Any = None) -> Any:
        """Take over the result of `state_dict`."""
        from unifiedopt.checkpoint import load_state_dict

        return load_state_dict(self, state, weights)

    def as_torch(self, params: Any) -> Any:
        """A `torch.optim.Optimizer` over `params` that steps with these settings."""
        return registry.load("torch").bridge(self, params)

    def as_paddle(self, params: Any) -> Any:
        """A `paddle.optimizer.Optimizer` over `params` that steps with these settings."""
        return registry.load("paddle").bridge(self, params)

    def as_keras(self) -> Any:
        """A Keras optimizer, for `model.compile`, that steps with these settings."""
        return registry.load("tensorflow").bridge(self, None)

    def as_optax(self, learning_rate: Any = None) -> Any:
        """The pure form: an `optax.GradientTransformation` with these settings.

        `learning_rate` replaces the optimizer's, and can be an optax schedule or a traced value.
        """
        return registry.load("jax").bridge(self, learning_rate)
