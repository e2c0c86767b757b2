"""The result of `diff`, and its text."""

from dataclasses import dataclass

from unifiedopt.diagnosis.causes import Cause
from unifiedopt.diagnosis.matching import Match
from unifiedopt.diagnosis.sides import Side
from unifiedopt.diagnosis.trials import GRADIENT_SIZES, HALVING_STEPS, Drift, Trial
from unifiedopt.display.plain import aligned

NAMES_SHOWN = 4


@dataclass(frozen=True, repr=False)
class Difference:
    a: Side
    b: Side
    steps: int
    stride: int
    """Step s of a trial has the rate of step s × stride. It is 1 unless two schedules part late."""
    drift: Drift
    causes: tuple[Cause, ...]
    """Largest effect first."""
    dormant: tuple[Cause, ...]
    """Options that differ too, with no effect in these runs."""
    match: Match | None
    """The call in B's framework that comes nearest to A. None if the two agree, or none is known."""
    reverse_match: Match | None
    """The call in A's framework that matches B exactly, where B's has none that matches A."""
    weights: tuple[str, ...] = ()
    """Where a live optimizer treats weights differently: those that this result is about."""
    others: tuple["Difference", ...] = ()
    """The results for the other weights, which drift no further than these."""

    @property
    def agree(self) -> bool:
        return not self.drift.worst

    @property
    def labels(self) -> tuple[str, str]:
        a, b = self.a.framework, self.b.framework
        return (f"A ({a})", f"B ({b})") if a == b else (a, b)

    def __repr__(self) -> str:
        sections = [self._verdict(), self._causes(), self._dormant(), self._match(), self._reverse(), self._calls()]
        return "\n\n".join([*("\n".join(lines) for lines in sections if lines), *map(repr, self.others)])

    def _verdict(self) -> list[str]:
        a, b = self.labels
        rules = " and ".join(dict.fromkeys([self.a.rule.__name__, self.b.rule.__name__]))
        more = len(self.weights) - NAMES_SHOWN
        scope = f" for {', '.join(self.weights[:NAMES_SHOWN])}" if self.weights else ""
        scope += f" and {more} more" if more > 0 else ""
        if self.agree:
            return [f"{rules}{scope}: {a} and {b} agree, in {len(self.drift.by_trial)} runs of {self.steps} steps."]
        rows = [["gradients of", *(f"{size:g}" for size in GRADIENT_SIZES)]]
        for halving, title in ((False, "steady rate"), (True, f"halved every {HALVING_STEPS} steps")):
            rows.append([title, *(figure(self.drift.by_trial[Trial(size, halving)]) for size in GRADIENT_SIZES)])
        heading = f"Drift after {self.steps} steps, as a share of the distance moved:"
        late = [f"The rates part late, so these runs read them every {self.stride} steps."] if self.stride > 1 else []
        return [f"{rules}{scope}: {a} and {b} differ.", *late, "", heading, *aligned(rows)]

    def _causes(self) -> list[str]:
        rows = [["option", *self.labels, "drift", "worst with"]]
        rows += [[c.option, shown(c.a), shown(c.b), figure(c.effect.worst), str(c.effect.where)] for c in self.causes]
        meanings = [f"  {cause.option}: {cause.meaning}" for cause in self.causes if isinstance(cause.a, str | bool)]
        lines = ["Causes, each switched alone:", *aligned(rows), *([""] if meanings else []), *meanings]
        return lines if self.causes else []

    def _dormant(self) -> list[str]:
        rows = [[cause.option, shown(cause.a), shown(cause.b), cause.meaning] for cause in self.dormant]
        return ["Different, with no effect in these runs:", *aligned(rows)] if rows else []

    def _match(self) -> list[str]:
        (a, b), match = self.labels, self.match
        if self.agree:
            return []
        if match is None:
            return [f"No native call of {b} is known that matches {a}."]
        if match.exact:
            return [f"To make {b} match {a}:", f"  {match.call}"]
        left = f"{figure(match.drift.worst)} with {match.drift.where}, from {', '.join(match.remaining)}"
        if match.drift.steady:
            lines = [f"No arguments were found that make {b} match {a}. The nearest call is", f"  {match.call}"]
        else:
            lines = [f"To make {b} match {a} while the rate is steady:", f"  {match.call}"]
        lines.append(f"It leaves a drift of {left}.")
        if match.before_each_step:
            lines += ["To remove that too, run this before update t = 1, 2, ...:", f"  {match.before_each_step}"]
        return lines

    def _reverse(self) -> list[str]:
        (a, b), match = self.labels, self.reverse_match
        return [f"The other way round, to make {a} match {b}:", f"  {match.call}"] if match else []

    def _calls(self) -> list[str]:
        rows = [[label, side.call] for label, side in zip(self.labels, (self.a, self.b))]
        return ["To get either side on any backend:", *aligned(rows)]


def figure(drift: float) -> str:
    if not drift:
        return "0"
    return f"{drift:.2f}" if drift >= 0.01 else f"{drift:.0e}"


def shown(value: object) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)
