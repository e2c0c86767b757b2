"""One case on one backend, judged against the NumPy reference."""

import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence

from unifiedopt.conformance.case import Case
from unifiedopt.conformance.observe import UNBOUNDED, Observation, Place, Snapshot, errors, observe
from unifiedopt.conformance.record import Run
from unifiedopt.conformance.selection import ENGINES


def try_case(case: Case, backend: str, engines: Sequence[str] = ENGINES) -> Iterator[Run]:
    steps, digest = checkpoints(case.steps), case.digest()
    expected = observe(case, "numpy", "reference", steps)
    known = {"reference": expected} if backend == "numpy" else {}
    for engine in engines:
        run = Run(case.rule.__name__.lower(), case.name, digest, case.dtype, case.steps, engine, bound=case.bound)
        try:
            seen = known.get(engine) or observe(case, backend, engine, steps)
            if engine == "fused" and not seen.offers_native:  # "native" would compile and run all of that again
                known["native"] = seen
            _judge(run, case, backend, seen, expected)
        except Exception as error:  # whatever a backend raises is that run's failure, and the others go on
            last_frames = "".join(traceback.format_tb(error.__traceback__, -2)).rstrip()
            run.error, run.failure = UNBOUNDED, f"raised {type(error).__name__}: {error}\n{last_frames}"
        yield run


def checkpoints(steps: int) -> Collection[int]:
    """The steps after which the state is read, which is slow: the first two, that at rate 0, every 50th, the last."""
    return {step for step in (1, 2, 10, *range(50, steps, 50), steps) if step <= steps}


def first_difference(
    actual: Mapping[int, Snapshot], expected: Mapping[int, Snapshot], run: Run, rounded: Collection[str]
) -> tuple[int, str] | None:
    """The first step at which the snapshots are further apart than the bound, and the first such place in words."""
    for step, then in expected.items():
        seen = actual.get(step, {})
        for place, error in errors(seen, then).items():
            limit = run.limit(place.weight in rounded)
            if error > limit:
                how = _how(place, seen, then, error, f"{limit:.0e}{f' ({run.bound.reason})' if run.bound else ''}")
                return step, f"weight {place.weight!r}, slot {place.slot!r}: {how}"
    return None


def _judge(run: Run, case: Case, backend: str, seen: Observation, expected: Observation) -> None:
    run.kernels = {engine: sorted(kernels) for engine, kernels in sorted(seen.kernels.items())}
    run.rounded, run.snapshots = sorted(seen.rounded), seen.snapshots
    worst = (run.worst(seen.snapshots[step], then, seen.rounded) for step, then in expected.snapshots.items())
    share, run.error, run.weight = max(worst)
    if share <= 1:
        return
    if found := first_difference(seen.snapshots, expected.snapshots, run, seen.rounded):
        steps = range(1, found[0] + 1)  # both run again, with a look at every step
        seen, expected = observe(case, backend, run.engine, steps), observe(case, "numpy", "reference", steps)
        again = first_difference(seen.snapshots, expected.snapshots, run, seen.rounded)
        step, difference = again or (found[0], f"{found[1]} (a second run agreed)")
        run.failure = f"first differs from the reference after step {step}, in {difference}"


def _how(place: Place, actual: Snapshot, expected: Snapshot, error: float, bound: str) -> str:
    if place not in actual or place not in expected:
        return "it is missing" if place in expected else "it should not be there"
    got, wanted = (f"{array.dtype} of shape {array.shape}" for array in (actual[place], expected[place]))
    if got != wanted:
        return f"it is {got}, and should be {wanted}"
    return f"error {'inf' if error == UNBOUNDED else f'{error:.1e}'}, bound {bound}"
