"""`optimizer.state` as torch code reads and writes it, with no work in a step if nobody does."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from unifiedopt.adapters.math import HOST
from unifiedopt.errors import InvalidValueError
from unifiedopt.interop.link import Link
from unifiedopt.program.slots import STAGE_SLOTS, scale_of
from unifiedopt.step.state import Entry

from .bridge_groups import ParamGroups
from .spelling import TORCH_STATE, in_our_names, in_torchs_names

WeightState = dict[str, Any]
WITHOUT_COUNT = ("SGD", "Muon")
"""These classes of torch keep no "step". Compact state needs one, for its noise."""
CODES = "_codes"
"""Ends the key of a slot in 8 bits. Under its usual key, torch's loaders would take the codes for values."""


class LentState(MutableMapping[Any, Any]):
    """Each weight has a plain dict, which gets its live slots when it is looked up. The next step takes over any
    change to those. Other keys, which wrappers keep there, just stay."""

    def __init__(self, link: Link, groups: ParamGroups) -> None:
        self._link, self._groups = link, groups
        self._dicts: dict[torch.Tensor, WeightState] = {}
        self._filled: dict[torch.Tensor, list[str]] = {}
        """The keys of each dict that are ours."""
        self.lent: dict[torch.Tensor, WeightState | None] = {}
        """What we have put into each dict since the last step; None if the dict came from outside."""
        self.others: dict[Any, Any] = {}
        """torch lets an optimizer's state hold keys that are no parameter."""

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, torch.Tensor):
            return self.others[key]
        state = self._dicts.setdefault(key, {})
        if key not in self.lent:
            for name in self._filled.get(key, ()):
                state.pop(name, None)
            own = self.lent[key] = self._shown(key)
            self._filled[key] = list(own)
            counts_in_int = self._groups.drop_in and self._groups.drop_in.name == "SparseAdam"
            plain = own if counts_in_int else self._kept(self._link.entry(key))  # a loader would round a tensor
            state |= {n: _as_tensor(v) if _is_number(v) and n not in plain else v for n, v in own.items()}
        return state

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, torch.Tensor):
            self._dicts[key] = value
            self.lent.setdefault(key, None)
        else:
            self.others[key] = value

    def __delitem__(self, key: Any) -> None:
        if isinstance(key, torch.Tensor):
            self[key] = {}
        else:
            del self.others[key]

    def __contains__(self, key: Any) -> bool:
        return bool(self[key]) if isinstance(key, torch.Tensor) else key in self.others

    def __iter__(self) -> Iterator[Any]:
        weights = self._groups.tree.leaves if self._groups.tree else ()
        return iter([*filter(self.__contains__, dict.fromkeys([*weights, *self._dicts])), *self.others])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401  (indexing never fails)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        for key in self:
            del self[key]

    def _shown(self, weight: torch.Tensor) -> WeightState:
        link, groups = self._link, self._groups
        if not (entry := link.entry(weight)) or not (state := link.as_dict(entry)):
            return {}
        hidden = self.unlisted(entry)
        state = {n + CODES * (scale_of(n) in state): value for n, value in state.items() if n not in hidden}
        if not (groups.drop_in and (recipe := link.stepper.recipes.of(entry.name))):
            return state
        saved = link.stepper.state.saved(entry)
        state |= recipe.assumed_running(HOST, saved.count + 1.0) | saved.running
        native, rate = groups.base(link.place(entry)).native, 0.0
        if native.name == "ASGD":
            rate = link.optimizer.learning_rate_at(link.optimizer.step_count, entry.name)
        state = in_torchs_names(native, state, recipe.values, rate)
        if native.name in WITHOUT_COUNT and recipe.values["state_bits"] == 32 and not groups.needs_counters():
            del state["step"]
        return state

    def _kept(self, entry: Entry | None) -> list[str]:
        recipe = self._link.stepper.recipes.of(entry.name) if entry else None
        return recipe.kept if recipe else []

    def unlisted(self, entry: Entry) -> WeightState:
        """What a weight has only at times. A distributed checkpoint needs the same keys at every step."""
        state = self._link.as_dict(entry)
        running = self._link.stepper.state.saved(entry).running if state and not self._groups.drop_in else ()
        kept = self._kept(entry)
        hidden = ["accumulated_kind", *(name for name in running if name not in kept)]
        return {name: state[name] for name in hidden if name in state}

    def split(self, entry: Entry, state: Mapping[str, Any]) -> tuple[WeightState, WeightState]:
        """A weight's dict, in our names or torch's, as our state and that of wrappers."""
        native, known = self._groups.base(self._link.place(entry)).native, self._link.keys(entry)
        ours = {"step", "accumulated_kind", *STAGE_SLOTS, *native.slots, *native.slots.values(), *(known or ())}
        ours |= {"mu"} if native.name == "ASGD" else set(entry.slots) if known is None else set()
        coded = {name + CODES: name for name in ours if name + CODES in state}
        ours |= set(map(scale_of, coded.values()))
        state = {coded.get(key, key): value for key, value in state.items()}
        own = in_our_names(native, {key: value for key, value in state.items() if key in ours}, entry.weight)
        if own and "step" not in own:
            own["step"] = self._link.as_dict(entry).get("step") or 1
        return own, {key: value for key, value in state.items() if key not in ours}

    def take_back(self) -> None:
        changed = {}
        for weight, lent in self.lent.items():
            state, entry = self._dicts[weight], self._link.entry(weight)
            if entry and (lent is None or state.keys() != lent.keys() or _differs(state, lent)):
                own, foreign = self.split(entry, state)
                if lent is None or state.keys() - foreign.keys() != lent.keys() or _differs(state, lent):
                    changed[entry] = own and self.unlisted(entry) | own
                    self._filled[weight] = [key for key in state if key not in foreign]
        if changed:
            self._link.restore(changed)
        for weight in [weight for weight in self.lent if not self._dicts[weight]]:
            del self._dicts[weight]
            self._filled.pop(weight, None)
        self.lent.clear()

    def load(self, states: Mapping[Entry, Mapping[str, Any]], counters: Any, statistics: Mapping[str, Any]) -> None:
        """Replace all state, or refuse and change nothing. Without `counters`, the largest count is the step."""
        link, parts = self._link, {entry: self.split(entry, state) for entry, state in states.items()}
        for entry, (own, foreign) in parts.items():
            needed = (link.keys(entry) or {}).keys() - {"accumulated_kind", "mu_product", *STAGE_SLOTS}
            needed -= set(map(scale_of, needed))
            has_begun = own or "exp_avg_sq" in foreign  # some classes count in their groups
            if has_begun and needed - own.keys() and (strange := sorted(TORCH_STATE & foreign.keys())):
                raise InvalidValueError(f"this state dict is of another optimizer: {entry.name!r} has {strange}")
            if own and (lost := [name for name in self._kept(entry) if name not in own]):
                raise InvalidValueError(f"this state dict is of another optimizer: {entry.name!r} lacks {lost}")
        largest = max((int(own["step"]) for own, _ in parts.values() if own), default=0)
        ours = {entry: own for entry, (own, _) in parts.items()}
        ours |= link.statistics_states(self._groups.tree, statistics) if self._groups.tree else {}
        link.restore(ours, link.progress(counters or (largest, 0, 0)))
        self._dicts = {entry.weight: _copied(foreign, entry.weight) for entry, (_, foreign) in parts.items() if foreign}
        self._filled, self.lent = {}, {}


def _copied(state: WeightState, weight: torch.Tensor) -> WeightState:
    """As torch loads state: on the weight's device and, if both hold floats, in its dtype."""

    def copied(value: torch.Tensor) -> torch.Tensor:
        dtype = weight.dtype if value.is_floating_point() and weight.is_floating_point() else value.dtype
        return value.to(weight.device, dtype, copy=True)

    return {key: copied(value) if isinstance(value, torch.Tensor) else value for key, value in state.items()}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _as_tensor(number: float) -> torch.Tensor:
    """torch's kernels need a count that is a float, and a float32 holds counts only up to 2²⁴."""
    is_exact = type(number) is int and number <= 1 << 24
    return torch.tensor(number, dtype=torch.float32 if is_exact else torch.float64, device="cpu")


def _differs(state: WeightState, lent: WeightState) -> bool:
    return not all(state.get(key) is old or (_is_number(old) and state.get(key) == old) for key, old in lent.items())
