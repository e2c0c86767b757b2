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


def is_compiling() -> bool:
    """No backend may be loaded yet, so none is asked. torch may also run one frame as it is, and compile the next."""
    return "torch._dynamo" in sys.modules and (sys.modules["torch"].compiler.is_compiling() or bool(_frame_hook()()))


def uncompiled(method: Method) -> Method:
    """The step is compiled already, and works on addresses."""
    return sys.modules["torch"].compiler.disable(method)  # type: ignore[no-any-return]
