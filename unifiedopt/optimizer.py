"""The interface that every optimizer shares."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnifiedOptError
from unifiedopt.groups import edit_in_place
from unifiedopt.options import COUNT, flag
from unifiedopt.shared_options import SharedOptions
from unifiedopt.step import averaging
from unifiedopt.step.recipes import Recipes
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.gradient import Differentiator
from unifiedopt.weights.pairs import Pairs, check_argument_order, split_pairs
from unifiedopt.weights.tree import flatten

RULES: dict[str, type["Optimizer"]] = {}
"""Every optimizer by its lower-case name, simplest first. Defining a subclass adds it."""


@dataclass(frozen=True)
class Slot:
    """One array of a rule's state."""

    initial: float = 0.0
    shape: tuple[int, ...] | None = None
    """None: the weight's."""


class Optimizer(SharedOptions):
    """Base of every optimizer. A subclass declares its options, `slots` and `update`, and nothing else."""

    equation: ClassVar[str]
    paper: ClassVar[str]
    uses_shape: ClassVar[bool] = False
    """The rule reads `h.shape` or works along axes, so it cannot be applied to some rows alone."""
    follows_axis_order: ClassVar[bool] = False
    """The rule takes its axes from `rules.parts.axis_order`, so it can go on after a checkpoint turned a weight."""
    _in_group = False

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

    @property
    def given(self) -> dict[str, Any]:
        """The options that were passed or set explicitly."""
        return dict(self._given)

    def settings(self) -> dict[str, Any]:
        """The value of every option."""
        return dict(self._values)

    def _set_option(self, name: str, value: Any) -> None:
        if self._in_group:
            raise edit_in_place(name)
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

    if not TYPE_CHECKING:  # which would take it to mean that any attribute can be set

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
        """The rate of update number `step`, the first being 0. With `name`: that weight's, or 0 if it is frozen."""
        recipes, step = self._stepper.recipes, int(COUNT("step", step))
        if name is None:
            return float(recipes.rates[-1].at(HOST, step))
        recipe = recipes.of(name)
        return float(recipe.rate.at(HOST, step, recipe.choice.rate_name)) if recipe else 0.0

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
        """What ran the last update, in more detail: "numba", "triton", "xla", "ops", or a native optimizer."""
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
