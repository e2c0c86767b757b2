"""Reading a live `torch.optim` optimizer and its scheduler."""

import copy
import functools
import math
import warnings
from typing import Any

import torch
from torch.optim import lr_scheduler

from unifiedopt import schedules
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.interop.takeover import authors
from unifiedopt.interop.takeover.rates import Replay, check_in_step, follows_a_metric, portable_rate
from unifiedopt.interop.takeover.snapshot import Handover, Snapshot, Trained, identify
from unifiedopt.interop.takeover.spelling import Native, cannot_carry
from unifiedopt.schedules import Schedule
from unifiedopt.weights.tree import flat_tree, without_wrappers

from .models import WRAPPERS
from .spelling import KERNEL_KEYS, in_our_names, with_group_state


def snapshot(handover: Handover) -> Snapshot | None:
    optimizer = handover.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        return None
    handover.takes("torch", "scheduler")
    native = identify("torch", optimizer, ("torch.optim", "schedulefree.", "prodigyopt."), authors.PACKAGED)
    _check_complete(native, optimizer)
    groups = optimizer.param_groups
    if not handover.settings_only and any(group["k"] for group in groups if group.get(authors.TRAIN_MODE) is False):
        raise cannot_carry("this optimizer in eval mode", "the weights are not those that it trains; call its train()")
    counts = [int(state["step"]) for state in optimizer.state.values() if "step" in state]
    counts += [group["k"] for group in groups if native in authors.PACKAGED]
    step = max(counts, default=None if optimizer.state or native.name == "SGD" else 0)
    rates: list[Any]
    multipliers = [1.0] * len(groups)
    if handover.learning_rate is not None:
        rates, multipliers = [handover.learning_rate] * len(groups), _ratios(groups)
    elif handover.scheduler is not None:
        step, rates = _scheduled(optimizer, handover.scheduler, step)
    elif any("initial_lr" in group for group in groups):
        raise cannot_carry(
            "this optimizer's rate",
            "a scheduler drives it; use uo.from_native(optimizer, weights, scheduler=...), or learning_rate=...",
        )
    else:
        rates = [float(group["lr"]) for group in groups]

    trained = []
    for group, rate, multiplier in zip(groups, rates, multipliers):
        options = native.read({name: group[name] for name in optimizer.defaults}) | {"learning_rate": rate}
        for weight in group["params"]:
            state = with_group_state(native, optimizer.state.get(weight, {}), groups, group, weight)
            trained.append(_with_state(Trained(weight, native, options, multiplier), state))
    names = [without_wrappers(name, WRAPPERS) for group in groups for name in group.get("param_names", ())]
    tree = handover.tree or flat_tree([item.weight for item in trained], names or None)
    return Snapshot(tree, trained, step or 0, counted=step is not None)


def _check_complete(native: Native, optimizer: Any) -> None:
    for name in optimizer.defaults:
        if name not in (*native.spelled, *native.only, *KERNEL_KEYS, *authors.PROGRESS):
            raise cannot_carry(f"{native.path}({name}=...)", "unifiedopt does not know this argument")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise cannot_carry("this optimizer's step hooks", "remove them, and call them around apply_gradients")
    if any("max_momentum" in group for group in optimizer.param_groups):
        raise cannot_carry("a momentum that a scheduler cycles", "only the rate can follow a schedule here")


def _with_state(item: Trained, state: dict[str, Any]) -> Trained:
    own = in_our_names(item.native, state, item.weight)
    for name, value in own.items():
        if name == "step":
            item.count = int(value)
        elif name == "mu_product" or isinstance(value, float):
            item.running[name] = float(value)
        elif name not in item.native.slots.values():
            raise cannot_carry(f"the state {name!r} of {item.native.path}", "unifiedopt has no place for it")
        else:
            item.slots[name] = value
    if not own:
        item.count = 0
    elif item.count is None and item.options.get("dampening"):
        item.count = 1  # SGD counts nothing, and dampening needs to know only that the first step is past
    return item


