"""Reading a live `paddle.optimizer` optimizer and its scheduler."""

import copy
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import lr
from paddle.regularizer import L2Decay

from unifiedopt import schedules
from unifiedopt.adapters.math import Tensor
from unifiedopt.interop.takeover.rates import Replay, check_in_step, follows_a_metric, portable_rate
from unifiedopt.interop.takeover.snapshot import Handover, Snapshot, Trained, identify
from unifiedopt.interop.takeover.spelling import Native, cannot_carry
from unifiedopt.program.slots import MASTER
from unifiedopt.rates import LearningRate
from unifiedopt.schedules import Schedule
from unifiedopt.weights.tree import flatten

POWERS = {
    "beta2_pow_acc": ("beta_2", 1),
    "beta2_pow": ("beta_2", 0),
    "beta1_pow_acc": ("beta_1", 1),
    "beta1_pow": ("beta_1", 0),
}
"""Paddle keeps βᵗ in place of t. For each: the option that is its base, and how many updates it is ahead."""
NEGLIGIBLE_POWER = 1e-30  # float32 underflows soon after, and the bias correction is exactly 1 long before
OWN_DECAY = ("AdamW", "Lamb", "LarsMomentumOptimizer")
"""Their decay is part of the rule. That of the others is a regularizer."""


def snapshot(handover: Handover) -> Snapshot | None:
    optimizer = handover.optimizer
    if not isinstance(optimizer, paddle.optimizer.Optimizer):
        return None
    handover.takes("Paddle")
    native = identify("paddle", optimizer, ("paddle.optimizer", "paddle.incubate.optimizer"))
    if not optimizer._param_groups:
        raise cannot_carry("an optimizer of a static graph", "unifiedopt updates tensors in dynamic mode")
    groups = optimizer._param_groups
    groups = groups if isinstance(groups[0], dict) else [{"params": groups}]
    state = _accumulators(optimizer)
    trained = []
    for group in groups:
        for weight in group["params"]:
            item = _settings(native, optimizer, group, weight)
            if len(groups) > 1 and item.options.get("global_clip_norm"):
                raise cannot_carry("ClipGradByGlobalNorm with several groups", "Paddle takes one norm for each group")
            trained.append(item)

    step = max([_add_state(item, optimizer, state) for item in trained])
    counted = all(item.count is not None for item in trained)
    rate = optimizer._learning_rate if handover.learning_rate is None else handover.learning_rate
    if isinstance(rate, lr.LRScheduler):
        check_in_step(type(rate).__name__, rate.last_epoch, step if counted or step > rate.last_epoch else None)
        step, rate, counted = rate.last_epoch, _scheduled(rate), True
    if native.name == "NAdam" and not (counted or handover.step or handover.settings_only):
        raise cannot_carry("NAdam's warm-up", "the power of beta2 has underflowed and hides the count; pass step=")
    for item in trained:
        item.options["learning_rate"] = rate
    return Snapshot(handover.tree or flatten([item.weight for item in trained]), trained, step, counted=counted)


def _setting(optimizer: Any, group: Mapping[str, Any], name: str) -> Any:
    """A group's value. A step leaves that of the last group in the optimizer's attributes."""
    grouped = isinstance(optimizer._param_groups[0], dict)
    if grouped and name == "grad_clip":
        return group[name]
    if grouped and name in optimizer._default_dict:
        return group.get(name, optimizer._default_dict[name])
    return getattr(optimizer, f"_{name}", getattr(optimizer, name, None))


def _settings(native: Native, optimizer: Any, group: Mapping[str, Any], weight: Tensor) -> Trained:
    setting = functools.partial(_setting, optimizer, group)
    own_decay = native.name in OWN_DECAY
    apart = ("learning_rate", *(() if own_decay else ("weight_decay",)))
    values = {name: setting(name) for name in (*native.spelled, *native.only) if name not in apart}
    if not getattr(weight, "need_clip", True):
        values["grad_clip"] = None
    item = Trained(weight, native, native.read(values))
    item.multiplier = float((getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0))

    regularizer = getattr(weight, "regularizer", None)
    l2 = _l2(optimizer.regularization if regularizer is None else regularizer)
    if native.name == "Momentum" and regularizer is None:
        l2 += setting("regularization_coeff")
    if not own_decay:
        item.options["weight_decay"] = l2
    elif l2:
        raise cannot_carry(f"a regularizer under {native.name}", "that makes two kinds of decay for one weight")

    if native.name == "AdamW":
        decays, ratio = setting("apply_decay_param_fun"), setting("lr_ratio")
        item.decays = decays is None or bool(decays(weight.name))
        item.multiplier *= 1.0 if ratio is None else float(ratio(weight))
    elif native.name == "Lamb":
        excluded = setting("exclude_from_weight_decay_fn")
        item.decays = excluded is None or not excluded(weight)
    elif native.name == "LarsMomentumOptimizer":
        item.decays = not any(part in weight.name for part in setting("exclude_from_weight_decay"))
    return item


