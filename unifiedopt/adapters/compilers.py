"""Keeping a compiler that rewrites Python, as torch.compile does, out of the library's own code."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from unifiedopt.adapters.fallback import attempt

Method = TypeVar("Method", bound=Callable[..., Any])


@functools.cache
def _frame_hook() -> Callable[[], Any]:
    """Gives a true value while a compiled function runs."""
    torch = sys.modules["torch"]
    return attempt("torch.compile's frame hook", lambda: torch._C._dynamo.eval_frame.get_eval_frame_callback) or bool


def uncompiled(method: Method) -> Method:
    """The step is compiled already, and works on addresses. No backend may be loaded yet, so none is asked."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules:
            torch = sys.modules["torch"]
            # It may also run this frame as it is, and compile the frames that this one calls.
            if torch.compiler.is_compiling() or _frame_hook()():
                return torch.compiler.disable(method)(*args, **kwargs)
        return method(*args, **kwargs)

    return call  # type: ignore[return-value]
