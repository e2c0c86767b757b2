"""Running one job on several threads.

Numba's own pools reset torch's thread count, and kill a forked worker or abort under two Python threads.
Kernels release the GIL, so ordinary threads do the same work without that.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from unifiedopt.engines.cpu.kernels import Kernel

Team = Callable[[int, int, int], None]

_pool = ThreadPoolExecutor(os.cpu_count(), "unifiedopt")  # it starts no thread until one is needed


def run(kernel: Kernel, job: int, threads: int, team: Team | None) -> None:
    if team:
        team(kernel.address, job, threads)
        return
    over, entered = threading.Event(), []

    def help_out() -> None:
        with (inside := threading.Lock()):
            entered.append(inside)
            if not over.is_set():
                kernel.call(job)

    try:
        # If no thread can be started, as at exit or out of memory, this one does all the items.
        with contextlib.suppress(RuntimeError, MemoryError):
            for _ in range(threads - 1):
                _pool.submit(help_out)
        kernel.call(job)
    finally:
        over.set()  # a helper that starts from now on must not touch the job
        for inside in entered:
            with inside:
                pass


def _after_fork() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "unifiedopt")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
