"""A verdict as tables of plain text, which every report shows in its own way."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unifiedopt.conformance.observe import UNBOUNDED
from unifiedopt.conformance.record import BOUNDS, ROUNDING_BOUND, BackendRecord, Run
from unifiedopt.conformance.verdict import Verdict

NOTHING = "-"


class Cell(NamedTuple):
    lines: Sequence[str]
    failed: bool = False


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[Cell]]


def tables(verdict: Verdict) -> list[Table]:
    return [_environments(verdict.records), _matrix(verdict.records), *_own_bounds(verdict.records), _pairwise(verdict)]


def summary(verdict: Verdict) -> str:
    runs, count = sum(len(record.runs) for record in verdict.records), len(verdict.failures)
    labels = ", ".join(record.label for record in verdict.records)
    if verdict.agrees:
        return f"PASSED: {runs} run{'s' * (runs != 1)} on {labels}, all within the bounds"
    return f"FAILED: {count} failure{'s' * (count != 1)} in {runs} run{'s' * (runs != 1)} on {labels}"


def _environments(records: Sequence[BackendRecord]) -> Table:
    keys = ["version", "device", "python", "platform"]
    rows = [
        [Cell([record.label], bool(record.failure)), *(Cell([record.environment.get(key, NOTHING)]) for key in keys)]
        for record in records
    ]
    return Table("Backends", "", ["backend", *keys], rows)


def _matrix(records: Sequence[BackendRecord]) -> Table:
    optimizers = dict.fromkeys(run.optimizer for record in records for run in record.runs)
    rows = [[Cell([name]), *(_matrix_cell(record, name) for record in records)] for name in optimizers]
    note = (
        "What the fused engine ran on, and native if the framework has a kernel for any variant. "
        f"Below, the worst error of any engine in float64/float32. Bounds: {BOUNDS['float64']:.0e} and "
        f"{BOUNDS['float32']:.0e}; * {ROUNDING_BOUND:.0e} for a native kernel that rounds its hyperparameters."
    )
    return Table("Against the NumPy reference", note, ["optimizer", *(record.label for record in records)], rows)


def _matrix_cell(record: BackendRecord, optimizer: str) -> Cell:
    runs = [run for run in record.runs if run.optimizer == optimizer]
    if record.failure and (not runs or (record.stopped_at or [""])[0] == optimizer):
        return Cell(["FAILED", "stopped" if runs else "not run"], True)
    if not runs:
        return Cell([NOTHING])
    worst = {kind: max(run.error for run in runs if run.kind == kind) for kind in {run.kind for run in runs}}
    failed = [run.engine for run in runs if run.failure]
    figures = _figures(worst, worst.get("float64", 0.0) > BOUNDS["float64"] and not failed)
    return Cell([f"FAILED {', '.join(dict.fromkeys(failed))}" if failed else _engines(runs), figures], bool(failed))


def _own_bounds(records: Sequence[BackendRecord]) -> list[Table]:
    bounds = {run.case: run.bound for record in records for run in record.runs if run.bound}

    def cell(record: BackendRecord, case: str) -> Cell:
        runs = [run for run in record.runs if run.case == case]
        return Cell([_figure(max((run.error for run in runs), default=None))], any(run.failure for run in runs))

    rows = [[Cell([case]), *(cell(record, case) for record in records)] for case in bounds]
    note = " ".join(f"{case}: {limit:.0e}, since {reason}." for case, (limit, reason) in bounds.items())
    header = ["case", *(record.label for record in records)]
    return [Table("Cases with a bound of their own", note, header, rows)] if rows else []


def _engines(runs: list[Run]) -> str:
    """The kernels that ran the variants. Other cases would add those of other rules and of sparse or half weights."""
    runs = [run for run in runs if run.case == run.dtype] or runs
    fused = sorted({kernel for run in runs for kernel in run.kernels.get("fused", ())})
    others = {engine for run in runs for engine in run.kernels} - {"fused"}
    return ", ".join([*fused, *(others & {"native"})] if fused else sorted(others))


def _pairwise(verdict: Verdict) -> Table:
    labels = [record.label for record in verdict.records]
    failed = {failure.labels for failure in verdict.failures}

    def cell(pair: tuple[str, str]) -> Cell:
        if pair not in verdict.differences:
            return Cell([""])
        return Cell([*["FAILED"] * (pair in failed), _figures(verdict.differences[pair])], pair in failed)

    rows = [[Cell([row]), *(cell((row, column)) for column in labels)] for row in labels]
    note = "The worst error between any two engines after the last step, in float64/float32."
    return Table("Against each other", note, ["", *labels], rows)


def _figures(worst: Mapping[str, float], rounded: bool = False) -> str:
    return f"{_figure(worst.get('float64'))}{'*' * rounded}/{_figure(worst.get('float32'))}"


def _figure(error: float | None) -> str:
    return NOTHING if error is None else "inf" if error == UNBOUNDED else f"{error:.0e}" if error else "0"
