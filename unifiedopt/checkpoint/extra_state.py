"""What a torch module's `get_extra_state()` gives."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any, TypeAlias

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.math import Tensor
from unifiedopt.checkpoint import values
from unifiedopt.checkpoint.contents import Contents
from unifiedopt.checkpoint.snapshot import Snapshot

States: TypeAlias = list[tuple[Any, Any]]
"""Modules, each with an extra state."""


def encoded(name: str, module: Any) -> dict[str, Any]:
    return values.encoded(module.get_extra_state(), repr(name), "get_extra_state() may give dense tensors", False)


def for_modules(snapshot: Snapshot, contents: Contents, saved_names: Mapping[str, str]) -> States:
    """A tensor that was on an accelerator goes to the device of the first weight."""

    def tensor(array: Array, was_on_host: bool) -> Tensor:
        return contents.backend.tensor(array, None if was_on_host else contents.tree.leaves[0])

    return [
        (module, values.decoded(snapshot.extra_state[saved_names[name]], repr(saved_names[name]), tensor))
        for name, module in contents.modules.items()
        if name in saved_names
    ]


def install(states: States, arrays: list[tuple[Tensor, Array]], backend: Backend) -> None:
    """Give tensors their values and then modules their extra states, or leave all as they were.

    `set_extra_state` may read the new weights, and may refuse its state, which nothing can check beforehand.
    """
    old_arrays, old_states = [(tensor, backend.to_numpy(tensor)) for tensor, _ in arrays], present(states)

    def put(states: States, arrays: list[tuple[Tensor, Array]]) -> None:
        for tensor, value in arrays:
            backend.assign(tensor, value)
        give(states)

    try:
        put(states, arrays)
    except BaseException:
        put(old_states, old_arrays)
        raise


def present(states: States) -> States:
    """Copies of what these modules have now."""
    found = []
    for module, _ in states:
        with contextlib.suppress(Exception):  # a new module may have no extra state to give yet
            found.append((module, copy.deepcopy(module.get_extra_state())))
    return found


def give(states: States) -> None:
    for module, state in states:
        module.set_extra_state(state)
