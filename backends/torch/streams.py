"""CUDA's streams, around and during the capture of a graph."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from unifiedopt.adapters.fallback import attempt

RELAXED = 2
"""CU_STREAM_CAPTURE_MODE_RELAXED"""


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-any-return]


def is_on_gpu(tensor: Any) -> bool:
    return tensor.is_cuda  # type: ignore[no-any-return]


def is_on_current_gpu(tensor: Any) -> bool:
    return is_on_gpu(tensor) and tensor.device == current_device()


def current_device() -> Any:
    return torch.device("cuda", torch.cuda.current_device())


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """A block whose work is done now and once, even during a capture, and whose tensors are no part of the graph."""
    if not is_capturing():
        yield
        return
    stream = _side_stream(torch.cuda.current_device())
    with relaxed(), torch.cuda.stream(stream):
        yield
        stream.synchronize()


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Let this thread allocate, load kernels and wait for other streams, which a capture forbids by default."""
    exchange, mode = attempt("CUDA's capture modes", _exchange_mode), ctypes.c_int(RELAXED)
    is_exchanged = exchange is not None and exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if exchange and is_exchanged:
            exchange(ctypes.byref(mode))


@functools.cache
def _exchange_mode() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuThreadExchangeStreamCaptureMode


@functools.cache
def _side_stream(device: int) -> Any:
    # torch hands out its streams in turn, so one of the usual priority could be the one that is captured.
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """A block that takes its turn on the stream that `captured` uses, as a warm-up must."""
    main, stream = torch.cuda.current_stream(), _capture_stream(torch.cuda.current_device())
    stream.wait_stream(main)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        main.wait_stream(stream)


@contextlib.contextmanager
def captured() -> Iterator[Any]:
    """Yields the graph of the block's work. Other threads, such as a data loader's, may go on using CUDA."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    # Autocast would keep its copies of the weights for the graph to read, as they are now.
    was_cached = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            yield graph
    finally:
        torch.set_autocast_cache_enabled(was_cached)


@functools.cache
def _capture_stream(device: int) -> Any:
    return torch.cuda.Stream(device)
