"""unifiedopt's own config: every option's value, as data that JSON and YAML can hold."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from unifiedopt import schedules
from unifiedopt.config.names import TensorFlowName
from unifiedopt.config.reading import Reading
from unifiedopt.config.schema import TEXT, require_known, require_section, scalar, shown
from unifiedopt.config.section import ReadingRecord, errors_at
from unifiedopt.config.syntax.document import Node
from unifiedopt.errors import InvalidTypeError, UnsupportedError, unknown
from unifiedopt.groups import INHERITED_BY_OWN_OPTIMIZER, Group
from unifiedopt.optimizer import Optimizer
from unifiedopt.rules import RULES
from unifiedopt.schedules.reading import KINDS

FORMAT, VERSION = "unifiedopt", 1
NAME_KEY = "tensorflow_name"
GROUP_FIELDS = ("match", "frozen", "learning_rate_multiplier", "optimizer", "options")


def to_config(optimizer: Optimizer) -> dict[str, Any]:
    """The settings of `optimizer`. Defaults are written out, so a later change of one cannot alter them."""
    if not isinstance(optimizer, Optimizer):
        raise InvalidTypeError(f"optimizer must be one such as uo.Adam(), got {shown(optimizer)}")
    settings = optimizer.settings()
    groups = [_group_data(group, optimizer) for group in settings.pop("groups")]
    data = _optimizer_data(type(optimizer), settings)
    data["options"]["groups"] = groups
    return {"format": FORMAT, "version": VERSION, **data}


def _optimizer_data(rule: type[Optimizer], settings: Mapping[str, Any]) -> dict[str, Any]:
    if RULES.get(rule.__name__.lower()) is not rule:
        raise UnsupportedError(f"a config names its optimizer, and {rule.__name__!r} is the name of another class")
    return {"optimizer": rule.__name__, "options": _options_data(settings)}


def _group_data(group: Group, parent: Optimizer) -> dict[str, Any]:
    base = group.optimizer or parent
    overrides = base.checked((), group.options)
    if "like" in overrides:  # store the values it implies, in case a convention changes
        before, after = base.settings(), base.resolved(base.given | overrides)
        overrides |= {name: value for name, value in after.items() if value != before[name]}
    own = None
    if group.optimizer:
        inherited = set(INHERITED_BY_OWN_OPTIMIZER) - base.given.keys()
        inherited |= {name for name, declared in base.options.items() if declared.spans_groups}
        own = _optimizer_data(type(base), {k: v for k, v in base.settings().items() if k not in inherited})
    return {
        "match": _data("a group's match", group.match),
        "frozen": group.frozen,
        "learning_rate_multiplier": group.learning_rate_multiplier,
        "optimizer": own,
        "options": _options_data(overrides),
    }


def _options_data(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _data(name, value) for name, value in options.items()}


def _data(name: str, value: Any) -> Any:
    if isinstance(value, schedules.Schedule):
        return value.to_config()
    if isinstance(value, TensorFlowName):
        return {NAME_KEY: value.pattern}
    if isinstance(value, list | tuple):
        return [_data(name, item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    wanted = "a number or a uo.schedules object" if name == "learning_rate" else "regular expressions as strings"
    if callable(value):
        raise UnsupportedError(f"{name} is a Python function, which a config cannot hold; use {wanted}")
    raise UnsupportedError(f"{name} is a {type(value).__name__}, which a config cannot hold")


def read(node: Node, record: ReadingRecord) -> Reading:
    fields = _fields("the config", node, ("format", "version", "optimizer", "options"), required=3)
    name, version = fields["format"], fields["version"]
    if name.value != FORMAT:
        raise name.place.error(f"format must be {FORMAT!r}, got {shown(name.value)}")
    if type(version.value) is not int or version.value != VERSION:
        raise version.place.error(f"this unifiedopt reads config version {VERSION}, got {shown(version.value)}")
    optimizer = _optimizer(fields)
    written = fields["options"].fields if "options" in fields else {}
    for option, value in optimizer.settings().items():
        record.values[option] = (value, written[option].place if option in written else None)
    return Reading("unifiedopt", [type(optimizer).__name__], optimizer, record)


def _fields(what: str, node: Node, valid: Iterable[str], required: int = 0) -> dict[str, Node]:
    """The fields of a section whose first `required` valid names must be present."""
    require_section(what, node)
    fields, valid = node.fields, list(valid)
    for name, child in fields.items():
        require_known("field", name, child, valid)
    if missing := [name for name in valid[:required] if name not in fields]:
        raise node.place.error(f"{what} needs {', '.join(missing)}")
    return fields


def _optimizer(fields: dict[str, Node], in_group: bool = False, prune: bool = True) -> Optimizer:
    named = fields["optimizer"]
    name = scalar("optimizer", named, TEXT)
    if name.lower() not in RULES:
        raise named.place.error(unknown("optimizer", name, [rule.__name__ for rule in RULES.values()]))
    rule = RULES[name.lower()]
    options = _options(fields.get("options"), rule)
    if options.get("ema_decay") is not None:  # a config from before this option must keep its meaning
        options.setdefault("ema_covers", "updated")
    if "matmul_precision" in rule.options:  # so must one from before this
        options.setdefault("matmul_precision", "highest")
    if "routing" in rule.options:
        options.setdefault("routing", "rank")
    with errors_at(named.place, rule.__name__):
        # Options at their default are dropped, to keep the repr short. Some must stay: an explicit option
        # overrides a group's `like`, and stops a group's own optimizer from inheriting the parent's value.
        if prune and not any("like" in group.options for group in options.get("groups", ())):
            defaults = rule.resolved({"like": options.get("like")}) | {"like": None}
            kept = INHERITED_BY_OWN_OPTIMIZER if in_group else ()
            options = {name: value for name, value in options.items() if name in kept or value != defaults[name]}
        return rule(**options)


def _options(node: Node | None, rule: type[Optimizer]) -> dict[str, Any]:
    options = {}
    for name, child in (_fields("options", node, rule.options) if node else {}).items():
        if name == "groups" and isinstance(child.value, list):
            value: Any = [_group(item, rule) for item in child.value]
        elif child.is_section and rule.options[name].routes and not child.find(NAME_KEY):
            value = child.plain()  # from patterns to values
        else:
            value = _value(name, child)
        with errors_at(child.place, rule.__name__):
            options[name] = rule.options[name].check(name, value)
    return options


def _group(node: Node, rule: type[Optimizer]) -> Group:
    fields = _fields("a group", node, GROUP_FIELDS, required=1)
    overrides, named = fields.pop("options", None), fields.pop("optimizer", None)
    own = None
    if named and named.value is not None:
        own_fields = _fields("a group's optimizer", named, ("optimizer", "options"), required=1)
        own = _optimizer(own_fields, in_group=True, prune=not (overrides and overrides.find("like")))
    arguments = {name: _value(name, child) for name, child in fields.items()}
    options = _options(overrides, type(own) if own else rule)
    with errors_at(node.place, "groups"):
        return Group(optimizer=own, **arguments, **options)


def _value(name: str, node: Node) -> Any:
    if isinstance(node.value, list):
        return [_value(name, item) for item in node.value]
    if not node.is_section or not (name == "learning_rate" or node.find(NAME_KEY)):
        return node.value
    if name == "learning_rate":
        _refuse_unknown_arguments(node)
        with errors_at(node.place, name):
            return schedules.from_config(node.plain())
    pattern = _fields(name, node, [NAME_KEY], required=1)[NAME_KEY]
    with errors_at(pattern.place, name):
        return TensorFlowName(pattern.value)


def _refuse_unknown_arguments(node: Node) -> None:
    """`schedules.from_config` refuses them too, but cannot name their line."""
    kind = node.find("type")
    if kind and isinstance(kind.value, str) and kind.value in KINDS:
        _fields("a schedule", node, ["type", *(field.name for field in dataclasses.fields(KINDS[kind.value]))])
    for child in node.value if isinstance(node.value, list) else node.fields.values():
        _refuse_unknown_arguments(child)
