"""The interface of a backend. The abstract methods and a `Math` make one; the rest adds speed or reach."""

import contextlib
import functools
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Math, Tensor
from unifiedopt.errors import InvalidTypeError, UnsupportedError

if TYPE_CHECKING:
    from unifiedopt.adapters.memory import Memory
    from unifiedopt.engines.loops.runner import LoopRunner
    from unifiedopt.engines.native import NativeKernel
    from unifiedopt.engines.ops import OpsRunner
    from unifiedopt.engines.runner import Runner
    from unifiedopt.optimizer import Optimizer
    from unifiedopt.step.stepper import Stepper
    from unifiedopt.step.update import Hyper
    from unifiedopt.takeover.snapshot import Handover, Snapshot
    from unifiedopt.weights.sparse import DenseRows, SparseRows
    from unifiedopt.weights.tree import Tree

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Objective: TypeAlias = Callable[[list[Tensor]], tuple[Tensor, Any]]
"""Takes the flat weights, and returns the scalar loss and the auxiliary output."""

Derivative: TypeAlias = tuple[Tensor, Any, list[Tensor | None]]
"""The loss, the auxiliary output, and a gradient for each weight: None if the loss does not use it."""

Watch: TypeAlias = Callable[[Sequence[Tensor]], bool]


def bfloat16() -> np.dtype[Any]:
    """NumPy learns this dtype from a package that is slow to import, so that waits until it is needed."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy works `dtype.name` out anew each time, which takes microseconds."""
    return dtype.name


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    """As NumPy spells it."""
    device: str | None
    """None: the tensor goes wherever it is needed."""


@dataclass(eq=False)
class Members:
    """The weights inside a framework's own container, such as a model."""

    weights: list[Tensor]
    names: Callable[[], list[str]]
    rebuild: Callable[[list[Tensor]], Any]
    """Gives the container with these values; where weights change in place, the container itself."""
    layout: Any = None
    """On a backend that returns new arrays: a hashable value that is equal when the names are."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Members) and self.layout == other.layout

    def __hash__(self) -> int:
        return hash(self.layout)


def watch_attributes(tensors: Sequence[Tensor], *readers: Callable[[Tensor], Any]) -> Watch:
    """A test that other tensors have the types of these, and give the same answers to each reader."""
    expected = {reader: list(map(reader, tensors)) for reader in (type, *readers)}

    def unchanged(values: Sequence[Tensor]) -> bool:
        for reader, before in expected.items():
            answers = list(map(reader, values))
            if answers != before:
                return False
            expected[reader] = answers  # likely the very objects that come next, and those compare at once
        return True

    return unchanged


class GradOwners:
    """The weights whose `.grad` was last handed out. A backward pass for other weights can reach them too, and
    would add to that gradient in place."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Tensor]] = []

    def replace(self, weights: list[Tensor]) -> list[Tensor]:
        """The weights to clear before a backward pass for `weights`: those, and the earlier ones."""
        earlier = list(map(operator.call, self._references))
        if len(earlier) == len(weights) and all(map(operator.is_, earlier, weights)):
            return weights
        self._references = list(map(weakref.ref, weights))
        return weights + [weight for weight in earlier if weight is not None]


