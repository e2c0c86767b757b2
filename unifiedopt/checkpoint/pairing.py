"""Which saved array belongs to which of the caller's. Shapes can refuse a pairing, but never choose one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from unifiedopt.adapters.layout import LOOSE, Layout
from unifiedopt.checkpoint.contents import Contents
from unifiedopt.checkpoint.snapshot import Snapshot
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.weights.tree import listed

Layouts = dict[str, Layout | None]
"""By the array's name."""
Layers = dict[str, dict[str, str]]
"""For each layer's path, the name of the array that has each role."""


class Assignment(NamedTuple):
    """The saved array that a weight gets."""

    saved_name: str
    how: Any = None
    """How `mapping=` rearranges it: an order of axes, or a function. With None, the layouts decide."""


def pair(snapshot: Snapshot, contents: Contents, mapping: Any) -> dict[str, Assignment]:
    """What each weight and each module with extra state gets, by name. Nothing saved is dropped unasked."""
    extra_state = snapshot.extra_state if contents.tree.holds_model() else {}
    saved = {name: record.origin.layout for name, record in snapshot.records.items()} | dict.fromkeys(extra_state)
    wanted = {item.name: item.layout for item in contents.items} | dict.fromkeys(contents.modules)
    sources = _take_explicit(mapping, saved, wanted)

    found = _by_layers(saved, wanted, snapshot) if _frameworks(saved).isdisjoint(_frameworks(wanted)) else {}
    taken = set(found.values())
    found |= {name: name for name in wanted if name not in found and name in saved and name not in taken}
    taken = set(found.values())
    problems = []
    if extra := [name for name, layout in saved.items() if name not in taken and not (layout and layout.optional)]:
        problems.append(f"it has {listed(extra)}, which the weights lack")
    missing = [name for name, layout in wanted.items() if name not in found and not (layout and layout.optional)]
    missing = [name for name in missing if name not in contents.modules]  # these keep the extra state that they have
    if missing and (snapshot.structure is not None or extra):  # state that was saved alone need not cover every weight
        problems.append(f"it has nothing for {listed(missing)}")
    if problems:
        raise InvalidValueError(
            f"the checkpoint does not match the weights: {', and '.join(problems)}. If that is as it should be, "
            "pair them with uo.load(..., mapping={weight's name: saved name, None: [saved names to leave out]})"
        )
    sources |= {name: Assignment(source) for name, source in found.items()}
    for name, source in sources.items():
        if (name in contents.modules) != (source.saved_name in extra_state):
            raise InvalidValueError(f"{name!r} cannot get the saved {source.saved_name!r}: only one is extra state")
    return sources


def _take_explicit(mapping: Any, saved: Layouts, wanted: Layouts) -> dict[str, Assignment]:
    """The pairs that `mapping` gives. Every name that it mentions is removed from `saved` or `wanted`."""
    if not isinstance(mapping, Mapping | None):
        raise InvalidTypeError(f"mapping must be a dict from weights' names to saved names, got {mapping!r}")
    sources, dropped = {}, []
    for name, value in (mapping or {}).items():
        if name is None:
            dropped = list(value) if isinstance(value, list | tuple) else [value]
        elif name not in wanted:
            raise InvalidValueError(f"mapping names the weight {name!r}; the weights are {listed(list(wanted), 20)}")
        elif isinstance(value, str):
            sources[name] = Assignment(value)
        elif isinstance(value, list | tuple) and len(value) == 2:
            sources[name] = Assignment(*value)
        elif value is not None:
            raise InvalidTypeError(
                f"mapping[{name!r}] must be a saved name, (saved name, axes), (saved name, function) or None, "
                f"got {value!r}"
            )
    seen = set()
    for name in [*dropped, *(source.saved_name for source in sources.values())]:
        if not isinstance(name, str) or name not in saved:
            raise InvalidValueError(f"mapping names the saved {name!r}; the checkpoint has {listed(list(saved), 20)}")
        if name in seen:
            raise InvalidValueError(f"mapping names the saved {name!r} twice")
        seen.add(name)
    for name in seen:
        del saved[name]
    for name in mapping or ():
        wanted.pop(name, None)
    return sources


def _frameworks(layouts: Layouts) -> set[str]:
    return {layout.framework for layout in layouts.values() if layout}


def _by_layers(saved: Layouts, wanted: Layouts, snapshot: Snapshot) -> dict[str, str]:
    """Between two frameworks, layers of one kind are paired by their paths if all agree, and else in order."""
    saved_kinds = _layers(saved)
    found: dict[str, str] = {}
    alike: defaultdict[Any, list[str]] = defaultdict(list)  # arrays paired by order, by their layer's kind and shapes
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
            names = {name: others[other][role] for role, name in layers[path].items() if role in others[other]}
            found |= names
            if path != other:
                alike[kind, *sorted(snapshot.records[name].state.shape for name in names.values())] += names
    guessed = {
        name: found[name]
        for names in alike.values()
        if not (_in_sequence(wanted[name] for name in names) and _in_sequence(saved[found[name]] for name in names))
        for name in names
    }
    if guessed:
        raise InvalidValueError(
            "layers of the same shapes can be paired only by their order here, and one model may define them in "
            "another order than it uses them; name the layers alike, or check these pairs by order and give them to "
            f"uo.load: mapping={guessed}"
        )
    return found


def _in_sequence(layouts: Iterable[Layout | None]) -> bool:
    return len({layout.sequence for layout in layouts if layout}) < 2


def _layers(layouts: Layouts) -> dict[str, Layers]:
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
