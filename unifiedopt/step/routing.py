"""Noting what their model makes of new weights, for a rule that is routed by that."""

from unifiedopt.step.recipes import NO_ORIGIN, Recipes
from unifiedopt.step.state import Entry, State, key_of
from unifiedopt.weights.matrices import matrices_of
from unifiedopt.weights.tree import Tree, distinct


def learn(recipes: Recipes, state: State, tree: Tree, entries: list[Entry]) -> bool:
    """True if anything is new. A weight that has state goes on as it began."""
    if not any(rule.reads_models() for rule in recipes.rules()):
        return False
    origins = dict(recipes.origins)
    new = [
        (position, entry)
        for position, entry in enumerate(entries[: tree.weight_count])
        if not entry.spec and (key_of(entry) not in state.entries or not origins.get(entry.name, NO_ORIGIN).matrix)
    ]
    matrices = matrices_of(tree) if new else {}
    taken = {entry.name for entry in state.entries.values() if entry.spec}
    for position, entry in new:
        origin, matrix = origins.get(entry.name, NO_ORIGIN), matrices.get(position)
        if matrix and matrix != origin.matrix:
            if entry.name in taken:  # by a weight of another model, which is stepped in other calls
                origin = origin._replace(name=recipes.known_as(entry.name))
                names = [other.name.partition("#")[0] for other in state.entries.values() if other is not entry]
                entry.name = distinct([*names, entry.name])[-1]
            origins[entry.name] = origin._replace(matrix=matrix)
    if has_changed := origins != recipes.origins:
        recipes.origins = origins  # a new dict, by which compiled steps notice
    return has_changed
