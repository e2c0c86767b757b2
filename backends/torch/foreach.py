"""The traced update on torch's multi-tensor operations, which launch one kernel for many weights.

CUDA does that only for lists that agree in shapes, strides and dtype, beside numbers or one scalar tensor.
Every other operation runs on the arrays packed into one tensor, so it too is one launch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.engines.batch import Batch, Masked, Slots
from unifiedopt.engines.ops import OpsRunner
from unifiedopt.engines.runner import COMPILING
from unifiedopt.engines.stacking import Stacked
from unifiedopt.program import stages
from unifiedopt.program.nodes import Node
from unifiedopt.program.slots import NORMS
from unifiedopt.program.task import Task, slots_with_own_shape
from unifiedopt.program.tracing import BY_KEYWORDS, trace

from .foreach_routine import COMMUTATIVE, Step, routine
from .math import MATH
from .packing import Blocks, Stack
from .shards import Split

VALUES_AT_ONCE = 1 << 25
"""Every intermediate result is held for all weights of a call, so a large model is taken in slices."""

SPELLINGS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow",
    "maximum": "clamp_min", "minimum": "clamp_max",
    "add_scaled": "add", "add_product": "addcmul", "add_quotient": "addcdiv",
} | {op: op for op in ("abs", "exp", "expm1", "log", "reciprocal", "sign", "sqrt", "tanh")}  # fmt: skip
"""The operations that torch has both for a tensor and for a list, each also in place."""
FACTORS = {"add_scaled": "alpha", "add_product": "value", "add_quotient": "value"}
ALONG_AXES = ("sum", "matmul", "transpose", "reshape", "qr", *BY_KEYWORDS)

Total = Callable[[Tensor, int | None], Tensor]
"""From sums over the arrays at hand, along one axis or all, to sums over the whole weights."""


@dataclass(slots=True)
class Arrays:
    """One array for each weight: listed, packed, or both."""

    listed: list[Tensor] | None = None
    packed: Tensor = None
    cell: str | None = None
    """The input whose memory this is."""
    shared: bool = False
    """Another value may be a view of it."""


class Evaluation:
    """One run of a program on some weights. It may leave results, or other values, in the cells that it changes."""

    def __init__(self, task: Task, inputs: dict[str, Any], total: Total | None = None) -> None:
        like = next(value for name, value in inputs.items() if name in ("weight", "gradient"))
        self._task, self._inputs, self._total = task, inputs, total
        self._dtype, self._device = getattr(torch, task.dtype), like[0].device
        self._packing = Stack() if task.shape is not None or len(like) == 1 else Blocks(like)

    def run(self, numbers: Sequence[Any]) -> dict[str, Any]:
        """The outputs, less those that are in their cells already."""
        scalars = list(map(float, numbers))
        steps, outputs = routine(trace(self._task), scalars)
        values: dict[int, Any] = {}
        for step in steps:
            node = step.node
            if node.op == "input":
                value = self._inputs[node.detail]
                values[node.index] = Arrays(value, cell=node.detail) if type(value) is list else value
            elif node.op in ("scalar", "constant"):
                values[node.index] = scalars[node.detail] if node.op == "scalar" else node.detail
            else:
                values[node.index] = self._compute(step, [values[arg.index] for arg in node.args])
            for index in step.spent:
                del values[index]
        results = {name: values[node.index] for name, node in outputs.items()}
        for name, value in results.items():
            if outputs[name].op == "transpose":  # it may be a view of a cell that is about to be written
                results[name] = Arrays(packed=value.packed.clone())
        return {
            name: self._listed(value) if type(value) is Arrays else value
            for name, value in results.items()
            if type(value) is not Arrays or value.cell != name
        }

    def _compute(self, step: Step, args: list[Any]) -> Any:
        op = step.node.op
        if op == "norm":
            norms = _norms(self._listed(args[0]), 2)
            return (self._total(norms.square(), None).sqrt() if self._total else norms).to(self._dtype)
        if op == "total":  # torch has norms of a list, but no sums
            listed = self._listed(args[0])
            sums = _norms(torch._foreach_clamp_min(listed, 0), 1) - _norms(torch._foreach_clamp_max(listed, 0), 1)
            return (self._total(sums, None) if self._total else sums).to(self._dtype)
        if op == "matmul":  # a vector is not broadcast as it is elsewhere
            return Arrays(packed=Stacked(MATH).matmul(*(self._packed([arg])[0] for arg in args)))
        if op not in SPELLINGS or type(args[0]) is float:
            return self._plain(step.node, args)
        if type(args[0]) is not Arrays:
            return _as_value(args, getattr(torch, SPELLINGS[op])(*self._packed(args)))
        return self._elementwise(step, args)

    def _elementwise(self, step: Step, args: list[Any]) -> Arrays:
        """In place if an argument is spare. On the lists, unless all is packed already or CUDA would loop over them."""
        op, name = step.node.op, SPELLINGS[step.node.op]
        options = {FACTORS[op]: step.node.detail * args.pop()} if op in FACTORS else {}
        arrays = [arg for arg in args if type(arg) is Arrays]
        alike = type(self._packing) is Blocks or len(set(map(_shape, arrays))) == 1
        spare = [alike and self._is_spare(step, node, arg) for node, arg in zip(step.node.args, args)]
        if op in COMMUTATIVE and spare[1] and (args[1].cell or not spare[0]):
            args, spare = args[::-1], spare[::-1]
        target, in_place = args[0], spare[0]
        takes_lists = all(type(arg) in (Arrays, float) or (op == "multiply" and not arg.ndim) for arg in args)
        if alike and takes_lists and (target.cell or any(arg.packed is None for arg in arrays)):
            lists = [self._listed(arg) if type(arg) is Arrays else arg for arg in args]
            if not in_place:
                return Arrays(list(getattr(torch, f"_foreach_{name}")(*lists, **options)))
            getattr(torch, f"_foreach_{name}_")(*lists, **options)
            return Arrays(lists[0], cell=target.cell)
        first, *others = self._packed(args)
        return Arrays(packed=getattr(first, f"{name}_" if in_place and not target.cell else name)(*others, **options))

    def _is_spare(self, step: Step, node: Node, value: Any) -> bool:
        """Whether the step's result may overwrite `value`."""
        if type(value) is not Arrays or node.index not in step.spent or value.shared:
            return False
        dtype = (value.listed[0] if value.listed else value.packed).dtype
        return dtype is self._dtype and (value.cell is None or value.cell in step.cells)

    def _plain(self, node: Node, args: list[Any]) -> Any:
        """Numbers are made on the device, since `where` would copy a CPU scalar there and wait for it."""
        tensors = [
            torch.full((), arg, dtype=self._dtype, device=self._device) if type(arg) is float else arg
            for arg in self._packed(args)
        ]
        first, detail = tensors[0], node.detail
        if node.op == "sum":
            result = first.sum(detail + (detail >= 0), keepdim=True).contiguous()
            result = self._total(result, detail) if self._total else result
        elif node.op == "transpose":
            result = first.permute(0, *(axis + (axis >= 0) for axis in detail))
        elif node.op == "reshape":
            result = first.reshape(len(first), *detail).clone()  # a view could be overwritten in place
        elif node.op in BY_KEYWORDS:
            result = getattr(MATH, node.op)(*tensors, **dict(detail))
        else:
            result = getattr(MATH, node.op)(*tensors, *([] if detail is None else [detail]))
        if type(args[0]) is Arrays and (result is first or node.op == "transpose"):
            args[0].shared = True
            return Arrays(packed=result, shared=True)
        return _as_value(args, result)

    def _listed(self, value: Arrays) -> list[Tensor]:
        value.listed = value.listed or self._packing.unpack(value.packed)
        return value.listed

    def _packed(self, args: list[Any]) -> list[Any]:
        """An operation's arguments as numbers and as tensors that broadcast together."""

        def packed(value: Any) -> Any:
            if type(value) is not Arrays:
                return value if type(value) is float or not value.ndim else self._packing.spread(value, rank)
            missing = rank - value.packed.ndim
            return value.packed[(slice(None), *[None] * missing)] if missing else value.packed

        arrays = [arg for arg in args if type(arg) is Arrays]
        for value in arrays:
            if value.packed is None:
                value.packed = self._packing.pack(self._listed(value))
        rank = max((value.packed.ndim for value in arrays), default=0)
        return list(map(packed, args)) if arrays else args


