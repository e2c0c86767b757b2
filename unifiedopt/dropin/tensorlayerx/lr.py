"""`tensorlayerx.optimizers.lr`: rates that move when `step()` is called, whatever the optimizer has done."""

import bisect
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.options import BELOW_ONE, COUNT, NON_NEGATIVE, POSITIVE, POSITIVE_COUNT, Number, one_of

__all__ = [
    "CosineAnnealingDecay",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LRScheduler",
    "LambdaDecay",
    "LinearWarmup",
    "MultiStepDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceOnPlateau",
    "StepDecay",
]

_LAST_EPOCH = Number("an integer >= -1", lambda x: x >= -1, whole=True)


def is_scheduler(value: Any) -> bool:
    """One of these, of TensorLayerX's on any backend, or of Paddle's."""
    return callable(value) and hasattr(value, "last_lr") and hasattr(value, "step")


def number(name: str, value: Any) -> float:
    """A number, or a tensor that holds one, as a float."""
    backend = registry.owner(value)
    if backend and math.prod(value.shape) == 1:
        return float(backend.to_numpy(value).item())
    if backend or isinstance(value, str) or not hasattr(value, "__float__"):
        raise InvalidTypeError(f"{name} must be one number, got {value!r}")
    return float(value)


class LRScheduler:
    """A subclass defines `get_lr`, from `base_lr` and `last_epoch`. Calling a scheduler gives its present rate."""

    _listeners: tuple[weakref.WeakMethod[Callable[[], None]], ...] = ()

    def __init__(self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False) -> None:
        self.base_lr = self.last_lr = NON_NEGATIVE("learning_rate", learning_rate)
        self.last_epoch, self.verbose = _LAST_EPOCH("last_epoch", last_epoch), verbose
        self.step()

    def __call__(self) -> float:
        return self.last_lr

    def step(self, epoch: float | None = None) -> None:
        """Go on to the next epoch, or to this one."""
        self._move(epoch)
        self._set(self.get_lr())

    def get_lr(self) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def notify(self, listener: Callable[[], None]) -> None:
        """Call this method after each change of the rate, for as long as its object lives."""
        if weakref.WeakMethod(listener) not in self._listeners:
            self._listeners = (*(one for one in self._listeners if one()), weakref.WeakMethod(listener))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_listeners": ()}

    def _move(self, epoch: float | None) -> None:
        if epoch is not None:
            NON_NEGATIVE("epoch", epoch)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch

    def _set(self, rate: Any) -> None:
        what = f"the rate of {type(self).__name__}"
        self.last_lr = NON_NEGATIVE(what, number(what, rate))
        if self.verbose:
            print(f"{type(self).__name__}: the rate is {self.last_lr} from epoch {self.last_epoch}")
        for listener in filter(None, (one() for one in self._listeners)):
            listener()