class Backend(ABC):
    """One framework, as the core sees it. A *cell* is a weight or a slot: something `write` accepts."""

    name: str
    version: str
    math: Math
    tensor_types: tuple[type, ...]
    in_place = True
    """False: arrays are immutable, so a step returns new ones and state follows names."""
    has_layers = False
    """True: the framework has layers that lay weights out in their own way, which `parts` describes."""
    memory: "Memory | None" = None
    """Access to CPU memory, which lets the Numba kernels run."""

    def __reduce__(self) -> tuple[Any, ...]:
        from unifiedopt.adapters.registry import load

        return load, (self.name,)

    # Data

    @abstractmethod
    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        """A copy of `array` with its dtype, placed as `like` is."""

    def variable(self, array: Array) -> Tensor:
        """A trainable copy of `array`."""
        return self.tensor(array)

    def adopt_variable(self, array: Array) -> Tensor:
        """`variable` for a row-major array that nobody else holds, so the result may keep its memory."""
        return self.variable(array)

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array:
        """A copy on the host."""

    def peek(self, tensor: Tensor) -> Array:
        """`to_numpy` for a reader that is done before the tensor changes, so the result may share its memory."""
        return self.to_numpy(tensor)

    @abstractmethod
    def describe(self, tensor: Tensor) -> Spec: ...

    def is_on_host(self, tensor: Tensor) -> bool:
        """Whether the values can be read now, without waiting for a device or breaking a trace."""
        return self.describe(tensor).device == "cpu"

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        """A number or a tensor, as a tensor of `dtype` that can meet `like` without waiting for a device."""
        if isinstance(value, int | float):
            return self.tensor(np.asarray(value, dtype), like)
        return self.math.cast(value, dtype)

    # Weights

    def members(self, container: Any) -> Members | None:
        """None unless `container` is one of this framework's models."""
        return None

    def parts(self, model: Any) -> list[Part] | None:
        """All that a checkpoint holds of a model: its members, and its untrained state. None: just the members."""
        return None

    def is_layer_weight(self, tensor: Tensor) -> bool:
        """Whether `tensor`, seen apart from any model, is certainly laid out for one of the framework's layers."""
        return False

    def label(self, weights: Sequence[Tensor]) -> list[str] | None:
        """Names for a plain list of weights that carry their own."""
        return None

    def resolve(self, weights: list[Tensor]) -> None:  # noqa: B027
        """Fit weights to a distributed engine. Its temporaries give way, in the list, to what they stand for."""

    def is_variable(self, tensor: Tensor) -> bool:
        """Whether `tensor` is certainly a weight, and not a gradient."""
        return False

    def is_frozen(self, weight: Tensor) -> bool:
        """Whether the framework keeps `weight` from being trained."""
        return False

    def is_deleted(self, tensor: Tensor) -> bool:
        """Whether the framework has taken back the memory of `tensor`."""
        return False

    def why_read_only(self, weight: Tensor) -> str | None:
        """What keeps `weight` from being updated, if anything does."""
        return None

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        """A fast test that other tensors have the types, shapes, dtypes, devices and layouts of these."""
        return watch_attributes(tensors, self.describe, lambda x: self.memory and self.memory.strides(x))

    # Cells

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        """A cell beside `weight` that holds `initial`, or the weight's value if that is None."""
        value = self.to_numpy(weight) if initial is None else initial
        return self.tensor(np.full(shape, value, dtype), weight)

    def adopt_slot(self, weight: Tensor, array: Array, dtype: str) -> Tensor:
        """`new_slot` for an array that nobody else holds, so the cell may keep its memory."""
        return self.new_slot(weight, array, dtype, array.shape)

    def read(self, cell: Tensor) -> Tensor:
        """The value of a cell, outside differentiation. It may share the cell's memory."""
        return cell

    def copy(self, cell: Tensor) -> Tensor:
        """The value of a cell, which later writes do not change."""
        return self.tensor(self.to_numpy(cell), cell)

    @abstractmethod
    def write(self, cell: Tensor, value: Tensor) -> Tensor:
        """Store `value`, and return the cell that holds it: `cell` itself if the backend works in place."""

    def assign(self, cell: Tensor, array: Array) -> Tensor:
        """`write` from the host. The cell shares no memory with `array` afterwards."""
        return self.write(cell, self.tensor(array, cell))

    # Rows

    def sparse_rows(self, gradient: Tensor) -> "SparseRows | DenseRows | None":
        """The rows of one of the framework's sparse gradients; None for a dense one."""
        return None

    def sum_rows(self, values: Tensor, indices: Array, count: int) -> Tensor:
        """`count` rows of zeros, with each row of `values` added at its index."""
        rows = self.to_numpy(values)
        total = np.zeros((count, *rows.shape[1:]), rows.dtype)
        np.add.at(total, indices, rows)
        return self.tensor(total, values)

    def gather(self, cell: Tensor, indices: Array) -> Tensor:
        return self.math.take(self.read(cell), self.tensor(indices, cell))

    def scatter(self, cell: Tensor, indices: Array, rows: Tensor) -> Tensor:
        """`write` for distinct rows."""
        table = self.to_numpy(cell)
        table[indices] = self.to_numpy(rows)
        return self.write(cell, self.tensor(table, cell))

    def traced_rows(self, indices: Tensor, height: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Under a trace: the distinct indices, each index's place among them, their count, and "in range"."""
        raise UnsupportedError(f"the {self.name} backend takes no sparse gradients under a trace")

    # Differentiation

    @abstractmethod
    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative: ...

    def differentiate_value(self, loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        """The gradients of a loss that is already computed."""
        raise InvalidTypeError(
            f"the {self.name} backend cannot differentiate a loss that is already computed; pass a function "
            "of the weights: opt.gradient(lambda weights: ..., weights)"
        )

    def staged(self, loss: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any] | None:
        """If the user compiled `loss`: a function of (derivative, cache key) that compiles the derivative too."""
        return None

    def traceable(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """`loss`, as the framework would call it if the user's own code did."""
        return loss

    def record(self, owner: object) -> contextlib.AbstractContextManager[Any]:
        """Make the losses that are computed in this block differentiable, until `owner` records again."""
        return contextlib.nullcontext()

    # The step

    def run_step(self, stepper: "Stepper", tree: "Tree", gradients: list[Any]) -> list[Tensor] | None:
        """Call `stepper.step`. Override it to deal with traces and replicas."""
        return stepper.step(tree, gradients)

    def constrain(self, stepper: "Stepper", tree: "Tree", gradients: list[Any]) -> None:  # noqa: B027
        """After a direct call: apply the constraints that weights carry, as the framework's optimizers do."""

    def native(self, h: "Hyper", weights: list[Tensor]) -> "NativeKernel | None":
        """The framework's own optimizer for these weights, if it computes exactly the rule and decay of `h`."""
        return None

    def prefers_native(self, device: str | None) -> bool:
        """Whether native kernels are faster than the fused engine on this device."""
        return False

    def sharded_runner(self, device: str | None) -> "type[Runner] | None":
        """The runner, for every engine, of weights on this device, if each worker holds only a part of them."""
        return None

    def loop_runner(self, device: str | None) -> "type[LoopRunner] | None":
        """The runner of generated kernels on this device, in place of Numba's."""
        return None

    def compiled_runner(self, device: str | None) -> "type[OpsRunner] | None":
        """A faster form of the operations runner, for weights that no generated kernel takes."""
        return None

    def take_over(self, handover: "Handover") -> "Snapshot | None":
        """The settings and state of one of the framework's own optimizers. None for anything else."""
        return None

    def traced_runner(self, device: str | None) -> "type[OpsRunner] | None":
        """`compiled_runner` for a step inside the user's own trace."""
        return None

    def bridge(self, optimizer: "Optimizer", argument: Any, /) -> Any:
        """`optimizer` as one of the framework's own. `argument` is that of the `as_…` method."""
        raise UnsupportedError(f"the {self.name} backend has no optimizer interface to plug into")