def _ratios(groups: list[dict[str, Any]]) -> list[float]:
    """Each group's rate in relation to the first's."""
    rates = [float(group.get("initial_lr", group["lr"])) for group in groups]
    if not rates[0] and any(rates):
        raise InvalidValueError("learning_rate stands for the first group's rate, which is 0 while another's is not")
    return [rate / rates[0] if rate else float(not rates[0]) for rate in rates]


def _scheduled(optimizer: Any, scheduler: Any, updates: int | None) -> tuple[int, list[Any]]:
    name = type(scheduler).__name__
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise InvalidTypeError(f"scheduler must be one from torch.optim.lr_scheduler, got {name}")
    if scheduler.optimizer is not optimizer:
        raise InvalidValueError("scheduler belongs to another optimizer")
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        raise follows_a_metric(name)
    chained = isinstance(scheduler, lr_scheduler.ChainedScheduler)
    step = (scheduler._schedulers[0] if chained else scheduler).last_epoch
    check_in_step(name, step, updates)

    stand_in = torch.optim.SGD([torch.zeros(())])
    stand_in.param_groups = [copy.deepcopy({**group, "params": []}) for group in optimizer.param_groups]
    twin = copy.deepcopy(scheduler, {id(optimizer): stand_in})
    replay = Replay(name, step, _rates(optimizer), functools.partial(_advance, twin))
    end = _end(scheduler)
    return step, [
        portable_rate(replay, index, functools.partial(_translate, scheduler, group), end, _last_phase(scheduler))
        for index, group in enumerate(optimizer.param_groups)
    ]


def _end(scheduler: Any) -> float:
    """OneCycleLR refuses to go past its last step."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        return float([0, *scheduler._milestones][-1] + _end(scheduler._schedulers[-1]))
    return getattr(scheduler, "total_steps", math.inf)


def _last_phase(scheduler: Any) -> int:
    if not isinstance(scheduler, lr_scheduler.SequentialLR):
        return 0
    return int([0, *scheduler._milestones][-1]) + _last_phase(scheduler._schedulers[-1])


def _rates(optimizer: Any) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _advance(scheduler: Any) -> list[float]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that the stand-in optimizer has made no step
        scheduler.step()
    return _rates(scheduler.optimizer)


def _translate(s: Any, group: dict[str, Any]) -> Schedule | None:
    base = float(group["initial_lr"])
    match type(s):
        case lr_scheduler.ExponentialLR:
            return schedules.Exponential(base, 1, s.gamma)
        case lr_scheduler.StepLR:
            return schedules.Exponential(base, s.step_size, s.gamma, staircase=True)
        case lr_scheduler.MultiStepLR:
            boundaries = sorted(s.milestones)
            passed = [sum(s.milestones[b] for b in boundaries[:n]) for n in range(len(boundaries) + 1)]
            return schedules.ManualSteps(boundaries, [base * s.gamma**n for n in passed])
        case lr_scheduler.ConstantLR:
            return schedules.ManualSteps([s.total_iters], [base * s.factor, base])
        case lr_scheduler.LinearLR:
            return schedules.Warmup(base * s.end_factor, s.total_iters, base * s.start_factor)
        case lr_scheduler.PolynomialLR:
            return schedules.Polynomial(base, s.total_iters, power=s.power)
        case lr_scheduler.CosineAnnealingLR if base:
            return schedules.Cosine(base, s.T_max, final_fraction=s.eta_min / base, rebound=True)
        case lr_scheduler.CosineAnnealingWarmRestarts if base:
            return schedules.CosineRestarts(base, s.T_0, s.T_mult, final_fraction=s.eta_min / base)
        case lr_scheduler.OneCycleLR if base and group["min_lr"]:
            peak, phases = float(group["max_lr"]), s._schedule_phases
            rising = (phases[0]["end_step"] + 1) / s.total_steps
            shape = "cosine" if s._anneal_func_type == "cos" else "linear"
            return schedules.OneCycle(
                peak, s.total_steps, rising, peak / base, base / float(group["min_lr"]), shape, len(phases) == 3
            )
        case lr_scheduler.SequentialLR:
            parts = [_translate(part, group) for part in s._schedulers]
            return None if None in parts else schedules.Join(parts, s._milestones)
    return None
