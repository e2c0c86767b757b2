"""The interface that every optimizer shares."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from unifiedopt.adapters import keras, registry
from unifiedopt.adapters.compilers import is_compiling, uncompiled
from unifiedopt.adapters.layout import Matrix
from unifiedopt.adapters.math import HOST, Namespace, Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnifiedOptError, UnsupportedError
from unifiedopt.groups import edit_in_place
from unifiedopt.options import COUNT, flag
from unifiedopt.program.slots import IDENTITY, Running, Slot
from unifiedopt.shared_options import SharedOptions
from unifiedopt.step import averaging, editing, norms
from unifiedopt.step.compiled import CompiledStep
from unifiedopt.step.in_backward import Block, StepInBackward, direct
from unifiedopt.step.recipes import Recipes
from unifiedopt.step.shared import shared_numbers
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.gradient import Differentiator
from unifiedopt.weights.pairs import Pairs, check_argument_order, split_pairs
from unifiedopt.weights.tree import flatten

__all__ = ["IDENTITY", "RULES", "Optimizer", "Running", "Slot", "stepper_of"]

RULES: dict[str, type["Optimizer"]] = {}
"""Every optimizer by its lower-case name, simplest first. Defining a subclass adds it."""


class _OnFirstUse:
    """JAX rebuilds an optimizer from its arrays in every jitted call, and most of those are only passed on.

    Such an optimizer has `_unpack`, which sets the attributes that this stands in for.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None:
            return self
        vars(optimizer)["_unpack"](optimizer)
        return vars(optimizer)[self._name]


