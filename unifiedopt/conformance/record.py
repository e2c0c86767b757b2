"""What a backend's run leaves behind, and its JSON form."""

import base64
import dataclasses
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.conformance.case import Bound
from unifiedopt.conformance.observe import Place, Snapshot, errors
from unifiedopt.conformance.selection import Selection
from unifiedopt.errors import InvalidValueError
from unifiedopt.options import BELOW_ONE, NON_NEGATIVE
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import distinct

FORMAT = "unifiedopt-conformance-2"
BOUNDS = {"float64": 1e-10, "float32": 1e-4}
STORED = {name: np.dtype(name).newbyteorder("<") for name in WORKING_DTYPES}
ROUNDING_BOUND = 2e-5
"""For a native kernel that rounds its hyperparameters to float32."""


@dataclass
class Run:
    """One case on one engine."""

    optimizer: str
    case: str
    digest: str
    dtype: str
    steps: int
    engine: str
    kernels: dict[str, list[str]] = field(default_factory=dict)
    """What ran, by the engine that it belongs to. Where a framework has no kernel, "native" runs "fused"."""
    rounded: list[str] = field(default_factory=list)
    error: float = 0.0
    """Against the NumPy reference: the largest for its bound, over all weights, slots and the steps looked at."""
    failure: str | None = None
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """By step, in order. Empty if the run raised an error."""
    bound: Bound | None = None
    """The case's own, if it has one."""
    weight: str = ""
    """The weight that has `error`. Empty if the run raised an error, or its record does not say."""

    @property
    def kind(self) -> str:
        """What its error is reported under: its dtype, or its case if that has a bound of its own."""
        return self.case if self.bound else self.dtype

    def limit(self, rounded: bool = False) -> float:
        return max(self.bound.limit if self.bound else BOUNDS[self.dtype], ROUNDING_BOUND if rounded else 0.0)

    @property
    def error_is_rounded(self) -> bool:
        """Whether `error` comes from a kernel that rounds its hyperparameters."""
        if self.weight:
            return self.weight in self.rounded
        return bool(self.rounded) and self.error > self.limit() and not self.failure

    def worst(self, actual: Snapshot, expected: Snapshot, rounded: Collection[str]) -> tuple[float, float, str]:
        """The error that is largest for its bound: its share of that bound, itself, and its weight."""
        limits = self.limit(), self.limit(True)
        found = errors(actual, expected).items()
        return max((error / limits[weight in rounded], error, weight) for (weight, _), error in found)

    def to_data(self) -> dict[str, Any]:
        return vars(self) | {"snapshots": {step: _encoded(then) for step, then in self.snapshots.items()}}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Run":
        if data["dtype"] not in BOUNDS:
            raise ValueError(f"unknown dtype {data['dtype']!r}")
        if not (data["snapshots"].get(str(data["steps"])) if data["snapshots"] else data["failure"]):
            raise ValueError("a run has no result")
        bound = data.get("bound")  # records from before there were any lack the key
        return cls(
            optimizer=str(data["optimizer"]),
            case=str(data["case"]),
            digest=str(data["digest"]),
            dtype=data["dtype"],
            steps=int(data["steps"]),
            engine=str(data["engine"]),
            kernels={engine: list(map(str, names)) for engine, names in data["kernels"].items()},
            rounded=list(map(str, data["rounded"])),
            error=float(NON_NEGATIVE("an error", data["error"])),
            failure=None if data["failure"] is None else str(data["failure"]),
            snapshots={int(step): _decoded(then) for step, then in data["snapshots"].items()},
            bound=None if bound is None else Bound(float(BELOW_ONE("a bound", bound[0])), str(bound[1])),
            weight=str(data.get("weight", "")),
        )


@dataclass
class BackendRecord:
    """One backend in one environment: a column of the matrix."""

    backend: str
    selection: Selection
    environment: dict[str, str] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    failure: str | None = None
    """Why the process did not get to the end."""
    stopped_at: list[str] | None = None
    """The optimizer, case and engine of the run that it has begun and not finished."""
    label: str = ""
    """The backend's name, made unique among the records that are compared."""

    def __post_init__(self) -> None:
        self.label = self.label or self.backend

    def to_data(self) -> dict[str, Any]:
        return vars(self) | {
            "selection": dataclasses.asdict(self.selection),
            "runs": [run.to_data() for run in self.runs],
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "BackendRecord":
        if not (data["runs"] or data["failure"]):
            raise ValueError("a record has no runs")
        return cls(
            str(data["backend"]),
            Selection.from_data(data["selection"]),
            {key: str(value) for key, value in data["environment"].items()},
            [Run.from_data(run) for run in data["runs"]],
            None if data["failure"] is None else str(data["failure"]),
            None if data["stopped_at"] is None else [str(data["stopped_at"][place]) for place in range(3)],
        )


def to_json(records: Iterable[BackendRecord], **summary: Any) -> str:
    return json.dumps({"format": FORMAT, **summary, "records": [record.to_data() for record in records]}) + "\n"


def read(paths: Sequence[str | Path]) -> list[BackendRecord]:
    """The records in these files. A backend that comes again is labelled `name#2`, `name#3`, …"""
    records: list[BackendRecord] = []
    for path in paths:
        try:
            data = json.loads(Path(path).read_text("utf-8"))
            if data["format"] != FORMAT or not data["records"]:
                raise ValueError(f"wanted records in the format {FORMAT!r}, got {data['format']!r}")
            records += [BackendRecord.from_data(record) for record in data["records"]]
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InvalidValueError(
                f"{path} was not written by `unifiedopt conform --json` ({type(error).__name__}: {error})"
            ) from None
    for record, label in zip(records, distinct(record.backend for record in records)):
        record.label = label
    return records


def _encoded(snapshot: Snapshot) -> list[list[Any]]:
    def text(array: Array) -> str:
        return base64.b64encode(np.asarray(array, array.dtype.newbyteorder("<")).tobytes()).decode()

    return [[*place, array.dtype.name, array.shape, text(array)] for place, array in snapshot.items()]


def _decoded(rows: list[list[Any]]) -> Snapshot:
    return {
        Place(str(weight), str(slot)): np.frombuffer(base64.b64decode(text), STORED[dtype]).reshape(shape).astype(dtype)
        for weight, slot, dtype, shape, text in rows
    }
