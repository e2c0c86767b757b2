"""The optimizers of torch, Keras, Paddle, optax and MLX: their arguments and state under our names.

Formulas and defaults are not here. They are each rule's `conventions`.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unifiedopt.interop.takeover.spelling import Argument, Native, converted, several, words, zero_if_none
from unifiedopt.optimizer import Optimizer
from unifiedopt.rules.newton_schulz import NEWTON_SCHULZ

_RATE = ("learning_rate",)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# torch


def _torch(name: str, spelled: Mapping[str, str | Argument], slots: Mapping[str, str], **more: Any) -> Native:
    shared = {} if name in ("SparseAdam", "Rprop") else _same("weight_decay")
    shared |= {} if name == "Muon" else _same("maximize")
    only = {"differentiable": False} | more.pop("only", {})
    rule = more.pop("rule", name.lower())
    arguments = {"lr": "learning_rate", **spelled, **shared}
    return Native("torch", f"torch.optim.{name}", rule, arguments, slots, only=only, **more)


_BETAS: dict[str, str | Argument] = {"betas": several("beta_1", "beta_2"), "eps": "epsilon"}
DECOUPLED = {"decoupled_weight_decay": words("weight_decay_mode", {False: "l2", True: "decoupled"})}
_EXP_AVG = {"exp_avg": "m", "exp_avg_sq": "v", "max_exp_avg_sq": "v_max"}
_ADAFACTOR_EPS = Argument(
    ("epsilon_1", "epsilon_2"),
    lambda eps: {"epsilon_1": "machine" if eps[0] is None else eps[0], "epsilon_2": eps[1]},
    lambda ours: (None if ours["epsilon_1"] == "machine" else ours["epsilon_1"], ours["epsilon_2"]),
)
_ADJUST_LR = words(
    "step_scale", {None: "rows_over_columns", "original": "rows_over_columns", "match_rms_adamw": "match_adamw"}
)

TORCH = (
    _torch("SGD", _same("momentum", "dampening", "nesterov"), {"momentum_buffer": "b"}),
    _torch("ASGD", _same("lambd", "alpha", "t0"), _same("ax", "eta")),
    _torch(
        "Rprop",
        {"etas": several("eta_minus", "eta_plus"), "step_sizes": several("min_step_size", "max_step_size")},
        {"prev": "previous", "step_size": "step_size"},
    ),
    _torch("Adagrad", {**_same("initial_accumulator_value", "lr_decay"), "eps": "epsilon"}, {"sum": "a"}),
    _torch("Adadelta", {"rho": "rho", "eps": "epsilon"}, {"square_avg": "a", "acc_delta": "s"}),
    _torch(
        "RMSprop",
        {"alpha": "rho", "eps": "epsilon", **_same("momentum", "centered")},
        {"square_avg": "a", "grad_avg": "mean", "momentum_buffer": "b"},
    ),
    _torch("Adam", {**_BETAS, **_same("amsgrad"), **DECOUPLED}, _EXP_AVG),
    _torch("AdamW", {**_BETAS, **_same("amsgrad")}, _EXP_AVG, only={"decoupled_weight_decay": True}),
    _torch("Adamax", _BETAS, {"exp_avg": "m", "exp_inf": "u"}),
    _torch("NAdam", {**_BETAS, **_same("momentum_decay"), **DECOUPLED}, _EXP_AVG),
    _torch("RAdam", {**_BETAS, **DECOUPLED}, _EXP_AVG),
    _torch(
        "Adafactor",
        {"beta2_decay": "beta_2_decay", "eps": _ADAFACTOR_EPS, "d": "clip_threshold"},
        {"row_var": "row", "col_var": "column", "variance": "v"},
    ),
    _torch(
        "Muon",
        {**_same("momentum", "nesterov", "ns_steps", "ns_coefficients"), "eps": "epsilon", "adjust_lr_fn": _ADJUST_LR},
        {"momentum_buffer": "b"},
    ),
    _torch(
        "SparseAdam",
        _BETAS,
        _EXP_AVG,
        rule="adam",
        fixed={"epsilon_mode": "before_correction", "sparse_update": "lazy"},
    ),
)

# Keras


def _keras_clip(option: str) -> Argument:
    def write(ours: Mapping[str, Any]) -> Any:
        if sum(ours[name] is not None for name in ("clip_value", "clip_norm", "global_clip_norm")) > 1:
            raise LookupError("Keras takes one kind of clipping")
        return ours[option]

    return Argument((option,), lambda limit: {option: limit if limit and limit > 0 else None}, write)


KERAS_SHARED = {
    "weight_decay": converted("weight_decay", lambda decay: decay or 0.0, float),
    "clipvalue": _keras_clip("clip_value"),
    "clipnorm": _keras_clip("clip_norm"),
    "global_clipnorm": _keras_clip("global_clip_norm"),
    "loss_scale_factor": converted("gradient_scale", lambda factor: 1 / (factor or 1), lambda scale: 1 / scale),
    "gradient_accumulation_steps": converted("accumulate_steps", lambda window: window or 1, int),
}


def _keras(name: str, spelled: Mapping[str, str | Argument], slots: Mapping[str, str], **more: Any) -> Native:
    arguments = {**_same("learning_rate"), **spelled, **KERAS_SHARED}
    return Native("keras", f"keras.optimizers.{name}", name.lower(), arguments, slots, **more)


_MOMENTS = _same("beta_1", "beta_2", "epsilon")
_VELOCITIES = {"_momentums": "m", "_velocities": "v", "_velocity_hats": "v_max"}
_PENALTIES = {f"{name}_regularization_strength": name for name in ("l1", "l2", "l2_shrinkage")}

KERAS = (
    _keras("SGD", _same("momentum", "nesterov"), {"momentums": "b"}),
    _keras("Adagrad", _same("initial_accumulator_value", "epsilon"), {"_accumulators": "a"}),
    _keras("Adadelta", _same("rho", "epsilon"), {"_accumulated_grads": "a", "_accumulated_delta_vars": "s"}),
    _keras(
        "RMSprop",
        _same("rho", "momentum", "epsilon", "centered"),
        {"_velocities": "a", "_average_gradients": "mean", "_momentums": "b"},
    ),
    _keras("Adam", _MOMENTS | _same("amsgrad"), _VELOCITIES),
    _keras("AdamW", _MOMENTS | _same("amsgrad"), _VELOCITIES),
    _keras("Adamax", _MOMENTS, {"_m": "m", "_u": "u"}),
    _keras("Nadam", _MOMENTS, _VELOCITIES),
    _keras(
        "Ftrl",
        _same("learning_rate_power", "initial_accumulator_value", "beta") | _PENALTIES,
        {"_accumulators": "n", "_linears": "z"},
    ),
    _keras("Lamb", _MOMENTS, _VELOCITIES),
    _keras("Lion", _same("beta_1", "beta_2"), {"_momentums": "m"}),
    _keras(
        "Adafactor",
        _same("beta_2_decay", "epsilon_1", "epsilon_2", "clip_threshold"),
        {"_r": "row", "_c": "column", "_v": "v"},
    ),
    _keras(
        "Muon",
        {**_same("momentum", "nesterov", "ns_steps"), "rms_rate": words("step_scale", {0.2: "match_adamw"})},
        {"momentums": "b"},
        only=dict(zip(("muon_a", "muon_b", "muon_c"), NEWTON_SCHULZ)),
    ),
)

# Paddle


@dataclass(frozen=True)
class Source:
    """An argument that is written as code."""

    text: str

    def __repr__(self) -> str:
        return self.text


PADDLE_CLIPS = {
    "ClipGradByValue": "clip_value",
    "ClipGradByNorm": "clip_norm",
    "ClipGradByGlobalNorm": "global_clip_norm",
}


def _read_paddle_clip(clip: Any) -> dict[str, Any]:
    if clip is None:
        return {}
    option = PADDLE_CLIPS[type(clip).__name__]
    if option == "clip_value" and clip.min != -clip.max:
        raise KeyError(clip)
    return {option: clip.max if option == "clip_value" else clip.clip_norm}


def _write_paddle_clip(ours: Mapping[str, Any]) -> Source:
    calls = [f"paddle.nn.{name}({ours[option]!r})" for name, option in PADDLE_CLIPS.items() if ours[option]]
    if len(calls) > 1:
        raise LookupError("Paddle takes one kind of clipping")
    return Source(calls[0])


def _paddle(name: str, spelled: Mapping[str, str | Argument], slots: Mapping[str, str], **more: Any) -> Native:
    decay = {} if "weight_decay" in spelled.values() else _same("weight_decay")
    clip = Argument(tuple(PADDLE_CLIPS.values()), _read_paddle_clip, _write_paddle_clip)
    module, rule = more.pop("module", "paddle.optimizer"), more.pop("rule", name.lower())
    arguments = {**_same("learning_rate"), **spelled, **decay, "grad_clip": clip}
    return Native("paddle", f"{module}.{name}", rule, arguments, slots, **more)


_NUMBERED = {"beta1": "beta_1", "beta2": "beta_2", "epsilon": "epsilon"}
_PADDLE_ADAM: dict[str, str | Argument] = {
    **_NUMBERED,
    "amsgrad": "amsgrad",
    "lazy_mode": words("sparse_update", {False: "dense", True: "lazy"}),
}
_MOMENT_1_2 = {"moment1": "m", "moment2": "v", "moment2_max": "v_max"}
_UNSCALED = {"rescale_grad": 1.0}  # Paddle's CPU kernels ignore it, so its meaning depends on the device

PADDLE = (
    _paddle("SGD", {}, {}),
    _paddle("Momentum", {"momentum": "momentum", "use_nesterov": "nesterov"}, {"velocity": "b"}, only=_UNSCALED),
    _paddle("Adagrad", _same("epsilon", "initial_accumulator_value"), {"moment": "a"}, required=_RATE),
    _paddle("Adadelta", _same("epsilon", "rho"), {"_avg_squared_grad": "a", "_avg_squared_update": "s"}),
    _paddle(
        "RMSProp",
        _same("rho", "epsilon", "momentum", "centered"),
        {"mean_square": "a", "mean_grad": "mean", "momentum": "b"},
        required=_RATE,
    ),
    _paddle("Adam", _PADDLE_ADAM, _MOMENT_1_2),
    _paddle("AdamW", _PADDLE_ADAM, _MOMENT_1_2, only={"use_lowprecision_moment": False}),
    _paddle("Adamax", _NUMBERED, {"moment": "m", "inf_norm": "u"}),
    _paddle("NAdam", _NUMBERED | _same("momentum_decay"), _MOMENT_1_2),
    _paddle("RAdam", _NUMBERED, _MOMENT_1_2),
    _paddle("Lamb", {"lamb_weight_decay": "weight_decay", **_NUMBERED, **_same("always_adapt")}, _MOMENT_1_2),
    _paddle(
        "LarsMomentumOptimizer",
        {**_same("momentum", "epsilon"), "lars_coeff": "trust_coefficient", "lars_weight_decay": "weight_decay"},
        {"velocity": "b"},
        module="paddle.incubate.optimizer",
        rule="lars",
        only=_UNSCALED,
        required=(*_RATE, "momentum"),
    ),
)

# optax


def _optax(name: str, spelled: Mapping[str, str | Argument], slots: Mapping[str, str], **more: Any) -> Native:
    module, rule = more.pop("module", "optax"), more.pop("rule", name)
    only = {"eps_root": 0.0} | more.pop("only", {})
    return Native(
        "optax",
        f"{module}.{name}",
        rule,
        {**_same("learning_rate"), **spelled},
        slots,
        only=only,
        required=_RATE,
        **more,
    )


_B1_B2 = {"b1": "beta_1", "b2": "beta_2", "eps": "epsilon"}
_DECAYING = _B1_B2 | _same("weight_decay")
_MU_NU = {"mu": "m", "nu": "v", "nu_max": "v_max"}
_ADDED_DECAY = {"weight_decay_mode": "decoupled", "weight_decay": 1e-4}
_PLAIN = {"nesterov": False}

OPTAX = (
    _optax("sgd", {"momentum": zero_if_none("momentum"), **_same("nesterov")}, {"trace": "b"}),
    _optax("adagrad", {**_same("initial_accumulator_value"), "eps": "epsilon"}, {"sum_of_squares": "a"}),
    _optax("adadelta", {**_same("rho", "weight_decay"), "eps": "epsilon"}, {"e_g": "a", "e_x": "s"}),
    _optax(
        "rmsprop",
        {
            "decay": "rho",
            "eps": "epsilon",
            "initial_scale": "initial_accumulator_value",
            "eps_in_sqrt": words("epsilon_mode", {True: "inside_root", False: "outside_root"}),
            "centered": "centered",
            "momentum": zero_if_none("momentum"),
        },
        {"nu": "a", "mu": "mean", "trace": "b"},
        only={"bias_correction": False} | _PLAIN,
    ),
    _optax("adam", _B1_B2, _MU_NU),
    _optax("adamw", _DECAYING, _MU_NU),
    _optax(
        "amsgrad",
        _B1_B2,
        _MU_NU,
        rule="adam",
        fixed={"amsgrad": True},
        only={"bias_correction_mu": True, "bias_correction_nu": True},
    ),
    _optax("adamax", _B1_B2, {"mu": "m", "nu": "u"}),
    _optax("adamaxw", _DECAYING, {"mu": "m", "nu": "u"}, rule="adamax", fixed=_ADDED_DECAY),
    _optax("nadam", _B1_B2, _MU_NU),
    _optax("nadamw", _DECAYING, _MU_NU, rule="nadam", fixed=_ADDED_DECAY),
    _optax("radam", _B1_B2, _MU_NU, only={"threshold": 5.0} | _PLAIN),
    _optax("lamb", _DECAYING, _MU_NU),
    _optax(
        "lars",
        {**_same("weight_decay", "trust_coefficient", "momentum", "nesterov"), "eps": "epsilon"},
        {"trace": "b"},
        only={"min_norm": 0.0},
    ),
    _optax("lion", {"b1": "beta_1", "b2": "beta_2", **_same("weight_decay")}, {"mu": "m"}, only={"mode": "hard"}),
    _optax(
        "adafactor",
        {
            **_same("min_dim_size_to_factor"),
            "decay_rate": converted("beta_2_decay", operator.neg, operator.neg),
            "clipping_threshold": "clip_threshold",
            "weight_decay_rate": zero_if_none("weight_decay"),
            "eps": "epsilon_1",
        },
        {"v_row": "row", "v_col": "column", "v": "v"},
        only={"step_offset": 0, "factored": True},
    ),
    _optax(
        "muon",
        {
            **_same("ns_steps", "weight_decay", "nesterov"),
            "beta": "momentum",
            "eps": "epsilon",
            "consistent_rms": words("step_scale", {None: "columns_over_rows", 0.2: "match_adamw"}),
        },
        {"mu": "b"},
        module="optax.contrib",
        only={"adaptive": False, "preconditioning": "frobenius", "ns_coeffs": NEWTON_SCHULZ},
    ),
)

# MLX


def _mlx(name: str, spelled: Mapping[str, str | Argument], slots: Mapping[str, str], **more: Any) -> Native:
    arguments, required = {**_same("learning_rate"), **spelled}, () if name == "Adafactor" else _RATE
    return Native("mlx", f"mlx.optimizers.{name}", name.lower(), arguments, slots, required=required, **more)


def _write_adafactor_rate(ours: Mapping[str, Any]) -> Any:
    if ours["relative_step"]:
        raise LookupError("under relative_step MLX reads no rate")
    return ours["learning_rate"]


_MLX_ADAFACTOR: dict[str, str | Argument] = {
    "learning_rate": Argument(_RATE, lambda rate: {"learning_rate": rate}, _write_adafactor_rate),
    "eps": several("epsilon_1", "epsilon_2"),
    "decay_rate": "beta_2_decay",
}

MLX = (
    _mlx("SGD", _same("momentum", "weight_decay", "dampening", "nesterov"), {"v": "b"}),
    _mlx("Adagrad", {"eps": "epsilon"}, {"v": "a"}),
    _mlx("AdaDelta", {"rho": "rho", "eps": "epsilon"}, {"v": "a", "u": "s"}),
    _mlx("RMSprop", {"alpha": "rho", "eps": "epsilon"}, {"v": "a"}),
    _mlx("Adam", {**_BETAS, **_same("bias_correction")}, _same("m", "v")),
    _mlx("AdamW", {**_BETAS, **_same("weight_decay", "bias_correction")}, _same("m", "v")),
    _mlx("Adamax", _BETAS, {"m": "m", "v": "u"}),
    _mlx("Lion", {"betas": _BETAS["betas"], **_same("weight_decay")}, _same("m")),
    _mlx(
        "Adafactor",
        {**_MLX_ADAFACTOR, **_same("clip_threshold", "weight_decay", "relative_step")},
        {"exp_avg_sq_row": "row", "exp_avg_sq_col": "column", "exp_avg_sq": "v"},
        only={"beta_1": None, "scale_parameter": True, "warmup_init": False},
    ),
    _mlx("Muon", _same("momentum", "weight_decay", "nesterov", "ns_steps"), {"v": "b"}),
)

NATIVES = {
    like: {native.name: native for native in natives}
    for like, natives in {"torch": TORCH, "keras": KERAS, "paddle": PADDLE, "optax": OPTAX, "mlx": MLX}.items()
}
"""By framework, as `like=` names it, and by class name."""


def natives_of(like: str, rule: type[Optimizer]) -> list[Native]:
    """The framework's classes that compute this rule, its namesake first."""
    found = [native for native in NATIVES.get(like, {}).values() if native.rule.update is rule.update]
    return sorted(found, key=lambda native: native.rule is not rule)


def has_default_rate(like: str, rule: type[Optimizer]) -> bool:
    return not any("learning_rate" in native.required for native in natives_of(like, rule))
