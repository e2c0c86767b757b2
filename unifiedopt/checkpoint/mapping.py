"""The `mapping=` of a load."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.checkpoint.sides import Assignment, Gather, Shape, Side, Term, frameworks, is_sum
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.weights.tree import listed


class Explicit(NamedTuple):
    sources: dict[str, Assignment]
    layers: dict[str, str]
    """Attention layers and recurrent cells, which are paired as wholes by naming one array of each."""
    saved: Side
    wanted: Side
    """What is left to be paired."""


def parse(mapping: Any, saved: Side, wanted: Side) -> Explicit:
    if not isinstance(mapping, Mapping | None):
        raise InvalidTypeError(f"mapping must be a dict from weights' names to saved names, got {mapping!r}")

    def checked(given: Any) -> list[str]:
        names = list(given) if isinstance(given, list | tuple) else [given]
        for name in names:
            if not isinstance(name, str) or name not in saved:
                known = listed(list(saved), 20)
                raise InvalidValueError(f"mapping names the saved {name!r}; the checkpoint has {known}")
        return names

    sources, dropped, settled = {}, [], set()
    layers: dict[str, str] = {}
    crosses = frameworks(saved).isdisjoint(frameworks(wanted))
    for name, value in (mapping or {}).items():
        if name is None:
            dropped = checked(value)
        elif name not in wanted:
            raise InvalidValueError(f"mapping names the weight {name!r}; the weights are {listed(list(wanted), 20)}")
        elif isinstance(value, str):
            own, other = (one and one.composite for one in (wanted[name].layout, saved[checked(value)[0]].layout))
            if crosses and own and other and own.kind == other.kind and set(own.blocks) & set(other.blocks):
                if layers.setdefault(own.layer, other.layer) != other.layer or len({*layers.values()}) < len(layers):
                    raise InvalidValueError(
                        f"mapping pairs the layer of {name!r}, or that of {value!r}, with two others"
                    )
                continue
            sources[name] = Assignment(value)
        elif isinstance(value, list | tuple) and len(value) == 2 and (names := checked(value[0])):
            sources[name] = Assignment(names[0], _how(name, value[1], {one: saved[one].shape for one in names}))
        elif value is not None:
            raise InvalidTypeError(
                f"mapping[{name!r}] must be a saved name, (saved name, axes), (saved name or names, function) or None, "
                f"got {value!r}"
            )
        settled.add(name)
    used = _check_used_once(sources, dropped, saved)
    left = {name: one for name, one in saved.items() if name not in used}
    return Explicit(sources, layers, left, {name: one for name, one in wanted.items() if name not in settled})


def _how(name: str, given: Any, shapes: dict[str, Shape]) -> Any:
    if callable(given):
        terms = _traced(name, given, shapes)
        size = math.prod(shapes[terms[0].saved_name])
        is_whole = len(terms) == 1 and terms[0].places.size == size and (terms[0].places >= 0).all()
        return Gather(
            terms, regroups=not is_whole, note="are sums of arrays that were trained apart" if is_sum(terms) else ""
        )
    if len(shapes) > 1 or not isinstance(given, list | tuple) or not all(type(axis) is int for axis in given):
        wanted = "a function" if len(shapes) > 1 else "an order of axes or a function"
        raise InvalidTypeError(f"mapping must give weight {name!r} {wanted}, got {given!r}")
    (rank,) = map(len, shapes.values())
    if sorted(given) != list(range(rank)):
        raise InvalidValueError(f"the axes for weight {name!r} must list each of its {rank} axes once, got {given}")
    return tuple(given)


def _traced(name: str, function: Callable[..., Any], shapes: dict[str, Shape]) -> list[Term]:
    """Where the function puts each value. It is shown each array's indices, with zeros for the other arrays."""
    refusal = InvalidValueError(
        f"the function for weight {name!r} must only move the values about, as reshape, transpose, slices and "
        "concatenate do, or add different arrays"
    )

    def called(arrays: list[Array]) -> Array:
        try:
            return np.asarray(function(*arrays))
        except (TypeError, ValueError, IndexError) as error:
            problem = f"the function for weight {name!r} fails on arrays of shapes {list(shapes.values())}: {error}"
            raise InvalidValueError(problem) from error

    terms, random = [], np.random.default_rng(0)
    for own, shape in shapes.items():
        numbers = np.arange(1, math.prod(shape) + 1).reshape(shape)
        moved = called([numbers if other == own else np.zeros(shapes[other], np.int64) for other in shapes])
        if moved.dtype.kind not in "iuf" or not ((moved >= 0) & (moved <= numbers.size)).all():
            raise refusal
        terms.append(Term(own, moved.astype(np.intp) - 1))
    probes = [random.integers(-(2**20), 2**20, shape) for shape in shapes.values()]
    parts = [np.append(probe, 0)[term.places] for probe, term in zip(probes, terms)]
    if len({part.shape for part in parts}) > 1 or not np.array_equal(called(probes), sum(parts)):
        raise refusal
    return terms


def _check_used_once(sources: dict[str, Assignment], dropped: list[str], saved: Side) -> set[str]:
    """The saved arrays that the mapping takes or leaves out. No value of theirs may be used twice, or lost unasked."""
    uses: defaultdict[str, Any] = defaultdict(int)
    for source in sources.values():
        if not isinstance(source.how, Gather):
            uses[source.saved_name] += 1 + (source.saved_name in dropped)
            continue
        for name, places, _ in source.how.terms:
            uses[name] = uses[name] + np.bincount(places[places >= 0], minlength=math.prod(saved[name].shape))
    for name, counts in uses.items():
        if np.max(counts, initial=0) > 1:
            raise InvalidValueError(f"mapping names the saved {name!r} twice, or takes some of its values twice")
        if name not in dropped and (lost := np.size(counts) - np.count_nonzero(counts)):
            raise InvalidValueError(
                f"mapping takes only a part of the saved {name!r}; give its other {lost} values to other weights, "
                "or list it under the key None to leave them out"
            )
    return {*uses, *dropped}
