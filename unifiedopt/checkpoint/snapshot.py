"""What a checkpoint holds, and its form as plain data. docs/checkpoints.md describes that form."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.adapters.layout import FIRST, KERAS, LAST, VECTOR, Composite, Layout, Matrix, Settings
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.options import COUNT, NON_NEGATIVE, flag, one_of, optional
from unifiedopt.step.recipes import Origin
from unifiedopt.step.state import Progress, Saved, check_running

IN_SEQUENTIAL = r"(^|/)sequential(\.\d+)?/[^/]+/[^/]+$"
"""The name of a Keras weight whose layer is in a Sequential."""
FORMAT, VERSION = "unifiedopt-checkpoint", 1
SUMMARY_LENGTH = 9
"""The number of quantiles that stand for a layer's input or output in an example."""


@dataclass
class WeightRecord:
    """One array of the run: a weight with its state, or a model's untrained state."""

    value: Array | None
    state: Saved
    origin: Origin
    step_name: str = ""
    """Its name in the steps so far. That differs from its name here if the steps got another nesting of weights."""


@dataclass
class Snapshot:
    settings: dict[str, Any]
    functions: list[str]
    """The settings that were Python functions, and are not in `settings`."""
    progress: Progress
    records: dict[str, WeightRecord]
    structure: Any
    """The nesting of the weights, with a record's name for each; None if the weights were not saved."""
    extra_state: dict[str, dict[str, Any]]
    """By name, as `extra_state.encoded` gives it."""
    rate_factors: list[float] | None
    """What a trainer scales the schedule of each group by, and last that of the other weights."""
    example: dict[str, Any] | None = None
    """As `example.recorded` gives it."""


def to_data(snapshot: Snapshot) -> dict[str, Any]:
    """Only dicts, lists, strings, numbers, None and arrays, so that any serialiser can hold it."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "settings": snapshot.settings,
        "functions": snapshot.functions,
        **snapshot.progress._asdict(),
        "structure": snapshot.structure,
        "weights": {name: _record_data(record) for name, record in snapshot.records.items()},
        "extra_state": snapshot.extra_state,
        "rate_factors": snapshot.rate_factors,
    } | ({"example": snapshot.example} if snapshot.example else {})


def _record_data(record: WeightRecord) -> dict[str, Any]:
    state, origin, layout = record.state, record.origin, record.origin.layout
    return {
        "shape": list(state.shape),
        "value": record.value,
        "count": state.count,
        "slots": state.slots,
        "products": state.running,
        "accumulated_kind": state.accumulated_kind,
        "framework": state.framework,
        "step_name": record.step_name,
        "known_as": origin.name,
        "axis_order": origin.axis_order and list(origin.axis_order),
        "frozen": origin.frozen,
        "trainer_multiplier": origin.multiplier,
        "layout": layout and _layout_data(layout),
    } | ({"matrix": list(origin.matrix)} if origin.matrix else {})


def _layout_data(layout: Layout | Composite) -> dict[str, Any]:
    data: dict[str, Any] = {
        key: list(value) if type(value) is tuple else value for key, value in layout._asdict().items()
    }
    data.pop("place", None)
    if composite := data.get("composite"):
        data["composite"] = _layout_data(composite)
    return data | {"settings": dict(layout.settings)}


def check_version(what: str, name: Any, version: Any) -> None:
    if name != FORMAT:
        raise InvalidValueError(
            f"{what} is not a unifiedopt checkpoint: only what uo.save or opt.state_dict wrote is. Load a model's "
            "weights with its framework, and a torch optimizer's state with opt.as_torch(model).load_state_dict"
        )
    if type(version) is not int or version < 1:
        raise InvalidValueError(f"{what} is damaged: its format version is {version!r}")
    if version > VERSION:
        raise InvalidValueError(
            f"{what} has format version {version}, which is newer than this unifiedopt's version {VERSION}; "
            "upgrade unifiedopt to open it"
        )


def from_data(data: Any, what: str) -> Snapshot:
    """The checked inverse of `to_data`. It also takes any framework's tensors in place of the arrays."""
    if not isinstance(data, Mapping):
        raise InvalidTypeError(f"{what} must be the result of state_dict(), got {type(data).__name__}")
    check_version(what, data.get("format"), data.get("version"))
    try:
        step, pending, skipped = (int(COUNT(name, data[name])) for name in Progress._fields[:3])
        progress = Progress(step, pending, skipped, None if data["global_norm"] is None else float(data["global_norm"]))
        records = {_text("a weight's name", name): _record(name, one) for name, one in data["weights"].items()}
        if data["structure"] is not None and (lost := [n for n, record in records.items() if record.value is None]):
            raise ValueError(f"the value of {lost[0]!r} is missing")
        functions = [_text("functions", path) for path in data["functions"]]
        extra_state = {
            name: {"value": state["value"], "arrays": [_array(name, array) for array in state["arrays"]]}
            for name, state in data.get("extra_state", {}).items()
        }
        factors = data.get("rate_factors") and [NON_NEGATIVE("rate_factors", one) for one in data["rate_factors"]]
        settings, example = dict(data["settings"]), optional(_example)("the example", data.get("example"))
        return Snapshot(settings, functions, progress, records, data["structure"], extra_state, factors, example)
    except KeyError as error:
        raise InvalidValueError(f"{what} is damaged: the field {error} is missing") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidValueError(f"{what} is damaged: {error}") from None


