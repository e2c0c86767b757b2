"""Momentum, orthogonalised."""

import math
from types import SimpleNamespace
from typing import Any

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.optimizer import Optimizer, Slot
from unifiedopt.options import BELOW_ONE, NON_NEGATIVE, POSITIVE_COUNT, flag, one_of, option, optional, same_as
from unifiedopt.patterns import Patterns, check_patterns
from unifiedopt.rules.adam import Adam, Nadam, TwoMoments
from unifiedopt.rules.matrices import View
from unifiedopt.rules.newton_schulz import NEWTON_SCHULZ, check_coefficients, magnified, newton_schulz
from unifiedopt.rules.parts import DecoupledDecay, average, axis_order, bias_correction, product_dtype
from unifiedopt.rules.routing import by_pattern, check_axes, route, view_of

SMALL_WIDTH = 64
"""Up to this width, a model's other weights do best at Muon's own rate. AdamW moves each value by about its rate, and
Muon by that over √width, so a wider model gives AdamW a smaller share."""
ROW_EPSILON = 1e-10
STEP_SCALES = {
    "rows_over_columns": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "columns_over_rows": lambda rows, columns: math.sqrt(max(1, columns / rows)),
    "match_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def is_matrix(h: Any) -> bool:
    """Whether it is orthogonalised, other than by `other_ranks`."""
    return bool(view_of(h)) and (len(h.shape) == 2 or hasattr(h, "axes"))


def gets_adam(h: Any) -> bool:
    return not view_of(h) and (h.other_ranks == "adam" or getattr(h, "axes", None) is not None)


def orthogonalised(xp: Namespace, x: Tensor, view: View, h: Any) -> Tensor:
    """The result is `magnified(h)` times too large."""
    norm = xp.norm(x) if len(view.shape) == 2 else xp.sqrt(xp.sum(x * x, (1, 2), keepdims=True))
    size = xp.maximum(norm, h.epsilon) if h.epsilon_mode == "floor" else norm + h.epsilon
    if product_dtype(h) == h.dtype:
        return newton_schulz(xp, x / size, view.shape, h)
    return xp.cast(newton_schulz(xp, xp.cast(x * (magnified(h) / size), "float16"), view.shape, h), h.dtype)


def evened(xp: Namespace, x: Tensor, view: View, s: Any, h: Any) -> Tensor:
    """NorMuon: each output's row over its recent size, at the norm that the matrix had."""
    squares = xp.mean(x * x, view.input_axis, keepdims=True) / magnified(h) ** 2
    variance = average(view.by_output.of(xp, s.row_variance), squares, h.row_beta)
    s.row_variance = view.by_output.back(xp, variance)
    factor = 1 / (xp.sqrt(variance) + ROW_EPSILON)
    before, after = (
        xp.sqrt(view.inputs * xp.sum(one, (-2, -1), keepdims=True)) for one in (squares, squares * factor * factor)
    )
    return x * (factor * (before / (after + ROW_EPSILON)))


def adam_update(xp: Namespace, w: Tensor, g: Tensor, s: Any, h: Any) -> Tensor:
    """The step of a weight that is not orthogonalised."""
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
    """Step along the nearest orthogonal matrix to the momentum. A model's embeddings, head and vectors get AdamW."""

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
        "For r rows or outputs, and c columns or inputs: √max(1, r/c), √max(1, c/r), or 0.2√max(r, c).",
        default="rows_over_columns",
        kw_only=True,
    )
    normuon: bool = option(
        flag, "Divide each output's row by its recent size, and keep the norm (Li et al. 2025, NorMuon).",
        default=False, kw_only=True, native=False,
    )  # fmt: skip
    row_beta: float = option(BELOW_ONE, "The decay of that size.", default=0.95, kw_only=True)
    routing: str = option(
        one_of("model", "rank"),
        "model: a model's layers decide which weights are matrices. rank, and without a model: those with two axes.",
        default="model", kw_only=True, routes=True,
    )  # fmt: skip
    adam_weights: Patterns = option(
        check_patterns, "Weights that get AdamW in any case.", default=(), kw_only=True, routes=True
    )
    matrix_weights: Patterns = option(
        check_patterns, "Weights that are orthogonalised: as their model lays them out, or the first axis by the rest.",
        default=(), kw_only=True, routes=True,
    )  # fmt: skip
    matrix_axes: Any = option(
        by_pattern(check_axes), "The same, with a letter for each axis: `{'conv': 'iiio', 'experts': 'soi'}`.",
        default=(), kw_only=True, routes=True,
    )  # fmt: skip
    split: Any = option(
        by_pattern(POSITIVE_COUNT), "Weights whose outputs are several equal matrices: `{'qkv': 3}`.",
        default=(), kw_only=True, routes=True,
    )  # fmt: skip
    adam_rate_multiplier: float | None = option(
        optional(NON_NEGATIVE),
        f"The factor on the rate of AdamW's weights. None: √({SMALL_WIDTH}/width) in a wider model; "
        "otherwise, and under `step_scale='match_adamw'`, 1.",
        default=None, kw_only=True, native=False,
    )  # fmt: skip
    adam_beta_1: float = option(BELOW_ONE, "β₁ for AdamW's weights.", default=0.9, kw_only=True)
    adam_beta_2: float = option(BELOW_ONE, "β₂ for AdamW's weights.", default=0.999, kw_only=True)
    adam_epsilon: float | None = option(
        optional(NON_NEGATIVE), "ε for AdamW's weights. None: `epsilon`.", default=1e-8, kw_only=True
    )
    adam_epsilon_mode: str = same_as(Adam, "epsilon_mode", default="after_correction", kw_only=True)
    adam_nesterov: bool = option(
        flag, "`nesterov` holds for AdamW's weights too, which then get Nadam.", default=False, kw_only=True
    )
    adam_weight_decay: float | None = option(
        optional(NON_NEGATIVE), "λ for AdamW's weights. None: `weight_decay`.", default=None, kw_only=True
    )
    ns_coefficients: Any = option(
        check_coefficients,
        "Those of X, (XXᵀ)X and (XXᵀ)²X; a list of them, whose last repeats; or 'polar_express'.",
        default=NEWTON_SCHULZ,
        kw_only=True,
        static=True,
        native=False,
    )
    other_ranks: str = option(
        one_of("adam", "flattened"),
        "Where the rank decides: AdamW; or a step along X for a vector, and for a kernel a matrix of its first axis "
        "by the rest, with r and c from its last two axes.",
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
    conventions = {like: own | {"routing": "rank"} for like, own in conventions.items()}
    uses_shape = follows_axis_order = True
    route = staticmethod(route)

    @staticmethod
    def slots(h: Any) -> dict[str, Slot]:
        if gets_adam(h):
            return TwoMoments.slots(h)
        view = view_of(h) if h.normuon else None
        return {"b": Slot()} | ({"row_variance": Slot(shape=view.by_output.weight)} if view else {})

    @staticmethod
    def rate(xp: Namespace, h: Any) -> Tensor:
        if not gets_adam(h):
            return h.lr
        if h.adam_rate_multiplier is not None:
            return h.adam_rate_multiplier * h.lr
        is_wide = getattr(h, "width", 0) > SMALL_WIDTH and h.step_scale != "match_adamw"
        return math.sqrt(SMALL_WIDTH / h.width) * h.lr if is_wide else h.lr

    @staticmethod
    def decay_strength(h: Any) -> Any:
        return h.weight_decay if h.adam_weight_decay is None or is_matrix(h) else h.adam_weight_decay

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
        if not (view := view_of(h)):
            return w - h.lr * x
        x = orthogonalised(xp, view.of(xp, x), view, h)
        x = evened(xp, x, view, s, h) if h.normuon else x
        sides = (view.outputs, view.inputs) if is_matrix(h) else (h.shape[axis] for axis in axis_order(h)[-2:])
        return w - h.lr * (STEP_SCALES[h.step_scale](*sides) / magnified(h)) * view.back(xp, x)
