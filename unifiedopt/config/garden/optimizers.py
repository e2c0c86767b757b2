"""Model Garden's optimizer types, as a rule and its options."""

import re
from collections.abc import Mapping
from typing import Any

from unifiedopt.config.names import tensorflow_patterns
from unifiedopt.config.schema import PATTERN, shown
from unifiedopt.config.section import Section
from unifiedopt.optimizer import Optimizer
from unifiedopt.rules import LARS, SGD, Adafactor, Adagrad, Adam, AdamW, Lamb, RMSprop

INCLUDE, EXCLUDE, UNADAPTED = "include_in_weight_decay", "exclude_from_weight_decay", "exclude_from_layer_adaptation"
OUR_NAMES = {"weight_decay_rate": "weight_decay", "eeta": "trust_coefficient"}
READ_ELSEWHERE = {
    *("name", "jit_compile", "learning_rate", "decay", "relative_step", INCLUDE, EXCLUDE, UNADAPTED),
    *("clipnorm", "clipvalue", "global_clipnorm", "gradient_clip_norm"),
}
_LEGACY, _KERAS = {"like": "tf2"}, {"like": "keras"}
RULES: dict[str, tuple[type[Optimizer], dict[str, str]]] = {
    "sgd": (SGD, _LEGACY),
    "adam": (Adam, _LEGACY),
    "rmsprop": (RMSprop, _LEGACY),
    "adagrad": (Adagrad, _LEGACY),
    "adamw": (AdamW, _KERAS),
    "lamb": (Lamb, {"step_counting": "shared"}),
    "lars": (LARS, {"norm_mode": "norm_of_sum"}),
    "sgd_experimental": (SGD, _KERAS),
    "adam_experimental": (Adam, _KERAS),
    "adamw_experimental": (AdamW, _KERAS),
    "adafactor_keras": (Adafactor, _KERAS),
}
NEWER_KERAS = ("sgd_experimental", "adam_experimental", "adamw_experimental", "adafactor_keras")


def read_rule(kind: str, section: Section, supplied: Mapping[str, Any]) -> tuple[type[Optimizer], dict[str, Any]]:
    rule, conventions = RULES[kind]
    options = {OUR_NAMES.get(name, name): section[name] for name in section.schema if name not in READ_ELSEWHERE}
    if kind == "adafactor_keras" and not section["relative_step"]:
        section.note("relative_step", "has no effect, as in Keras")
    if kind == "adamw":
        options |= _decayed_names(section)
    if kind in ("lamb", "lars"):
        options |= _layerwise_names(kind, section, supplied)
    return rule, options | conventions


def read_clipping(kind: str, section: Section, earlier_limit: float | None) -> dict[str, float]:
    """The three clip fields, after a global clip at `earlier_limit` that upstream applies before them."""
    value, norm, total = (section[name] for name in ("clipvalue", "clipnorm", "global_clipnorm"))
    if norm is not None and total is not None:
        raise section.error("clipnorm", f"cannot be set beside global_clipnorm ({total})")
    if kind in NEWER_KERAS:
        value, norm, total = (limit if limit and limit > 0 else None for limit in (value, norm, total))
        if value and (norm or total):
            section.warn("clipvalue", "has no effect: this optimizer applies only its clip by norm")
            value = None
    if earlier_limit is not None:
        for name, limit in (("clipvalue", value), ("clipnorm", norm)):
            if limit is not None and limit < earlier_limit:
                raise section.error(
                    name,
                    f"({limit}) acts after gradient_clip_norm ({earlier_limit}) upstream, but unifiedopt "
                    "clips by global norm last; set gradient_clip_norm to 0, or remove this field",
                )
        # No value or tensor norm is above the global limit any more, so only a tighter global clip still acts.
        value, norm, total = None, None, earlier_limit if total is None else min(earlier_limit, total)
    limits = {"clip_value": value, "clip_norm": norm, "global_clip_norm": total}
    return {name: limit for name, limit in limits.items() if limit is not None}


def _decayed_names(section: Section) -> dict[str, Any]:
    excluded = _patterns(section, EXCLUDE)
    if excluded:
        names = {INCLUDE: _patterns(section, INCLUDE), EXCLUDE: excluded}
        return {name: tensorflow_patterns(patterns) for name, patterns in names.items() if patterns}
    if INCLUDE in section and _patterns(section, INCLUDE, matters=False):
        section.note(INCLUDE, "has no effect without exclusions: every weight decays")
    return {}


def _layerwise_names(kind: str, section: Section, supplied: Mapping[str, Any]) -> dict[str, Any]:
    # LAMB strips ":0" from a name before it matches; LARS keeps it.
    translate = tensorflow_patterns if kind == "lars" else list
    excluded, unadapted = (translate(_patterns(section, name)) for name in (EXCLUDE, UNADAPTED))
    names = {EXCLUDE: excluded, UNADAPTED: unadapted or supplied.get(EXCLUDE, excluded)}
    return {name: patterns for name, patterns in names.items() if patterns}


def _patterns(section: Section, name: str, matters: bool = True) -> list[str]:
    text = section.fields[name].value if name in section else None
    if not isinstance(text, str):
        return section[name] or []
    section.record.values[section.path_of(name)] = (text, section.fields[name].place)
    if not (text and matters):
        return [text] if text else []
    # Upstream loops over the string, and never gets past a character that matches every name.
    letters = re.split(r"(?<=[.^$|])", text, maxsplit=1)[0]
    if any(PATTERN.convert(letter) is None for letter in set(letters)):
        raise section.error(name, f"must be a list, got the string {shown(text)}")
    section.warn(name, f"is a string, so as upstream each of its characters is a pattern; write [{shown(text)}]")
    return ["|".join(dict.fromkeys(letters))]
