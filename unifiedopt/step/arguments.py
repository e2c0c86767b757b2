"""A compiled step's arguments, as arrays that are passed to its program and constants that are built into it."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.capabilities import Compiler, Members
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.weights import extras
from unifiedopt.weights.tree import MAX_DEPTH

VALUES_BUILT_IN = 2
"""A Python number that takes more values than this is passed as an array from then on."""
RECORD_DEPTH = 5
"""How deep a dataclass is searched for arrays. It may refer to itself."""
ARRAY = ("array",)


class Arguments:
    """`split` gives a *form*, which is equal for two calls that one program can serve."""

    def __init__(self, backend: Backend, compiler: Compiler) -> None:
        self._backend, self._compiler = backend, compiler
        self._array_types: set[type] = set()
        self._values: defaultdict[Any, set[float]] = defaultdict(set)
        self._built_in: set[Any] = set()
        """The places of numbers that the loss cannot take as arrays, such as sizes."""
        self._passed: list[Any] = []
        self._models: list[Members] = []

    def split(self, args: tuple[Any, ...], like: Tensor) -> tuple[Any, list[Any]]:
        if self._array_types.issuperset(map(type, args)):
            return len(args), list(args)
        arrays: list[Any] = []
        self._passed, self._models = [], []
        form = self._split(args, arrays, like, ())
        return len(args) if self._array_types.issuperset(map(type, args)) else form, arrays

    def build_in_numbers(self, form: Any) -> bool:
        """After a failed trace. True if numbers were passed as arrays, so that another try may succeed."""
        passed, self._passed = [] if type(form) is int else self._passed, []
        self._built_in.update(passed)
        return bool(passed)

    @contextlib.contextmanager
    def joined(self, form: Any, arrays: list[Any]) -> Iterator[tuple[tuple[Any, ...], Callable[[], extras.Changes]]]:
        """The last arguments that were split, around traced arrays, and a function that gives its models' changes."""
        given, models = iter(arrays), iter(self._models)
        readers: list[Callable[[], extras.Changes]] = []

        def join(node: Any) -> Any:
            if node is ARRAY:
                return next(given)
            kind, keys, content = node
            if kind is Members:
                if keys is None:
                    joined.append(model(next(models)))
                return joined[-1 if keys is None else keys]
            if keys is None:
                return content
            values = list(map(join, content))
            if issubclass(kind, Mapping):
                return (kind if kind is not defaultdict else dict)(dict(zip(keys, values)))
            return extras.assemble(kind, keys, values)

        def model(own: Members) -> Any:
            weights, buffers = (list(itertools.islice(given, len(part))) for part in (own.weights, own.buffers))
            if not own.lend:
                return own.rebuild(weights, buffers) if buffers else own.rebuild(weights)
            [lent], changes = stack.enter_context(extras.lent(self._backend, [own], [weights + buffers]))
            readers.append(changes)
            return lent

        joined: list[Any] = []
        with contextlib.ExitStack() as stack:
            yield tuple(arrays) if type(form) is int else join(form), lambda: [read()[0] for read in readers]

    def keep(self, changes: extras.Changes) -> bool:
        """Give the models among the last arguments what the program has made of them."""
        return extras.keep([own for own in self._models if own.lend], changes)

    def _split(self, node: Any, arrays: list[Any], like: Tensor, place: tuple[Any, ...]) -> Any:
        kind = type(node)
        if kind in self._array_types or self._compiler.is_array(node):
            self._array_types.add(kind)
            arrays.append(node)
            return ARRAY
        if (kind is int or kind is float) and place not in self._built_in:
            if len(seen := self._values[place]) <= VALUES_BUILT_IN:
                seen.add(node)
            if len(seen) > VALUES_BUILT_IN:
                self._passed.append(place)
                arrays.append(self._compiler.number(node, like))
                return ARRAY
        may_be_model = not (self._backend.in_place or kind in (list, tuple, dict, int, float, bool, str, type(None)))
        if may_be_model and (members := self._backend.models.members(node)):
            earlier = [own.model is node for own in self._models]
            if any(earlier):
                return Members, earlier.index(True), None
            members.model = node
            self._models.append(members)
            arrays += *members.weights, *members.buffers
            return Members, None, members.layout
        if not isinstance(node, Mapping | list | tuple):
            if not self._holds_array(node):
                return (kind, self._backend.models.mode(node)), None, node
            node = extras.fields(node)
        if len(place) == MAX_DEPTH:
            raise InvalidValueError(f"the arguments are nested more than {MAX_DEPTH} deep, or contain themselves")
        keys = tuple(node) if isinstance(node, Mapping) else range(len(node))
        return kind, keys, [self._split(node[key], arrays, like, (*place, key)) for key in keys]

    def _holds_array(self, node: Any, depth: int = 0) -> bool:
        """Whether it is a record of data, such as a batch, and not of settings."""
        if self._compiler.is_array(node):
            return True
        items = node if isinstance(node, Mapping | list | tuple) else extras.fields(node) or ()
        values = items.values() if isinstance(items, Mapping) else items
        return depth < RECORD_DEPTH and any(self._holds_array(value, depth + 1) for value in values)
