"""Making sure that workers which must take the same step do so.

Data-parallel training keeps its replicas together only by giving each the same gradients, and an optimizer sees
plain tensors whether or not that happened. So the workers compare a sample of what they were given.
"""

import gc
import os
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step.rows import as_sparse
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.sparse import SparseRows
from unifiedopt.weights.tree import Tree

SWITCH = "UNIFIEDOPT_CHECK_REPLICAS"
SAMPLE_SIZE = 1024
LISTS_KEPT = 64
FIRST_CALLS, INTERVAL = 16, 64
"""The first calls get the full check, and then one in `INTERVAL`."""
SPOT_CHECKED = 4
"""Weights that the other calls sample, in turn. Those are not checked on an accelerator, which would have to wait."""
ROUNDING = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-10}
"""Workers on unlike hardware can differ by this share of a tensor's largest value without being at fault."""


class Team(ABC):
    """Workers that step together. Both methods are collective, and answer in the order of the ranks."""

    def __init__(self) -> None:
        self.members: dict[int, bool] = {}
        """The position of each weight that they share, and whether they hold the same values of it."""

    @abstractmethod
    def exchange_number(self, number: int) -> list[int]: ...

    @abstractmethod
    def exchange(self, value: Any) -> list[Any]: ...

    def is_together(self) -> bool:
        """False once its workers may step at different times."""
        return True

    def local(self, tensor: Tensor) -> Tensor:
        """This worker's part."""
        return tensor


class Account(NamedTuple):
    """One worker's call."""

    facts: dict[str, Any]
    samples: dict[str, Array]


@dataclass
class _Known:
    """What has been found out for one optimizer."""

    runs: dict[tuple[int, ...], "_Run"] = field(default_factory=dict)
    weights: dict[int, Tensor] = field(default_factory=dict)
    """Held so that their ids stay their own."""
    models: list[weakref.ref[Any]] = field(default_factory=list)


class ReplicaCheck:
    """The check of each optimizer's calls.

    `find_teams` is asked once for each list of weights, and gets the live objects of the classes `model_kinds()`.
    """

    def __init__(
        self, model_kinds: Callable[[], list[type]], find_teams: Callable[[Tree, list[Any]], Sequence[Team]]
    ) -> None:
        self._model_kinds, self._find_teams = model_kinds, find_teams
        self._known: weakref.WeakKeyDictionary[Stepper, _Known] = weakref.WeakKeyDictionary()

    def __call__(self, stepper: Stepper, tree: Tree, gradients: list[Any], shares: bool = False) -> Sequence[Team]:
        """Refuse the call on every worker, unless they all agree. Returns the teams.

        With `shares`, one worker may update a weight for all its replicas, so no call goes unchecked.
        """
        known = self._known.get(stepper) or self._known.setdefault(stepper, _Known())
        runs, key = known.runs, tuple(map(id, tree.leaves))
        if key not in runs:
            if not known.weights.keys() >= set(key):
                known.models = list(map(weakref.ref, instances(self._model_kinds())))
                known.weights.update(zip(key, tree.leaves))
            teams = self._find_teams(tree, [model for reference in known.models if (model := reference()) is not None])
            if len(runs) == LISTS_KEPT:
                del runs[next(iter(runs))]
            runs[key] = _Run(tree, [] if os.environ.get(SWITCH) == "0" else teams)
        if problems := runs[key].problems(stepper, tree, gradients, shares):
            raise UnsupportedError(
                f"the workers would drift apart: {problems[0]}. Give every worker the same settings and state, run the "
                "forward pass through the parallel model and outside no_sync(), and treat the gradients alike on all. "
                f"If they are meant to differ, set {SWITCH}=0"
            )
        return runs[key].teams


