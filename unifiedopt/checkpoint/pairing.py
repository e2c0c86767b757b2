"""Which saved array belongs to which of the caller's. Shapes are checked afterwards, and never decide."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from unifiedopt.adapters.layout import LOOSE, Layout
from unifiedopt.checkpoint.contents import Item
from unifiedopt.checkpoint.snapshot import WeightRecord
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.weights.tree import listed

Layers = dict[str, dict[str, str]]
"""For each layer's path, the name of the array that has each role."""


class Assignment(NamedTuple):
    """The saved array that a weight gets."""

    saved_name: str
    how: Any = None
    """How `mapping=` rearranges it: an order of axes, or a function. With None, the layouts decide."""


def pair(
    records: Mapping[str, WeightRecord], items: Sequence[Item], mapping: Any, complete: bool
) -> dict[Item, Assignment]:
    """Every record finds its item, or this fails. If the records are `complete`, every item gets one too."""
    targets = {item.name: item for item in items}
    sources, kept, dropped = _explicit(mapping, records, targets)
    used = {source.saved_name for source in sources.values()} | dropped
    saved = {name: record.origin.layout for name, record in records.items() if name not in used}
    wanted = {name: item.layout for name, item in targets.items() if name not in sources and name not in kept}

    found = _by_layers(saved, wanted) if _frameworks(saved).isdisjoint(_frameworks(wanted)) else {}
    taken = set(found.values())
    found |= {name: name for name in wanted if name not in found and name in saved and name not in taken}
    taken = set(found.values())
    problems = []
    if extra := [name for name, layout in saved.items() if name not in taken and not (layout and layout.optional)]:
        problems.append(f"it has {listed(extra)}, which the weights lack")
    missing = [name for name, layout in wanted.items() if name not in found and not (layout and layout.optional)]
    if missing and (complete or extra):
        problems.append(f"it has nothing for {listed(missing)}")
    if problems:
        raise InvalidValueError(
            f"the checkpoint does not match the weights: {', and '.join(problems)}. If that is as it should be, "
            "pair them with uo.load(..., mapping={weight's name: saved name})"
        )
    sources |= {name: Assignment(source) for name, source in found.items()}
    return {item: sources[name] for name, item in targets.items() if name in sources}


def _explicit(
    mapping: Any, records: Mapping[str, WeightRecord], targets: Mapping[str, Item]
) -> tuple[dict[str, Assignment], set[str], set[str]]:
    """The pairs that `mapping` names, the weights that stay as they are, and the records that are left out."""
    if not isinstance(mapping, Mapping | None):
        raise InvalidTypeError(f"mapping must be a dict from weights' names to saved names, got {mapping!r}")
    sources, kept, dropped = {}, set(), []
    for name, value in (mapping or {}).items():
        if name is None:
            dropped = list(value) if isinstance(value, list | tuple) else [value]
        elif name not in targets:
            raise InvalidValueError(f"mapping names the weight {name!r}; the weights are {listed(list(targets), 20)}")
        elif value is None:
            kept.add(name)
        elif isinstance(value, str):
            sources[name] = Assignment(value)
        elif isinstance(value, list | tuple) and len(value) == 2:
            sources[name] = Assignment(*value)
        else:
            raise InvalidTypeError(
                f"mapping[{name!r}] must be a saved name, (saved name, axes), (saved name, function) or None, "
                f"got {value!r}"
            )
    seen = set()
    for name in [*dropped, *(source.saved_name for source in sources.values())]:
        if not isinstance(name, str) or name not in records:
            raise InvalidValueError(f"mapping names the saved {name!r}; the checkpoint has {listed(list(records), 20)}")
        if name in seen:
            raise InvalidValueError(f"mapping names the saved {name!r} twice")
        seen.add(name)
    return sources, kept, set(dropped)


def _frameworks(layouts: Mapping[str, Layout | None]) -> set[str]:
    return {layout.framework for layout in layouts.values() if layout}


def _by_layers(saved: Mapping[str, Layout | None], wanted: Mapping[str, Layout | None]) -> dict[str, str]:
    """Between two frameworks, layers of one kind are paired by their paths if all agree, and else in order."""
    saved_kinds = _layers(saved)
    found: dict[str, str] = {}
    for kind, layers in _layers(wanted).items():
        others = saved_kinds.get(kind, {})
        if layers.keys() == others.keys():
            pairs = [(path, path) for path in layers]
        elif len(layers) == len(others):
            pairs = list(zip(layers, others))
            _check_order(pairs)
        elif others:
            raise InvalidValueError(
                f"the checkpoint does not match the model: its {kind} layers are {listed(list(others))}, and the "
                f"model's are {listed(list(layers))}; pair their weights with uo.load(..., mapping=...)"
            )
        else:
            continue
        for path, other in pairs:
            found |= {name: others[other][role] for role, name in layers[path].items() if role in others[other]}
    return found


def _layers(layouts: Mapping[str, Layout | None]) -> dict[str, Layers]:
    """The layers of each kind. Each model in a list or dict is grouped apart, so the models' order does not matter."""
    kinds: defaultdict[str, Layers] = defaultdict(lambda: defaultdict(dict))
    for name, layout in layouts.items():
        if layout and not layout.optional and layout.kind != LOOSE:
            model, _, path = layout.layer.rpartition("/")
            kinds[f"{model}/{layout.kind}".removeprefix("/")][path][layout.role] = name
    return kinds


def _check_order(pairs: list[tuple[str, str]]) -> None:
    """Refuse to pair a layer with another than its namesake. A name such as "0" is a position, and does not count."""
    others = {other for _, other in pairs}
    for path, other in pairs:
        if path != other and path in others and not path.rpartition(".")[2].isdigit():
            raise InvalidValueError(
                f"by its place, the layer {path!r} would get the saved {other!r}, although the checkpoint has a "
                f"{path!r} too; name all the layers alike, or pair their weights with uo.load(..., mapping=...)"
            )
