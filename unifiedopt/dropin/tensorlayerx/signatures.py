"""TensorLayerX's optimizer classes. Each declares its arguments, and `DropIn` supplies the constructor."""

from typing import Any

from unifiedopt import rules
from unifiedopt.dropin.tensorlayerx.base import DropIn

# Its TensorFlow classes hand the rule to Keras, after they have added the decay to the gradient themselves.
KERAS = {"like": "keras", "weight_decay_mode": "l2"}

# fmt: off


class SGD(DropIn, rule=rules.SGD, preset=KERAS):
    def __init__(
        self, lr: Any = 0.01, momentum: float = 0.0, weight_decay: float = 0.0, grad_clip: Any = None
    ) -> None: ...


class Momentum(DropIn, rule=rules.Momentum, preset=KERAS):
    def __init__(
        self, lr: Any = 0.01, momentum: float = 0.0, nesterov: bool = False,
        weight_decay: float = 0.0, grad_clip: Any = None,
    ) -> None: ...


class Adagrad(DropIn, rule=rules.Adagrad, preset=KERAS):
    def __init__(
        self, lr: Any = 0.001, initial_accumulator: float = 0.1, eps: float = 1e-7,
        weight_decay: float = 0.0, grad_clip: Any = None,
    ) -> None: ...


class Adadelta(DropIn, rule=rules.Adadelta, preset=KERAS):
    def __init__(
        self, lr: Any = 0.001, rho: float = 0.95, eps: float = 1e-7, weight_decay: float = 0.0, grad_clip: Any = None
    ) -> None: ...


class RMSprop(DropIn, rule=rules.RMSprop, preset=KERAS):
    def __init__(
        self, lr: Any = 0.001, rho: float = 0.9, momentum: float = 0.0, eps: float = 1e-7, centered: bool = False,
        weight_decay: float = 0.0, grad_clip: Any = None,
    ) -> None: ...


class Adam(DropIn, rule=rules.Adam, preset=KERAS):
    def __init__(
        self, lr: Any = 0.001, beta_1: float = 0.9, beta_2: float = 0.999, eps: float = 1e-7,
        weight_decay: float = 0.0, grad_clip: Any = None,
    ) -> None: ...


class Adamax(DropIn, rule=rules.Adamax, preset=KERAS):
    def __init__(
        self, lr: Any = 0.001, beta_1: float = 0.9, beta_2: float = 0.999, eps: float = 1e-7,
        weight_decay: float = 0.0, grad_clip: Any = None,
    ) -> None: ...


class Nadam(DropIn, rule=rules.Nadam, preset=KERAS):
    def __init__(
        self, lr: Any = 0.001, beta_1: float = 0.9, beta_2: float = 0.999, eps: float = 1e-7,
        weight_decay: float = 0.0, grad_clip: Any = None,
    ) -> None: ...


class Ftrl(DropIn, rule=rules.Ftrl, preset=KERAS):
    def __init__(
        self, lr: Any = 0.001, lr_power: float = -0.5, initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0, l2_regularization_strength: float = 0.0, beta: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0, weight_decay: float = 0.0, grad_clip: Any = None,
    ) -> None: ...


class Lamb(DropIn, rule=rules.Lamb, preset={"like": "paddle"}):
    """As TensorLayerX has it on Paddle. On TensorFlow it has only the name."""

    def __init__(
        self, lr: Any = 0.001, beta_1: float = 0.9, beta_2: float = 0.999, eps: float = 1e-6,
        weight_decay: float = 0.01, grad_clip: Any = None,
    ) -> None: ...


class LARS(DropIn, rule=rules.LARS, preset={"clip_after_decay": False}):
    """`uo.LARS`, since TensorLayerX has only the name. Its decay is part of the rule, and so follows the clipping."""

    def __init__(
        self, lr: Any = 0.001, momentum: float = 0.9, trust_coefficient: float = 0.001, eps: float = 0.0,
        nesterov: bool = False, weight_decay: float = 0.0, grad_clip: Any = None,
    ) -> None: ...
