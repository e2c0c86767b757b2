"""Where arrays are immutable, state follows names. This catches the calls in which that would go wrong."""

import math
import operator
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Array, Backend
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.weights.tree import Tree

SAMPLED_WEIGHTS, SAMPLED_VALUES = 4, 64
MODELS_TOLD_APART = 8


def sample(backend: Backend, weight: Tensor) -> Array:
    """Some of a weight's values, evenly spread."""
    is_on_host = backend.is_on_host(weight)
    flat = backend.peek(weight).reshape(-1) if is_on_host else backend.math.reshape(backend.read(weight), (-1,))
    some = flat[:: max(1, flat.shape[0] // SAMPLED_VALUES)][:SAMPLED_VALUES]
    return np.asarray((some if is_on_host else backend.to_numpy(some)).real, np.float64)


class History:
    """The arrays that each name had before and after its last step."""

    def __init__(self) -> None:
        self._before: dict[str, weakref.ref[Tensor]] = {}
        self._after: dict[str, Tensor] = {}
        self._lists: set[tuple[str, ...]] = set()
        self._edits: deque[tuple[Sequence[str], weakref.ref[Tensor], Array, Array]] = deque(maxlen=MODELS_TOLD_APART)
        """Recent calls that began from other arrays than the last results: one result, and samples of both."""
        self._evaluated: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def note_evaluated(self, array: Tensor) -> None:
        """One of schedule-free's evaluation weights, which the state does not fit."""
        self._evaluated[id(array)] = array

    def is_evaluated(self, array: Tensor) -> bool:
        return id(array) in self._evaluated

    def note(self, names: Sequence[str], before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
        self._before.update(zip(names, map(weakref.ref, before)))
        self._after.update(zip(names, after))

    def forget(self, names: Sequence[str]) -> None:
        for name in names:
            self._before.pop(name, None)
            self._after.pop(name, None)
        self._edits.clear()
        self._evaluated.clear()

    def names_by_identity(self) -> dict[int, str]:
        earlier = {id(array): name for name, reference in self._before.items() if (array := reference()) is not None}
        return earlier | {id(array): name for name, array in self._after.items()}

    def is_current(self, weights: Sequence[Tensor], names: Sequence[str]) -> bool:
        return all(map(operator.is_, weights, map(self._after.get, names)))

    def check(self, tree: Tree, names: Sequence[str], has_slots: Callable[[], Any]) -> None:
        """Refuse weights that would get another weight's state, or one that has moved on without them."""
        if not self.is_current(tree.leaves, names):
            self._check_names(tree, names)
            self.check_current(tree.leaves, names)
            self._check_same_model(tree, names, has_slots)

    def check_current(self, weights: Sequence[Tensor], names: Sequence[str]) -> None:
        for name, weight in zip(names, weights):
            if self.is_evaluated(weight):
                raise InvalidValueError(
                    f"weight {name!r} comes from opt.averaged, and a schedule-free run cannot go on from its averages. "
                    "Train and save the weights that you passed to it; uo.load(path, evaluation=True) then gives "
                    "the averages. To start a new run from them, call opt.reset(weights)"
                )
            if name in self._before and self._before[name]() is weight and self._after[name] is not weight:
                raise InvalidValueError(
                    f"weight {name!r} is the array from before the last update, and the state has moved on. Arrays do "
                    "not change in place on this backend, so write weights = opt.apply_gradients(...). To go back, "
                    "use opt.load_state_dict; to go on from these values with the present state, pass copies of them"
                )

    def _check_names(self, tree: Tree, names: Sequence[str]) -> None:
        known, here = self.names_by_identity(), dict(zip(names, tree.leaves))
        is_familiar = tuple(names) in self._lists or tree.given_names or set(names) == self._after.keys()
        positional = [False] * len(names) if is_familiar else [in_list for _, in_list in tree.paths()]
        latest = {id(array): name for name, array in self._after.items()}
        for name, leaf, in_list in zip(names, tree.leaves, positional):
            if here.get(earlier := latest.get(id(leaf), name)) is not leaf:
                problem = f"was {earlier!r} in an earlier call"
            elif in_list and name in self._after and id(leaf) not in known:
                problem = "is in a list that has changed its length, so it may not be the weight that it was"
            else:
                continue
            raise InvalidValueError(
                f"weight {name!r} {problem}. On this backend state follows names, so it would not get its own; "
                "keep the weights in one dict, or give None as the gradient of those left out. "
                "If you have moved layers, as by wrapping one, go on with a new optimizer"
            )
        if any(positional):
            self._lists.add(tuple(names))

    def _check_same_model(self, tree: Tree, names: Sequence[str], has_slots: Callable[[], Any]) -> None:
        """New arrays under old names are an edit, such as clipping, or another model. Only their values tell."""
        backend = tree.backend()
        pairs = [(self._after[name], new) for name, new in zip(names, tree.leaves) if name in self._after]
        if not pairs or any(old is new or old.shape != new.shape or backend.is_deleted(old) for old, new in pairs):
            return

        largest = sorted(pairs, key=lambda pair: -math.prod(pair[0].shape))[:SAMPLED_WEIGHTS]
        last, given = (np.concatenate([sample(backend, array) for array in side]) for side in zip(*largest))
        size = np.linalg.norm
        with np.errstate(all="ignore"):
            is_unrelated = len(given) >= SAMPLED_VALUES and abs(np.corrcoef(last, given)[0, 1]) < 0.5 and has_slots()
            # These are the results that an earlier call set aside. Few values could be as near by chance.
            near = min(0.25, 1e-6 ** (1 / max(len(given), 1)))
            has_returned = any(
                result() is largest[0][1] or size(given - aside) < near * min(size(given - last), size(instead - aside))
                for their_names, result, aside, instead in self._edits
                if their_names == names and aside.shape == given.shape
            )
        if is_unrelated or has_returned:
            raise InvalidValueError(
                "these weights do not come from the last update: two models seem to take turns under the same names. "
                "On this backend state follows names, so they would share theirs; give each its own optimizer, or its "
                "own key in a dict. If these weights replace the others, call opt.reset(weights)"
            )
        self._edits.append((names, weakref.ref(largest[0][0]), last, given))
