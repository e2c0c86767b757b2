"""Hearing of each gradient as soon as torch's backward pass has completed it."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from unifiedopt.adapters.capabilities import GradientHooks
from unifiedopt.adapters.compilers import is_compiling, uncompiled
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.overlap import Occupied
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.interop.replicas import instances

from . import streams
from .distributed import has_process_group
from .memory import PLAIN_TYPES

SCALER_REFUSAL = (
    "a GradScaler must see all gradients before any is applied, so it cannot be used with in_backward; "
    "bfloat16 needs no scaler"
)


class TorchHooks(GradientHooks):
    def check(self) -> None:
        if has_process_group():
            raise UnsupportedError(
                "in_backward cannot be used with a process group: DistributedDataParallel and fully_shard combine "
                "the workers' gradients only after each would have been applied"
            )
        if streams.is_capturing():
            raise UnsupportedError("in_backward cannot be part of a CUDA graph")

    def gradient_sizes(self, weights: Sequence[Tensor], names: Sequence[str]) -> list[int]:
        spans = defaultdict(list)
        for name, weight in zip(names, weights):
            if not isinstance(weight, torch.Tensor) or (weight.requires_grad and not weight.is_leaf):
                raise InvalidValueError(f"weight {name!r} is not a leaf tensor of torch, so it gets no gradient")
            if torch.nn.parameter.is_lazy(weight):
                raise InvalidValueError(f"weight {name!r} has no shape yet; run the forward pass before in_backward")
            if type(weight) in PLAIN_TYPES and weight.layout is torch.strided and weight.data_ptr() and weight.numel():
                spans[weight.device].append((weight.data_ptr(), weight.nbytes))
        if any(Occupied(*zip(*own)).is_shared for own in spans.values()):
            raise UnsupportedError(
                "separate weights share memory, so in_backward would change one while the backward pass still reads "
                "the other; tie them by using one parameter in both places"
            )
        return [weight.numel() * weight.itemsize if weight.requires_grad else 0 for weight in weights]

    @contextlib.contextmanager
    def installed(
        self, weights: list[Tensor], take: Callable[[Tensor, Hashable], None], is_new: bool
    ) -> Iterator[None]:
        passes, handles = _Passes(take, looks_for_scaler=is_new), []
        try:
            for weight in weights:
                handles.append(weight.register_post_accumulate_grad_hook(passes.hook))
            yield
        finally:
            for handle in handles:
                handle.remove()
        if passes.unfinished:
            raise UnsupportedError("the backward pass did not finish, and its error was caught inside in_backward")


def _has_scaler() -> bool:
    """A scaled gradient bears no mark, so the scaler is looked for. That is too slow to do in every pass."""
    return any(scaler.is_enabled() and scaler._scale is not None for scaler in instances([torch.amp.GradScaler]))


def _engine() -> tuple[Any, Any, Any]:
    queue = torch.autograd.Variable._execution_engine.queue_callback
    return queue, torch._C._current_graph_task_id, torch._C._current_autograd_node


_queue_callback, _current_pass, _current_node = attempt("torch's autograd engine", _engine) or (None, int, bool)


class _Passes:
    """The backward passes of one block. After one that fails torch runs no callbacks, so that stays `unfinished`."""

    def __init__(self, take: Callable[[Tensor, Hashable], None], looks_for_scaler: bool) -> None:
        self._take, self._looks_for_scaler = take, looks_for_scaler
        self.unfinished: set[int] = set()

    def hook(self, weight: Tensor) -> None:
        if is_compiling():
            return uncompiled(_Passes.hook)(self, weight)
        if weight.grad is None:  # a function may give None for a weight
            return None
        if self._looks_for_scaler and _has_scaler():
            raise UnsupportedError(SCALER_REFUSAL)
        self._looks_for_scaler = False
        self._note()
        return self._take(weight, torch.cuda.current_stream(weight.device) if weight.is_cuda else weight.device)

    def _note(self) -> None:
        if _queue_callback and (current := _current_pass()) not in self.unfinished:
            self.unfinished.add(current)
            _queue_callback(lambda: self._end(current))

    def _end(self, ended: int) -> None:
        self.unfinished.discard(ended)
        if outer := _current_node():  # a reentrant checkpoint, within a pass that may yet fail
            for node, _ in outer.next_functions:
                if node is not None and not hasattr(node, "variable"):  # a weight's node outlives the pass
                    node.register_prehook(lambda _: self._note())
