"""The traced update on torch's multi-tensor operations, which launch one kernel for many weights."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.ops import OpsRunner, Slots, replay
from unifiedopt.engines.program import trace
from unifiedopt.engines.runner import add_up
from unifiedopt.step.batch import Task
from unifiedopt.step.rows import Masked

from .math import MATH

VALUES_AT_ONCE = 1 << 25
"""Every intermediate result is held for all weights of a call, so a large model is taken in slices."""

UNARY = {"sqrt": "sqrt", "abs": "abs"}
BINARY = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div",
    "maximum": "maximum", "minimum": "minimum", "power": "pow",
}  # fmt: skip
COMMUTATIVE = ("add", "multiply", "maximum", "minimum")


class ListMath:
    """A namespace whose arrays are lists of tensors. What varies only by weight is one vector, or a scalar."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype

    def sum_of_squares(self, tensors: list[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(tensors)).square()

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def function(*args: Any, **options: Any) -> Any:
            if op in COMMUTATIVE and type(args[0]) is not list:
                args = args[::-1]
            if type(args[0]) is list:
                if op in UNARY:
                    return list(getattr(torch, f"_foreach_{UNARY[op]}")(args[0]))
                if op in BINARY and (type(args[1]) in (list, float) or (op == "multiply" and not args[1].ndim)):
                    return list(getattr(torch, f"_foreach_{BINARY[op]}")(*args))
            single = getattr(MATH, op)
            args = tuple(
                torch.scalar_tensor(a, dtype=self._dtype, device="cpu") if type(a) is float else a for a in args
            )
            count = next((len(arg) for arg in args if type(arg) is list), None)
            if count is None:
                return single(*args)
            varying = [type(arg) is list or (isinstance(arg, torch.Tensor) and arg.ndim) for arg in args]
            columns = [list(arg) if varies else [arg] * count for arg, varies in zip(args, varying)]
            return [single(*row, **options) for row in zip(*columns)]

        return function


class ForeachRunner(OpsRunner):
    kernel = "foreach"

    def math(self, task: Task) -> ListMath:
        return ListMath(getattr(torch, task.dtype))

    def squared_norm(self, gradients: list[Any], numbers: list[Sequence[Any]]) -> Tensor:
        terms = []
        for task, part, scalars in self._slices(self.measuring, gradients, numbers):
            arrays = [self.arrays(["gradient"], {}, gradient, task) for gradient in gradients[part]]
            terms.append(evaluate_lists(task, arrays, {}, scalars, self.math(task))["squared_norm"].sum())
        return add_up(self.backend, terms)

    def apply(
        self,
        weights: list[Tensor],
        gradients: list[Any],
        slots: list[Slots],
        numbers: list[Sequence[Any]],
        norm: Tensor,
    ) -> list[Tensor]:
        for task, part, scalars in self._slices(self.updating, weights, numbers):
            names = trace(task).inputs
            cells = [state | {"weight": weight} for state, weight in zip(slots[part], weights[part])]
            arrays = [self.arrays(names, own, gradient, task) for own, gradient in zip(cells, gradients[part])]
            shared = self.shared(task, norm, weights[part.start])
            with torch.no_grad():
                for name, values in evaluate_lists(task, arrays, shared, scalars, self.math(task)).items():
                    torch._foreach_copy_([own[name] for own in cells], values)
        return weights

    def _slices(
        self, tasks: list[Task], tensors: list[Any], numbers: list[Sequence[Any]]
    ) -> Iterator[tuple[Task, slice, Sequence[Any]]]:
        for task, span, scalars in zip(tasks, self.spans, numbers):
            start, size = span.start, 0
            for place in range(span.start, span.stop):
                tensor = tensors[place]
                size += (tensor.values if isinstance(tensor, Masked) else tensor).numel()
                if size >= VALUES_AT_ONCE or place + 1 == span.stop:
                    yield task, slice(start, place + 1), scalars
                    start, size = place + 1, 0


def evaluate_lists(
    task: Task, arrays: list[Slots], shared: Slots, scalars: Sequence[Any], math: ListMath | None = None
) -> dict[str, Any]:
    lists = {name: [own[name] for own in arrays] for name in arrays[0]}
    return replay(trace(task))(math or ListMath(getattr(torch, task.dtype)), lists | shared, list(map(float, scalars)))
