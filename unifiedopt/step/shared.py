"""Reading the running numbers that all weights share."""

from unifiedopt.step.stepper import Stepper


def shared_numbers(stepper: Stepper) -> dict[str, float]:
    """Each weight has a copy as of its last update, with a stamp that tells the newest."""
    state, recipes = stepper.state, stepper.recipes
    copies = {name: saved.running for name, saved in state.waiting.items()}
    copies |= {entry.name: state.saved(entry).running for entry in state.entries.values() if entry.spec}
    numbers: dict[str, float] = {}
    for recipe in dict.fromkeys([recipes.of_no_group(), *map(recipes.of, copies)]):
        if recipe and recipe.shared:
            *names, stamp = recipe.shared
            newest = max(copies.values(), key=lambda own: own.get(stamp, -1.0), default={})
            numbers |= {name: float(newest.get(name, recipe.running[name].initial)) for name in names}
    return numbers
