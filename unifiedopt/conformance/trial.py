"""One case on one backend, judged against the NumPy reference."""

import traceback
from collections.abc import Collection, Iterator, Sequence

from unifiedopt.conformance.case import Case
from unifiedopt.conformance.observe import UNBOUNDED, Observation, Place, Snapshot, errors, observe
from unifiedopt.conformance.record import Run, bound
from unifiedopt.conformance.selection import ENGINES


def try_case(case: Case, backend: str, engines: Sequence[str] = ENGINES) -> Iterator[Run]:
    steps, digest = checkpoints(case.steps), case.digest()
    expected = observe(case, "numpy", "reference", steps)
    for engine in engines:
        run = Run(case.rule.__name__.lower(), case.name, digest, case.dtype, case.steps, engine)
        try:
            _judge(run, case, backend, observe(case, backend, engine, steps), expected)
        except Exception as error:  # whatever a backend raises is that run's failure, and the others go on
            last_frames = "".join(traceback.format_tb(error.__traceback__, -2)).rstrip()
            run.error, run.failure = UNBOUNDED, f"raised {type(error).__name__}: {error}\n{last_frames}"
        yield run


def checkpoints(steps: int) -> Collection[int]:
    """Reading the state costs as much as a step, so it is done at first, after the step at rate 0, and now and then."""
    return {step for step in (1, 2, 10, *range(50, steps, 50), steps) if step <= steps}


def first_difference(actual: Snapshot, expected: Snapshot, dtype: str, rounded: Collection[str]) -> str | None:
    """The first place where the snapshots are further apart than the bound, in words."""
    for place, error in errors(actual, expected).items():
        limit = bound(dtype, place.weight in rounded)
        if error > limit:
            return f"weight {place.weight!r}, slot {place.slot!r}: {_how(place, actual, expected, error, limit)}"
    return None


def _judge(run: Run, case: Case, backend: str, seen: Observation, expected: Observation) -> None:
    run.kernels = {engine: sorted(kernels) for engine, kernels in sorted(seen.kernels.items())}
    run.rounded, run.final = sorted(seen.rounded), seen.snapshots[case.steps]
    run.error = max(max(errors(seen.snapshots[step], then).values()) for step, then in expected.snapshots.items())
    if found := _first_failure(case, seen, expected):
        steps = range(1, found[0] + 1)  # again, to look at every step
        again = observe(case, backend, run.engine, steps), observe(case, "numpy", "reference", steps)
        step, difference = _first_failure(case, *again) or (found[0], f"{found[1]} (a second run agreed)")
        run.failure = f"first differs from the reference after step {step}, in {difference}"


def _first_failure(case: Case, seen: Observation, expected: Observation) -> tuple[int, str] | None:
    for step, snapshot in expected.snapshots.items():
        if difference := first_difference(seen.snapshots[step], snapshot, case.dtype, seen.rounded):
            return step, difference
    return None


def _how(place: Place, actual: Snapshot, expected: Snapshot, error: float, limit: float) -> str:
    if place not in actual or place not in expected:
        return "it is missing" if place in expected else "it should not be there"
    got, wanted = (f"{array.dtype} of shape {array.shape}" for array in (actual[place], expected[place]))
    if got != wanted:
        return f"it is {got}, and should be {wanted}"
    return f"error {'inf' if error == UNBOUNDED else f'{error:.1e}'}, bound {limit:.0e}"
