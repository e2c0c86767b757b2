"""From a path, a mapping or a config dataclass to an optimizer."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from unifiedopt.config import systems
from unifiedopt.config.garden.typed import OptimizerConfig
from unifiedopt.config.reading import Reading, Request
from unifiedopt.config.schema import shown
from unifiedopt.config.syntax.document import Node, from_data
from unifiedopt.config.syntax.files import read_file
from unifiedopt.errors import InvalidTypeError, InvalidValueError, warn
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import one_of, optional
from unifiedopt.shared_options import overridden

ConfigLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | OptimizerConfig
PATTERN_ARGUMENTS = {
    "embeddings": "an EasyRec config with an embedding multiplier or a block for embeddings",
    "wide": "an EasyRec config with several blocks",
    "frozen": "an EasyRec, Object Detection or Model Garden config; elsewhere use groups=",
}


def from_config(
    source: ConfigLike, like: str | None = None, base: ConfigLike | None = None, **options: Any
) -> Optimizer:
    """The optimizer that an EasyRec, Object Detection, Model Garden or unifiedopt config describes.

    `like` picks the Object Detection builder ("tf1", "tf2"), or names the system of a bare block ("easyrec",
    "object_detection"). `base` holds the values that a Model Garden file takes from its Python experiment.
    `embeddings`, `wide` and `frozen` replace the config's name rules with patterns that fit your model, and
    any other keyword is an option of the optimizer that overrides the config.
    """
    reading = read_config(source, like, base, **options)
    for message in reading.record.warnings:
        warn(message)
    return reading.optimizer


def read_config(source: ConfigLike, like: str | None = None, base: ConfigLike | None = None, **options: Any) -> Reading:
    """`from_config`, with an account of how each value was understood."""
    like = optional(one_of(*systems.ALL_LIKES))("like", like)
    if "groups" in options and (name := next(filter(options.get, PATTERN_ARGUMENTS), None)):
        raise InvalidValueError(f"groups= replaces the groups that {name}= would make; put those weights in groups=")
    request = Request(like, options, None if base is None else _tree(base, "base"))
    reading = systems.read(_tree(source, "config"), request)
    for name, place in PATTERN_ARGUMENTS.items():
        if name in options:
            raise InvalidValueError(f"{name}= has nothing to act on here; it is for {place}")
    if not options:
        return reading
    rule = type(reading.optimizer)
    return replace(reading, optimizer=rule(**overridden(reading.optimizer.given, rule.checked((), options))))


def _tree(source: Any, argument: str) -> Node:
    if isinstance(source, str | os.PathLike):
        return read_file(source)
    if isinstance(source, OptimizerConfig):
        source = {"optimizer": source}
    if not isinstance(source, Mapping):
        raise InvalidTypeError(f"{argument} must be a path, a dict or a config dataclass, got {shown(source)}")
    if isinstance(typed := source.get("optimizer"), OptimizerConfig):
        source = {**source, "optimizer": {"type": typed.type, typed.type: vars(typed)}}
    return from_data(source, argument)
