"""Where arrays are immutable, state follows names. This catches calls in which that would go wrong."""

import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError, warn
from unifiedopt.weights.tree import Tree


@dataclass
class Record:
    """The last update of one tree. The references are weak, so that no array outlives its use."""

    names: Sequence[str]
    inputs: list[weakref.ref[Tensor]]
    outputs: list[weakref.ref[Tensor]]
    displaced: Sequence[weakref.ref[Tensor]] = ()
    """The outputs of the update before, if this one began from other arrays altogether."""


class Lineage:
    def __init__(self) -> None:
        self._records: dict[Any, Record] = {}
        self._warned = False

    def check(self, tree: Tree) -> Record | None:
        """Refuse a tree that would mix up states. Returns the record that `tree` directly continues, if any."""
        record = self._records.get((tree.structure, tree.given_names))
        if record and all(map(operator.is_, tree.leaves, map(operator.call, record.outputs))):
            return record
        if self._records:
            self._check_names(tree)
        if record and record.displaced and all(map(operator.is_, tree.leaves, map(operator.call, record.displaced))):
            raise InvalidValueError(
                "two sets of weights take turns under the same names. On this backend state follows names, so they "
                "would share theirs; give each its own optimizer, or its own key in a dict"
            )
        if record and not self._warned:
            changed = [(old(), new(), leaf) for old, new, leaf in zip(record.inputs, record.outputs, tree.leaves)]
            if any(new is None for _, new, _ in changed) and all(old is leaf for old, _, leaf in changed):
                self._warned = True
                warn(
                    "these are the weights from before the last update, whose result was thrown away; arrays "
                    "do not change in place on this backend, so write weights = opt.apply_gradients(...)"
                )
        return None

    def note(self, tree: Tree, outputs: Sequence[Tensor], continued: Record | None) -> None:
        references = list(map(weakref.ref, outputs))
        if continued:
            continued.inputs, continued.outputs, continued.displaced = continued.outputs, references, ()
            return
        key = tree.structure, tree.given_names
        last, record = self._records.get(key), Record(tree.names, list(map(weakref.ref, tree.leaves)), references)
        if last and self.names_by_identity().keys().isdisjoint(map(id, tree.leaves)):
            record.displaced = last.outputs
        self._records[key] = record

    def names_by_identity(self, with_inputs: bool = True) -> dict[int, str]:
        return {
            id(array): name
            for record in self._records.values()
            for references in ((record.inputs, record.outputs) if with_inputs else (record.outputs,))
            for name, array in zip(record.names, map(operator.call, references))
            if array is not None
        }

    def _check_names(self, tree: Tree) -> None:
        known, latest = self.names_by_identity(), self.names_by_identity(with_inputs=False)
        here = dict(zip(tree.names, tree.leaves))
        used = {name for record in self._records.values() for name in record.names}
        same_names = any(list(record.names) == list(tree.names) for record in self._records.values())
        for name, leaf, (_, positional) in zip(tree.names, tree.leaves, tree.paths()):
            earlier = latest.get(id(leaf), name)
            if here.get(earlier) is not leaf:
                problem = f"was {earlier!r} in an earlier call"
            elif positional and not (same_names or tree.given_names) and name in used and id(leaf) not in known:
                problem = "is in a list that has changed its length, so it may not be the weight that it was"
            else:
                continue
            raise InvalidValueError(
                f"weight {name!r} {problem}. On this backend state follows names, so it would get another "
                "weight's state; keep the weights in a dict, or give None as the gradient of those left out"
            )
