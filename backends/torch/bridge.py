"""`as_torch`: a `torch.optim.Optimizer` whose step is ours."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import optimizer as torch_optimizer

from unifiedopt.adapters import registry
from unifiedopt.adapters.fallback import attempt
from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.interop.link import Link
from unifiedopt.optimizer import Optimizer
from unifiedopt.step import editing
from unifiedopt.step.in_backward import Block, updating
from unifiedopt.weights.tree import flatten, without_wrappers

from . import shards, streams
from .bridge_groups import COUNTERS, REFERENCE, ParamGroups
from .bridge_state import LentState
from .memory import PRIVATE
from .models import GRADIENT, WRAPPERS
from .scaling import TakesScale
from .spelling import DropIn, ParamGroup, main_arguments, native_of

__all__ = ["DropIn", "UnifiedOptimizer", "bridge", "main_arguments", "native_of"]

PRECISION = "matmul_precision"
"""A state dict notes that its rule had this option. One from before it keeps exact products."""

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
        self._groups = ParamGroups(self._link, drop_in)
        self._state = self._groups.state = LentState(self._link, self._groups)
        self._names: dict[int, str] = {}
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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if _is_compiling():
            return torch.compiler.disable(self._hooked_step)(closure)
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(_GLOBAL_HOOKS) or _is_profiling():
            return self._hooked_step() if closure is None else self._hooked_step(closure)
        return self._step(closure)

    # torch would wrap every step in a profiler range, which takes as long as a small update.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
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
        if (overflow := vars(self).get("found_inf")) is None:
            stepper.apply(tree, gradients)
        else:
            stepper.apply_scaled(tree, gradients, vars(self).get("grad_scale"), torch.as_tensor(overflow))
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
        with updating(self._link.stepper, tree, bucket_bytes, constrains=False) as update:
            yield
        if update.trained:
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
                groups[start:] = [piece for group in groups[start:] for piece in self._split(group)]
                self._sync()
        except Exception:
            del groups[start:]
            raise
        finally:
            self._names.clear()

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
        link, groups = self._link, self.param_groups if self._groups.needs_counters() else []
        link.stepper.check_whole()
        for place, group in enumerate(groups):
            unlisted = dict(enumerate(map(self._state.unlisted, link.enrol(group["params"]))))
            more: dict[str, Any] = {"weights": {position: own for position, own in unlisted.items() if own}}
            more["statistics"] = link.statistics(self._groups.tree) if group is groups[0] and self._groups.tree else {}
            more[PRECISION] = PRECISION in self._groups.base(link.sections[place].place).values
            group[COUNTERS] = link.counters() + ((more,) if any(more.values()) else ())
        try:
            with self.register_state_dict_post_hook(lambda _, saved: self._list_frozen(saved), prepend=True):
                return super().state_dict()  # type: ignore[no-any-return]
        finally:
            for group in groups:
                group[COUNTERS] = link.counters()

    def _list_frozen(self, saved: dict[str, Any]) -> None:
        """A distributed checkpoint wants state for every weight that has a gradient, even one that a group freezes."""
        for group, keys in zip(self.param_groups, saved["param_groups"]) if saved["state"] else ():
            for weight, key in zip(group["params"], keys["params"]):
                entry = None if key in saved["state"] or not weight.requires_grad else self._link.entry(weight)
                if entry and self._link.stepper.recipes.of(entry.name) is None:
                    saved["state"][key] = {}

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
                self._restore(saved, previous)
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

    def _restore(self, saved: dict[str, Any], previous: list[ParamGroup]) -> None:
        link, groups, states = self._link, self._groups, {}
        counters, statistics = self.param_groups[0].get(COUNTERS), dict[str, Any]()
        rates = []  # a graph goes on reading the tensors that it has captured
        for old, new in zip(previous, self.param_groups) if groups.is_watched else ():
            if isinstance(rate := old.get("lr"), torch.Tensor):
                rates.append((rate, float(new["lr"])))
                new["lr"] = rate
        for section, group, keys in zip(link.sections, self.param_groups, saved["param_groups"]):
            base, more = groups.base(section.place), dict(*group.get(COUNTERS, ())[3:])
            needed = main_arguments(base.rule).keys() & base.keys
            if missing := needed - group.keys() - {"weight_decay"}:  # torch's Rprop has none
                raise InvalidValueError(f"this state dict is of another optimizer: it lacks {sorted(missing)}")
            if COUNTERS not in group and not groups.drop_in:
                group |= base.torchs_formula(link.optimizer.given)
            if COUNTERS in group and PRECISION in base.values and not more.get(PRECISION):
                group[PRECISION] = link.optimizer.given.get(PRECISION, "highest")
            for key in groups.strays(group) if COUNTERS in group else ():  # these had no effect on the saved run
                del group[key]
            group.pop(COUNTERS, None)
            group |= {COUNTERS: link.counters()} if groups.needs_counters() else {}
            statistics |= more.get("statistics", {})
            for position, (key, entry) in enumerate(zip(keys["params"], link.enrol(group["params"]))):
                states[entry] = (saved["state"].get(key) or {}) | more.get("weights", {}).get(position, {})
        groups.follow(self.param_groups)
        self._state.load(states, counters and counters[:3], statistics)
        for rate, value in rates:
            rate.fill_(value)
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        self._state.others = {key: saved["state"][key] for key in saved["state"].keys() - set(keys)}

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