class Optimizer(SharedOptions):
    """Base of every optimizer. A subclass declares its options, `slots` and `update`, and nothing else."""

    equation: ClassVar[str]
    paper: ClassVar[str]
    uses_shape: ClassVar[bool] = False
    """The rule reads `h.shape` or works along axes, so it cannot be applied to some rows alone."""
    follows_axis_order: ClassVar[bool] = False
    """The rule takes its axes from `rules.parts.axis_order`, so it can go on after a checkpoint transposed a weight."""
    common_options: ClassVar[tuple[str, ...]] = ()
    """Those that shared running numbers depend on, so that no group may have other values."""
    evaluation: ClassVar[Callable[[Namespace, Tensor, Any, Any], Tensor] | None] = None
    """Of (xp, w, s, h), in a rule that trains at one point and is evaluated at another. `averaged` gives that one."""
    if not TYPE_CHECKING:
        _given, _values, _stepper, _differentiate = (_OnFirstUse() for _ in range(4))

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        """The state that the rule keeps for one weight, given the options `h`."""
        return {}

    @staticmethod
    def running(h: Any) -> dict[str, Running]:
        """The numbers that the rule keeps for one weight, or for all."""
        return {}

    @staticmethod
    def advance(xp: Namespace, h: Any) -> dict[str, Tensor]:
        """The running numbers after update `h.t`."""
        return {}

    @staticmethod
    def totals(h: Any) -> dict[str, Callable[..., Tensor]]:
        """Functions of (xp, w, g, s, h). Each is summed over all values of all weights before the update reads it."""
        return {}

    @classmethod
    def sums_over_weights(cls) -> bool:
        return cls.totals is not Optimizer.totals

    @staticmethod
    def route(name: str, matrix: Matrix | None, options: Mapping[str, Any]) -> dict[str, Any]:
        """What a weight's name, and its place in a model, add to its `h`. No value may be a float."""
        return {}

    @classmethod
    def reads_models(cls) -> bool:
        return cls.route is not Optimizer.route

    @staticmethod
    def rate(xp: Namespace, h: Any) -> Tensor:
        """From the schedule's `h.lr`, the one that the decay and the rule get."""
        return h.lr

    @staticmethod
    def decay_strength(h: Any) -> Any:
        """This weight's λ. Any other option that it reads must have a name that ends in `weight_decay`."""
        return h.weight_decay

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        """The rule: rebind the slots of `s` and return the new weight. See `program.stages.Hyper` for `h`."""
        raise NotImplementedError

    def __init_subclass__(cls, enrol: bool = True) -> None:
        super().__init_subclass__()
        if enrol:
            RULES.setdefault(cls.__name__.lower(), cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if self.update is Optimizer.update:
            raise InvalidTypeError(f"{type(self).__name__} has no rule; use an optimizer such as uo.Adam")
        self._start(self.checked(args, kwargs))
        registry.enrol(self)

    def _start(self, given: dict[str, Any]) -> None:
        self._given, self._values = given, self.resolved(given)
        self._stepper = Stepper(Recipes(self))
        self._differentiate = Differentiator()

    def __getstate__(self) -> dict[str, Any]:
        names = "_given", "_values", "_stepper", "_differentiate", "_in_group"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        registry.enrol(self)

    # Settings

    def _set_option(self, name: str, value: Any) -> None:
        if self._in_group:
            raise edit_in_place(name)
        given = self._given | {name: value}
        values = self._values | {name: value} if name == "learning_rate" else self.resolved(given)
        self._change_settings(name, given, values)

    def _change_settings(self, name: str, given: dict[str, Any], values: dict[str, Any]) -> None:
        previous, overrides = (self._given, self._values), [rate.override for rate in self._stepper.recipes.rates]
        self._given, self._values = given, values
        try:
            self._stepper.settings_changed(name)
        except UnifiedOptError:
            self._given, self._values = previous
            self._stepper.recipes.refresh()
            for rate, override in zip(self._stepper.recipes.rates, overrides):
                rate.override = override
            self._stepper.forget_plans()
            self._stepper.settings_changed("settings")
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
            return float(recipes.rates[-1].in_force(HOST, step))
        recipe = recipes.of(name)
        return float(recipe.rate.in_force(HOST, step, recipe.choice.rate_name)) if recipe else 0.0

    def __copy__(self) -> "Optimizer":
        """An independent optimizer, with a copy of the state, for the same weights."""
        if "_copy" in vars(self):  # its arrays may be traced
            return vars(self)["_copy"](self)  # type: ignore[no-any-return]
        return copy.deepcopy(self, {id(entry.weight): entry.weight for entry in self._stepper.state.entries.values()})

    def __repr__(self) -> str:
        try:
            given = self._given
        except InvalidValueError as error:  # JAX has rebuilt it around other leaves
            return f"<{type(self).__name__}: {error}>"
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    # Training

    def gradient(
        self,
        loss: Callable[..., Any] | Tensor,
        weights: Any,
        *args: Any,
        has_aux: bool = False,
        retain_graph: bool = False,
    ) -> Pairs:
        """The (weight, gradient) pairs of `loss(weights, *args)`, or of a loss that is already computed.

        With `has_aux`, the callable returns `(loss, aux)`, and `aux` is kept as `pairs.aux`. With `retain_graph`,
        another loss of the same forward pass can follow.
        """
        if is_compiling():
            return uncompiled(Optimizer.gradient)(
                self, loss, weights, *args, has_aux=has_aux, retain_graph=retain_graph
            )
        return self._differentiate(
            loss, flatten(weights), args, flag("has_aux", has_aux), flag("retain_graph", retain_graph)
        )

    def apply_gradients(self, gradients: Any, weights: Any = None) -> Any:
        """Apply pairs, or `gradients` to `weights`, and return the weights in the structure they came in."""
        if is_compiling():
            return uncompiled(Optimizer.apply_gradients)(self, gradients, weights)
        stepper, differentiate = self._stepper, self._differentiate
        if weights is not None:
            tree = flatten(weights)
            flat = tree.flatten_gradients(gradients)
            if not (stepper.plans or stepper.state.entries):
                check_argument_order(tree, flat)
        elif type(gradients) is Pairs:
            tree, flat = gradients.tree, gradients.flat_gradients
        else:
            tree, flat = split_pairs(
                gradients, differentiate.recent, stepper.recent_ids, stepper.state.names_by_identity
            )
        result = stepper.apply(tree, flat, True)
        differentiate.recent = None  # no call may follow the step: see `interrupts.release`
        return result

    def compile(
        self, loss: Callable[..., Any], has_aux: bool = False, capture: bool = False, in_backward: bool = False
    ) -> Callable[..., tuple[Any, ...]]:
        """Both calls as `step(weights, *args)`, which returns `(weights, loss)`, or `(weights, loss, aux)`.

        On JAX, TensorFlow and MLX it is one compiled program. The state stays this optimizer's.
        With `capture`, on torch with CUDA it is a CUDA graph. Elsewhere there is nothing more to capture.
        With `in_backward`, on torch each gradient is applied and freed during the backward pass.
        """
        if not callable(loss):
            raise InvalidTypeError(f"loss must be a function of (weights, *args), got {type(loss).__name__}")
        # A method, since Python looks for signals after calling any other object, before its result is stored.
        step = CompiledStep(self, loss, flag("has_aux", has_aux), flag("capture", capture)).step
        if flag("in_backward", in_backward) and capture:
            raise UnsupportedError("in_backward cannot be part of a CUDA graph; choose it or capture")
        return StepInBackward(self, loss, has_aux, step).step if in_backward else step

    def in_backward(self, weights: Any, bucket_bytes: int | None = None) -> contextlib.AbstractContextManager[None]:
        """A block whose `loss.backward()` is one update of `weights`. Gradients from before it are dropped.

        On torch, gradients are applied and freed as they come, and at most `bucket_bytes` of them wait.
        """
        return Block(direct, self._stepper, weights, bucket_bytes)

    def init(self, weights: Any) -> "Optimizer":
        """Make the state of `weights` now, which otherwise their first step does. `jax.lax.scan` needs that."""
        editing.init(self._stepper, flatten(weights), afresh=False)
        return self

    def reset(self, weights: Any) -> None:
        """Start the state of `weights` afresh, as that of new weights. Other weights and `step_count` stay."""
        editing.init(self._stepper, flatten(weights), afresh=True)

    def record(self) -> contextlib.AbstractContextManager[Any]:
        """Compute a loss inside this block to pass it to `gradient` on TensorFlow. Harmless elsewhere."""
        return registry.recording(self)

    # What the steps leave behind

    @property
    def step_count(self) -> int:
        """Updates applied so far. Skipped ones, and calls that only accumulate, do not count."""
        return self._stepper.report("step")  # type: ignore[no-any-return]

    @property
    def skipped_steps(self) -> int:
        return self._stepper.report("skipped")  # type: ignore[no-any-return]

    @property
    def global_norm(self) -> float | None:
        """The norm of all gradients of the last update, before global clipping, if it was measured."""
        return self._stepper.report("global_norm") if self._stepper.recipes.measures else None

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
        with self._stepper.turns.taken():
            return self._stepper.state.to_numpy()

    def running_numbers(self) -> dict[str, float]:
        """The numbers that the rule keeps for all weights together, such as Prodigy's "d"."""
        with self._stepper.turns.taken():
            return shared_numbers(self._stepper)

    def norms(self) -> dict[str, norms.Norms]:
        """What `track_norms` measured in each weight's last update, by name. Only this call waits for a device."""
        return norms.read(self._stepper)

    def averages(self) -> dict[str, Tensor]:
        """A copy of the moving averages, by weight name."""
        return averaging.averages(self._stepper)

    @contextlib.contextmanager
    def averaged(self, weights: Any) -> Iterator[Any]:
        """Yield `weights` holding their moving averages, or those of a schedule-free rule, until the block ends."""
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
        return self._bridge("torch", params)

    def as_paddle(self, params: Any) -> Any:
        """A `paddle.optimizer.Optimizer` over `params` that steps with these settings."""
        return self._bridge("paddle", params)

    def as_keras(self) -> Any:
        """A Keras optimizer, for `model.compile`, that steps with these settings."""
        return keras.interop().bridge.bridge(self, None)

    def as_optax(self, learning_rate: Any = None) -> Any:
        """The pure form: an `optax.GradientTransformation` with these settings.

        `learning_rate` replaces the optimizer's, and can be an optax schedule or a traced value.
        """
        return self._bridge("jax", learning_rate)

    def _bridge(self, backend: str, argument: Any) -> Any:
        if (interop := registry.load(backend).interop) is None:
            raise UnsupportedError(f"the {backend} backend has no optimizer interface to plug into")
        return interop.bridge.bridge(self, argument)


def stepper_of(optimizer: Optimizer) -> Stepper:
    """For the library's other layers: the one way to an optimizer's state."""
    return optimizer._stepper
