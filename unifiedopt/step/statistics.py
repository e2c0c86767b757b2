"""A model's running statistics, such as those of batch norm, which its moving average must cover too."""

import functools
from collections.abc import Sequence
from typing import Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.step.recipes import Recipes
from unifiedopt.weights.tree import Buffers, Tree, distinct, places


class WithStatistics(Tree):
    """A tree whose leaves go on after its weights. It is made in every step, so names are found only if asked for."""

    def __init__(self, tree: Tree, statistics: list[list[Tensor]]) -> None:
        super().__init__(tree.source, [*tree.leaves, *(one for own in statistics for one in own)], tree.structure)
        self._tree, self._statistics, self.weight_count = tree, statistics, len(tree.leaves)
        self.members = tree.members

    @functools.cached_property
    def names(self) -> Sequence[str]:
        names = list(self._tree.names)
        for (prefix, model), own in zip(self._tree.owners, self._statistics):
            parts = [part for part in self.backend().models.parts(model) or () if not part.trained]
            found = places(own, (part.tensor for part in parts))
            names += [prefix + parts[place].name for place in found if place is not None]
        return distinct(names)

    def rebuild(self, leaves: Sequence[Any], buffers: Buffers | None = None) -> Any:
        values, buffers = iter(leaves[self.weight_count :]), []
        for members, own in zip(self.members, self._statistics):
            new = dict(zip(places(own, members.buffers), values))
            buffers.append([new.get(place, buffer) for place, buffer in enumerate(members.buffers)])
        return super().rebuild(leaves, buffers)

    def models(self) -> list[Any]:
        return self._tree.models() + [
            model for (_, model), own in zip(self._tree.owners, self._statistics) for _ in own
        ]


def with_statistics(recipes: Recipes, tree: Tree) -> Tree:
    if recipes.averages != "model" or type(tree) is WithStatistics:
        return tree
    statistics = [tree.backend().models.statistics(model) for _, model in tree.owners]
    return WithStatistics(tree, statistics) if any(statistics) else tree
