"""A model's running statistics, such as those of batch norm, which its moving average must cover too."""

import functools
from collections.abc import Sequence
from typing import Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.step.recipes import Recipes
from unifiedopt.weights.tree import Tree, distinct


class WithStatistics(Tree):
    """A tree whose leaves go on after its weights. It is made in every step, so names are found only if asked for."""

    def __init__(self, tree: Tree, statistics: list[list[Tensor]]) -> None:
        super().__init__(tree.source, [*tree.leaves, *(one for own in statistics for one in own)], tree.structure)
        self._tree, self._statistics, self.weight_count = tree, statistics, len(tree.leaves)

    @functools.cached_property
    def names(self) -> Sequence[str]:
        names = list(self._tree.names)
        for (prefix, model), own in zip(self._tree.owners, self._statistics):
            known = {id(part.tensor): part.name for part in self.backend().models.parts(model) or ()}
            names += [prefix + known[id(one)] for one in own]
        return distinct(names)

    def models(self) -> list[Any]:
        return self._tree.models() + [
            model for (_, model), own in zip(self._tree.owners, self._statistics) for _ in own
        ]


def with_statistics(recipes: Recipes, tree: Tree) -> Tree:
    if recipes.averages != "model" or not (backend := tree.backend()).in_place:
        return tree
    statistics = [backend.models.statistics(model) for _, model in tree.owners]
    return WithStatistics(tree, statistics) if any(statistics) else tree
