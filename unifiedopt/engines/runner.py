"""What a step asks of an engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeAlias

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.engines.batch import Batch

Write: TypeAlias = Callable[[], None]
COMPILING = ("auto", "fused", "native")
"""The values of `engine=` that compiled programs serve. "native" falls back on them."""


class Runner(ABC):
    """Updates some batches, all on one device. `weights` and `gradients` are always the call's whole lists."""

    engine = "fused"
    kernel: str
    rounds_hyperparameters = False
    """A native kernel may take them as float32, whatever the weights are."""
    writes_at_once = False
    """Its write is one call, which has changed nothing if it fails."""
    borrows = False
    """Where it makes the whole step, it is faster if it keeps the slots between steps, in a form of its own."""
    measures_itself = False
    """While it has borrowed: its write measures the global norm, and leaves that in `norm`."""
    norm: Tensor = None

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        self.backend, self.batches = backend, batches
        self.positions = [position for batch in batches for position in batch.positions]
        self.xp = xp
        """The namespace of the step's numbers."""

    def borrow(self, measures: bool) -> None:
        """Take the slots out of their dicts. With `measures`, a global norm is wanted and no decision waits for it."""
        raise NotImplementedError

    def give_back(self) -> None:
        raise NotImplementedError

    @abstractmethod
    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        """The norm of these batches' gradients together or, for the stage `totals`, a vector of those."""

    @abstractmethod
    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, in_turn: bool) -> Write:
        """Check, allocate and compute, but change nothing. The function that this returns makes the update.

        Where arrays are immutable, that function puts the new ones into `weights`. With `in_turn`, weights may
        share memory, so each must be read only after the one before it is written.
        """


class Engine(Protocol):
    """A way to run programs. A `Runner` class that has `serves` and `takes` is one."""

    @property
    def serves(self) -> Collection[str]:
        """The values of `engine=` under which it may be chosen."""

    def takes(self, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        """Whether it can update this weight as part of such a batch."""

    def __call__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> Runner: ...


def joint_norm(backend: Backend, norms: Sequence[Tensor]) -> Tensor:
    """The norm of floats and scalar tensors, together. A float, if they can all be read without waiting."""
    if len(norms) == 1:
        return norms[0]
    tensors = [norm for norm in norms if type(norm) is not float and not backend.math.is_known(norm)]
    if not tensors:
        return math.hypot(*map(float, norms))
    dtype = max(backend.math.widest(tensors[0]), *(backend.describe(tensor).dtype for tensor in tensors))
    return backend.math.norm(backend.math.stack([backend.scalar(norm, dtype, tensors[0]) for norm in norms]))
