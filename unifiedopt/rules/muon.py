"""Momentum, orthogonalised."""

import math
from types import SimpleNamespace
from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.optimizer import Optimizer, Slot
from unifiedopt.options import BELOW_ONE, NON_NEGATIVE, POSITIVE_COUNT, Number, flag, one_of, option, optional, same_as
from unifiedopt.rules.adam import Adam, Nadam, TwoMoments
from unifiedopt.rules.newton_schulz import NEWTON_SCHULZ, magnified, newton_schulz
from unifiedopt.rules.parts import DecoupledDecay, average, axis_order, bias_correction, product_dtype

STEP_SCALES = {
    "rows_over_columns": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "columns_over_rows": lambda rows, columns: math.sqrt(max(1, columns / rows)),
    "match_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _three_numbers(name: str, value: Any) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise InvalidValueError(f"{name} must be three numbers, got {value!r}")
    return tuple(Number("three finite numbers", math.isfinite)(name, number) for number in value)


def is_matrix(h: Any) -> bool:
    return len(h.shape) == 2 and 0 not in h.shape


def gets_adam(h: Any) -> bool:
    return h.other_ranks == "adam" and not is_matrix(h)


def orthogonalised(xp: Namespace, x: Tensor, shape: tuple[int, ...], h: Any) -> Tensor:
    """`x` is a matrix of this shape. The result is `magnified(h)` times too large."""
    size = xp.maximum(xp.norm(x), h.epsilon) if h.epsilon_mode == "floor" else xp.norm(x) + h.epsilon
    if product_dtype(h) == h.dtype:
        return newton_schulz(xp, x / size, shape, h)
    return xp.cast(newton_schulz(xp, xp.cast(x * (magnified(h) / size), "float16"), shape, h), h.dtype)


def orthogonalised_flat(xp: Namespace, x: Tensor, h: Any) -> Tensor:
    """For more than two axes: the first one indexes the rows, and the others together the columns."""
    order = axis_order(h)
    shape = tuple(h.shape[axis] for axis in order)
    flat = shape[0], math.prod(shape[1:])
    x = xp.reshape(orthogonalised(xp, xp.reshape(xp.transpose(x, order), flat), flat, h), shape)
    return xp.transpose(x, tuple(map(order.index, range(len(order)))))


def adam_update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
    """The step of a weight that is not a matrix."""
    epsilon = h.epsilon if h.adam_epsilon is None else h.adam_epsilon
    adam = SimpleNamespace(lr=h.lr, t=h.t, beta_1=h.adam_beta_1, beta_2=h.adam_beta_2, epsilon=epsilon)
    if not (h.adam_nesterov and h.nesterov):
        adam.amsgrad, adam.bias_correction, adam.epsilon_mode = False, True, h.adam_epsilon_mode
        return Adam.update(xp, w, g, s, adam)
    if h.adam_epsilon_mode == "before_correction":  # Nadam has no such option
        adam.epsilon = epsilon / xp.sqrt(bias_correction(xp, adam.beta_2, h.t))
    adam.momentum_warmup = False
    return Nadam.update(xp, w, g, s, adam)


class Muon(DecoupledDecay):
    """Step along the nearest orthogonal matrix to the momentum. Weights that are not matrices get AdamW."""

    weight_decay: float = same_as(Optimizer, "weight_decay", default=0.1)
    momentum: float = option(BELOW_ONE, "μ, the decay of the momentum.", default=0.95)
    nesterov: bool = option(flag, "Look one momentum step ahead.", default=True)
    epsilon: float = option(NON_NEGATIVE, "ε, which guards the momentum's norm.", default=1e-7)
    ns_steps: int = option(POSITIVE_COUNT, "Newton–Schulz iterations.", default=5)
    momentum_mode: str = option(
        one_of("average", "sum", "corrected_average"), "What the buffer is.", default="average", kw_only=True
    )
    epsilon_mode: str = option(
        one_of("floor", "added"), "ε is a floor under the norm, or added to it.", default="floor", kw_only=True
    )
    step_scale: str = option(
        one_of(*STEP_SCALES),
        "For r rows and c columns: √max(1, r/c), √max(1, c/r), or 0.2√max(r, c).",
        default="rows_over_columns",
        kw_only=True,
    )
    adam_beta_1: float = option(BELOW_ONE, "β₁ for the other ranks.", default=0.9, kw_only=True)
    adam_beta_2: float = option(BELOW_ONE, "β₂ for the other ranks.", default=0.999, kw_only=True)
    adam_epsilon: float | None = option(
        optional(NON_NEGATIVE), "ε for the other ranks. None: `epsilon`.", default=1e-8, kw_only=True
    )
    adam_epsilon_mode: str = same_as(Adam, "epsilon_mode", default="after_correction", kw_only=True)
    adam_nesterov: bool = option(
        flag, "`nesterov` holds for the other ranks too, which then get Nadam.", default=False, kw_only=True
    )
    adam_weight_decay: float | None = option(
        optional(NON_NEGATIVE), "λ for the other ranks. None: `weight_decay`.", default=None, kw_only=True
    )
    ns_coefficients: tuple[float, ...] = option(
        _three_numbers,
        "Those of X, (XXᵀ)X and (XXᵀ)²X.",
        default=NEWTON_SCHULZ,
        kw_only=True,
        static=True,
        native=False,
    )
    other_ranks: str = option(
        one_of("adam", "flattened"),
        "AdamW; or a step along X for a vector, and for a kernel a matrix of its first axis by the rest, "
        "with r and c from its last two axes.",
        default="adam",
        kw_only=True,
        native=False,
    )
    matmul_precision: str = option(
        one_of("auto", "highest", "float16"),
        "Of the iteration's products. auto: float16 on an accelerator, and highest on a CPU. "
        "highest, and any float64 weight: no bit is dropped, so no TF32 either.",
        default="auto",
        kw_only=True,
    )

    equation = (
        "b ← μb + (1 − μ)g\nX = μb + (1 − μ)g,  X ← X / max(‖X‖, ε)\n"
        "five times: X ← 3.4445X − 4.775(XXᵀ)X + 2.0315(XXᵀ)²X\nw ← (1 − ηλ)w − η√max(1, r/c)·X"
    )
    paper = "Jordan et al. (2024), Muon: An Optimizer for Hidden Layers in Neural Networks"
    conventions = {
        "torch": {},
        "keras": {
            "weight_decay": 0.004,
            "momentum_mode": "sum",
            "epsilon_mode": "added",
            "step_scale": "match_adamw",
            "adam_epsilon": 1e-7,
            "adam_epsilon_mode": "before_correction",
            "adam_weight_decay": 0.004,
        },
        "optax": {
            "weight_decay": 0.0,
            "epsilon": 1e-8,
            "momentum_mode": "corrected_average",
            "epsilon_mode": "added",
            "step_scale": "columns_over_rows",
            "adam_epsilon": None,
            "adam_nesterov": True,
            "adam_weight_decay": 0.0,
        },
        "mlx": {"weight_decay": 0.01, "weight_decay_mode": "l2", "epsilon_mode": "added", "other_ranks": "flattened"},
    }
    uses_shape = follows_axis_order = True

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        return TwoMoments.slots(h) if gets_adam(h) else {"b": Slot()}

    @staticmethod
    def decay_strength(h: Any) -> Any:
        return h.weight_decay if is_matrix(h) or h.adam_weight_decay is None else h.adam_weight_decay

    @staticmethod
    def update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
        if gets_adam(h):
            return adam_update(xp, w, g, s, h)

        def mix(b: Tensor, g: Tensor) -> Tensor:
            return h.momentum * b + g if h.momentum_mode == "sum" else average(b, g, h.momentum)

        def corrected(x: Tensor, t: Tensor) -> Tensor:
            return x / bias_correction(xp, h.momentum, t) if h.momentum_mode == "corrected_average" else x

        s.b = mix(s.b, g)
        x = mix(corrected(s.b, h.t + 1), corrected(g, h.t)) if h.nesterov else corrected(s.b, h.t)
        if len(h.shape) < 2 or 0 in h.shape:
            return w - h.lr * x
        x = orthogonalised(xp, x, h.shape, h) if is_matrix(h) else orthogonalised_flat(xp, x, h)
        scale = STEP_SCALES[h.step_scale](*(h.shape[axis] for axis in axis_order(h)[-2:]))
        return w - h.lr * (scale / magnified(h)) * x
