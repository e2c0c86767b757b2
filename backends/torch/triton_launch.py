"""Launching generated Triton kernels with little work on the host, and their arguments that change between steps."""

import array
import functools
import hashlib
import inspect
import linecache
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unifiedopt.adapters.base import Array
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor

from . import streams

OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
"""Unfused, each operation rounds as it does in the Numba kernels."""
TABLES_KEPT = 4
"""An allocator often alternates between a few places for the gradients."""
AS_ARGUMENTS = -1
"""In place of the distance between the weights' scalars in memory."""
_BITS = {"float32": ("f", "i"), "float64": ("d", "q")}


@functools.cache
def kernel(text: str) -> Any:
    """The function `kernel` in `text`. No argument's value is built in, so one compilation serves every model."""
    import triton
    import triton.language as tl

    name = f"<unifiedopt {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads the source back
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, name, "exec", dont_inherit=True), scope)
    return triton.jit(scope["kernel"], do_not_specialize=list(inspect.signature(scope["kernel"]).parameters))


class Launch:
    """A kernel on a fixed grid of the current device. Each argument must keep its type from call to call."""

    def __init__(self, text: str, instances: int, **options: Any) -> None:
        self._kernel, self._grid, self._options = kernel(text), (instances, 1, 1), OPTIONS | options
        self._compiled: Any = None

    def __call__(self, *args: Any) -> None:
        if self._compiled:  # Triton's own dispatch takes longer than the launch
            self._compiled(*args)
            return
        compiled = self._kernel[self._grid](*args, **self._options)
        if compiled is not None and _calls_directly():  # the interpreter compiles nothing
            self._compiled = compiled[self._grid]


@functools.cache
def _calls_directly() -> bool:
    def trial() -> bool | None:
        with streams.outside_capture():
            cell = torch.zeros(1, dtype=torch.int64, device=streams.current_device())
            compiled = kernel("def kernel(cell, value: tl.int64):\n    tl.store(cell, value)\n")[(1,)](cell, 1)
            compiled[1, 1, 1](cell, -(2**62) - 1)
            return cell.item() == -(2**62) - 1 or None

    return bool(attempt("Triton's compiled kernels, called directly,", trial))


def sent(values: Array, device: Any) -> Tensor:
    """A copy on the device, which nothing waits for."""
    host = torch.from_numpy(values)
    if device.type != "cuda" or streams.is_capturing():
        with streams.outside_capture():
            return host.to(device, copy=True)
    # From pinned memory a copy takes its turn on the stream, and torch keeps that memory until it has.
    return host.pin_memory().to(device, non_blocking=True)


class Addresses:
    """A table with a row for each array and a column for each weight. It is sent only when it is new."""

    def __init__(self, arrays: Sequence[str], weights: int, device: Any) -> None:
        self._words, self._device = np.zeros((len(arrays), weights), np.int64), device
        self._rows = dict(zip(arrays, self._words))
        self._given: dict[str, Sequence[int]] = {}
        self._table: Tensor = None
        self._recent: dict[bytes, Tensor] = {}
        self._captured: dict[int, Tensor] = {}
        """A graph reads these for as long as it is replayed."""

    def set(self, name: str, addresses: Sequence[int]) -> None:
        if addresses != self._given.get(name):
            self._rows[name][:] = self._given[name] = addresses
            self._table = None

    def on_device(self) -> Tensor:
        if self._table is None:
            table = self._recent.pop(key := self._words.tobytes(), None)
            self._table = self._recent[key] = sent(self._words, self._device) if table is None else table
            if len(self._recent) > TABLES_KEPT:
                del self._recent[next(iter(self._recent))]
        if streams.is_capturing():
            self._captured[id(self._table)] = self._table
        return self._table


class Scalars:
    """A program's scalars, as the last arguments of a kernel: see `triton_source.scalar_parameters`."""

    def __init__(self, count: int, dtype: str, device: Any) -> None:
        self._width, self._dtype, self._device = 1 + count, dtype, device
        self._unused = torch.empty(self._width, dtype=getattr(torch, dtype), device=device)
        self._zeros, (self._floats, self._integers) = (0,) * self._width, _BITS[dtype]

    def arguments(self, rows: Sequence[Sequence[float] | None] | Tensor) -> tuple[Any, ...]:
        """`rows` has one row for all weights or one for each, None where a weight sits out.

        Or it is a tensor on the device, with a 1 and then the scalars for each weight.
        """
        if type(rows) is list and len(rows) == 1:
            # Triton would round a float argument to float32, so the bits go as integers.
            bits = self._zeros if rows[0] is None else array.array(self._floats, (1, *rows[0])).tobytes()
            return self._unused, AS_ARGUMENTS, *array.array(self._integers, bits)
        if type(rows) is list:
            with np.errstate(over="ignore"):
                table = np.array([self._zeros if row is None else (1, *row) for row in rows], self._dtype)
            rows = sent(table, self._device)
        return rows, self._width, *self._zeros
