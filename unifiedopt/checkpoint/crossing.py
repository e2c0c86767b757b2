"""What each weight gets from a checkpoint: as the models show it, or as the saved example does. Else a refusal."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from unifiedopt.adapters.base import Array, dtype_name
from unifiedopt.checkpoint import feature_maps, matching, regrouping
from unifiedopt.checkpoint.contents import Item
from unifiedopt.checkpoint.example import Check
from unifiedopt.checkpoint.feature_maps import FeatureMap
from unifiedopt.checkpoint.matching import Group
from unifiedopt.checkpoint.pairing import OR_EXAMPLE, Pairing, doubts
from unifiedopt.checkpoint.rearranging import Rearrangement, rearranged, rearrangement
from unifiedopt.checkpoint.sides import Assignment, Gather
from unifiedopt.checkpoint.snapshot import WeightRecord
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.step.recipes import Recipes
from unifiedopt.weights.tree import listed

Sources = dict[str, Assignment]
MOST_TRIALS = 32
"""Of ways to flatten the feature maps. Each costs a forward pass."""
NEIGHBOURS = 3
"""How many of the next layers each is swapped with, to see whether the example tells them apart."""
ROUNDING, CLEARLY = 1e-6, 10
"""An output is clearly worse than another if its error is this many times larger, and more than rounding makes."""
EPSILON_GAP = 1e-4
"""A norm's ε that differs by less changes the output for inputs of variance 1 less than rounding may."""


def settle(pairing: Pairing, check: Check | None) -> Sources:
    if check is None:
        if doubt := doubts(pairing.groups):
            raise InvalidValueError(f"{doubt}. {OR_EXAMPLE}")
        sources = pairing.sources(pairing.groups)
        maps = _maps(pairing, sources, ())
        if doubt := feature_maps.doubts(maps, pairing.saved, pairing.wanted, sources):
            _values(pairing, sources)  # a wrong shape is the better explanation
            raise InvalidValueError(f"{doubt}. {OR_EXAMPLE}")
        return feature_maps.reordered(sources, pairing.wanted, ((one, one.options[0]) for one in maps))

    calls = check.calls() if pairing.groups else ()
    by_use = [matching.in_order_of_use(group, *calls) for group in pairing.groups]
    shown = [used if group.doubt else group for group, used in zip(pairing.groups, by_use)]
    if doubt := doubts(shown):
        raise InvalidValueError(f"{doubt}. The saved example does not show the order of these layers")
    refusals = []
    for groups in [shown] + [by_use] * any(set(a.pairs) != set(b.pairs) for a, b in zip(shown, by_use)):
        sources = _with_own_arrays(pairing, pairing.sources(groups))
        maps, passed = _maps(pairing, sources, calls), []
        for index, trial in enumerate(_trials(pairing, sources, maps)):
            error, difference = check.difference(_values(pairing, trial), trial)
            if difference:
                refusals.append(difference)
            else:
                passed.append((trial, error))
            if passed and index == 0 and all(one.is_sure for one in maps):
                break
        if len(passed) == 1:
            _check_parallel_layers(pairing, check, groups, *passed[0])
            return passed[0][0]
        doubt = feature_maps.doubts(maps, pairing.saved, pairing.wanted, sources)
        if passed:
            refusals.insert(0, "the saved example gives its output for several orders of a flattened feature map")
        advice = "".join(f". Perhaps {one}" for one in (doubts(pairing.groups), doubt) if one)
    raise InvalidValueError(f"{refusals[0]}. To load all the same, pass check_example=False{advice}")


def records(pairing: Pairing, sources: Sources, recipes: Recipes) -> tuple[dict[Item, WeightRecord], str]:
    """Each weight's value and state, and how training will differ from the saved run, if it does."""
    saved, found = pairing.snapshot.records, {}
    notes: defaultdict[str, list[str]] = defaultdict(list)
    for item, source in _items(pairing, sources):
        shape, record = pairing.wanted[item.name].shape, saved[source.saved_name]
        if isinstance(source.how, Gather) and source.how.regroups:
            record, changes = regrouping.regrouped(item.name, source.how, shape, saved, recipes)
        else:
            recipe = recipes.of(record.origin.name or source.saved_name)
            record, changes = rearranged(record, _rearrangement(pairing, item.name, source), shape, recipe), []
        if record.value is not None:
            _check_writable(pairing, item, record.value)
        if pairing.wanted[item.name].layout:  # the receiving layer's replaces the saved one
            record.origin = record.origin._replace(layout=None)
        for change in changes:
            notes[change].append(item.name)
        found[item] = record
    text = "; ".join(f"the weights {listed(names, 4)} {change}" for change, names in notes.items())
    return (
        found,
        text and f"the weights give the same outputs, but training will not go on exactly as it would have: {text}",
    )


