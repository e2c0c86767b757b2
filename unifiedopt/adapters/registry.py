"""Which backends exist, which one is selected, and which one a value belongs to."""

import contextlib
import copyreg
import functools
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from unifiedopt.adapters import builds
from unifiedopt.adapters.base import Backend
from unifiedopt.errors import InvalidValueError, MissingDependencyError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

VARIABLE = "UNIFIEDOPT_BACKEND"
DEFAULT = "numpy"
BUILT_IN = ("numpy", "torch", "tensorflow", "paddle", "jax", "mlx")
"""Each is also the name of the framework's module, and of an extra."""
ALIASES = {"pytorch": "torch", "tf": "tensorflow", "paddlepaddle": "paddle"}

_loaded: dict[str, Backend] = {}
owners: dict[type, Backend] = {}
"""The backend of every tensor type that has been met."""
# The variable is read once: os.environ is too slow to consult in every step.
_UNREAD = object()
_selected: Any = _UNREAD


@functools.cache
def entry_points() -> dict[str, "EntryPoint"]:
    """Every installed adapter, built-in ones first."""
    from importlib import metadata

    found = {point.name.lower(): point for point in metadata.entry_points(group="unifiedopt.backends")}
    return {name: found[name] for name in (*BUILT_IN, *sorted(found)) if name in found}


def canonical(name: str) -> str:
    """The registered name for any accepted spelling."""
    key = str(name).strip().lower()
    key = ALIASES.get(key, key)
    if key not in entry_points():
        raise InvalidValueError(
            f"unknown backend {name!r}; set {VARIABLE} to one of {', '.join(entry_points())}, "
            f"for example {VARIABLE}=torch"
        )
    return key


def install_hint(name: str) -> str:
    if name in builds.BUILDS:
        return builds.advice(name)
    if name in BUILT_IN:
        return f'run pip install ".[{name}]" in the unifiedopt folder'
    return "reinstall the package that provides it"


def load(name: str) -> Backend:
    """The adapter of that name. This imports its framework."""
    if name not in _loaded:
        name = canonical(name)
        try:
            kind = entry_points()[name].load()
            copyreg.pickle(kind, lambda adapter: (load, (adapter.name,)))  # a process has one of each
            _loaded.setdefault(name, kind())
        except ImportError as error:
            raise MissingDependencyError(
                f"the {name} backend cannot be imported ({error}); {install_hint(name)}, or unset {VARIABLE}"
            ) from error
    return _loaded[name]


def selected() -> str | None:
    """The backend that the user chose, if any."""
    global _selected
    if _selected is _UNREAD:
        name = os.environ.get(VARIABLE, "").strip()
        _selected = canonical(name) if name else None
    return _selected  # type: ignore[no-any-return]


def current() -> Backend:
    return load(selected() or DEFAULT)


def backend() -> str:
    """The name of the backend that `uo.variables` and `uo.tensor` use."""
    return current().name


def set_backend(name: str | None) -> None:
    """Select a backend. None goes back to what UNIFIEDOPT_BACKEND says."""
    global _selected
    _selected = _UNREAD if name is None else load(name).name


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Select a backend for the length of a block."""
    global _selected
    previous = _selected
    set_backend(name)
    try:
        yield
    finally:
        _selected = previous


def in_use(*modules_first: str) -> Iterator[Backend]:
    """The adapters that a value may belong to. No built-in framework is imported to find out."""
    names = sorted(entry_points(), key=lambda name: name not in modules_first)
    for name in names:
        if name in sys.modules or name not in BUILT_IN:
            with contextlib.suppress(MissingDependencyError):
                yield load(name)


def owner(value: Any) -> Backend | None:
    """The backend that `value` is a tensor of."""
    kind = type(value)
    if kind not in owners:
        # torch.compile traces this: it needs the `str`, and an older one cannot follow the search.
        home = str(kind.__module__).partition(".")[0]
        is_at_home = home in _loaded and isinstance(value, _loaded[home].tensor_types)
        for candidate in [_loaded[home]] if is_at_home else in_use(home):
            if isinstance(value, candidate.tensor_types):
                owners[kind] = candidate
                break
    return owners.get(kind)


@contextlib.contextmanager
def recording(owner: object) -> Iterator[None]:
    """Record on the selected backend or, if there is none, on each that is in use."""
    with contextlib.ExitStack() as stack:
        for candidate in [current()] if selected() else in_use():
            stack.enter_context(candidate.autodiff.record(owner))
        yield


def enrol(optimizer: object) -> None:
    """JAX must know an optimizer's class before `jax.jit` meets one, which may be before any step."""
    if "jax" in sys.modules:
        with contextlib.suppress(MissingDependencyError):
            load("jax").execution.enrol(optimizer)
