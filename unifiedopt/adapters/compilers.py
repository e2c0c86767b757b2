"""Keeping a compiler that rewrites Python, as torch.compile does, out of the library's own code."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])


def uncompiled(method: Method) -> Method:
    """The step is compiled already, and works on addresses. No backend may be loaded yet, so none is asked."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_compiling():
            return torch.compiler.disable(method)(*args, **kwargs)
        return method(*args, **kwargs)

    return call  # type: ignore[return-value]
