"""One side of a comparison: a rule with a value for every option, from a framework's name or a live optimizer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from unifiedopt.adapters.math import HOST
from unifiedopt.config.describe import python_call
from unifiedopt.errors import InvalidTypeError, InvalidValueError, unknown
from unifiedopt.interop import takeover
from unifiedopt.interop.takeover import assembly
from unifiedopt.interop.takeover.natives import has_default_rate, natives_of
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.program.slots import AVERAGE, MASTER
from unifiedopt.rates import Rate
from unifiedopt.rules.muon import Muon, gets_adam
from unifiedopt.schedules import Product, Schedule
from unifiedopt.shared_options import FRAMEWORK_CONVENTIONS

OURS = "unifiedopt"
FRAMEWORKS = (*FRAMEWORK_CONVENTIONS, OURS)
ALIASES = {
    "pytorch": "torch",
    "tensorflow": "keras",
    "tf": "keras",
    "paddlepaddle": "paddle",
    "jax": "optax",
    "uo": OURS,
    # Without `like=`, the rules of these packages have their formulas and defaults.
    "schedulefree": OURS,
    "prodigyopt": OURS,
}
NOT_OF_THE_FORMULA = (
    "like",
    "engine",
    "track_norms",
    "groups",
    "include_in_weight_decay",
    "exclude_from_weight_decay",
    "exclude_from_layer_adaptation",
    "adam_weights",
    "matrix_weights",
    "matrix_axes",
    "split",
)


@dataclass(frozen=True)
class Side:
    rule: type[Optimizer]
    settings: Mapping[str, Any]

    @property
    def framework(self) -> str:
        return str(self.settings["like"] or OURS)

    @property
    def call(self) -> str:
        """The call that gives this side on any backend."""
        return python_call(self.optimizer(), width=math.inf)

    def optimizer(self) -> Optimizer:
        arguments = assembly.shortest_call(self.rule, self.settings)
        return self.rule(**{name: value for name, value in arguments.items() if (name, value) != ("like", None)})

    def changed(self, **changes: Any) -> "Side":
        return replace(self, settings={**self.settings, **changes})

    def in_float32(self) -> "Side":
        """With the ε that a float32 run gets, where that depends on the dtype. Most runs are float32."""
        depends = self.settings.get("epsilon_1") == "machine"
        return self.changed(epsilon_1=float(np.finfo("float32").eps)) if depends else self


def framework_named(name: Any) -> str:
    key = str(name).lower()
    key = ALIASES.get(key, key)
    if key not in FRAMEWORKS:
        raise InvalidValueError(unknown("framework", name, FRAMEWORKS))
    return key


def named(rule: type[Optimizer], frameworks: Sequence[str], settings: Mapping[str, Any]) -> list[Side]:
    """A setting is for both sides, unless it is written `framework.name`, `a.name` or `b.name`."""
    shared: dict[str, Any] = {}
    own: list[dict[str, Any]] = [{}, {}]
    for written, value in settings.items():
        prefix, _, name = written.rpartition(".")
        if prefix:
            side = _side_named(prefix, frameworks, name)
            # Two frameworks can mean different things by one name, so this side's own spelling comes first.
            own[side] |= _in_our_names(rule, [frameworks[side], frameworks[1 - side]], name, value)
        else:
            shared |= _in_our_names(rule, frameworks, name, value)
    found = [
        Side(rule, rule(like=None if framework == OURS else framework, **shared | given).settings())
        for framework, given in zip(frameworks, own)
    ]
    for index, given in enumerate(own):  # a rate that the user must choose is no difference between frameworks
        if "learning_rate" not in shared | given and not has_default_rate(frameworks[index], rule):
            found[index] = found[index].changed(learning_rate=found[1 - index].settings["learning_rate"])
    return found


def _side_named(prefix: str, frameworks: Sequence[str], name: str) -> int:
    if prefix in ("a", "b"):
        return "ab".index(prefix)
    if frameworks.count(framework_named(prefix)) != 1:
        raise InvalidValueError(f"{prefix}.{name} must name one of the two sides; write a.{name} or b.{name}")
    return frameworks.index(framework_named(prefix))


def _in_our_names(rule: type[Optimizer], frameworks: Sequence[str], name: str, value: Any) -> dict[str, Any]:
    if name in NOT_OF_THE_FORMULA or (name == "lazy" and not isinstance(value, bool)):
        raise InvalidTypeError(f"diff takes no {name}: it compares formulas, on weights of its own")
    natives = [native for like in frameworks for native in natives_of(like, rule)]
    argument = next((native.arguments[name] for native in natives if name in native.spelled), None)
    if name in rule.options or argument is None:
        return rule.checked((), {name: value})
    try:
        options = argument.read(value)
    except (LookupError, TypeError, ValueError):
        options = {}
    if len(options) != len(argument.options):
        raise InvalidValueError(f"{name} cannot be {value!r}; it stands for {' and '.join(argument.options)}")
    return options


@dataclass(frozen=True)
class Weight:
    name: str
    size: int | None
    side: Side


def live(optimizer: Any) -> list[Weight]:
    """The side that each trained weight is on."""
    shapes: Mapping[str, tuple[int, ...]]
    if isinstance(optimizer, Optimizer):
        entries = stepper_of(optimizer).state.entries.values()
        shapes = {entry.name: entry.spec.shape for entry in entries if entry.spec and not _is_statistic(entry)}
        if not shapes and any(optimizer.settings().get(name) for name in NOT_OF_THE_FORMULA[3:]):
            raise InvalidValueError("this optimizer picks weights by name and has met none; make a step first")
    else:
        optimizer, shapes = takeover.settings_of(optimizer)
    sides = {name: _side_of(optimizer, name, shapes.get(name, (2, 2))) for name in shapes or ["weight"]}
    return [Weight(name, math.prod(shapes[name]) if shapes else None, side) for name, side in sides.items() if side]


def _is_statistic(entry: Any) -> bool:
    """A model's running statistics have a moving average, and are not trained."""
    return not (entry.count or entry.gradient_kind) and entry.slots.keys() - {MASTER} == {AVERAGE}


