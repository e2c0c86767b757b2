"""The cases of a rule, at three depths."""

from collections.abc import Collection
from typing import Any, Literal, TypeAlias

from unifiedopt.conformance import model, settings
from unifiedopt.conformance.case import GRADIENT_SIZE, PRECISION, Bound, Case, GradientSource, Weight
from unifiedopt.conformance.variants import variants
from unifiedopt.optimizer import Optimizer
from unifiedopt.rules import SGD, Adam, Lamb
from unifiedopt.schedules import Exponential, Warmup
from unifiedopt.shared_options import DECAY_MODES

VARIANT_CASES, FEATURE_CASES = ("float64", "float32"), ("recipe", "sparse", "half")
COMPACT_CASES = ("compact", "half_16_bits", "half_8_bits")
PRODUCT_CASES = ("exact_products", "half_products")
NEEDED_OPTION = dict.fromkeys(PRODUCT_CASES, PRECISION) | {"views": "matrix_axes"}
"""The cases that are only for a rule with this option."""
CASES = (*VARIANT_CASES, *FEATURE_CASES, "model", "cautious", *COMPACT_CASES, *NEEDED_OPTION)
OWN_BOUNDS = {
    "half_16_bits": Bound(2e-2, "a slot may round the other way, and two of its units are 1.6e-2"),
    "half_8_bits": Bound(7e-2, "a slot may round the other way, and two of its units are 6.3e-2"),
    "half_products": Bound(2e-2, "each product rounds by 5e-4, and the iteration magnifies that"),
}
FULL_STEPS, SHORT_STEPS = 200, 14
Depth: TypeAlias = Literal["short", "wide", "full"]
"""short: a part of everything. wide: every case and variant, the variants at full length. full: all at full length."""
SHORT_VARIANTS = {"float64": 3, "float32": 1}
"""How many variants a short run takes. They are few, because each needs a kernel to be compiled."""
TYPICAL_RULES = (Adam, Lamb)
"""One that works element by element, and one that takes norms."""
TABLE = (6, 3)


def usual_cases(rule: type[Optimizer], depth: Depth) -> Collection[str]:
    """The cases that run unless others are named. Those that try the stages around a rule run with Adam alone."""
    features = FEATURE_CASES if depth != "short" or rule in TYPICAL_RULES else ()
    once = ("model", *COMPACT_CASES) if rule is Adam else ()
    caution = ("cautious",) if rule is Adam or depth == "full" else ()
    return [name for name in (*VARIANT_CASES, *features, *once, *caution, *NEEDED_OPTION) if applies(rule, name)]


def applies(rule: type[Optimizer], name: str) -> bool:
    return name not in NEEDED_OPTION or NEEDED_OPTION[name] in rule.options


def make_case(rule: type[Optimizer], name: str, depth: Depth) -> Case:
    features = {
        "recipe": _recipe,
        "sparse": _sparse,
        "half": _half,
        "model": _model,
        "cautious": _cautious,
        "views": _views,
    }
    steps = FULL_STEPS if depth == "full" else SHORT_STEPS
    if name in features:
        return features[name](rule, steps)
    if name in VARIANT_CASES:
        return _variants(rule, name, depth)
    options, weights = _compact(name) if name in COMPACT_CASES else _products(name)
    return Case(name, rule, _plain(rule) | options, weights, steps, bound=OWN_BOUNDS.get(name))


def _variants(rule: type[Optimizer], dtype: str, depth: Depth) -> Case:
    chosen = variants(rule, SHORT_VARIANTS[dtype] if depth == "short" else None)
    weights = tuple(Weight(variant.name, GradientSource(variant.shape, dtype), variant.options) for variant in chosen)
    # No group can vary what all must agree on, so one of the two cases has the second values of those options.
    values = settings.telling_numbers(rule) | (settings.second_values(rule) if dtype == "float64" else {})
    common = {name: values[name] for name in rule.common_options if name in values}
    return Case(dtype, rule, common, weights, SHORT_STEPS if depth == "short" else FULL_STEPS)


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


def _cautious(rule: type[Optimizer], steps: int) -> Case:
    """The share of values that move is taken over a whole weight, or over the rows that a lazy update has."""
    weights = (Weight("dense", GradientSource()), Weight("lazy", GradientSource(TABLE, "float64", "sparse")))
    return Case("cautious", rule, _plain(rule) | {"cautious": True, "lazy": "^lazy"}, weights, steps)


def _views(rule: type[Optimizer], steps: int) -> Case:
    """Each way to see a weight as matrices, and the options that depend on where its outputs are."""
    normuon = {"normuon": True, "row_beta": 0.8}
    weights = (
        Weight("kernel", GradientSource((2, 2, 3, 4)), normuon),
        Weight("experts", GradientSource((2, 4, 3)), {"ns_coefficients": "polar_express"}),
        Weight("fused", GradientSource((6, 4)), normuon),
        Weight("flattened", GradientSource((4, 2, 3)), {"cautious": True}),
        Weight("table", GradientSource(), {"adam_rate_multiplier": 0.4}),
    )
    routes = {
        "matrix_axes": {"kernel": "iiio", "experts": "soi"},
        "split": {"fused": 2},
        "matrix_weights": "flattened",
        "adam_weights": "table",
    }
    return Case("views", rule, _plain(rule) | routes, weights, steps)


def _compact(name: str) -> tuple[dict[str, Any], tuple[Weight, ...]]:
    """In float64 every engine rounds alike. Each weight ends in a block that is not full."""
    if name == "compact":
        return {}, tuple(Weight(f"{bits}_bits", GradientSource((3, 50)), {"state_bits": bits}) for bits in (16, 8))
    return {"state_bits": 16 if name == "half_16_bits" else 8}, (
        Weight("bfloat16", GradientSource((3, 50), "bfloat16")),
    )


def _products(name: str) -> tuple[dict[str, Any], tuple[Weight, ...]]:
    """Large enough for tensor cores. The first two share a stack, and are iterated on their Gram matrix in float16."""
    shapes = {"wide": (32, 64), "wide,second": (32, 64), "tall": (24, 16)}
    sources = [GradientSource(shape, "float32", seed=seed) for seed, shape in enumerate(shapes.values())]
    return {PRECISION: "float16" if name == "half_products" else "highest"}, tuple(map(Weight, shapes, sources))
