"""The interface of a backend. The abstract methods and a `Math` make one; the rest adds speed or reach."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unifiedopt.adapters.capabilities import Autodiff, Execution, Interop, Models
from unifiedopt.adapters.math import Math, Tensor
from unifiedopt.adapters.memory import Memory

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


class Backend(ABC):
    """One framework's arrays, as the core sees them. A *cell* is a weight or a slot: something `write` accepts."""

    name: str
    version: str
    math: Math
    tensor_types: tuple[type, ...]
    in_place = True
    """False: arrays are immutable, so a step returns new ones and state follows names."""
    native_options: frozenset[str] = frozenset()
    """The options declared with `native=False` that `native` looks at all the same."""

    models = Models()
    autodiff = Autodiff()
    execution = Execution()
    interop: Interop | None = None
    memory: Memory | None = None
    """Access to CPU memory, which lets the Numba kernels run."""
    device_memory: Memory | None = None
    """Access to an accelerator's, if the framework lets separate weights share it."""

    # Data

    @abstractmethod
    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        """A copy of `array` with its dtype, placed as `like` is."""

    def variable(self, array: Array) -> Tensor:
        """A trainable copy of `array`."""
        return self.tensor(array)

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

    def sparse_rows(self, gradient: Tensor) -> Any:
        """One of the framework's sparse gradients as `SparseRows` or `DenseRows`; None for a dense one."""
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

    # The step

    @abstractmethod
    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative: ...

    def native(self, h: Any, weights: list[Tensor]) -> Any:
        """A `NativeKernel` for these weights, if the framework computes exactly the rule and decay of `h`."""
        return None

    def engines(self, device: str | None) -> Sequence[Any]:
        """The framework's own `Engine`s for weights on this device, best first. They come after Numba's."""
        return ()