def _side_of(optimizer: Optimizer, name: str, shape: tuple[int, ...]) -> Side | None:
    recipe = stepper_of(optimizer).recipes.of(name)
    if recipe is None:
        return None
    group = optimizer.groups[recipe.choice.group] if recipe.choice.group < len(optimizer.groups) else None
    rule, settings = group.resolve(optimizer) if group else (type(optimizer), optimizer.settings())
    settings |= {option: rule.options[option].default for option in NOT_OF_THE_FORMULA[1:] if option in settings}
    settings |= {"weight_decay": recipe.values["weight_decay"], "lazy": recipe.choice.lazy}
    if not recipe.choice.adapts:
        settings["exclude_from_layer_adaptation"] = ("",)
    if issubclass(rule, Muon):
        settings |= _same_route(SimpleNamespace(**recipe.values, shape=shape, lr=1.0))
    return Side(rule, settings | {"learning_rate": _scaled(recipe.rate, recipe.choice.rate_name)})


def _same_route(h: Any) -> dict[str, Any]:
    """The options under which Muon treats every matrix of the trials as it treats this weight."""
    if gets_adam(h):
        share = Muon.rate(HOST, h)
        return {"adam_weights": ("",), "adam_rate_multiplier": None if share == 1 else share}
    axes, parts = getattr(h, "axes", ""), getattr(h, "parts", 1)
    inputs_first = axes.lstrip("s").startswith("i")
    return {"matrix_axes": (("", "io"),) if inputs_first else (), "split": (("", parts),) if parts > 1 else ()}


@dataclass(frozen=True)
class _RateOfOne:
    """A group's rate for one weight, as a function of the step alone."""

    source: Any
    multiplier: float
    name: str | None

    def __call__(self, step: int) -> float:
        return float(Rate(self.source, self.multiplier, 0, self.name is not None).at(HOST, step, self.name))


def _scaled(rate: Rate, name: str | None) -> Any:
    if isinstance(rate.source, float):
        return rate.source * rate.multiplier
    if rate.multiplier == 1 and name is None:
        return rate.source
    if isinstance(rate.source, Schedule):
        return Product([rate.source, rate.multiplier])
    return _RateOfOne(rate.source, rate.multiplier, name)


def pair_up(a: list[Weight], b: list[Weight]) -> list[tuple[tuple[Side, Side], list[str]]]:
    """Each distinct pair of sides, with the weights that it is for."""
    if not (a and b):
        raise InvalidValueError("one of these optimizers trains no weight")
    if all(weight.side == b[0].side for weight in b):
        matched = [(weight.name, weight.side, b[0].side) for weight in a]
    elif all(weight.side == a[0].side for weight in a):
        matched = [(weight.name, a[0].side, weight.side) for weight in b]
    else:
        matched = [(one.name, one.side, other.side) for one, other in _partners(a, b)]
    return assembly.names_by_kind((name, (first, second)) for name, first, second in matched)


def _partners(a: list[Weight], b: list[Weight]) -> list[tuple[Weight, Weight]]:
    """Groups reorder weights and frameworks transpose them, so the n-th of a size meets the n-th of that size."""
    a, b = (sorted(weights, key=lambda weight: weight.size or 0) for weights in (a, b))
    if [weight.size for weight in a] != [weight.size for weight in b]:
        raise InvalidValueError(
            "both optimizers treat some weights differently from others, and their weights do not correspond: "
            f"they train {len(a)} and {len(b)} weights, which must have the same sizes"
        )
    return list(zip(a, b))
