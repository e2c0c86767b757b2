"""Builds a schedule from the plain data that `Schedule.to_config` writes."""

import dataclasses
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from unifiedopt.errors import InvalidTypeError, InvalidValueError, unknown
from unifiedopt.schedules import composers, decay, phases
from unifiedopt.schedules.base import Schedule

MAX_DEPTH = 32
MAX_SCHEDULES = 10_000
KINDS: dict[str, Any] = {
    name: kind
    for module in (decay, phases, composers)
    for name, kind in vars(module).items()
    if kind in Schedule.__subclasses__()
}


def from_config(config: Mapping[str, Any]) -> Schedule:
    """The schedule that `config` describes: its class under "type", beside its arguments."""
    return _build(config, 0, iter(range(MAX_SCHEDULES)))


def _build(config: Any, depth: int, allowance: Iterator[int]) -> Schedule:
    if not isinstance(config, Mapping):
        raise InvalidTypeError(f"a schedule's config must be a mapping, got {reprlib.repr(config)}")
    if depth >= MAX_DEPTH or next(allowance, None) is None:
        raise InvalidValueError(f"a config may hold {MAX_SCHEDULES} schedules, nested {MAX_DEPTH} deep")
    arguments = dict(config)
    name = arguments.pop("type", None)
    if not isinstance(name, str) or name not in KINDS:
        raise InvalidValueError(unknown("schedule type", name, KINDS))
    fields = {field.name: field for field in dataclasses.fields(KINDS[name])}
    for key in arguments:
        if key not in fields:
            raise InvalidValueError(unknown(f"argument of {name}", key, fields))
    missing = [key for key, field in fields.items() if field.default is dataclasses.MISSING and key not in arguments]
    if missing:
        raise InvalidValueError(f"{name} needs {', '.join(missing)}")

    def nested(value: Any) -> Any:
        return _build(value, depth + 1, allowance) if isinstance(value, Mapping) else value

    if "schedule" in arguments:
        arguments["schedule"] = nested(arguments["schedule"])
    if isinstance(arguments.get("schedules"), list | tuple):
        arguments["schedules"] = [nested(value) for value in arguments["schedules"]]
    schedule: Schedule = KINDS[name](**arguments)
    return schedule