class StepDecay(LRScheduler):
    """Times `gamma` after every `step_size` epochs."""

    def __init__(
        self, learning_rate: float, step_size: int, gamma: float = 0.1, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.step_size, self.gamma = POSITIVE_COUNT("step_size", step_size), BELOW_ONE("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * math.pow(self.gamma, self.last_epoch // self.step_size)


class MultiStepDecay(LRScheduler):
    """Times `gamma` at each of the `milestones`."""

    def __init__(
        self,
        learning_rate: float,
        milestones: Sequence[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.milestones, self.gamma = _rising("milestones", milestones), BELOW_ONE("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** bisect.bisect(self.milestones, self.last_epoch)


class PiecewiseDecay(LRScheduler):
    """`values[i]` before `boundaries[i]`, and the last value after them all."""

    def __init__(
        self, boundaries: Sequence[int], values: Sequence[float], last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.boundaries = _rising("boundaries", boundaries)
        self.values = [NON_NEGATIVE("each of values", value) for value in values]
        if len(self.values) < max(len(self.boundaries), 1):
            raise InvalidValueError(f"{len(self.boundaries)} boundaries need one value more, got {values!r}")
        super().__init__(last_epoch=last_epoch, verbose=verbose)

    def get_lr(self) -> float:
        passed = bisect.bisect(self.boundaries, self.last_epoch)
        return self.values[passed if passed < len(self.boundaries) else -1]


class _ByGamma(LRScheduler):
    def __init__(self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False) -> None:
        self.gamma = NON_NEGATIVE("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)


class ExponentialDecay(_ByGamma):
    """Times `gamma` in every epoch."""

    def get_lr(self) -> float:
        return self.base_lr * math.pow(self.gamma, self.last_epoch)


class NaturalExpDecay(_ByGamma):
    """Times exp(−`gamma`) in every epoch."""

    def get_lr(self) -> float:
        return self.base_lr * math.exp(-self.gamma * self.last_epoch)


class InverseTimeDecay(_ByGamma):
    """Divided by 1 + `gamma` · epoch."""

    def get_lr(self) -> float:
        return self.base_lr / (1 + self.gamma * self.last_epoch)


class PolynomialDecay(LRScheduler):
    """Down to `end_lr` in `decay_steps` epochs. With `cycle`, that span grows by as many whenever it has passed."""

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.decay_steps, self.cycle = POSITIVE("decay_steps", decay_steps), cycle
        self.end_lr, self.power = NON_NEGATIVE("end_lr", end_lr), NON_NEGATIVE("power", power)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        done = self.last_epoch / self.decay_steps
        done = done / max(1, math.ceil(done)) if self.cycle else min(done, 1.0)
        return self.end_lr + (self.base_lr - self.end_lr) * math.pow(1 - done, self.power)


class CosineAnnealingDecay(LRScheduler):
    """Along a cosine, down to `eta_min` in `T_max` epochs and up again in as many."""

    def __init__(
        self, learning_rate: float, T_max: int, eta_min: float = 0, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.T_max, self.eta_min = POSITIVE_COUNT("T_max", T_max), NON_NEGATIVE("eta_min", eta_min)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        height = math.cos(math.pi / 2 * self.last_epoch / self.T_max) ** 2
        return self.eta_min + (self.base_lr - self.eta_min) * height


class NoamDecay(LRScheduler):
    """The Transformer's: a straight rise for `warmup_steps` epochs, then a fall as 1/√epoch."""

    def __init__(
        self, d_model: int, warmup_steps: int, learning_rate: float = 1.0, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.d_model, self.warmup_steps = POSITIVE("d_model", d_model), POSITIVE("warmup_steps", warmup_steps)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        rise = min(self.last_epoch / self.warmup_steps, 1.0)
        return self.base_lr * rise / math.sqrt(self.d_model * max(self.last_epoch, self.warmup_steps))


class LambdaDecay(LRScheduler):
    """Times `lr_lambda(epoch)`."""

    def __init__(
        self, learning_rate: float, lr_lambda: Callable[[Any], float], last_epoch: int = -1, verbose: bool = False
    ) -> None:
        if not callable(lr_lambda):
            raise InvalidTypeError(f"lr_lambda must be a function of the epoch, got {lr_lambda!r}")
        self.lr_lambda = lr_lambda
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.lr_lambda(self.last_epoch)


class LinearWarmup(LRScheduler):
    """From `start_lr` towards `end_lr` for `warmup_steps` epochs, then `learning_rate`: a number or a scheduler."""

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.learning_rate: Any = (
            learning_rate if is_scheduler(learning_rate) else NON_NEGATIVE("learning_rate", learning_rate)
        )
        self.warmup_steps = NON_NEGATIVE("warmup_steps", warmup_steps)
        self.start_lr, self.end_lr = NON_NEGATIVE("start_lr", start_lr), NON_NEGATIVE("end_lr", end_lr)
        if end_lr <= start_lr:
            raise InvalidValueError(f"end_lr must be above start_lr, got {end_lr!r} and {start_lr!r}")
        super().__init__(start_lr, last_epoch, verbose)

    def get_lr(self) -> float:
        if self.last_epoch < self.warmup_steps:
            return self.start_lr + (self.end_lr - self.start_lr) * self.last_epoch / self.warmup_steps
        if not is_scheduler(self.learning_rate):
            return float(self.learning_rate)
        # On TensorFlow and torch, TensorLayerX goes on with that scheduler's second epoch.
        self.learning_rate.step(self.last_epoch - self.warmup_steps + 1)
        return number("learning_rate", self.learning_rate())


class ReduceOnPlateau(LRScheduler):
    """Times `factor` once the metric that `step` gets has not improved for more than `patience` epochs."""

    def __init__(
        self,
        learning_rate: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        epsilon: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        self.mode = one_of("min", "max")("mode", str(mode).lower())
        self.threshold_mode = one_of("rel", "abs")("threshold_mode", str(threshold_mode).lower())
        self.factor, self.threshold = BELOW_ONE("factor", factor), NON_NEGATIVE("threshold", threshold)
        self.patience, self.cooldown = COUNT("patience", patience), COUNT("cooldown", cooldown)
        self.min_lr, self.epsilon = NON_NEGATIVE("min_lr", min_lr), NON_NEGATIVE("epsilon", epsilon)
        self.base_lr = self.last_lr = NON_NEGATIVE("learning_rate", learning_rate)
        self.last_epoch, self.verbose = 0, verbose
        self.best: float | None = None
        self.num_bad_epochs: float = 0
        self.cooldown_counter: float = 0

    def step(self, metrics: Any, epoch: float | None = None) -> None:  # type: ignore[override]
        metric = number("metrics", metrics)
        self._move(epoch)
        if self.cooldown_counter:
            self.cooldown_counter -= 1
        elif self._improves(metric):
            self.best, self.num_bad_epochs = metric, 0
        elif self.num_bad_epochs < self.patience:
            self.num_bad_epochs += 1
        else:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            lower = max(self.factor * self.last_lr, self.min_lr)
            if self.last_lr - lower > self.epsilon:
                self._set(lower)

    def _improves(self, metric: float) -> bool:
        if self.best is None:
            return True
        margin = self.threshold * (self.best if self.threshold_mode == "rel" else 1)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin


def _rising(name: str, epochs: Sequence[int]) -> list[int]:
    if not isinstance(epochs, list | tuple | range):
        raise InvalidTypeError(f"{name} must be a list of epochs, got {epochs!r}")
    if any(a >= b for a, b in itertools.pairwise([NON_NEGATIVE(f"each of {name}", epoch) for epoch in epochs])):
        raise InvalidValueError(f"{name} must rise, got {epochs!r}")
    return list(epochs)