class _Run:
    """One list of weights."""

    def __init__(self, tree: Tree, teams: Sequence[Team]) -> None:
        self._backend, self._weights, self._names = tree.backend(), list(tree.leaves), tree.names
        self.teams = teams
        self._on_host = self._backend.is_on_host(tree.leaves[0])
        self._calls = 0

    def problems(self, stepper: Stepper, tree: Tree, gradients: list[Any], shares: bool) -> list[str]:
        self._calls += 1
        full = self._calls <= FIRST_CALLS or self._calls % INTERVAL == 0
        found: list[str] = []
        for team in self.teams if full or self._on_host or shares else ():
            sampled = [position for position, alike in team.members.items() if alike]
            if not (team.is_together() and (full or self._on_host or sampled)):
                continue
            if not full and (used := [position for position in sampled if gradients[position] is not None]):
                sampled = [used[(self._calls * SPOT_CHECKED + turn) % len(used)] for turn in range(SPOT_CHECKED)]
            own = self._account(team, stepper, gradients, sampled)
            own.facts.update(_formulas(stepper, tree, team) if shares and full else {})
            digest = zlib.crc32(b"".join([repr(own.facts).encode(), *map(np.ndarray.tobytes, own.samples.values())]))
            if len(set(team.exchange_number(digest))) > 1:
                first, *others = team.exchange(own)
                found += [problem for other in others for problem in _differences(first, other)]
        return found

    def _account(self, team: Team, stepper: Stepper, gradients: list[Any], sampled: list[int]) -> Account:
        backend, names, progress = self._backend, self._names, stepper.state.host_progress()
        facts = {
            "the number of weights": len(team.members),
            "step_count": progress.step,
            "the number of accumulated calls": progress.pending,
            "learning_rate": [r.in_force(HOST, 0) for r in stepper.recipes.rates if type(r.source) is float],
            "which gradients are None": [names[position] for position in team.members if gradients[position] is None],
        }
        tensors = {}
        for position in sampled:
            name, sparse = repr(names[position]), as_sparse(backend, gradients[position])
            if isinstance(sparse, SparseRows):
                tensors[f"the choice of rows in the gradient of {name}"] = sparse.indices
            tensors[f"the gradient of {name}"] = sparse.values if sparse else gradients[position]
            tensors[f"weight {name}"] = self._weights[position]
        readable = (np.ndarray, *backend.tensor_types)  # the step itself judges anything else
        samples = {what: self._sample(team.local(x)) for what, x in tensors.items() if isinstance(x, readable)}
        return Account(facts, samples)

    def _sample(self, tensor: Tensor) -> Array:
        """Evenly spaced values, from a start that moves with the calls."""
        backend = self._backend
        if not isinstance(tensor, np.ndarray):
            tensor = backend.peek(tensor) if backend.is_on_host(tensor) else backend.read(tensor)
        flat = tensor.reshape((-1,))
        stride = len(flat) // SAMPLE_SIZE | 1
        sample = flat[self._calls % stride :: stride]
        return (sample if isinstance(sample, np.ndarray) else backend.to_numpy(sample)).real


def _formulas(stepper: Stepper, tree: Tree, team: Team) -> dict[str, Any]:
    """What decides which arrays an owner sends. Workers that differed in that would wait for each other in vain."""
    entries, facts = stepper.find(tree), dict[str, Any]()
    for entry in map(entries.__getitem__, team.members):
        if recipe := stepper.recipes.of(entry.name):
            own = {name: value for name, value in recipe.structure if isinstance(value, str | int | None)}
            own |= {"the rule": recipe.rule.__name__, "engine": recipe.values["engine"] == "reference" and "reference"}
            own["the count"] = stepper.state.saved(entry).count if entry.row else entry.count
            facts |= {f"{name} of {entry.name!r}": value for name, value in own.items()}
    return facts


def _differences(first: Account, other: Account) -> Iterator[str]:
    for fact in first.facts | other.facts:
        if other.facts.get(fact) != (value := first.facts.get(fact)):
            yield f"they differ in {fact}, {value} against {other.facts.get(fact)}"
    for what, a in first.samples.items():
        b = other.samples.get(what)
        if b is None or a.shape != b.shape or not _close(a, b):
            yield f"{what} is not the same on all of them"


def _close(a: Array, b: Array) -> bool:
    share = ROUNDING.get(a.dtype.name, 0.0)
    a, b = a.astype(np.float64), b.astype(np.float64)
    largest = np.abs(a[np.isfinite(a)]).max(initial=0.0)
    return bool(np.allclose(a, b, rtol=0.0, atol=share * largest, equal_nan=True))


def instances(kinds: list[type]) -> list[Any]:
    """A parallel model leaves no mark on its weights, so it must be looked for."""
    family = list(kinds)
    for kind in family:
        family += kind.__subclasses__()

    def search() -> list[Any]:
        return [found for found in gc.get_referrers(*family) if type(found) in family]

    if not search():
        return []
    gc.collect()  # a discarded model must not be found by some workers and missed by others
    return search()
