"""`as_torch`: a `torch.optim.Optimizer` whose step is ours."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import optimizer as torch_optimizer

from unifiedopt.adapters import registry
from unifiedopt.adapters.fallback import attempt
from unifiedopt.errors import InvalidTypeError, UnsupportedError
from unifiedopt.interop.link import Link, model_behind
from unifiedopt.optimizer import Optimizer
from unifiedopt.step import editing
from unifiedopt.step.in_backward import Block, updating
from unifiedopt.weights.tree import flatten, without_wrappers

from . import bridge_saving, shards, streams, trainers
from .bridge_groups import COUNTERS, REFERENCE, ParamGroups
from .bridge_state import LentState
from .memory import PRIVATE
from .models import GRADIENT, WRAPPERS
from .scaling import TakesScale
from .spelling import DropIn, ParamGroup, main_arguments, native_of

__all__ = ["DropIn", "UnifiedOptimizer", "bridge", "main_arguments", "native_of"]

_is_compiling = torch.compiler.is_compiling


def _observers() -> tuple[Any, Any]:
    hooks = torch_optimizer._global_optimizer_pre_hooks, torch_optimizer._global_optimizer_post_hooks
    return hooks, torch._C._autograd._profiler_enabled


_GLOBAL_HOOKS, _is_profiling = attempt(PRIVATE, _observers) or ([True], bool)


class UnifiedOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Lightning wraps an optimizer in a subclass that only forwards reads, so what changes is kept in helpers."""

    state: Any
    param_groups: list[ParamGroup]
    _step_supports_amp_scaling = TakesScale()

    def __init__(self, params: Any, optimizer: Optimizer, drop_in: DropIn | None = None) -> None:
        self._link = Link(optimizer, registry.load("torch"))
        trainers.check_not_partitioned(self._link.stepper.recipes.rules())
        self._groups = ParamGroups(self._link, drop_in)
        self._state = self._groups.state = LentState(self._link, self._groups)
        self._names: dict[int, str] = {}
        self._note_source(params)
        params = [{"params": params}] if isinstance(params, torch.nn.Module | Mapping) else params
        torch.optim.Optimizer.__init__(self, params, {})
        self.state = self._state
        self._take_groups(0)
        first = self._groups.tree.names[0] if self._groups.tree else ""
        self._groups.fill(self.defaults, len(optimizer.groups), first)
        self.defaults.pop(REFERENCE, None)

    @property
    def unified(self) -> Optimizer:
        """The unifiedopt optimizer that makes the steps and holds the state."""
        return self._link.optimizer

    def train(self) -> None:
        """Give the model the weights that a schedule-free rule trains. With other rules there is nothing to do."""
        if follower := self._link.follower:
            if not follower.is_driven:
                self._follow()
            follower.train()

    def eval(self) -> None:
        """Give the model the weights that a schedule-free rule is evaluated and saved with, until `train`."""
        self._sync()
        if follower := self._link.follower:
            follower.modes.evaluate()

    def _note_source(self, params: Any) -> None:
        if (model := model_behind(params, torch.nn.Module)) is not None:
            self._link.sources = [*self._link.sources, model]

    def _follow(self) -> None:
        if follower := self._link.follower:
            own = trainers.calling_model({id(weight) for group in self.param_groups for weight in group["params"]})
            models = [own] if own is not None else [*follower.models, *self._link.known_models()]
            follower.follow(list(map(trainers.unwrapped, models)))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if _is_compiling():
            return torch.compiler.disable(self._hooked_step)(closure)
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(_GLOBAL_HOOKS) or _is_profiling():
            return self._hooked_step() if closure is None else self._hooked_step(closure)
        return self._step(closure)

    # torch would wrap every step in a profiler range, which takes as long as a small update.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, follower = None, self._link.follower
        if closure is not None:
            if follower:
                follower.modes.check_training()
            with torch.enable_grad():
                loss = closure()
        groups, stepper = self._groups, self._link.stepper
        if is_capturing := streams.is_capturing():
            with streams.outside_capture():
                self._sync()
                groups.watch()
        else:
            self._sync()
        if (tree := groups.tree) is None:
            return loss
        gradients = list(map(GRADIENT, tree.leaves))
        if self._link.has_updated:
            self._link.has_updated = False
            if all(gradient is None for gradient in gradients):
                return loss
        if groups.are_halted() and not (is_capturing or stepper.state.traced or self.state) and _are_zeros(gradients):
            self.make_state()  # this is how torch.distributed.checkpoint and others ask for it, and no update
            return loss
        if follower:
            follower.before_step()
        if (overflow := vars(self).get("found_inf")) is None:
            stepper.apply(tree, gradients)
        else:
            stepper.apply_scaled(tree, gradients, vars(self).get("grad_scale"), torch.as_tensor(overflow))
        if follower:
            follower.after_step(tree.leaves, gradients)
        if not stepper.state.traced:
            groups.show_schedules()
        return loss

    def in_backward(self, bucket_bytes: int | None = None) -> AbstractContextManager[None]:
        """A block whose `loss.backward()` makes the update, and frees each gradient as it goes.

        The `step()` that follows has nothing left to apply. At most `bucket_bytes` of gradients wait.
        """
        return Block(self._in_backward, bucket_bytes)

    def _in_backward(self, bucket_bytes: int | None) -> Iterator[None]:
        if self._optimizer_step_pre_hooks:
            raise UnsupportedError("with in_backward the update would come before this optimizer's step pre-hooks")
        self._sync()
        if (tree := self._groups.tree) is None:
            yield
            return
        if follower := self._link.follower:
            follower.before_step()
        with updating(self._link.stepper, tree, bucket_bytes, constrains=False) as update:
            yield
        if update.trained:
            if follower:
                follower.after_step(tree.leaves, tree.leaves)
            self._link.has_updated = self._opt_called = True  # torch's schedulers look for the second
            self._groups.show_schedules()

    def _steps_alone(self) -> bool:
        """Whether no other code is part of `step`. That would see scaled gradients, and run after an overflow.

        accelerate, for one, patches the method to learn of an overflow. torch's schedulers only note the call.
        """
        patch = vars(self).get("step")
        is_own = patch is None or hasattr(patch, "_wrapped_by_lr_sched") or getattr(patch, "__self__", None) is self
        has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
        return is_own and type(self).step is UnifiedOptimizer.step and not has_hooks

    def make_state(self) -> None:
        """Give every trainable weight its state, which otherwise its first gradient does."""
        self._sync()
        if self._groups.tree:
            with self._link.in_any_mode():
                editing.init(self._link.stepper, self._groups.tree, afresh=False)

    _hooked_step = torch.optim.Optimizer.profile_hook_step(_step)

    def _sync(self) -> None:
        self._groups.follow(self.param_groups)
        state = self._state
        if self.state is not state:  # replaced, as in `optimizer.state = defaultdict(dict)`
            replacement = dict(self.state)
            state.clear()
            state.update(replacement)
            self.state = state
        if state.lent:
            state.take_back()

    def add_param_group(self, param_group: ParamGroup) -> None:
        """As in torch. "params" can be a model. Weights in different `uo.Group`s get a param group each."""
        names: Sequence[str] = ()
        self._note_source(param_group.get("params") if isinstance(param_group, dict) else None)
        if isinstance(param_group, dict) and isinstance(param_group.get("params"), torch.nn.Module | Mapping):
            tree = flatten(param_group["params"])
            self._link.models += tree.owners
            param_group, names = param_group | {"params": tree.leaves}, tree.names
        defaults = dict(self.defaults)
        self.defaults.clear()  # they depend on the optimizer's group that the weights are in
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults.update(defaults)
        names = names or [without_wrappers(name, WRAPPERS) for name in param_group.get("param_names", ())]
        self._names.update(zip(map(id, param_group["params"]), names))
        if defaults:  # the constructor takes all groups at once
            self._take_groups(len(self.param_groups) - 1)

    def _take_groups(self, start: int) -> None:
        groups = self.param_groups
        weights = [weight for group in groups for weight in group["params"]]
        try:
            with self._link.enrolling():
                self._link.enrol(weights, [self._names.get(id(w), str(place)) for place, w in enumerate(weights)])
                self._link.learn(weights)
                groups[start:] = [piece for group in groups[start:] for piece in self._split(group)]
                self._sync()
        except Exception:
            del groups[start:]
            raise
        finally:
            self._names.clear()
        self._follow()

    def _split(self, group: ParamGroup) -> list[ParamGroup]:
        link = self._link
        positions: dict[int, list[int]] = {}
        for position, entry in enumerate(link.enrol(group["params"])):
            positions.setdefault(link.place(entry), []).append(position)
        if self._groups.needs_counters():
            group[COUNTERS] = link.counters()
        if len(positions) < 2:
            return [group]
        listed = group.keys() & {"params", "param_names"}
        return [
            {key: [value[p] for p in own] if key in listed else copy.copy(value) for key, value in group.items()}
            for _, own in sorted(positions.items())
        ]

    def state_dict(self) -> dict[str, Any]:
        self._sync()
        complete = functools.partial(bridge_saving.complete, self._groups, self.param_groups)
        with (
            bridge_saving.with_counters(self._groups, self.param_groups),
            self.register_state_dict_post_hook(lambda _, saved: complete(saved), prepend=True),
        ):
            return super().state_dict()  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It may be one of torch's own optimizers'. Float32 state stays float32, and a refused call changes nothing."""
        self._sync()
        saved: dict[str, Any] = {}
        previous = self.param_groups

        def withhold_state(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
            saved.update(state_dict)  # torch would convert it to the weights' dtype
            return state_dict | {"state": {}}

        def restore(_: Any) -> None:
            self.state = self._state
            try:
                bridge_saving.restore(self._groups, self.param_groups, previous, saved)
            except Exception:
                self.param_groups = previous
                self._sync()
                raise
            for old, new in zip(previous, self.param_groups):  # wrappers hold on to the list and its dicts
                old.clear()
                old.update(new)
            self.param_groups = previous
            self._sync()

        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    __setstate__ = torch.optim.Optimizer.__setstate__  # that of a drop-in's other base would edit the state

    def __getstate__(self) -> dict[str, Any]:
        self._sync()
        helpers = {name: getattr(self, name) for name in ("_link", "_groups", "_state", "_names")}
        return super().__getstate__() | helpers  # type: ignore[no-any-return]


def _are_zeros(gradients: list[Any]) -> bool:
    given = [shards.local(gradient) for gradient in gradients if gradient is not None]
    return bool(given) and all(gradient.layout is torch.strided and not gradient.any() for gradient in given)


def bridge(optimizer: Optimizer, params: Any) -> UnifiedOptimizer:
    if params is None:
        raise InvalidTypeError("params must be a model, or an iterable of tensors or of param groups; got None")
    return UnifiedOptimizer(params, optimizer)
