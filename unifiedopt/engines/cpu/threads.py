"""Running one job on several threads.

Numba's own pools reset torch's thread count, and kill a forked worker or abort under two Python threads.
Kernels release the GIL, so ordinary threads do the same work without that.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from unifiedopt.engines.cpu.kernels import Kernel

Team = Callable[[int, int, int], None]

_pool = ThreadPoolExecutor(os.cpu_count(), "unifiedopt")  # it starts no thread until one is needed
_forked = False


def run(kernel: Kernel, job: int, threads: int, team: Team | None) -> None:
    if team and not _forked:  # an OpenMP team does not survive a fork
        team(kernel.address, job, threads)
        return
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool.submit(kernel.call, job))
    except RuntimeError:  # no thread can be started, as at interpreter exit; this one does all the items
        pass
    try:
        kernel.call(job)
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _after_fork() -> None:
    global _pool, _forked
    _pool, _forked = ThreadPoolExecutor(os.cpu_count(), "unifiedopt"), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
