"""TensorLayerX's optimizer interface over one of ours."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from unifiedopt.adapters import registry
from unifiedopt.dropin.tensorlayerx import clipping, position
from unifiedopt.dropin.tensorlayerx.lr import LRScheduler, is_scheduler
from unifiedopt.dropin.tensorlayerx.names import names_of
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.options import OTHER_SPELLINGS
from unifiedopt.rates import TensorRate
from unifiedopt.weights.pairs import Pairs, check_argument_order, columns, is_same_list
from unifiedopt.weights.tree import Tree, flat_tree


class DropIn:
    """Takes TensorLayerX's arguments and, by keyword, every option of the optimizer behind it.

    Both kinds can be read and set as attributes. Any other attribute, such as `averaged`, is that optimizer's.
    """

    _rule: ClassVar[type[Optimizer]]
    _preset: ClassVar[Mapping[str, Any]]
    _unified: Optimizer
    _scheduler: Any = None
    _followed: tuple[Any, Any] = (None, None)
    """What the scheduler last gave, and the `learning_rate` that was made of it."""
    _grad_clip: Any = None
    _pairs: Pairs | None = None
    """Those of the last `gradient`, until they are applied."""
    _tree: Tree | None = None
    """The weights of the last step, if they change in place. Finding their names can be slow."""

    def __init_subclass__(cls, rule: type[Optimizer] | None = None, preset: Mapping[str, Any] = {}) -> None:
        if rule is None:  # a user's subclass
            return
        signature = inspect.signature(cls)

        @functools.wraps(cls.__init__)
        def __init__(self: DropIn, *args: Any, **kwargs: Any) -> None:
            self._start(signature, args, kwargs)

        cls._rule, cls._preset, cls.__doc__ = rule, preset, cls.__doc__ or rule.__doc__
        cls.__init__ = __init__  # type: ignore[assignment]

    def _start(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            positional = signature.bind(*args).arguments
        except TypeError as error:
            raise InvalidTypeError(f"{type(self).__name__}({', '.join(signature.parameters)}): {error}") from None
        given: dict[str, Any] = {}
        for name, value in (*positional.items(), *kwargs.items()):
            if self._option(name) in given:
                raise InvalidTypeError(f"{type(self).__name__} got two values for {name}")
            given[self._option(name)] = value
        values = {self._option(name): one.default for name, one in signature.parameters.items()} | given
        grad_clip, scheduler = values.pop("grad_clip"), None
        if is_scheduler(values["learning_rate"]):
            scheduler = values.pop("learning_rate")
        if values["weight_decay"] is None:  # as TensorLayerX takes it on Paddle
            values["weight_decay"] = 0.0
        clip = clipping.options_of(grad_clip)
        if twice := clip.keys() & given.keys() - {"clip_after_decay"}:
            raise InvalidTypeError(f"grad_clip sets {min(twice)}, which is given too")
        self._unified = self._rule(**clip | dict(self._preset) | values)
        self._scheduler, self._grad_clip = scheduler, grad_clip
        self._follow()

    @classmethod
    def _option(cls, name: str) -> str:
        """Our spelling of an argument."""
        ours = cls._rule.synonyms.get(name) or OTHER_SPELLINGS.get(name, name)
        return ours if name not in cls._rule.options and ours in cls._rule.options else name

    # Settings

    @property
    def unified(self) -> Optimizer:
        """The optimizer behind this one, at the scheduler's present rate."""
        self._follow()
        return self._unified

    def _follow(self) -> None:
        if (scheduler := self._scheduler) is None:
            return
        if isinstance(
            scheduler, LRScheduler
        ):  # a step in tf.function runs no Python, so it must be told of each change
            scheduler.notify(self._follow)
        rate, (last, made) = scheduler(), self._followed
        if rate is not last or self._unified.learning_rate is not made:
            # TensorLayerX's own schedulers change one tensor in place, which a traced step can read.
            backend = None if isinstance(rate, numbers.Real) else registry.owner(rate)
            self._unified.learning_rate = TensorRate(rate) if backend and backend.in_place else rate
            self._followed = rate, self._unified.learning_rate

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "unified":
            raise AttributeError(name)
        if name == "grad_clip":
            return self._grad_clip
        return self._scheduler if name == "lr" and self._scheduler else getattr(self.unified, self._option(name))

    def __setattr__(self, name: str, value: Any) -> None:
        option = self._option(name)
        if option == "learning_rate":
            if not is_scheduler(value):
                self._unified.learning_rate = value
            self._scheduler = value if is_scheduler(value) else None
            self._follow()
        elif option == "grad_clip":
            new = self._rule.checked((), clipping.options_of(value))
            for key in new.keys() | clipping.options_of(self._grad_clip).keys():
                setattr(self._unified, key, self._preset.get(key, new.get(key, self._rule.options[key].default)))
            self._grad_clip = value
        elif option in self._rule.options and "_unified" in vars(self):
            setattr(self._unified, option, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pairs": None, "_tree": None}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        self._follow()

    def __repr__(self) -> str:
        return f"<TensorLayerX's interface to {self.unified!r}>"

    # Training

    def gradient(
        self, loss: Callable[..., Any] | Any, weights: Any, return_grad: bool = True, grad_clip: Any = None
    ) -> list[Any] | None:
        """One gradient for each weight, or None where the loss does not use it.

        `grad_clip` clips them at once, and so before the optimizer's own decay and clipping.
        """
        clip = None if grad_clip is None else clipping.ours(grad_clip)
        pairs = self._unified.gradient(loss, weights)
        self._pairs = pairs = clip.of_pairs(pairs) if clip else pairs
        return list(pairs.flat_gradients) if return_grad else None

    def apply_gradients(self, grads_and_vars: Any = None) -> Any:
        """Apply (gradient, weight) pairs, or else those of the last `gradient`, and return the weights."""
        last = self._pairs
        if grads_and_vars is not None:
            gradients, weights = columns(grads_and_vars)
        elif last is not None:
            gradients, weights = last.flat_gradients, last.tree.leaves
        else:
            raise InvalidValueError("there is nothing to apply: pass zip(gradients, weights), or call gradient first")
        tree = self._named(weights, gradients, last.tree if last else None)
        self._pairs = None
        return self.unified.apply_gradients(Pairs(tree, gradients, None))

    def compile(self, loss: Callable[..., Any], has_aux: bool = False) -> Callable[..., tuple[Any, ...]]:
        """As `uo.Optimizer.compile`. Each call runs at the scheduler's present rate."""
        compiled = self._unified.compile(loss, has_aux)

        def step(weights: Any, *args: Any) -> tuple[Any, ...]:
            self._follow()
            return compiled(weights, *args)

        return step

    def _named(self, weights: list[Any], gradients: list[Any], differentiated: Tree | None) -> Tree:
        is_plain = differentiated is None or differentiated.structure == (list, len(weights), None)
        if differentiated and not is_plain and is_same_list(weights, differentiated.leaves):
            self._tree = None
            return differentiated  # a model or a dict, which has its own names
        if self._tree and is_same_list(weights, self._tree.leaves):
            return self._tree
        tree = flat_tree(weights)
        check_argument_order(tree, gradients, "each pair must be (gradient, weight)")
        if tree.backend().in_place:
            state = stepper_of(self._unified).state
            known = state.names_by_identity()
            # State that was loaded without its weights waits for them under the names that it was saved with.
            if not (state.waiting and state.waiting.keys() <= set(tree.names)):
                is_known = all(id(weight) in known for weight in weights)
                tree = flat_tree(weights, [known[id(weight)] for weight in weights] if is_known else names_of(weights))
            self._tree = tree
        return tree

    # Checkpoints

    def scheduler_state(self) -> dict[str, Any] | None:
        """The position of the scheduler, if there is one, as plain data."""
        return position.read(self._scheduler) if self._scheduler else None

    def prepare_scheduler(self, saved: Any, new_rate: Any = None) -> Callable[[], None]:
        """Check a result of `scheduler_state`, and return the function that goes on from it after a load."""
        if new_rate is not None:
            return lambda: setattr(self, "lr", new_rate)
        move = position.prepare(self._scheduler, saved) if self._scheduler and saved is not None else None

        def resume() -> None:
            if move:
                move()
            self._tree = None
            self._follow()

        return resume

    def state_dict(self, weights: Any = None) -> dict[str, Any]:
        """As `uo.Optimizer.state_dict`, with the scheduler's position."""
        return self.unified.state_dict(weights) | {"scheduler": self.scheduler_state()}

    def load_state_dict(self, state: Mapping[str, Any], weights: Any = None) -> Any:
        resume = self.prepare_scheduler(state.get("scheduler") if isinstance(state, Mapping) else None)
        weights = self._unified.load_state_dict(state, weights)
        resume()
        return weights
