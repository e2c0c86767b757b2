"""The cases of a rule, at three depths."""

from collections.abc import Collection
from typing import Any, Literal, TypeAlias

from unifiedopt.conformance import model, settings
from unifiedopt.conformance.case import GRADIENT_SIZE, Case, GradientSource, Weight
from unifiedopt.conformance.variants import variants
from unifiedopt.optimizer import Optimizer
from unifiedopt.rules import SGD, Adam, Lamb
from unifiedopt.schedules import Exponential, Warmup
from unifiedopt.shared_options import DECAY_MODES

CASES = ("float64", "float32", "recipe", "sparse", "half", "model")
FULL_STEPS, SHORT_STEPS = 200, 14
Depth: TypeAlias = Literal["short", "wide", "full"]
"""short: a part of everything. wide: every case and variant, the variants at full length. full: all at full length."""
SHORT_VARIANTS = {"float64": 3, "float32": 1}
"""How many variants a short run takes. They are few, because each needs a kernel to be compiled."""
TYPICAL_RULES = (Adam, Lamb)
"""One that works element by element, and one that takes norms."""
TABLE = (6, 3)


def usual_cases(rule: type[Optimizer], depth: Depth) -> Collection[str]:
    """The cases that run unless others are named. The model tries the backend, not the rule, so it runs once."""
    return CASES if rule is Adam else CASES[:-1] if depth != "short" or rule in TYPICAL_RULES else CASES[:2]


def make_case(rule: type[Optimizer], name: str, depth: Depth) -> Case:
    features = {"recipe": _recipe, "sparse": _sparse, "half": _half, "model": _model}
    if name not in features:
        return _variants(rule, name, depth)
    return features[name](rule, FULL_STEPS if depth == "full" else SHORT_STEPS)


def _variants(rule: type[Optimizer], dtype: str, depth: Depth) -> Case:
    chosen = variants(rule, SHORT_VARIANTS[dtype] if depth == "short" else None)
    weights = tuple(Weight(variant.name, GradientSource(variant.shape, dtype), variant.options) for variant in chosen)
    return Case(dtype, rule, {}, weights, SHORT_STEPS if depth == "short" else FULL_STEPS)


def _plain(rule: type[Optimizer]) -> dict[str, Any]:
    return variants(rule, 1)[0].options


def _recipe(rule: type[Optimizer], steps: int) -> Case:
    """Every optimizer-wide option at once, on weights that each have their own decay, rate and clipping."""
    rate, source = settings.telling_rate(rule), GradientSource()

    def decay(mode: str) -> dict[str, Any]:
        return {"weight_decay_mode": mode, "weight_decay": settings.strong_decay(mode, rate)}

    l2, decoupled, unscaled = map(decay, DECAY_MODES)
    clipping = {"gradient_scale": 1.5, "clip_value": GRADIENT_SIZE, "clip_norm": 1.5 * GRADIENT_SIZE}
    weights = (
        Weight("clipped,l2", source._replace(overflows_at=4), clipping | l2),
        Weight("decoupled", source, decoupled | {"learning_rate": Warmup(Exponential(rate, 4, 0.7), 2)}),
        Weight("unscaled", source, unscaled | {"learning_rate_multiplier": 0.5, "schedule_origin": 1}),
        Weight("frozen", source, {"frozen": True}),
        Weight("own_optimizer", source, {"optimizer": SGD(0.25)}),
    )
    spanning = {
        "global_clip_norm": 3 * GRADIENT_SIZE,
        "accumulate_steps": 2,
        "skip_nonfinite": True,
        "ema_decay": 0.4,
        "ema_warmup": True,
        "ema_start_step": 2,
    }
    return Case("recipe", rule, _plain(rule) | spanning, weights, steps + 1)  # it ends in mid-accumulation


def _sparse(rule: type[Optimizer], steps: int) -> Case:
    sparse = GradientSource(TABLE, "float64", "sparse")
    weights = (
        Weight("as_dense,from_zero", sparse, size=0.0),  # a trust ratio must not hold a zero weight at 0
        Weight("lazy", sparse),
        Weight("lazy,dense_gradient", sparse._replace(form="zero_rows"), {"step_counting": "shared"}),
        Weight("decays_its_rows", sparse, {"sparse_update": "lazy_decay"}),
    )
    return Case("sparse", rule, _plain(rule) | {"lazy": "^lazy"}, weights, steps)


def _half(rule: type[Optimizer], steps: int) -> Case:
    float16, bfloat16 = GradientSource(dtype="float16"), GradientSource(dtype="bfloat16")
    weights = (Weight("float16", float16), Weight("bfloat16,excluded", bfloat16))
    exclusions = {name: "excluded" for name in rule.options if name.startswith("exclude_from_")}
    options = _plain(rule) | exclusions | {"ema_decay": 0.8, "ema_init": "zero"}
    return Case("half", rule, options, weights, steps)


def _model(rule: type[Optimizer], steps: int) -> Case:
    weights = tuple(Weight(name, GradientSource(shape)) for name, shape in model.SHAPES.items())
    return Case("model", rule, _plain(rule), weights, steps, differentiates=True)
