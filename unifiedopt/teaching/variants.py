"""The names that an optimizer goes by in a textbook, and its equation under given settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from unifiedopt import rules
from unifiedopt.errors import InvalidValueError, unknown
from unifiedopt.optimizer import Optimizer
from unifiedopt.rules.adam import MOMENTS


class Variant(NamedTuple):
    """A flag that textbooks treat as an optimizer of its own."""

    title: str
    kind: type[Optimizer]
    equation: str
    paper: str


VARIANTS = {
    "amsgrad": Variant(
        "AMSGrad",
        rules.Adam,
        MOMENTS + "v_max ← max(v_max, v)\nm̂ = m / (1 − β₁ᵗ),  v̂ = v_max / (1 − β₂ᵗ)\nw ← w − ηm̂ / (√v̂ + ε)",
        "Reddi, Kale and Kumar (2018), On the Convergence of Adam and Beyond",
    ),
    "nesterov": Variant(
        "Nesterov",
        rules.Momentum,
        "b ← μb + g\nw ← w − η(g + μb)",
        "Sutskever et al. (2013), On the Importance of Initialization and Momentum in Deep Learning",
    ),
}
# Of the options that every optimizer has, those that change the step of a dense weight.
SHAPING = (
    "weight_decay",
    "gradient_scale",
    "clip_value",
    "clip_norm",
    "global_clip_norm",
    "accumulate_steps",
    "cautious",
)


def find_optimizer(name: str) -> tuple[str, type[Optimizer], dict[str, Any]]:
    """The display name, the class and the settings that a name stands for."""
    key = str(name).lower()
    if key in VARIANTS:
        return VARIANTS[key].title, VARIANTS[key].kind, {key: True}
    if key not in rules.RULES:
        raise InvalidValueError(unknown("optimizer", name, [*rules.RULES, *VARIANTS]))
    return rules.RULES[key].__name__, rules.RULES[key], {}


def describe_rule(kind: type[Optimizer], settings: Mapping[str, Any]) -> tuple[str, str]:
    """The equation, followed by a line for each setting that departs from it, and the paper."""
    defaults = {name: option.default for name, option in kind.options.items()}
    if kind is rules.SGD and settings["momentum"]:
        kind, defaults["momentum"] = rules.Momentum, settings["momentum"]
    equation, paper = kind.equation, kind.paper
    for name, variant in VARIANTS.items():
        if variant.kind is kind and settings[name]:
            equation, paper, defaults[name] = variant.equation, variant.paper, True
    shaping = [*SHAPING, *["weight_decay_mode"] * bool(settings["weight_decay"])]
    departures = [
        f"With {name}={show_value(settings[name])}: {kind.options[name].doc}"
        for name, default in defaults.items()
        if settings[name] != default
        and (name in shaping or name not in Optimizer.options)
        # A changed number needs a line only if the equation omits its term, as it does for a default of 0.
        and (not isinstance(default, float) or not default or name == "gradient_scale")
    ]
    return "\n".join([equation, *departures]), paper


def show_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(getattr(value, "__name__", type(value).__name__) if callable(value) else value)
