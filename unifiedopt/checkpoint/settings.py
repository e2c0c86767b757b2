"""Settings in a checkpoint. A Python function cannot be stored, so its place is noted, and filled at load."""

from collections.abc import Callable, Mapping
from typing import Any

from unifiedopt.checkpoint.snapshot import Snapshot
from unifiedopt.config import TensorFlowName, from_config, to_config
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.groups import Group
from unifiedopt.optimizer import Optimizer
from unifiedopt.schedules import Schedule
from unifiedopt.shared_options import overridden

MATCHES_NOTHING = "(?!)"


def stored(optimizer: Optimizer) -> tuple[dict[str, Any], list[str]]:
    """The config, with a stand-in for each option that holds a function, and the paths of those options."""
    paths = list(_functions(optimizer))
    if paths:
        stand_ins = {path: 0.0 if path.endswith("learning_rate") else MATCHES_NOTHING for path in paths}
        optimizer = _rebuilt(optimizer, stand_ins.get)
    return to_config(optimizer), paths


def restored(snapshot: Snapshot, receiver: Optimizer | None, options: Mapping[str, Any]) -> Optimizer:
    """A new optimizer with the saved settings, `options` over them, and the engine and functions of `receiver`."""
    saved = from_config(snapshot.settings)
    rule, supplied = type(saved), {}
    if receiver is not None:
        if type(receiver) is not rule:
            raise InvalidValueError(
                f"the state was saved by {rule.__name__}, and cannot be loaded into {type(receiver).__name__}"
            )
        supplied, options = _functions(receiver), {"engine": receiver.engine, **options}
    options = rule.checked((), dict(options))
    needed = [path for path in snapshot.functions if path.partition("/")[0] not in options]
    if missing := [path for path in needed if path not in supplied]:
        arguments = ", ".join(dict.fromkeys(f"{path.partition('/')[0]}=..." for path in missing))
        remedy = "give this optimizer the same" if receiver else f"pass uo.load(path, {arguments})"
        raise InvalidValueError(
            f"a checkpoint cannot hold a Python function, and this run had one as {', '.join(missing)}; {remedy}"
        )
    given = _rebuilt(saved, {path: supplied[path] for path in needed}.get).given
    if options.get("engine") == rule.options["engine"].default:
        given.pop("engine", None)
        del options["engine"]
    return rule(**overridden(given, options))


def same(one: Optimizer, other: Optimizer) -> bool:
    return stored(one) == stored(other) and _functions(one) == _functions(other)


def _is_code(value: Any) -> bool:
    if isinstance(value, Schedule):
        try:
            value.to_config()
        except UnsupportedError:
            return True
        return False
    if isinstance(value, list | tuple):
        return any(map(_is_code, value))
    return callable(value) and not isinstance(value, TensorFlowName)


def _functions(optimizer: Optimizer) -> dict[str, Any]:
    found = {}

    def note(path: str, value: Any) -> Any:
        if _is_code(value):
            found[path] = value
        return value

    _rebuilt(optimizer, note)
    return found


def _rebuilt(optimizer: Optimizer, change: Callable[[str, Any], Any], prefix: str = "") -> Optimizer:
    """A new optimizer with `change(path, value)` for each option, down into the groups."""

    def changed(arguments: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        return {name: one(name, f"{prefix}{name}", value) for name, value in arguments.items()}

    def one(name: str, path: str, value: Any) -> Any:
        if name == "groups":
            return [Group(**changed(group.arguments(), f"{path}/{i}/")) for i, group in enumerate(value)]
        return _rebuilt(value, change, f"{path}/") if name == "optimizer" else change(path, value)

    return type(optimizer)(**changed(optimizer.given, prefix))
