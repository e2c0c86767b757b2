"""The native call that brings one framework nearest to the other side. Each candidate is measured."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from unifiedopt.diagnosis.causes import switch_each
from unifiedopt.diagnosis.sides import Side
from unifiedopt.diagnosis.trials import Bench, Drift
from unifiedopt.interop.takeover.natives import natives_of
from unifiedopt.interop.takeover.spelling import Native
from unifiedopt.rules import LARS, SGD, Adagrad, Nadam, RMSprop

WEIGHTS_ARGUMENT = {"torch": "params", "paddle": "parameters=params", "LarsMomentumOptimizer": "parameter_list=params"}
OPTAX_STAGES = {"gradient_scale": "scale", "clip_value": "clip", "global_clip_norm": "clip_by_global_norm"}


@dataclass(frozen=True)
class Match:
    call: str
    """Source code, in which `params` stands for the weights and `schedule` for a rate that is not a number."""
    drift: Drift
    """The drift that this call still has from the target."""
    remaining: tuple[str, ...]
    """The options that cause that drift."""
    before_each_step: str | None = None
    """A statement that removes that drift, for the optimizer `opt` and the update number `t`, from 1."""

    @property
    def exact(self) -> bool:
        return not self.drift.worst


def nearest(bench: Bench, target: Side, framework: str) -> Match | None:
    """The call in `framework` nearest to `target`. None if no class of that framework is known to have the rule."""
    candidates = [
        _written(native, wanted)
        for native in natives_of(framework, target.rule)
        if native.name != "SparseAdam"  # it takes no dense gradient
        for wanted in _equivalents(target.in_float32(), native)
    ]
    if not candidates:
        return None

    def rank(candidate: tuple[str, Side]) -> tuple[Any, ...]:
        drift = bench.drift(target, candidate[1])
        return drift.worst > 0, drift.steady > 0, float(f"{sum(drift.by_trial.values()):.3g}")

    call, side = min(candidates, key=rank)
    drift = bench.drift(target, side)
    causes = switch_each(bench, target.in_float32(), side) if drift.worst else []
    remaining = tuple(cause.option for cause in causes if cause.effect.worst)
    return Match(call, drift, remaining, _moving_epsilon(target.settings, framework, remaining))


def _equivalents(side: Side, native: Native) -> Iterator[Mapping[str, Any]]:
    """Other ways to write these settings, which a framework may have arguments for."""
    s = side.settings
    yield s
    if side.rule is Adagrad and s["epsilon_mode"] == "inside_root":
        yield {**s, "initial_accumulator_value": _tidy(s["initial_accumulator_value"] + s["epsilon"]), "epsilon": 0.0}
    if side.rule is Nadam and not s["momentum_warmup"]:
        yield {**s, "momentum_decay": 1e6}  # the warm-up is over within one step
    if side.rule is LARS and not s["weight_decay"]:
        yield {**s, "weight_decay": 1e-30}  # enough for Paddle to keep the trust ratio
    rate = s["learning_rate"]
    if s["weight_decay"] and isinstance(rate, float) and rate:
        if s["weight_decay_mode"] == "unscaled" and native.defaults()["weight_decay_mode"] == "decoupled":
            yield {**s, "weight_decay": _tidy(s["weight_decay"] / rate), "weight_decay_mode": "decoupled"}
        if s["weight_decay_mode"] == "decoupled" and native.like == "optax":
            yield {**s, "weight_decay": _tidy(s["weight_decay"] * rate), "weight_decay_mode": "unscaled"}


def _tidy(number: float) -> float:
    return float(f"{number:.15g}")


def _written(native: Native, wanted: Mapping[str, Any]) -> tuple[str, Side]:
    """The call, and what it really computes."""
    if isinstance(wanted["clip_value"], tuple):  # these calls take one limit for both sides
        wanted = {**wanted, "clip_value": None}
    if native.like == "optax":
        return _chained(native, wanted)
    call, reached = _call(native, wanted)
    return call, Side(native.rule, reached)


def _call(native: Native, wanted: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    arguments, reached = native.write(wanted)
    weights = WEIGHTS_ARGUMENT.get(native.name) or WEIGHTS_ARGUMENT.get(native.like)
    parts = [*([weights] if weights else []), *(f"{name}={_source(value)}" for name, value in arguments.items())]
    return f"{native.path}({', '.join(parts)})", reached


def _source(value: Any) -> str:
    return "schedule" if callable(value) else repr(value)


def _chained(native: Native, wanted: Mapping[str, Any]) -> tuple[str, Side]:
    """What the others take as arguments, optax puts in a chain around the rule."""
    defaults, decay, mode = native.defaults(), wanted["weight_decay"], wanted["weight_decay_mode"]
    chained = {option: wanted[option] for option in OPTAX_STAGES if wanted[option] != defaults[option]}
    before, after = [f"optax.{OPTAX_STAGES[option]}({value!r})" for option, value in chained.items()], []
    if native.rule is SGD and not wanted["momentum"] and mode == "decoupled":
        mode = "l2"  # without momentum, the two decays give the same step
    takes_decay = any("weight_decay" in argument.options for argument in native.arguments.values())
    if decay and not (takes_decay and defaults["weight_decay_mode"] == mode):
        if mode == "l2":
            before.append(f"optax.add_decayed_weights({decay!r})")
        elif mode == "unscaled" and not takes_decay:  # these rules do not read the weight, so the order is free
            after.append(f"optax.add_decayed_weights({-decay!r})")
        if mode == "l2" or after:
            chained |= {"weight_decay": decay, "weight_decay_mode": mode}
            wanted = {**wanted, "weight_decay": 0.0}
    call, reached = _call(native, wanted)
    stages = [call]
    if native.rule is SGD and wanted["momentum"] and wanted["rate_in_buffer"]:
        trace = f"optax.trace({wanted['momentum']!r}, nesterov={wanted['nesterov']})"
        stages = [f"optax.scale_by_learning_rate({_source(wanted['learning_rate'])})", trace]
        chained["rate_in_buffer"] = True
    elif native.rule is RMSprop and wanted["momentum"] and not wanted["rate_in_buffer"]:
        rate = f"optax.scale_by_learning_rate({_source(wanted['learning_rate'])}, flip_sign=False)"
        stages = [_call(native, {**wanted, "learning_rate": 1.0})[0], rate]
        chained["rate_in_buffer"] = False
    stages = before + stages + after
    call = stages[0] if len(stages) == 1 else f"optax.chain({', '.join(stages)})"
    return call, Side(native.rule, reached | chained)


def _moving_epsilon(target: Mapping[str, Any], framework: str, remaining: tuple[str, ...]) -> str | None:
    """ε before Adam's bias correction is a changing ε after it, and torch reads ε anew in each step."""
    operator = {"before_correction": "/", "after_correction": "*"}.get(target.get("epsilon_mode", ""))
    if framework != "torch" or remaining != ("epsilon_mode",) or operator is None:
        return None
    return f'opt.param_groups[0]["eps"] = {target["epsilon"]!r} {operator} (1 - {target["beta_2"]!r}**t) ** 0.5'