def _norms(listed: Sequence[Tensor], order: int) -> Tensor:
    return torch.stack(torch._foreach_norm(listed, order, dtype=getattr(torch, MATH.widest(listed[0]))))


def _as_value(args: list[Any], result: Tensor) -> Any:
    return Arrays(packed=result) if Arrays in map(type, args) else result


def _shape(value: Arrays) -> Any:
    return value.listed[0].shape if value.listed else value.packed.shape[1:]


class ForeachRunner(OpsRunner):
    serves = COMPILING
    kernel = "foreach"
    computes_ahead = False

    @classmethod
    def takes(cls, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        task, names = batch.task, ["norm", "copy_", *SPELLINGS.values(), *(f"{name}_" for name in SPELLINGS.values())]
        can_stack = task.shape is not None or not slots_with_own_shape(task)
        exist = attempt("torch's multi-tensor operations", lambda: [getattr(torch, f"_foreach_{n}") for n in names])
        is_exact = batch.numbers[0]["state_bits"] == 32
        return bool(exist) and not traced and is_exact and task.form != "rows" and can_stack and not task.is_complex

    def __init__(
        self,
        backend: Backend,
        batches: list[Batch],
        weights: list[Tensor],
        gradients: list[Any],
        xp: Namespace,
        split: Split | None = None,
        whole: list[Tensor] | None = None,
    ) -> None:
        """With a `split`, the weights are this worker's parts of the `whole` ones, and sums span all workers."""
        super().__init__(backend, batches, weights, gradients, xp)
        self._total, self._sizes = split.total if split else None, [w.numel() for w in self.own(whole or weights)]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def norm_of(self, gradients: list[Any], slots: list[Slots], numbers: list[Sequence[Any]]) -> Tensor:
        results = []
        for task, part, scalars in self._slices(self.measuring, numbers):
            inputs = _of_gradients(gradients[part]) | _by_name(slots[part], self.used(task, slots[part.start]))
            results.append(Evaluation(task, inputs, self._total).run(scalars))
        if self.measuring[0].stage is stages.totals:
            return sum(torch.stack([vector.sum() for vector in own.values()]) for own in results)
        norms = [own["norm"].reshape(-1) for own in results]
        together = torch.cat(norms) if len(norms) > 1 else norms[0]
        return torch.linalg.vector_norm(together, dtype=getattr(torch, MATH.widest(together)))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def apply(
        self,
        weights: list[Tensor],
        gradients: list[Any],
        slots: list[Slots],
        numbers: list[Sequence[Any]],
        norm: Tensor,
    ) -> list[Tensor]:
        for task, part, scalars in self._slices(self.updating, numbers):
            cells = {"weight": weights[part]} | _by_name(slots[part], self.used(task, slots[part.start]))
            inputs = cells | _of_gradients(gradients[part]) | self.shared(task, norm, weights[part.start])
            for name, values in Evaluation(task, inputs, self._total).run(scalars).items():
                torch._foreach_copy_(cells[name], values.reshape(-1).unbind() if name in NORMS else values)
        return weights

    def _slices(self, tasks: list[Task], numbers: list[Any]) -> Iterator[tuple[Task, slice, Sequence[Any]]]:
        for task, span, scalars in zip(tasks, self.spans, numbers):
            program = trace(task)
            needs_axes = "present" in program.inputs or not program.operations.isdisjoint(ALONG_AXES)
            limit = 0 if needs_axes and task.shape is None else VALUES_AT_ONCE  # only equal shapes can be stacked
            start, size = span.start, 0
            for place in range(span.start, span.stop):
                size += self._sizes[place]
                if size >= limit or place + 1 == span.stop:
                    yield task, slice(start, place + 1), scalars
                    start, size = place + 1, 0


def _by_name(arrays: list[Slots], names: Iterable[str]) -> dict[str, list[Tensor]]:
    return {name: [own[name] for own in arrays] for name in names}


def _of_gradients(gradients: list[Any]) -> dict[str, list[Any]]:
    if type(gradients[0]) is Masked:
        return {"gradient": [g.values for g in gradients], "present": [g.present for g in gradients]}
    return {"gradient": gradients}


def evaluate_lists(task: Task, arrays: list[Slots], shared: Slots, scalars: Sequence[Any]) -> dict[str, Any]:
    """For a stage that changes only the gradients, of which it returns new ones."""
    return Evaluation(task, _by_name(arrays, arrays[0]) | shared).run(scalars)
