"""`optimizer.state` as torch code reads and writes it, with no work in a step if nobody does."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from unifiedopt.interop.link import Link

from .bridge_groups import ParamGroups

WeightState = dict[str, Any]


class LentState(MutableMapping[Any, Any]):
    """A weight's state is lent as a plain dict of its live slots. The next step takes over any change to it."""

    def __init__(self, link: Link, groups: ParamGroups) -> None:
        self._link, self._groups = link, groups
        self.lent: dict[torch.Tensor, tuple[WeightState, WeightState | None]] = {}
        """The dict that was handed out and what it held then; None if it came from outside."""
        self.others: dict[Any, Any] = {}
        """torch lets an optimizer's state hold keys that are no parameter."""

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, torch.Tensor):
            return self.others[key]
        if key not in self.lent:
            entry = self._link.entry(key)
            numbers = self._link.as_dict(entry) if entry else {}
            tensors = self._link.as_dict(entry, _as_tensor) if entry else {}
            self.lent[key] = tensors, numbers
        return self.lent[key][0]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, torch.Tensor):
            self.lent[key] = value, self.lent.get(key, (None, None))[1]
        else:
            self.others[key] = value

    def __delitem__(self, key: Any) -> None:
        if isinstance(key, torch.Tensor):
            self[key] = {}
        else:
            del self.others[key]

    def __contains__(self, key: Any) -> bool:
        if not isinstance(key, torch.Tensor):
            return key in self.others
        if key in self.lent:
            return bool(self.lent[key][0])
        entry = self._link.entry(key)
        return entry is not None and entry.spec is not None

    def __iter__(self) -> Iterator[Any]:
        weights = self._groups.tree.leaves if self._groups.tree else ()
        return iter([*filter(self.__contains__, dict.fromkeys([*weights, *self.lent])), *self.others])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401  (indexing never fails)

    def clear(self) -> None:
        for key in self:
            del self[key]

    def take_back(self) -> None:
        changed = {
            entry: state
            for weight, (state, original) in self.lent.items()
            if _differs(state, original) and (entry := self._link.entry(weight))
        }
        if changed:
            self._link.restore(changed)
        self.lent.clear()


def _as_tensor(number: float) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if type(number) is float else None, device="cpu")


def _differs(state: WeightState, original: WeightState | None) -> bool:
    if original is None or state.keys() != original.keys():
        return True
    return not all(
        state[key] == old if type(old) in (int, float) else state[key] is old for key, old in original.items()
    )
