"""Which cases and engines a run covers."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

from unifiedopt import rules
from unifiedopt.conformance.catalogue import CASES, NEEDED_OPTION, TYPICAL_RULES, Depth, applies, usual_cases
from unifiedopt.conformance.observe import COMPILED
from unifiedopt.errors import InvalidValueError, unknown
from unifiedopt.options import one_of

ENGINES = ("reference", "ops", "fused", "native")
"""Not "auto", which always picks one of these."""


@dataclass(frozen=True)
class Selection:
    """An empty choice means the usual one."""

    optimizers: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()
    depth: Depth = "short"
    setup: str = ""
    """Python that each backend's process runs first."""

    def check(self) -> None:
        """An optimizer that only `setup` defines is unknown here, so that is left to the backends' processes."""
        for name in () if self.setup else self.optimizers:
            rules.find(name)
        for kind, chosen, known in (("case", self.cases, CASES), ("engine", self.engines, (*ENGINES, COMPILED))):
            for name in chosen:
                if name not in known:
                    raise InvalidValueError(unknown(kind, name, known))
        if not (self.setup or any(self.pairs())):
            needed = " or ".join(dict.fromkeys(NEEDED_OPTION[case] for case in self.cases))
            raise InvalidValueError(f"{', '.join(self.cases)} is only for an optimizer that has {needed}")
        try:
            compile(self.setup, "--setup", "exec")
        except SyntaxError as error:
            raise InvalidValueError(f"--setup must be Python statements: {error}") from None

    def pairs(self) -> Iterator[tuple[str, str]]:
        """The name of the optimizer and of the case, for each case."""
        for name in self.optimizers or list(rules.RULES):
            rule = rules.find(name)
            yield from ((name, case) for case in self.cases or usual_cases(rule, self.depth) if applies(rule, case))

    def engines_for(self, optimizer: str, hides_compiler: bool) -> tuple[str, ...]:
        """The compiled engine is slow and has no cache, so only a full run tries it on every rule."""
        compiles = hides_compiler and (self.depth == "full" or rules.find(optimizer) in TYPICAL_RULES)
        return self.engines or (*ENGINES, *[COMPILED] * compiles)

    def command(self, *backends: str) -> str:
        words = ["unifiedopt", "conform", "--backends", ",".join(backends)]
        for flag in ("optimizers", "cases", "engines"):
            words += [f"--{flag}", ",".join(getattr(self, flag))] if getattr(self, flag) else []
        words += [] if self.depth == "short" else [f"--{self.depth}"]
        return shlex.join(words + ["--setup", self.setup] * bool(self.setup))

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Selection":
        optimizers, cases, engines = (tuple(map(str, data[key])) for key in ("optimizers", "cases", "engines"))
        depth: Any = one_of(*get_args(Depth))("depth", data["depth"])
        return cls(optimizers, cases, engines, depth, str(data["setup"]))