def _record(name: str, data: Mapping[str, Any]) -> WeightRecord:
    def field(key: str, check: Callable[[str, Any], Any]) -> Any:
        return check(f"{key} of {name!r}", data[key])

    shape, value, order = (
        field("shape", _counts),
        field("value", optional(_array)),
        field("axis_order", optional(_counts)),
    )
    if value is not None and value.shape != shape:
        raise ValueError(f"the value of {name!r} must have shape {shape}, got {value.shape}")
    if order is not None and sorted(order) != list(range(len(shape))):
        raise ValueError(f"axis_order of {name!r} must list each of its {len(shape)} axes, got {order}")
    layout = field("layout", optional(_layout))
    if layout and layout.framework == KERAS and "sequence" not in data["layout"] and re.search(IN_SEQUENTIAL, name):
        layout = layout._replace(sequence=re.sub(r"[^.]+$", "*", layout.sequence))
    if layout and layout.axes is not None and len(layout.axes) != len(shape):
        raise ValueError(f"the layout of {name!r} must name {len(shape)} axes, got {layout.axes}")
    slots = {_text("a slot's name", slot): _array(f"{slot} of {name!r}", a) for slot, a in data["slots"].items()}
    kind = field("accumulated_kind", optional(one_of("dense", "sparse")))
    running = {key: check_running(f"{key} of {name!r}", one) for key, one in data.get("products", {}).items()}
    multiplier = NON_NEGATIVE(f"the multiplier of {name!r}", data.get("trainer_multiplier", 1.0))
    matrix = optional(_matrix)(f"the matrix of {name!r}", data.get("matrix"))
    if matrix and not re.fullmatch(f"|[ois]{{{len(shape)}}}", matrix.axes):
        raise ValueError(f"the matrix of {name!r} must have a letter for each of its axes, got {matrix.axes!r}")
    return WeightRecord(
        value,
        Saved(shape, field("count", COUNT), slots, kind, field("framework", optional(_text)), running),
        Origin(field("known_as", optional(_text)), order, field("frozen", flag), layout, multiplier, matrix),
        field("step_name", _text),
    )


def _matrix(what: str, data: Any) -> Matrix:
    axes, hidden, width = data
    return Matrix(_text(what, axes), flag(what, hidden), int(COUNT(what, width)))


def _layout(what: str, data: Mapping[str, Any]) -> Layout:
    framework, layer, kind, role = (_text(what, data[key]) for key in ("framework", "layer", "kind", "role"))
    axes = None if data["axes"] is None else tuple(_text(what, axis) for axis in data["axes"])
    caveat, channels = optional(_text)(what, data["caveat"]), optional(COUNT)(what, data.get("channels"))
    is_optional, carried = flag(what, data["optional"]), flag(what, data["carried"])
    # Where `sequence` was not saved, only a path of numbers, such as "0.2", shows that Sequentials hold the layer.
    sequence = _text(what, data.get("sequence", "" if layer.rpartition("/")[2].replace(".", "").isdigit() else layer))
    layout = Layout(framework, layer, kind, role, axes, is_optional, caveat, carried, sequence, channels)
    if "inputs" not in data:
        return _completed(layout)
    if whole := data["composite"]:
        blocks = tuple(_text(what, block) for block in whole["blocks"])
        whole = Composite(_text(what, whole["layer"]), _text(what, whole["kind"]), blocks, _settings(what, whole))
    inputs, outputs = _text(what, data["inputs"]), _text(what, data["outputs"])
    return layout._replace(inputs=inputs, outputs=outputs, settings=_settings(what, data), composite=whole or None)


def _completed(layout: Layout) -> Layout:
    """Without `inputs`, convolutions have their framework's usual order, a Keras layer reads a feature map only if it
    has a caveat, and `sequence` may start with the names of wrappers."""
    sequence, is_keras = layout.sequence, layout.framework == KERAS
    while sequence and not f"{layout.layer.rpartition('/')[2]}.".startswith(f"{sequence}."):
        sequence = sequence.replace("/", ".").partition(".")[2]
    if layout.kind.endswith("conv"):
        return layout._replace(sequence=sequence, inputs=LAST if is_keras else FIRST)
    return layout._replace(sequence=sequence, inputs=VECTOR if is_keras and not layout.caveat else "")


def _settings(what: str, data: Mapping[str, Any]) -> Settings:
    pairs = data["settings"].items()
    return tuple((_text(what, key), one if type(one) in (int, float) else _text(what, one)) for key, one in pairs)


def _example(what: str, data: Mapping[str, Any]) -> dict[str, Any]:
    def summary(numbers: Any) -> list[float] | None:
        return numbers and [float(number) for _, number in zip(range(SUMMARY_LENGTH), numbers, strict=True)]

    arrays = [_array(what, array) for array in data["arrays"]]
    if not 0 < COUNT(what, data["outputs"]) <= len(arrays):
        raise ValueError(f"{what} has no output")
    calls = [[_text(what, path), summary(before), summary(after)] for path, before, after in data["calls"]]
    tolerance = NON_NEGATIVE(what, data["tolerance"])
    return {
        "value": data["value"],
        "arrays": arrays,
        "outputs": data["outputs"],
        "tolerance": tolerance,
        "calls": calls,
    }


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text, got {type(value).__name__}")
    return value


def _counts(what: str, values: Any) -> tuple[int, ...]:
    return tuple(int(COUNT(what, value)) for value in values)


def _array(what: str, value: Any) -> Array:
    backend = registry.owner(value)
    if backend is None:
        raise TypeError(f"{what} must be an array, got {type(value).__name__}")
    return backend.peek(value)
