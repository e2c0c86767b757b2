"""Judging records: each against the reference, which its own process has done, and all against each other."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unifiedopt.conformance.record import BackendRecord, Run
from unifiedopt.conformance.trial import first_difference
from unifiedopt.errors import InvalidValueError


@dataclass(frozen=True)
class Failure:
    labels: tuple[str, ...]
    """The record that fails, or the two that disagree."""
    where: tuple[str, ...]
    """The optimizer, the case and the engine or engines. Empty if a process did not get to its end."""
    message: str
    command: str

    @property
    def title(self) -> str:
        engines = f", engine {' against '.join(self.where[2:])}" if self.where else ""
        return " ".join([" against ".join(self.labels), *self.where[:2]]) + engines


class Finding(NamedTuple):
    """An error beside its bound: that of a run against the reference, or against another run."""

    labels: tuple[str, ...]
    where: tuple[str, ...]
    error: float
    bound: float
    rounded: bool
    """The bound is the wider one of a kernel that rounds its hyperparameters."""
    failed: bool

    @classmethod
    def of(cls, record: BackendRecord, run: Run) -> "Finding":
        bound, where = run.limit(run.error_is_rounded), (run.optimizer, run.case, run.engine)
        failed = bool(run.failure) or run.error > bound
        return cls((record.label,), where, run.error, bound, bound > run.limit(), failed)


def severity(found: Finding) -> tuple[bool, float]:
    return found.failed, found.error / found.bound


class Verdict:
    def __init__(self, records: Sequence[BackendRecord]) -> None:
        self.records = records
        self.failures = [failure for record in records for failure in _own_failures(record)]
        self.differences: dict[tuple[str, str], dict[str, Finding]] = {}
        """The worst by `Run.kind` between any runs of two records, or between the engines of one."""
        for a, b in itertools.combinations_with_replacement(records, 2):
            self._compare(a, b)

    @property
    def agrees(self) -> bool:
        return not self.failures

    @property
    def worst(self) -> Finding | None:
        """The run whose error is largest for its bound or, if every run passes, two that disagree."""
        runs = [Finding.of(record, run) for record in self.records for run in record.runs]
        pairs = [found for kinds in self.differences.values() for found in kinds.values() if found.failed]
        return max([found for found in runs if found.failed] or pairs or runs, key=severity, default=None)

    def _compare(self, a: BackendRecord, b: BackendRecord) -> None:
        labels, reported = (a.label, b.label), set()
        worst = self.differences[a.label, b.label] = {}
        for one, other in _comparable_runs(a, b):
            where, rounded = (one.optimizer, one.case, one.engine, other.engine), {*one.rounded, *other.rounded}
            _, error, weight = one.worst(other.snapshots[other.steps], one.snapshots[one.steps], rounded)
            bound = one.limit(weight in rounded)
            message = _disagreement(one, other) if error > one.limit() else None
            found = Finding(labels, where, error, bound, bound > one.limit(), bool(message))
            worst[one.kind] = max(worst.get(one.kind, found), found, key=severity)
            # A run that is known to be wrong would disagree with every other.
            if message and not (one.failure or other.failure or where[:2] in reported):
                reported.add(where[:2])
                self.failures.append(Failure(labels, where, message, _command(where, a, b)))


def _disagreement(one: Run, other: Run) -> str | None:
    found = first_difference(other.snapshots, one.snapshots, one, {*one.rounded, *other.rounded})
    if not found:
        return None
    step, difference = found
    agreed = max((earlier for earlier in one.snapshots if earlier < step), default=0)
    gap = f" (they agree after step {agreed}, and none between is on record)" if agreed < step - 1 else ""
    return f"they first differ after step {step}{gap}, in {difference}"


def _own_failures(record: BackendRecord) -> Iterator[Failure]:
    for run in record.runs:
        if (found := Finding.of(record, run)).failed:
            message = run.failure or f"error {found.error:.1e}, bound {found.bound:.0e}"
            yield Failure(found.labels, found.where, message, _command(found.where, record))
    if record.failure:
        yield Failure((record.label,), (), record.failure, _command(record.stopped_at or (), record))


def _comparable_runs(a: BackendRecord, b: BackendRecord) -> Iterator[tuple[Run, Run]]:
    ours, theirs = _by_case(a), _by_case(b)
    if ours and theirs and not (a.failure or b.failure) and ours.keys().isdisjoint(theirs):
        raise InvalidValueError(f"the records of {a.label} and {b.label} have no case in common")
    for key in filter(theirs.__contains__, ours):
        if ours[key][0].digest != theirs[key][0].digest:
            raise InvalidValueError(
                f"the records of {a.label} and {b.label} hold different forms of the case {' '.join(key)}; "
                "record both with the same release of unifiedopt, and the same choice of --wide or --full"
            )
        yield from itertools.combinations(ours[key], 2) if a is b else itertools.product(ours[key], theirs[key])


def _by_case(record: BackendRecord) -> dict[tuple[str, str], list[Run]]:
    cases: dict[tuple[str, str], list[Run]] = {}
    for run in record.runs:
        if run.snapshots:
            cases.setdefault((run.optimizer, run.case), []).append(run)
    return cases


def _command(where: Sequence[str], *records: BackendRecord) -> str:
    selection = records[0].selection
    if where:
        optimizer, case, *engines = where
        selection = dataclasses.replace(
            selection, optimizers=(optimizer,), cases=(case,), engines=tuple(dict.fromkeys(engines))
        )
    return selection.command(*dict.fromkeys(record.backend for record in records))
