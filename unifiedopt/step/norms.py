"""Reading what `track_norms` has measured."""

from typing import Any, NamedTuple

from unifiedopt.errors import UnsupportedError
from unifiedopt.program.slots import NORMS
from unifiedopt.step.stepper import Stepper


class Norms(NamedTuple):
    """Of one weight, in its last update."""

    gradient: float
    """After accumulation and `gradient_scale`, and before clipping."""
    update: float
    """Of all that the weight changed by, decay included."""
    weight: float
    """After the update."""
    trust_ratio: float
    """That of Lamb and LARS, and otherwise 1."""


def read(stepper: Stepper) -> dict[str, Norms]:
    if not stepper.recipes.optimizer.track_norms:
        raise UnsupportedError("this optimizer measures no norms; set opt.track_norms = True before the step")
    if not (backend := stepper.state.backend):
        return {}

    def number(cell: Any) -> Any:
        if backend.execution.is_tracing():
            return backend.read(cell)
        return float((backend.peek(cell) if isinstance(cell, backend.tensor_types) else cell).real)

    with stepper.turns.taken():
        entries = {name: entry for name, entry in stepper.state.by_name().items() if NORMS[0] in entry.slots}
        found = {name: Norms(*(number(entry.slots[slot]) for slot in NORMS)) for name, entry in entries.items()}
    # A slot starts below 0, where no norm is.
    return {name: own for name, own in found.items() if type(own.weight) is not float or not own.weight < 0}