def unchecked(pairing: Pairing, sources: Sources) -> Iterator[str]:
    """What may make the outputs differ, where no example has shown that they do not."""
    differing = {}
    for item, source in _items(pairing, sources):
        theirs, ours = pairing.saved[source.saved_name].layout, pairing.wanted[item.name].layout
        if theirs and ours and theirs.framework != ours.framework:
            before, after = (dict(one.settings).get("epsilon") for one in (theirs, ours))
            if isinstance(before, float) and isinstance(after, float) and abs(before - after) > EPSILON_GAP:
                differing[ours.layer] = f"is {after:g}, but was {before:g}"
    if differing:
        yield f"the outputs will differ: the ε of {listed(list(differing), 4)} {next(iter(differing.values()))}"
    yield from feature_maps.recurrent_readers(pairing.saved, pairing.wanted)


def _with_own_arrays(pairing: Pairing, sources: Sources) -> Sources:
    """An array of an unknown layer, such as a table of positions, is tried as it is if no transpose has its shape."""
    found = dict(sources)
    for name, source in sources.items():
        (theirs, old, _), (ours, shape, _) = pairing.saved[source.saved_name], pairing.wanted[name]
        sizes = [length for length in shape if length > 1]
        is_unknown = theirs and ours and theirs.kind == ours.kind == "other" and not (theirs.axes or ours.axes)
        if is_unknown and source.how is None and old == shape and len(set(sizes)) == len(sizes):
            found[name] = source._replace(how=tuple(range(len(shape))))
    return found


def _check_parallel_layers(pairing: Pairing, check: Check, groups: list[Group], sources: Sources, error: float) -> None:
    """Layers that do not feed each other, such as a query and a key, can be called in any order. So the calls pair
    them only if the output is worse when they are swapped."""
    by_calls = [at for at, old in enumerate(pairing.groups) if old.doubt or set(old.pairs) != set(groups[at].pairs)]
    for index in by_calls:
        group = groups[index]
        for first, second in itertools.combinations(range(len(group.pairs)), 2):
            (one, its), (other, others) = pairs = group.pairs[first], group.pairs[second]
            if second - first > NEIGHBOURS or matching.are_named_apart(*pairs) or not check.may_be_swapped(*pairs):
                continue
            swapped = [{one: (one, others), other: (other, its)}.get(pair[0], pair) for pair in group.pairs]
            changed = pairing.sources([*groups[:index], Group(swapped), *groups[index + 1 :]])
            trial = sources | {
                name: changed[name]._replace(reorders=sources.get(name, changed[name]).reorders)
                for name in (*one.arrays, *other.arrays)
                if name in changed
            }
            worse, difference = check.difference(_values(pairing, trial), trial)
            if not difference and worse <= CLEARLY * max(error, ROUNDING):
                why = f"the saved example gives its output whichever way {one.path!r} and {other.path!r} are paired"
                raise InvalidValueError(doubts(Group(groups[at].pairs, why) for at in by_calls))


def _maps(pairing: Pairing, sources: Sources, calls: tuple[list[str], ...]) -> list[FeatureMap]:
    if not pairing.crosses:
        return []
    feature_maps.check_wide_norms(pairing.saved, pairing.wanted, sources)
    return feature_maps.find(pairing.saved, pairing.wanted, sources, calls)


def _trials(pairing: Pairing, sources: Sources, maps: list[FeatureMap]) -> Iterator[Sources]:
    options = [[(one, option) for option in one.options if option is None or option.channels] for one in maps]
    for choices in itertools.islice(itertools.product(*options), MOST_TRIALS):
        yield feature_maps.reordered(sources, pairing.wanted, choices)


def _items(pairing: Pairing, sources: Sources) -> Iterator[tuple[Item, Assignment]]:
    return ((item, sources[item.name]) for item in pairing.contents.items if item.name in sources)


def _rearrangement(pairing: Pairing, name: str, source: Assignment) -> Rearrangement:
    saved, wanted = pairing.saved[source.saved_name], pairing.wanted[name]
    framework = pairing.snapshot.records[source.saved_name].state.framework
    return rearrangement(name, source, saved, wanted, framework, pairing.contents.backend)


def _values(pairing: Pairing, sources: Sources) -> dict[Item, Array]:
    saved, found = pairing.snapshot.records, {}
    for item, source in _items(pairing, sources):
        if isinstance(source.how, Gather) and source.how.regroups:
            value = regrouping.value_of(item.name, source.how, pairing.wanted[item.name].shape, saved)
        else:
            value, change = saved[source.saved_name].value, _rearrangement(pairing, item.name, source)
            value = change.apply(value) if change.apply and value is not None else value
        if value is not None:
            _check_writable(pairing, item, value)
            found[item] = value
    return found


def _check_writable(pairing: Pairing, item: Item, value: Array) -> None:
    backend = pairing.contents.backend
    dtype = backend.describe(item.tensor).dtype
    if dtype != dtype_name(value.dtype):
        raise InvalidTypeError(f"weight {item.name!r} is {dtype}, but the checkpoint has {value.dtype.name}")
    if backend.in_place and (reason := backend.why_read_only(item.tensor)):
        raise InvalidValueError(f"weight {item.name!r} cannot be loaded into: {reason}")
