"""A verdict as lines and tables of plain text, which every report shows in its own way."""

from collections.abc import Sequence
from typing import NamedTuple

from unifiedopt.conformance.observe import UNBOUNDED
from unifiedopt.conformance.record import BOUNDS, ROUNDING_BOUND, BackendRecord, Run
from unifiedopt.conformance.verdict import Finding, Verdict, severity

NOTHING = "-"


class Cell(NamedTuple):
    text: str
    failed: bool = False


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[Cell]]


def tables(verdict: Verdict) -> list[Table]:
    records = verdict.records
    kinds = {run.kind: run for record in records for run in record.runs}
    kinds = {kind: kinds[kind] for kind in (*BOUNDS, *kinds) if kind in kinds}
    of_runs = [_kernels(records), *(_errors(records, run) for run in kinds.values()), _pairwise(verdict, kinds)]
    return [table for table in (_environments(records), *of_runs) if table.rows]


def headline(verdict: Verdict) -> str:
    worst, stopped = verdict.worst, [record for record in verdict.records if record.failure]
    place: Sequence[str]
    if worst and (worst.failed or not stopped):
        optimizer, case, *engines = worst.where
        place = " against ".join(worst.labels), optimizer, case, " against ".join(engines)
        result = f"error {_number(worst.error, 1)}, bound {worst.bound:.0e}"
    else:
        place, result = (stopped[0].label, *(stopped[0].stopped_at or ())), "stopped without a result"
    named = (f"{title} {name}" for title, name in zip(("backend", "optimizer", "case", "engine"), place))
    return f"Worst: {', '.join(named)}, {result}"


def summary(verdict: Verdict) -> str:
    runs, count = sum(len(record.runs) for record in verdict.records), len(verdict.failures)
    labels = ", ".join(record.label for record in verdict.records)
    if verdict.agrees:
        return f"PASSED: {runs} run{'s' * (runs != 1)} on {labels}, all within the bounds"
    return f"FAILED: {count} failure{'s' * (count != 1)} in {runs} run{'s' * (runs != 1)} on {labels}"


def every_run(verdict: Verdict) -> Table:
    runs = [(Finding.of(record, run), run) for record in verdict.records for run in record.runs]
    rows = []
    for found, run in sorted(runs, key=lambda pair: severity(pair[0]), reverse=True):
        kernels = ", ".join(kernel for names in run.kernels.values() for kernel in names)
        facts = *found.labels, *found.where, kernels, str(run.steps), run.weight if run.error else ""
        rows.append([*(Cell(fact or NOTHING) for fact in facts), _figure(found, 1), Cell(f"{found.bound:.0e}")])
    header = ["backend", "optimizer", "case", "engine", "kernels", "steps", "worst weight", "error", "bound"]
    return Table("Every run, the worst first", f"Against the NumPy reference.{_rounding(rows)}", header, rows)


def _environments(records: Sequence[BackendRecord]) -> Table:
    keys = ["version", "device", "python", "platform"]
    rows = [
        [Cell(record.label, bool(record.failure)), *(Cell(record.environment.get(key, NOTHING)) for key in keys)]
        for record in records
    ]
    return Table("Backends", "", ["backend", *keys], rows)


def _kernels(records: Sequence[BackendRecord]) -> Table:
    def cell(record: BackendRecord, optimizer: str) -> Cell:
        runs = [run for run in record.runs if run.optimizer == optimizer]
        if record.failure and (not runs or (record.stopped_at or [""])[0] == optimizer):
            return Cell("FAILED: stopped" if runs else "FAILED: not run", True)
        # Cases other than the variants would add the kernels of other rules, and of sparse or half weights.
        runs = [run for run in runs if run.case == run.dtype] or runs
        fused = sorted({kernel for run in runs for kernel in run.kernels.get("fused", ())})
        others = {engine for run in runs for engine in run.kernels} - {"fused"}
        return Cell(", ".join([*fused, *(others & {"native"})] if fused else sorted(others)) or NOTHING)

    optimizers = dict.fromkeys(run.optimizer for record in records for run in record.runs)
    rows = [[Cell(name), *(cell(record, name) for record in records)] for name in optimizers]
    note = "What the fused engine ran on, and native if the framework has a kernel for any variant."
    return Table("Kernels", note, ["optimizer", *(record.label for record in records)], rows)


def _errors(records: Sequence[BackendRecord], example: Run) -> Table:
    """Of the runs that are of the example's kind."""

    def cell(record: BackendRecord, optimizer: str) -> Cell:
        runs = [run for run in record.runs if (run.optimizer, run.kind) == (optimizer, example.kind)]
        if not (worst := max((Finding.of(record, run) for run in runs), key=severity, default=None)):
            return Cell(NOTHING)
        return Cell(f"{_figure(worst).text} {worst.where[2]}", worst.failed)

    optimizers = dict.fromkeys(run.optimizer for record in records for run in record.runs if run.kind == example.kind)
    rows = [[Cell(name), *(cell(record, name) for record in records)] for name in optimizers]
    title = f"{example.kind} against the NumPy reference, bound {example.limit():.0e}"
    reason = f" The bound is wider, since {example.bound.reason}." if example.bound else ""
    note = f"The worst error, and the engine that made it.{reason}{_rounding(rows)}"
    return Table(title, note, ["optimizer", *(f"{record.label}\nerror engine" for record in records)], rows)


def _pairwise(verdict: Verdict, kinds: dict[str, Run]) -> Table:
    labels, rows = [record.label for record in verdict.records], []
    for kind, example in kinds.items():
        for label in labels:
            found = [verdict.differences.get((label, other), {}).get(kind) for other in labels]
            cells = [_figure(one) if one else Cell("") for one in found]
            rows += [[Cell(kind), Cell(f"{example.limit():.0e}"), Cell(label), *cells]] if any(found) else []
    note = f"The worst error between any two engines after the last step.{_rounding(rows)}"
    return Table("Against each other", note, ["arithmetic", "bound", "backend", *labels], rows)


def _rounding(rows: list[list[Cell]]) -> str:
    is_used = any("*" in cell.text for row in rows for cell in row)
    return f" * Bound {ROUNDING_BOUND:.0e}, for a native kernel that rounds its hyperparameters." * is_used


def _figure(found: Finding, decimals: int = 0) -> Cell:
    """A failure gets a decimal, since one digit could make it equal its bound."""
    number = _number(found.error, 1 if found.failed else decimals)
    return Cell(f"{number}{'*' * found.rounded}{' FAILED' * found.failed}", found.failed)


def _number(error: float, decimals: int) -> str:
    return "inf" if error == UNBOUNDED else f"{error:.{decimals}e}" if error else "0"