def _l2(regularizer: Any) -> float:
    if regularizer is not None and type(regularizer) is not L2Decay:
        raise cannot_carry(type(regularizer).__name__, "unifiedopt has L2 decay only; add the penalty to the loss")
    return 0.0 if regularizer is None else float(regularizer._coeff)


def _accumulators(optimizer: Any) -> dict[str, Tensor]:
    """By "weight_accumulator". What `set_state_dict` loads waits in a holder until the next step."""
    waiting = {re.sub(r"_\d+$", "", name): value for name, value in optimizer._accumulators_holder.items()}
    live = {f"{w}_{name}": cell for name, cells in optimizer._accumulators.items() for w, cell in cells.items()}
    return waiting | live


def _add_state(item: Trained, optimizer: Any, state: Mapping[str, Tensor]) -> int:
    """Returns the least number of updates that the weight can have had."""
    master = optimizer._master_weights.get(item.weight.name)
    owner = item.weight if master is None else master
    prefix = f"{owner.name}_{optimizer._name}_" if optimizer._name else f"{owner.name}_"

    def number(name: str) -> float:
        return float(state[prefix + name].flatten()[0])

    item.slots = {ours: state[prefix + name] for name, ours in item.native.slots.items() if prefix + name in state}
    if master is not None:
        item.slots[MASTER] = master
    if prefix + "mu_product" in state:
        item.running["mu_product"] = number("mu_product")
    powers = [
        (item.options[base], number(name), ahead) for name, (base, ahead) in POWERS.items() if prefix + name in state
    ]
    if not powers:
        item.count = 0 if "beta1" in item.native.spelled else None
        return 0
    base, power, ahead = max(powers)
    if power < NEGLIGIBLE_POWER:
        return int(math.log(NEGLIGIBLE_POWER, base)) - ahead if base else 0
    # Some kernels round β to float32, and others do not.
    exponents = [math.log(power, b) for b in (base, float(np.float32(base)))]
    exponent = exponents[1] if owner.dtype != paddle.float64 else min(exponents, key=lambda t: abs(t - round(t)))
    item.count = round(exponent) - ahead
    for base, power, ahead in powers:
        if not math.isclose(power, base ** (item.count + ahead), rel_tol=1e-3, abs_tol=1e-4):
            raise cannot_carry("the powers of beta1 and beta2", "they fit no one step count, so a beta has changed")
    return item.count


def _scheduled(scheduler: Any) -> LearningRate:
    name = type(scheduler).__name__
    if isinstance(scheduler, lr.ReduceOnPlateau):
        raise follows_a_metric(name)
    twin = copy.deepcopy(scheduler)
    twin.verbose = False
    replay = Replay(name, scheduler.last_epoch, [float(scheduler())], functools.partial(_advance, twin))
    return portable_rate(replay, 0, functools.partial(_translate, scheduler), last_phase=_last_phase(scheduler))


def _last_phase(scheduler: Any) -> int:
    is_warmup = isinstance(scheduler, lr.LinearWarmup)
    return scheduler.warmup_steps + _last_phase(scheduler.learning_rate) if is_warmup else 0


def _advance(scheduler: Any) -> list[float]:
    scheduler.step()
    return [float(scheduler())]


def _translate(s: Any) -> Schedule | None:
    match type(s):
        case lr.ExponentialDecay:
            return schedules.Exponential(s.base_lr, 1, s.gamma)
        case lr.NaturalExpDecay:
            return schedules.Exponential(s.base_lr, 1, math.exp(-s.gamma))
        case lr.StepDecay:
            return schedules.Exponential(s.base_lr, s.step_size, s.gamma, staircase=True)
        case lr.MultiStepDecay:
            return schedules.ManualSteps(s.milestones, [s.base_lr * s.gamma**n for n in range(len(s.milestones) + 1)])
        case lr.PiecewiseDecay:
            return schedules.ManualSteps(s.boundaries, s.values)
        case lr.InverseTimeDecay:
            return schedules.InverseTime(s.base_lr, 1, s.gamma)
        case lr.PolynomialDecay:
            return schedules.Polynomial(s.base_lr, s.decay_steps, s.end_lr, s.power, s.cycle)
        case lr.NoamDecay if s.last_epoch:  # at step 0 Paddle's rate is 0
            return schedules.Offset(schedules.Transformer(s.base_lr, s.d_model, s.warmup_steps), 1)
        case lr.CosineAnnealingDecay if s.base_lr:
            return schedules.Cosine(s.base_lr, s.T_max, final_fraction=s.eta_min / s.base_lr, rebound=True)
        case lr.CosineAnnealingWarmRestarts if s.base_lr:
            return schedules.CosineRestarts(s.base_lr, s.T_0, s.T_mult, final_fraction=s.eta_min / s.base_lr)
        case lr.LinearWarmup:
            after = _translate(s.learning_rate) if isinstance(s.learning_rate, lr.LRScheduler) else s.learning_rate
            climb = schedules.Warmup(s.end_lr, s.warmup_steps, s.start_lr)
            return None if after is None else schedules.Join([climb, after], [s.warmup_steps])
    return None
