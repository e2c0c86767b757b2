"""A weight of any shape and layout, seen as a matrix or as a stack of them."""

import math
from dataclasses import dataclass

from unifiedopt.adapters.math import Lengths, Namespace, Tensor
from unifiedopt.errors import InvalidValueError


@dataclass(frozen=True)
class View:
    weight: Lengths
    axes: str
    """As `Matrix.axes`."""
    parts: int = 1
    """The outputs are this many matrices, one after the other, as in a fused QKV."""

    def __post_init__(self) -> None:
        if len(self.axes) != len(self.weight):
            raise InvalidValueError(f"matrix_axes gives {self.axes!r} to a weight of shape {self.weight}")
        if self._length("o") % self.parts:
            raise InvalidValueError(
                f"split cannot cut the {self._length('o')} outputs of a weight of shape {self.weight} "
                f"into {self.parts} equal parts"
            )

    @property
    def outputs(self) -> int:
        return self._length("o") // self.parts

    @property
    def inputs(self) -> int:
        return self._length("i")

    @property
    def input_axis(self) -> int:
        """In `shape`. The inputs stay in front where they are there already, which spares a copy."""
        return -2 if self.parts == 1 and self.axes.index("i") < self.axes.index("o") else -1

    @property
    def shape(self) -> Lengths:
        count = self._length("s") * self.parts
        matrix = (self.inputs, self.outputs) if self.input_axis == -2 else (self.outputs, self.inputs)
        return matrix if count == 1 else (count, *matrix)

    @property
    def by_output(self) -> "View":
        """That of an array with one value for each output."""
        return View(tuple(1 if axis == "i" else n for axis, n in zip(self.axes, self.weight)), self.axes, self.parts)

    def of(self, xp: Namespace, x: Tensor) -> Tensor:
        return xp.reshape(xp.transpose(x, self._order), self.shape)

    def back(self, xp: Namespace, x: Tensor) -> Tensor:
        order = self._order
        x = xp.reshape(x, tuple(self.weight[axis] for axis in order))
        return xp.transpose(x, tuple(map(order.index, range(len(order)))))

    @property
    def _order(self) -> tuple[int, ...]:
        kinds = "sio" if self.input_axis == -2 else "soi"
        return tuple(sorted(range(len(self.axes)), key=lambda axis: kinds.index(self.axes[axis])))

    def _length(self, kind: str) -> int:
        return math.prod(n for axis, n in zip(self.axes, self.weight) if axis == kind)
