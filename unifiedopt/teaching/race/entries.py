"""One competitor in a comparison: an optimizer with its settings, convention and backend."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from unifiedopt import rules
from unifiedopt.adapters import registry
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.options import one_of, optional, parse_assignments
from unifiedopt.schedules import Constant, Cosine
from unifiedopt.teaching.problems.base import Problem
from unifiedopt.teaching.variants import find_optimizer, show_value

# The factor on the rate, for a run of this many steps.
SCHEDULES: dict[str, Callable[[int], Callable[[int], float]]] = {
    "constant": lambda steps: Constant(1.0),
    "cosine": lambda steps: Cosine(1.0, steps),
    "inverse_sqrt": lambda steps: lambda step: (step + 1) ** -0.5,
}


class Entry:
    """An optimizer's name and keyword arguments. Without `learning_rate` (or `lr`), the rate is tuned."""

    def __init__(
        self,
        optimizer: str,
        /,
        *,
        label: str | None = None,
        backend: str | None = None,
        schedule: str | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(optimizer, str):
            raise InvalidTypeError(f"optimizer must be a name such as 'adam', got {optimizer!r}")
        if label is not None and not (isinstance(label, str) and label.strip() and label.isprintable()):
            raise InvalidValueError(f"label must be one line of printable text, got {label!r}")
        if backend is not None and not (isinstance(backend, str) and backend):
            raise InvalidTypeError(f"backend must be a name such as 'torch', got {backend!r}")
        optional(one_of(*SCHEDULES))("schedule", schedule)
        if "lr" in settings and "learning_rate" in settings:
            raise InvalidTypeError("lr and learning_rate are the same setting; give one")
        settings = {"learning_rate" if name == "lr" else name: value for name, value in settings.items()}
        self.optimizer, self.label, self.backend = optimizer, label, backend
        self.schedule, self.settings = schedule, settings

    def labelled(self, label: str) -> "Entry":
        return Entry(self.optimizer, label=label, backend=self.backend, schedule=self.schedule, **self.settings)

    @classmethod
    def parse(cls, text: str) -> "Entry":
        """Read `name` or `name:setting=value,setting=value`."""
        name, _, rest = text.partition(":")
        # Only a comma in front of `setting=` separates, so lists and labels can hold commas.
        assignments = [part.strip() for part in re.split(r",(?=\s*\w+=)", rest)] if rest else []
        settings = parse_assignments([part for part in assignments if not part.startswith("label=")])
        labels = [part.removeprefix("label=") for part in assignments if part.startswith("label=")]
        return cls(name.strip(), label=labels[-1] if labels else None, **settings)

    @classmethod
    def of(cls, given: Any) -> "Entry":
        if isinstance(given, Entry):
            return given
        if isinstance(given, str):
            return cls.parse(given)
        if type(given) in rules.RULES.values():
            return cls(type(given).__name__, **given.given | {"learning_rate": given.learning_rate})
        raise InvalidTypeError(
            f"an entry must be text such as 'adam:beta_1=0.8', an Entry or a unifiedopt optimizer, got {given!r}"
        )


@dataclass(frozen=True)
class Competitor:
    """An entry with everything that the problem and the call leave open filled in."""

    label: str
    kind: Any
    settings: Mapping[str, Any]
    presets: Mapping[str, Any]  # the part of the settings that came from the problem
    backend: str
    schedule: str
    fixed_rate: Any  # None when the rate is to be tuned
    shares_rates: bool = True  # else the comparison's rates are step sizes, and its own is not

    @property
    def finds_step_size(self) -> bool:
        """Its rate is a factor near 1 on a step size that it estimates."""
        return issubclass(self.kind, rules.Prodigy)

    @property
    def is_averaged(self) -> bool:
        """It trains at one point, and is evaluated at an average."""
        return self.kind.evaluation is not None or self.settings.get("ema_decay") is not None

    def build(self, rate: Any, steps: int) -> Any:
        factor = SCHEDULES[self.schedule](steps)
        # On a few numbers, compiling a kernel would take longer than all the runs.
        settings = {"engine": "reference" if self.backend == "numpy" else "auto", **self.settings}
        if self.schedule == "constant":
            return self.kind(rate, **settings)
        unscheduled = self.kind(rate).learning_rate_at
        return self.kind(lambda step: unscheduled(step) * factor(step), **settings)


def resolve_all(
    entries: Sequence[Entry], problem: Problem, learning_rate: Any, backend: str | None, rates_given: bool
) -> list[Competitor]:
    """Prodigy is not tuned. Rates that are given for all entries reach it only if no other rule takes part."""
    competitors = [_resolve(entry, problem, learning_rate, backend) for entry in entries]
    if (rates_given or learning_rate is not None) and all(each.finds_step_size for each in competitors):
        return competitors
    return [
        replace(each, fixed_rate=entry.settings.get("learning_rate", 1.0), shares_rates=False)
        if each.finds_step_size
        else each
        for entry, each in zip(entries, competitors)
    ]


def _resolve(entry: Entry, problem: Problem, learning_rate: Any, backend: str | None) -> Competitor:
    title, kind, implied = find_optimizer(entry.optimizer)
    settings = {**implied, **entry.settings}
    fixed_rate = settings.pop("learning_rate", learning_rate)
    schedule_free = kind.evaluation is not None
    if schedule_free and problem.clips_weights:
        raise InvalidValueError(
            f"{problem.name} clips the weight, but could not clip the other point that {title} keeps"
        )
    presets = problem.presets.get(kind.__name__.lower(), {})
    presets = {name: value for name, value in presets.items() if name not in settings}
    backend = registry.load(entry.backend or backend or registry.backend()).name
    if settings.get("groups"):
        raise InvalidValueError("groups can carry rates of their own, which a comparison could not tune")
    competitor = Competitor(
        label=entry.label or _describe(title, entry),
        kind=kind,
        settings={**presets, **settings},
        presets=presets,
        backend=backend,
        schedule=entry.schedule or ("constant" if schedule_free else problem.schedule),
        fixed_rate=fixed_rate,
    )
    competitor.build(1.0 if fixed_rate is None else fixed_rate, problem.steps)  # a bad setting fails before any run
    return competitor


def _describe(title: str, entry: Entry) -> str:
    details = [
        f"like {value}" if name == "like" else f"{'lr' if name == 'learning_rate' else name}={show_value(value)}"
        for name, value in entry.settings.items()
    ]
    details += [entry.schedule] if entry.schedule else []
    details += [f"on {entry.backend}"] if entry.backend else []
    return f"{title} ({', '.join(details)})" if details else title
