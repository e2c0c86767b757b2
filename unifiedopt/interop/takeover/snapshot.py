"""What a backend is asked in a take-over, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError
from unifiedopt.interop.takeover.natives import NATIVES
from unifiedopt.interop.takeover.spelling import Native, cannot_carry
from unifiedopt.weights.tree import Tree


@dataclass(frozen=True)
class Handover:
    """The arguments of `from_native`."""

    optimizer: Any
    tree: Tree | None = None
    state: Any = None
    scheduler: Any = None
    learning_rate: Any = None
    """Replaces the native rate or schedule."""
    step: int | None = None
    settings_only: bool = False
    """No run is continued, so state and weights may be missing."""

    def takes(self, like: str, *arguments: str) -> None:
        """Refuse the arguments that belong to other frameworks."""
        for name, owner in (("state", "optax"), ("scheduler", "torch")):
            if getattr(self, name) is not None and name not in arguments:
                raise InvalidTypeError(f"{name} is for {owner}; a {like} optimizer holds its own")


@dataclass(eq=False)
class Trained:
    """How the native optimizer treats one weight, and what it remembers of it."""

    weight: Tensor
    native: Native
    options: dict[str, Any]
    multiplier: float = 1.0
    decays: bool = True
    adapts: bool = True
    count: int | None = None
    """Updates that this weight has had. None: the framework does not count them."""
    slots: dict[str, Tensor] = field(default_factory=dict)
    """Under our names. Those that the rule does not read are left behind."""
    running: dict[str, float] = field(default_factory=dict)


@dataclass
class Snapshot:
    tree: Tree
    """The weights that were given, or else the optimizer's own."""
    trained: list[Trained]
    step: int
    pending: int = 0
    """Calls accumulated towards the next update."""
    counted: bool = True
    """False: the framework does not tell how many updates it has made, and `step` is a lower bound."""


def identify(like: str, optimizer: Any, modules: tuple[str, ...], more: Sequence[Native] = ()) -> Native:
    """The entry for this optimizer's class. A subclass passes only if it adds no behaviour."""
    known = NATIVES[like] | {native.name: native for native in more}
    name = type(optimizer).__name__
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith(modules):
            if kind.__name__ in known:
                return known[kind.__name__]
            break
        methods = [n for n, value in vars(kind).items() if isinstance(value, FunctionType) and n != "__init__"]
        # torch wraps `step` anew in each class that is used.
        methods = [n for n in methods if not _wraps(vars(kind)[n], modules)]
        if methods:
            raise cannot_carry(name, f"it has code of its own ({', '.join(methods[:4])}), which may change the update")
    raise cannot_carry(name, f"unifiedopt has no such rule; from {like} it takes {', '.join(known)}")


def _wraps(method: FunctionType, modules: tuple[str, ...]) -> bool:
    return hasattr(method, "__wrapped__") and method.__module__.startswith(modules)
