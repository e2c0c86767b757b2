"""Holding signals back while a step runs, so that Ctrl-C finds it whole.

Python runs signal handlers in the main thread, between any two calls. Masking a signal does not prevent that,
since another thread then receives it. So the handlers are swapped for one that only takes note.
"""

import _signal  # the functions of `signal` convert to enums, which takes as long as a small step
import _thread
import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

NAMES = "ALRM", "VTALRM", "PROF", "XCPU", "HUP", "QUIT", "USR1", "USR2", "TERM", "BREAK", "INT"
SIGNALS = [getattr(_signal, f"SIG{name}") for name in NAMES if hasattr(_signal, f"SIG{name}")]
PATIENCE = 5.0
"""Seconds. A signal that is repeated after this long gets through, so that a step that hangs can be stopped."""

_handlers: dict[Any, Any] = {}
_seen: list[Any] = []
_own: list[tuple[Any, Any]] = []
"""Of the handlers that were last seen, those that are Python functions."""
_main_thread = threading.main_thread().ident
_arrived: list[Any] = []
_waiting_since = 0.0
_holder: int | None = None
_overdue: BaseException | None = None


def hold() -> None:
    global _holder, _seen, _own
    if _holder is None and (thread := _thread.get_ident()) == _main_thread:
        if _handlers:
            _restore()
        if _arrived:
            _arrived.clear()
        _holder = thread
        if (present := [*map(_signal.getsignal, SIGNALS)]) != _seen:
            _seen, _own = present, [pair for pair in zip(SIGNALS, present) if callable(pair[1])]
        for number, handler in _own:
            _handlers[number] = handler
            _signal.signal(number, _note)


def release(after_return: bool = False) -> None:
    """Run the handlers of the signals that were held back.

    With `after_return`, they run only once the caller's caller has stored its result. Python looks for signals
    after each call of a built-in, but not after unpacking a `map` or returning, so this makes no call at its end.
    """
    global _holder, _handlers, _overdue
    if _holder != _thread.get_ident():
        return
    handlers = _handlers
    restoring, wake_note = map(_signal.signal, handlers, handlers.values()), None
    if after_return:
        resending, wake_note = map(_thread.interrupt_main, _arrived), map(_thread.interrupt_main, reversed(handlers))
    try:
        _ = [*restoring]
        _handlers = {}
    except BaseException as error:  # from a handler that is back already; the last one is not
        if wake_note is None:
            # The call that raised has not set its own handler, so all are set again.
            _ = [*map(_signal.signal, handlers, handlers.values()), *map(_thread.interrupt_main, _arrived)]
            raise
        _overdue = error
        for _number in wake_note:
            break
    finally:
        _holder = None
    if after_return:
        _ = [*resending]
    elif _arrived:
        for number in _arrived.copy():
            handlers[number](number, None)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Hold signals back for a block, unless they are held already."""
    is_outermost = _holder is None
    try:
        hold()
        yield
    finally:
        if is_outermost:
            release()


def forget_other_threads() -> None:
    """In a forked child, which may come from another thread than the one that holds the signals."""
    global _holder, _main_thread
    if _holder != (_main_thread := _thread.get_ident()):
        _holder = None


def _note(number: int, frame: Any) -> None:
    global _overdue, _waiting_since
    handler = _handlers[number]
    if _holder is None:
        _restore()
        error, _overdue = _overdue, None
        if error is not None:
            raise error
        handler(number, frame)
    elif number not in _arrived:
        _arrived.append(number)
        _waiting_since = time.monotonic()
    elif time.monotonic() - _waiting_since > PATIENCE:
        _arrived.remove(number)
        handler(number, frame)


def _restore() -> None:
    for number, handler in list(_handlers.items()):
        if _signal.getsignal(number) is _note:
            _signal.signal(number, handler)
        _handlers.pop(number, None)
