"""What the plan asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.step.batch import Batch


class Runner(ABC):
    """Updates some batches, all on one device. `weights` and `gradients` are always the call's whole lists."""

    engine = "fused"
    kernel: str
    rounds_hyperparameters = False
    """A native kernel may take them as float32, whatever the weights are."""

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        self.backend, self.batches = backend, batches
        self.xp = xp
        """The namespace of the step's numbers."""

    @abstractmethod
    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        """These batches' part of the squared global norm."""

    @abstractmethod
    def update(self, weights: list[Tensor], gradients: list[Any], norm: Tensor) -> None:
        """Update the weights and their slots. A new array replaces its predecessor in `weights`."""


def add_up(backend: Backend, terms: Sequence[Tensor]) -> Tensor:
    """The sum of floats and scalar tensors, in the widest of their dtypes. A float, if they all are."""
    tensors = [term for term in terms if type(term) is not float]
    if not tensors or len(terms) == 1:
        return tensors[0] if tensors else float(sum(terms))
    dtype = max(backend.describe(tensor).dtype for tensor in tensors)
    total = backend.math.sum(backend.math.stack([backend.scalar(term, dtype, tensors[0]) for term in tensors]))
    return total if len(tensors) == len(terms) else total + sum(term for term in terms if type(term) is float)
