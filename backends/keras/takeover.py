"""Reading a live Keras optimizer."""

from typing import Any

import keras
from keras.optimizers import schedules as theirs

from unifiedopt import schedules
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError, UnifiedOptError
from unifiedopt.interop.takeover.natives import KERAS_SHARED, NATIVES
from unifiedopt.interop.takeover.snapshot import Handover, Snapshot, Trained, identify
from unifiedopt.interop.takeover.spelling import Native, cannot_carry
from unifiedopt.program.slots import ACCUMULATED, AVERAGE
from unifiedopt.rates import LearningRate
from unifiedopt.schedules import Schedule
from unifiedopt.weights.tree import flatten

from . import support
from .rates import as_written

MODULES = ("keras.src.optimizers", "keras.src.backend.torch.optimizers")


def snapshot(handover: Handover) -> Snapshot | None:
    optimizer = handover.optimizer
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        return None
    handover.takes("Keras")
    native = identify("keras", optimizer, MODULES)
    models = support(keras.backend.backend()).MODELS
    if optimizer.built:
        weights = list(optimizer._trainable_variables)
    elif handover.tree:
        weights = [leaf if (own := models.variable_of(leaf)) is None else own for leaf in handover.tree.leaves]
    elif handover.settings_only:
        weights = [keras.Variable("zeros", (2, 2))]
    else:
        raise InvalidValueError("this Keras optimizer is not built, so it knows no weights; pass them as weights")

    window = optimizer.gradient_accumulation_steps or 1
    step, pending = divmod(int(optimizer._iterations.numpy()), window)
    rate = _rate(optimizer, window) if handover.learning_rate is None else handover.learning_rate
    shared = {"learning_rate": rate} | _averaging(optimizer, window)
    values = {name: getattr(optimizer, name) for name in (*native.spelled, *native.only) if name != "learning_rate"}
    options = native.read(values) | shared

    trained = []
    for index, weight in enumerate(weights):
        _check_plain(weight)
        item = Trained(models.weight_of(weight), native, options, count=step)
        lists = dict(native.slots)
        if native.name == "Muon" and optimizer._should_use_adamw(weight):
            item, lists = _muon_fallback(item, optimizer, shared), {"momentums": "m", "adam_velocities": "v"}
        if optimizer.use_ema and step:
            lists["_model_variables_moving_average"] = AVERAGE
        if optimizer.built:
            item.decays = optimizer._use_weight_decay(weight)
            item.slots = {
                ours: getattr(optimizer, n)[index].value for n, ours in lists.items() if getattr(optimizer, n, None)
            }
        else:
            item.decays = not optimizer._is_excluded_from_weight_decay(weight)
        if native.name == "SGD" and "b" in item.slots:
            item.slots["b"] = -item.slots["b"]  # Keras adds its buffer to the weight
        if pending:
            # Keras unscales each gradient as it comes, and we unscale their mean.
            share = (optimizer.loss_scale_factor or 1.0) / window
            item.slots[ACCUMULATED] = optimizer._accumulated_gradients[index].value * share
        if native.name == "Nadam" and optimizer.built:
            item.running["mu_product"] = float(optimizer._u_product.numpy())
        trained.append(item)
    return Snapshot(handover.tree or flatten(weights), trained, step, pending)


def _check_plain(weight: Tensor) -> None:
    name = repr(getattr(weight, "path", getattr(weight, "name", "a weight")))
    if getattr(weight, "overwrite_with_gradient", False):
        raise cannot_carry(name, "it is overwritten with its gradient")


def _averaging(optimizer: Any, window: int) -> dict[str, Any]:
    if not optimizer.use_ema:
        return {}
    if optimizer.ema_overwrite_frequency:
        raise cannot_carry("ema_overwrite_frequency", "unifiedopt never replaces the weights by their average")
    if window > 1:
        why = "Keras averages at every call, and unifiedopt at updates"
        raise cannot_carry("use_ema with gradient_accumulation_steps", why)
    # Keras's average starts from the weights after the first update.
    return {"ema_decay": optimizer.ema_momentum, "ema_start_step": 2}


def _muon_fallback(item: Trained, optimizer: Any, shared: dict[str, Any]) -> Trained:
    """Keras gives AdamW to embeddings and excluded layers too, so these weights become a group with that rule."""
    adamw: Native = NATIVES["keras"]["AdamW"]
    ratio = float(optimizer.adam_lr_ratio)
    if not ratio:
        raise cannot_carry("adam_lr_ratio=0", "its weights would decay without a step")
    values = {name: getattr(optimizer, name) for name in ("epsilon", *KERAS_SHARED)}
    values |= {"beta_1": optimizer.adam_beta_1, "beta_2": optimizer.adam_beta_2}
    values["weight_decay"] = (optimizer.adam_weight_decay or 0.0) / ratio  # the ratio scales the step alone
    return Trained(item.weight, adamw, adamw.read(values) | shared, ratio, count=item.count)


class KerasSchedule:
    """A Keras schedule as a function of our step. It counts calls, of which the last in a window updates."""

    def __init__(self, schedule: Any, window: int) -> None:
        self._schedule, self._window = schedule, window

    def __call__(self, step: int) -> float:
        return float(self._schedule(keras.ops.convert_to_tensor((step + 1) * self._window - 1, "int")))

    def __repr__(self) -> str:
        return f"<Keras's {type(self._schedule).__name__}>"


def _rate(optimizer: Any, window: int) -> LearningRate:
    rate = optimizer._learning_rate
    if isinstance(rate, theirs.LearningRateSchedule):
        try:
            return (window == 1 and _translate(rate)) or KerasSchedule(rate, window)
        except UnifiedOptError:  # arguments that Keras takes and our schedule does not
            return KerasSchedule(rate, window)
    if callable(rate):
        raise cannot_carry("a rate that is a function of nothing", "pass the rate by update as learning_rate=")
    return as_written(rate.numpy())


def _translate(s: Any) -> Schedule | None:
    match type(s):
        case theirs.ExponentialDecay:
            return schedules.Exponential(s.initial_learning_rate, s.decay_steps, s.decay_rate, s.staircase)
        case theirs.InverseTimeDecay:
            return schedules.InverseTime(s.initial_learning_rate, s.decay_steps, s.decay_rate, s.staircase)
        case theirs.PiecewiseConstantDecay:
            return schedules.ManualSteps(list(s.boundaries), list(s.values), switch="after")
        case theirs.PolynomialDecay:
            return schedules.Polynomial(s.initial_learning_rate, s.decay_steps, s.end_learning_rate, s.power, s.cycle)
        case theirs.CosineDecay if s.warmup_target is None:
            return schedules.Cosine(s.initial_learning_rate, s.decay_steps, final_fraction=s.alpha)
        case theirs.CosineDecay:
            total = s.warmup_steps + s.decay_steps
            return schedules.Cosine(s.warmup_target, total, s.warmup_steps, s.initial_learning_rate, 0, s.alpha)
        case theirs.CosineDecayRestarts:
            return schedules.CosineRestarts(s.initial_learning_rate, s.first_decay_steps, s._t_mul, s._m_mul, s.alpha)
    return None
