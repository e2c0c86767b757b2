"""The torch classes that the authors of newer rules publish: their arguments and state under our names."""

import math
from collections.abc import Mapping
from typing import Any

from unifiedopt.interop.takeover.spelling import Native, cannot_carry, converted, several, words

_ADAM: dict[str, Any] = {"lr": "learning_rate", "betas": several("beta_1", "beta_2"), "eps": "epsilon"}
_AVERAGING = {name: name for name in ("weight_decay", "warmup_steps", "r", "weight_lr_power")}
_WARMUP = converted("warmup_steps", lambda steps: steps or 0, lambda steps: steps or None)

SCHEDULE_FREE = (
    Native(
        "", "schedulefree.AdamWScheduleFree", "schedulefreeadamw", _ADAM | _AVERAGING, {"z": "z", "exp_avg_sq": "v"}
    ),
    Native(
        "",
        "schedulefree.SGDScheduleFree",
        "schedulefreesgd",
        {"lr": "learning_rate", "momentum": "momentum", **_AVERAGING},
        {"z": "z"},
    ),
)
PRODIGY = Native(
    "",
    "prodigyopt.Prodigy",
    "prodigy",
    {
        **_ADAM,
        **{name: name for name in ("weight_decay", "safeguard_warmup", "d0", "d_coef")},
        "beta3": "beta_3",
        "decouple": words("weight_decay_mode", {False: "l2", True: "decoupled"}),
        "use_bias_correction": "bias_correction",
        "growth_rate": converted("growth_rate", lambda x: None if x == math.inf else x, lambda x: x or math.inf),
    },
    {"exp_avg": "m", "exp_avg_sq": "v", "s": "s", "p0": "w0"},
    only={"fsdp_in_use": False, "slice_p": 1},
)
SOAP = Native(
    "",
    "soap.SOAP",
    "soap",
    {
        **_ADAM,
        **{name: name for name in ("weight_decay", "precondition_frequency", "precondition_1d")},
        "shampoo_beta": converted(
            "shampoo_beta", lambda x: None if x is None or x < 0 else x, lambda x: -1 if x is None else x
        ),
        "max_precond_dim": "max_precondition_dim",
    },
    only={"merge_dims": False, "normalize_grads": False, "data_format": "channels_first", "correct_bias": True},
)
"""Its state is in other bases than ours, so no name of that is listed."""
ADEMAMIX = Native(
    "",
    "ademamix.AdEMAMix",
    "ademamix",
    {
        **_ADAM,
        **{name: name for name in ("alpha", "weight_decay")},
        "betas": several("beta_1", "beta_2", "beta_3"),
        "beta3_warmup": _WARMUP,
        "alpha_warmup": _WARMUP,
    },
    {"exp_avg_fast": "m", "exp_avg_sq": "v", "exp_avg_slow": "n"},
    equal=("beta3_warmup", "alpha_warmup"),
)
PACKAGED = *SCHEDULE_FREE, PRODIGY
AUTHORS = *PACKAGED, SOAP, ADEMAMIX

TRAIN_MODE = "train_mode"
PROGRESS = ("k", TRAIN_MODE, "weight_sum", "lr_max", "scheduled_lr", "d", "d_max", "d_numerator")
"""The keys of their param groups that are state."""
FROM_FIRST_GROUP = ("betas", "beta3", "decouple", "use_bias_correction", "d_coef", "growth_rate")
"""prodigyopt reads these from the first group alone."""


def check_groups(native: Native, groups: list[dict[str, Any]]) -> None:
    for key in FROM_FIRST_GROUP if native is PRODIGY else ():
        if any(group[key] != groups[0][key] for group in groups):
            raise cannot_carry(f"{native.path}'s {key}", "its groups differ in that, and it has read only the first")


def running_of(native: Native, group: Mapping[str, Any]) -> dict[str, float]:
    """What they keep in a param group, as the running numbers of each of its weights."""
    if native is PRODIGY:
        updates = float(group["k"])
        return {name: float(group[name]) for name in PROGRESS[-3:]} | {"updates": updates, "d_step": updates}
    peak = max(float(group["lr_max"]), 0.0)
    last = _last_weight(group["k"], peak, group)
    return {"peak_rate": peak, "points": float(group["weight_sum"] / last if last else group["k"])}


def progress_of(running: Mapping[str, float], count: int, rate: float, values: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `running_of`, for schedule-free."""
    peak, warmed = running.get("peak_rate", -1.0), min(count / (values["warmup_steps"] or 1), 1.0)
    total = running["points"] * _last_weight(count, peak, values) if count else 0.0
    return {"k": count, "weight_sum": total, "lr_max": peak, "scheduled_lr": rate * warmed}


def _last_weight(count: int, peak: float, values: Mapping[str, Any]) -> float:
    return float(count ** values["r"] * peak ** values["weight_lr_power"])
