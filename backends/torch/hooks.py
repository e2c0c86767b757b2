"""Hearing of each gradient as soon as torch's backward pass has completed it."""

import contextlib
import sys
import weakref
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
    def installed(self, weights: list[Tensor], take: Callable[[Tensor, Hashable], None]) -> Iterator[None]:
        passes, handles = _Passes(take), []
        try:
            for weight in weights:
                handles.append(weight.register_post_accumulate_grad_hook(passes.hook))
            yield
        finally:
            for handle in handles:
                handle.remove()
        if passes.unfinished:
            raise UnsupportedError("the backward pass did not finish, and its error was caught inside in_backward")


class _Scalers:
    """A scaled gradient bears no mark, so the scalers are looked for. That is slow, but each one holds a reference to
    its class, so the search is repeated only if those have changed."""

    def __init__(self) -> None:
        self._references: list[int] = []
        self._known: list[weakref.ref[Any]] = []

    def are_in_use(self) -> bool:
        known = [reference() for reference in self._known]
        if self._count() == self._references and None not in known and not any(map(_has_scaled, known)):
            return False
        del known
        found = instances([torch.amp.GradScaler])
        self._references, self._known = self._count(), list(map(weakref.ref, found))
        return any(map(_has_scaled, found))

    @staticmethod
    def _count() -> list[int]:
        family = [torch.amp.GradScaler]
        for kind in family:
            family += kind.__subclasses__()
        return list(map(sys.getrefcount, family))


def _has_scaled(scaler: Any) -> bool:
    return bool(scaler.is_enabled()) and getattr(scaler, "_scale", True) is not None


_SCALERS = _Scalers()


def _engine() -> tuple[Any, Any, Any]:
    queue = torch.autograd.Variable._execution_engine.queue_callback
    return queue, torch._C._current_graph_task_id, torch._C._current_autograd_node


_queue_callback, _current_pass, _current_node = attempt("torch's autograd engine", _engine) or (None, int, bool)


class _Passes:
    """The backward passes of one block. After one that fails torch runs no callbacks, so that stays `unfinished`."""

    def __init__(self, take: Callable[[Tensor, Hashable], None]) -> None:
        self._take, self._has_begun = take, False
        self.unfinished: set[int] = set()

    def hook(self, weight: Tensor) -> None:
        if is_compiling():
            return uncompiled(_Passes.hook)(self, weight)
        if weight.grad is None:  # a function may give None for a weight
            return None
        if not self._has_begun and _SCALERS.are_in_use():
            raise UnsupportedError(
                "a GradScaler is in use, which must see all gradients before any is applied, so in_backward cannot "
                "be; bfloat16 needs no scaler"
            )
        self._has_begun = True
        self._note()
        return self._take(weight, torch.cuda.current_stream(weight.device) if weight.is_cuda else weight.device)

    def _note(self) -> None:
        if _queue_callback and (current := _current_pass()) not in self.unfinished:
            self.unfinished.add(current)
            _queue_callback(lambda: self._end(current))

    def _end(self, ended: int) -> None:
        self.unfinished.discard(ended)
        outer: Any = _current_node()
        if outer:  # a reentrant checkpoint, within a pass that may yet fail
            for node, _ in outer.next_functions:
                if node is not None and not hasattr(node, "variable"):  # a weight's node outlives the pass
                    node.register_prehook(lambda _: self._note())
