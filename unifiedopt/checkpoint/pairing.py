"""Which saved array belongs to which of the caller's. Nothing saved is dropped unasked."""

from collections.abc import Iterable
from typing import Any

from unifiedopt.checkpoint import composites, mapping, matching
from unifiedopt.checkpoint.contents import Contents
from unifiedopt.checkpoint.matching import Group, Layer
from unifiedopt.checkpoint.sides import Assignment, Side, frameworks, sides
from unifiedopt.checkpoint.snapshot import Snapshot
from unifiedopt.errors import InvalidValueError
from unifiedopt.weights.tree import listed

OR_EXAMPLE = "A checkpoint that is saved with example= can settle this by itself"


class Pairing:
    """Arrays are paired by `mapping=`, then by their layers if the frameworks differ, and then by their names."""

    def __init__(self, snapshot: Snapshot, contents: Contents, given: Any) -> None:
        self.snapshot, self.contents = snapshot, contents
        self.saved, self.wanted = sides(snapshot, contents)
        self._explicit = explicit = mapping.parse(given, self.saved, self.wanted)
        self.crosses = frameworks(self.saved).isdisjoint(frameworks(self.wanted))
        by_layers = frameworks(explicit.saved).isdisjoint(frameworks(explicit.wanted))
        self.groups = matching.groups(explicit.saved, explicit.wanted, explicit.layers) if by_layers else []

    def sources(self, groups: Iterable[Group]) -> dict[str, Assignment]:
        """What each weight and each module with extra state gets, by name, if the layers are paired like this."""
        saved, wanted, modules = self._explicit.saved, self._explicit.wanted, self.contents.modules
        found: dict[str, Assignment] = {}
        for layer, other in (pair for group in groups for pair in group.pairs):
            if layer.is_composite:
                found |= composites.assigned(layer, other, saved, wanted, self.snapshot)
            else:
                found |= {name: Assignment(source) for name, source in _names(layer, other).items()}
        taken = {name for source in found.values() for name in source.saved_names}
        same = [name for name in wanted if name not in found and name in saved and name not in taken]
        found |= {name: Assignment(name) for name in same}
        problems = []
        if extra := _needed(saved, taken | set(same)):
            problems.append(f"it has {listed(extra)}, which the weights lack")
        missing = _needed(wanted, {*found, *modules})  # modules keep the extra state that they have
        if missing and (self.snapshot.structure is not None or extra):  # state saved alone need not cover every weight
            problems.append(f"it has nothing for {listed(missing)}")
        if problems:
            raise InvalidValueError(
                f"the checkpoint does not match the weights: {', and '.join(problems)}. If that is as it should be, "
                "pair them with uo.load(..., mapping={weight's name: saved name, None: [saved names to leave out]})"
            )
        found = self._explicit.sources | found
        for name, source in found.items():
            for other_name in source.saved_names:
                if (name in modules) == (other_name in self.snapshot.records):
                    raise InvalidValueError(f"{name!r} cannot get the saved {other_name!r}: only one is extra state")
        return found


def doubts(groups: Iterable[Group]) -> str:
    """Why some pairs are only guesses, with the mapping that would settle them. Empty if none is."""
    guesses = [group for group in groups if group.doubt]
    pairs = {name: source for group in guesses for pair in group.pairs for name, source in _names(*pair).items()}
    if not guesses:
        return ""
    return f"{guesses[0].doubt}; name the layers alike, or check these pairs and give them to uo.load: mapping={pairs}"


def _names(layer: Layer, other: Layer) -> dict[str, str]:
    """The pairs of arrays. For a composite, one pair stands for the whole."""
    if not layer.is_composite:
        roles = {layout.role: name for name, layout in other.arrays.items()}
        return {name: roles[layout.role] for name, layout in layer.arrays.items() if layout.role in roles}
    blocks = [
        {b: name for name, own in x.arrays.items() if own.composite for b in own.composite.blocks}
        for x in (layer, other)
    ]
    shared = sorted((block for block in blocks[0] if block in blocks[1]), key=lambda block: "kernel" not in block)
    return {blocks[0][block]: blocks[1][block] for block in shared[:1]}


def _needed(side: Side, settled: set[str]) -> list[str]:
    return [name for name, one in side.items() if name not in settled and not (one.layout and one.layout.optional)]
