"""A plan's numbers, made on the device: by one small Triton kernel or, without that, by torch's operations."""

import importlib.util
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.program.nodes import Node, ancestors
from unifiedopt.step.counting import spread, tell_earlier_traces
from unifiedopt.step.formulas import NORM, OVERFLOW, SCALE, Formulas, OfBatch, total_key
from unifiedopt.step.plan import Plan
from unifiedopt.step.state import State
from unifiedopt.step.stepper import Stepper
from unifiedopt.step.totals import RESULT

from . import streams
from .math import MATH
from .triton_launch import Launch, sent
from .triton_numbers import WARPS, source_of

HAS_TRITON = importlib.util.find_spec("triton") is not None
COMPARISONS = {
    "less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
    "equal": operator.eq, "not_equal": operator.ne,
}  # fmt: skip


class DeviceNumbers:
    """`Execution.numbers` describes its methods."""

    def __init__(self, plan: Plan, stepper: Stepper) -> None:
        batches = plan.batches + plan.idle
        if plan.needing_host:
            raise UnsupportedError(
                f"weight {plan.names[plan.needing_host[0]]!r} has a sparse or lazy update that a CUDA graph cannot "
                "hold; that needs lazy=True, indices on the device, Triton, and neither accumulation nor an average"
            )
        devices = {str(batch.device) for batch in batches} | {str(stepper.state.counters.step.device)}
        if len(devices) > 1:
            raise UnsupportedError(f"a CUDA graph needs plain weights on one device, got {sorted(devices)}")
        self._device, self._stepper = torch.device(devices.pop()), stepper
        self._formulas = Formulas(plan, stepper.recipes, stepper.scaled)
        if any(tensor.device != self._device for tensor in self._formulas.tensors.values()):
            raise UnsupportedError("a CUDA graph can follow a tensor learning_rate only on the device of the weights")
        self._shared = list(map(list, {tuple(batch.recipe.shared) for batch in plan.batches if batch.recipe.shared}))
        self._sent: list[float] | None = None

    def commit(self, state: State) -> None:
        formulas, device = self._formulas, self._device
        with torch.inference_mode(False):
            self._settings = torch.empty(len(formulas.settings() or ()), dtype=torch.float64, device=device)
        self.follow()
        shared = formulas.tensors | state.counters._asdict() | {"settings": self._settings}
        shared[NORM] = self._settings
        shared[SCALE] = shared[OVERFLOW] = torch.ones((), dtype=torch.float32, device=device)
        for batch, task, *_ in formulas.summing:
            keys = [total_key(batch, name) for name in task.total_names]
            with torch.inference_mode(False):
                vector: Tensor = shared.setdefault(task.rule, self._settings.new_zeros(len(keys)))
            shared |= zip(keys, vector)
            batch.scalars = batch.scalars | {RESULT: vector}
        self._summing = Evaluation(formulas.summing, {}, shared) if formulas.summing else None
        self._measuring = Evaluation(formulas.measuring, {}, shared) if formulas.measuring else None
        moved = {
            name: new for name, new in formulas.progress._asdict().items() if new.op != "tensor" or name != new.detail
        }
        self._updating = Evaluation(formulas.updating, moved, shared)

    def follow(self) -> bool:
        try:
            settings = self._formulas.settings()
        except UnsupportedError:
            return False
        if settings is not None and settings is not self._sent:
            with streams.outside_capture():
                self._settings.copy_(sent(np.array(settings, np.float64), self._device))
            self._sent = settings
        return settings is not None

    def before_measuring(self) -> None:
        for names in self._shared:  # a formula reads only its own weight's row
            spread(self._stepper.state, names)
        if self._measuring:
            self._measuring.prepare(self._scaling())()

    def prepare(self, norm: Tensor) -> Callable[[], None]:
        given = self._scaling()
        if norm is not None:
            given[NORM] = torch.as_tensor(norm, dtype=torch.float64, device=self._device)
        if self._summing:
            self._summing.prepare(given)()
        evaluate = self._updating.prepare(given)

        def write() -> None:
            evaluate()
            for names in self._shared:
                tell_earlier_traces(self._stepper.state, names)

        return write if self._shared else evaluate

    def _scaling(self) -> dict[str, Tensor]:
        pairs = zip((SCALE, OVERFLOW), self._stepper.scaling or ())
        return {name: tensor.to(self._device, torch.float32) for name, tensor in pairs if tensor is not None}


