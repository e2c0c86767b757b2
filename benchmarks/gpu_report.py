"""What the cases of gpu.py share: checks, timing on an asynchronous device, and the rows of the table."""

import gc
import statistics
import time
import traceback
from collections.abc import Callable, Mapping

from harness import Step, duration, row

COLUMNS = "case", "model", "check", "ours", "peer", "peer's", "result", "goal", "met"
CHECKED_STEPS = 3


class CheckError(Exception):
    """Our step is wrong, so it is not timed."""


def require(error: float, bound: float, what: str) -> str:
    """The text of the check's cell."""
    if not error <= bound:
        raise CheckError(f"{what} is off by {error:.1e}, where {bound:.0e} is allowed")
    return f"{error:.0e}"


class Report:
    def __init__(self, on_card: bool, seconds: float, wait: Step) -> None:
        self.on_card, self._seconds, self._wait = on_card, seconds, wait
        self.failures: list[str] = []
        self._case = self._model = ""

    def run(self, case: str, model: str, function: Callable[[], None]) -> None:
        """A case that fails does not stop the others, since time on a card is short."""
        self._case, self._model = case, model
        try:
            function()
        except Exception as error:
            if not isinstance(error, CheckError):
                traceback.print_exc()
            self.failures.append(f"{case} on {model}")
            self.note(f"**failed**: {str(error).partition(chr(10))[0][:200]}")
        gc.collect()

    def race(self, contenders: Mapping[str, Step], host_only: bool = False) -> dict[str, float]:
        """The median time of steps issued back to back, in turns. `host_only` does not wait for the device."""

        def timed(step: Step, calls: int) -> float:
            self._wait()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            if not host_only:
                self._wait()
            return (time.perf_counter() - start) / calls

        calls = {}
        for name, step in contenders.items():
            timed(step, 2)
            # No more than fit into the device's queue, so that the host does not wait for it.
            calls[name] = max(2, min(100, int(self._seconds / 20 / timed(step, 1))))
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        deadline, rounds = time.perf_counter() + self._seconds, 0
        while rounds < 3 or time.perf_counter() < deadline:
            rounds += 1
            for name, step in contenders.items():
                samples[name].append(timed(step, calls[name]))
        return {name: statistics.median(times) for name, times in samples.items()}

    def ratios(self, check: str, times: Mapping[str, float], goals: Mapping[str, float | None]) -> None:
        """A row for each peer: its time over ours."""
        for peer, goal in goals.items():
            ratio = times[peer] / times["ours"]
            cells = duration(times["ours"]), peer, duration(times[peer]), f"**{ratio:.2f}×**"
            self._row(check, *cells, *((f"{goal}×", self._verdict(ratio >= goal)) if goal else ("", "")))

    def figure(self, what: str, result: str, goal: str, is_met: bool, check: str = "") -> None:
        """A row for a goal that is no ratio of times."""
        self._row(check, what, "", "", f"**{result}**", goal, self._verdict(is_met))

    def note(self, text: str) -> None:
        self._row(text, *[""] * 6)

    def _verdict(self, is_met: bool) -> str:
        return ("yes" if is_met else "**no**") if self.on_card else "–"

    def _row(self, *cells: str) -> None:
        row([self._case, self._model, *cells])
