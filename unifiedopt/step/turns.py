"""Threads take turns at an optimizer's state, and a fork waits for the turn that is under way."""

import contextlib
import functools
import importlib
import os
import threading
import time
import weakref
from collections.abc import Iterator

from unifiedopt.step import interrupts

LONGEST_FORK_WAIT = 10.0
"""Seconds. The step may itself need a lock that another library has taken for the fork."""

_all: weakref.WeakValueDictionary[int, "Turns"] = weakref.WeakValueDictionary()


class Turns:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waiting: list[None] = []
        _all[id(self)] = self
        _watch_forks()

    def give_way(self) -> None:
        """Before a step: a tight loop would take the lock again before those who wait have woken up."""
        if self.waiting:
            time.sleep(0.001)

    @contextlib.contextmanager
    def taken(self, timeout: float = -1) -> Iterator[None]:
        """A turn for anything but a step."""
        self.waiting.append(None)
        try:
            acquired = self.lock.acquire(timeout=timeout)
        finally:
            self.waiting.pop()
        try:
            yield
        finally:
            if acquired:
                self.lock.release()


@functools.cache
def _watch_forks() -> None:
    """A child that is forked during another thread's step would get half of it, and a lock that nobody releases."""
    own = threading.local()

    def before() -> None:
        own.turns = contextlib.ExitStack()
        for turns in filter(None, (reference() for reference in _all.valuerefs())):
            own.turns.enter_context(turns.taken(LONGEST_FORK_WAIT))

    def in_child() -> None:
        own.turns.close()
        for turns in _all.values():
            turns.lock, turns.waiting = threading.RLock(), []
        interrupts.forget_other_threads()

    if hasattr(os, "register_at_fork"):
        # Later hooks run first, and ours must run before the thread pool's, which takes a lock that steps need.
        importlib.import_module("concurrent.futures.thread")
        os.register_at_fork(before=before, after_in_parent=lambda: own.turns.close(), after_in_child=in_child)