class Evaluation:
    """Writes the scalars of some batches, their weights' counts, and then the `counters`."""

    def __init__(self, parts: list[OfBatch], counters: dict[str, Node], shared: dict[str, Tensor]) -> None:
        self._parts, self._counters, self._tensors = parts, counters, dict(shared)
        self._like = like = shared["settings"]
        for place, (batch, task, scalars, rows) in enumerate(parts):
            with torch.inference_mode(False):
                table = like.new_ones(len(batch.entries), 1 + len(scalars), dtype=getattr(torch, task.dtype))
                self._tensors[f"scalars{place}"] = table
                batch.scalars = batch.scalars | {task.stage: table}
                own = [entry.row for entry in batch.entries if entry.row and rows]
                if own:
                    self._tensors[f"places{place}"] = sent(np.array([row.place for row in own], np.int64), like.device)
                for name in rows:
                    vectors = own[0].vectors  # a weight that was only averaged so far has no products
                    unknown = None if name in vectors else torch.full_like(next(iter(vectors.values())), math.nan)
                    self._tensors[f"{name}{place}"] = vectors.setdefault(name, unknown)
        wanted = HAS_TRITON and streams.is_on_gpu(like)
        self._launch: Any = attempt(f"Triton's scalar kernel on {like.device}", self._try_out) if wanted else None

    def _try_out(self) -> Any:
        text, self._names = source_of(self._parts, self._counters)
        launch = Launch(text, 1, num_warps=WARPS)
        with torch.cuda.device_of(self._like):
            launch(0, *map(self._tensors.__getitem__, self._names))
        return launch

    def prepare(self, given: dict[str, Tensor]) -> Callable[[], None]:
        tensors = self._tensors | given

        def launch() -> None:
            with torch.cuda.device_of(self._like):
                self._launch(1, *map(tensors.__getitem__, self._names))

        return launch if self._launch else lambda: self._by_operations(tensors)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _by_operations(self, tensors: dict[str, Tensor]) -> None:
        def values(roots: list[Node], place: int | None) -> list[Tensor]:
            known: dict[int, Tensor] = {}
            for node in ancestors(roots):
                known[node.index] = _value(node, [known[arg.index] for arg in node.args], tensors, place)
            return [known[node.index] for node in roots]

        for place, (_, _, scalars, rows) in enumerate(self._parts):
            results = values([*scalars, *rows.values()], place)
            for column, value in zip(tensors[f"scalars{place}"].unbind(1)[1:], results):
                column.copy_(value)
            for name, value in zip(rows, results[len(scalars) :]):
                tensors[f"{name}{place}"].index_copy_(0, tensors[f"places{place}"], value)
        for name, value in zip(self._counters, values(list(self._counters.values()), None)):
            tensors[name].copy_(value)


def _value(node: Node, args: list[Tensor], tensors: dict[str, Tensor], place: int | None) -> Tensor:
    match node.op:
        case "constant":
            return tensors["settings"].new_full((), node.detail)
        case "setting":
            return tensors["settings"][node.detail]
        case "tensor":
            return tensors[node.detail].reshape(()).double()
        case "row":
            return tensors[f"{node.detail}{place}"].index_select(0, tensors[f"places{place}"])
        case "where":
            return torch.where(args[0] != 0, *args[1:])
    return (COMPARISONS.get(node.op) or getattr(MATH, node.op))(*args).double()
