"""`opt.compile`: the two calls as one function, which is one program where the backend has a compiler."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.capabilities import Compiler
from unifiedopt.adapters.compilers import is_compiling, uncompiled
from unifiedopt.adapters.math import Tensor
from unifiedopt.step import editing, interrupts
from unifiedopt.step.arguments import Arguments
from unifiedopt.step.inputs import Inputs
from unifiedopt.step.loan import Arrangement, Loan
from unifiedopt.step.state import Progress
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights import extras
from unifiedopt.weights.gradient import Differentiator
from unifiedopt.weights.tree import Tree, flatten

PROGRAMS_KEPT = 32


class Unsuited(Exception):
    """A backend raises this in a trace that would be slower than the two calls."""


@dataclass(eq=False)
class Site:
    """All that is known of one set of weights."""

    signature: Any
    forms: Any
    """What the compiler tells its arrays apart by or, where they change in place, their ids."""
    names: Any
    weights: Any
    """Held where they change in place, so that their ids stay their own."""
    inputs: Any = None
    arrangement: Any = None
    """The key of the state's arrangement when these weights were last known to have their state."""
    revision: int = -1
    numbers: Any = None
    programs: list[tuple[Any, Callable[..., Any]]] = field(default_factory=list)
    """Most recent first, each after what it was traced for."""


class CompiledStep:
    def __init__(self, optimizer: Any, loss: Callable[..., Any], has_aux: bool, capture: bool = False) -> None:
        self._optimizer, self._loss, self._has_aux, self._capture = optimizer, loss, has_aux, capture
        self._captured: Any = None
        self._sites: list[Site] = []
        self._unsuited: Any = None
        """The recipes under which the step has turned out to be better left as the two calls."""
        self._arguments: dict[Backend, Arguments] = {}
        self._call: Any = None
        """The tree of the call that is under way. A program must not keep its arrays alive."""
        self._grown: Arrangement | None = None
        """Set by a trace that has added to the state."""

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledStep, (self._optimizer, self._loss, self._has_aux, self._capture)

    def step(self, weights: Any, *args: Any) -> tuple[Any, ...]:
        """Gives `(weights, loss)` or, with `has_aux`, `(weights, loss, aux)`."""
        if is_compiling():
            return uncompiled(CompiledStep.step)(self, weights, *args)
        tree, stepper = flatten(weights), self._optimizer._stepper
        backend = tree.backend()
        compiler = backend.execution.compiler
        try:
            if self._capture and backend.execution.can_capture(tree):
                calls = functools.partial(self._two_calls, self._optimizer._differentiate, stepper)
                self._captured = self._captured or backend.execution.captured(stepper, calls)
                return self._captured(tree, args)  # type: ignore[no-any-return]
            suits = self._optimizer._values["engine"] != "reference" and self._unsuited is not stepper.recipes.made
            if compiler and suits and compiler.can_start():
                stepper.turns.give_way()
                with stepper.turns.lock:
                    try:
                        return self._run(stepper, backend, compiler, tree, args)
                    except Unsuited:
                        self._unsuited = stepper.recipes.made
            return self._two_calls(self._optimizer._differentiate, stepper, tree, args)
        finally:
            self._call = None
            interrupts.release(not backend.in_place)

    def _two_calls(self, differentiate: Differentiator, stepper: Stepper, tree: Tree, args: Any) -> tuple[Any, ...]:
        pairs = differentiate(self._loss, tree, args, self._has_aux, False)
        differentiate.recent, results = None, (pairs.loss, pairs.aux) if self._has_aux else (pairs.loss,)
        return stepper.apply(tree, pairs.flat_gradients, True), *results

    def _run(self, stepper: Stepper, backend: Backend, compiler: Compiler, tree: Tree, args: Any) -> tuple[Any, ...]:
        stepper.check_can_step()
        state, in_place, site = stepper.state, backend.in_place, self._site(stepper, backend, compiler, tree)
        loan, inputs = stepper.loan, site.inputs
        if site.revision != stepper.revision:
            inputs.refresh()
            site.revision, site.numbers = stepper.revision, None
        if site.numbers is None or inputs.calls_functions:
            site.numbers = compiler.numbers(inputs.values(state.counters.step))

        arguments = self._arguments.get(backend) or self._arguments.setdefault(backend, Arguments(backend, compiler))
        form, arrays = arguments.split(args, tree.leaves[0])
        modes = [backend.models.mode(own.model) for own in tree.members] if in_place else None
        key, self._call = (form, inputs.key, site.arrangement, loan.identity, loan.packing, modes), tree
        if in_place:
            given: Any = (), None, (), arrays, site.numbers
        else:
            counters = _needed(stepper, state.counters)
            given = tree.leaves, loan.bundle, [counters, *(list(m.buffers) for m in tree.members)], arrays, site.numbers
        if not (site.programs and site.programs[0][0] == key):
            try:
                self._bring_forward(stepper, backend, compiler, site, key, given)
            except Exception as error:
                if not isinstance(error, Unsuited) and arguments.build_in_numbers(form):
                    return self._run(stepper, backend, compiler, tree, args)
                raise

        interrupts.hold()
        try:
            leaves, bundle, (counters, *buffers), (value, aux, changes) = site.programs[0][1](*given)
        except BaseException:
            state.is_torn = not in_place and any(map(backend.is_deleted, loan.bundle))
            raise
        if self._grown:
            loan.grow(self._grown, bundle)
            self._grown = None
            del site.programs[0]
        elif not in_place:
            loan.bundle = bundle
        results = (value, extras.unpacked(aux)) if self._has_aux else (value,)
        if changes and arguments.keep(changes):
            tree = flatten(tree.source)
        if in_place:
            return tree.source, *results
        state.counters = _new(Progress, [old if new is None else new for new, old in zip(counters, state.counters)])
        leaves = [old if new is None else new for new, old in zip(leaves, tree.leaves)]
        if buffers:
            buffers = [[o if n is None else n for n, o in zip(new, m.buffers)] for new, m in zip(buffers, tree.members)]
        state.history.note(site.names, tree.leaves, leaves)
        return tree.rebuild(leaves, buffers), *results

    def _site(self, stepper: Stepper, backend: Backend, compiler: Compiler, tree: Tree) -> Site:
        """That of these weights, with their state made and on loan."""
        state, signature, site = stepper.state, tree.signature(), self._sites[0] if self._sites else None
        if backend.in_place or not (
            site and site.signature == signature and state.history.is_current(tree.leaves, site.names)
        ):
            forms = list(map(id if backend.in_place else compiler.form, tree.leaves))
            site = next((one for one in self._sites if one.forms == forms and one.signature == signature), None)
            if not backend.in_place:
                state.history.check(tree, site.names if site else tree.names, stepper.recipes.slot_names)
            site = site or Site(signature, forms, tree.names, tree.leaves if backend.in_place else None)
            if not (self._sites and self._sites[0] is site):
                self._sites = [site, *(one for one in self._sites if one is not site)][:PROGRAMS_KEPT]
        assert site
        is_lent = state.end_loan and state.traced  # and not to a runner of eager steps
        if not (is_lent and site.arrangement == stepper.loan.arrangement.key and site.inputs.are_current()):
            editing.init(stepper, tree, afresh=False, of_statistics=False)
            with interrupts.held():
                site.arrangement = Loan(stepper, backend, compiler).arrangement.key
            names = list(map(stepper.loan.arrangement.name_of, tree.leaves)) if backend.in_place else site.names
            site.inputs, site.revision = Inputs(stepper.recipes, names, site.inputs), -1
        return site

    def _bring_forward(
        self, stepper: Stepper, backend: Backend, compiler: Compiler, site: Site, key: Any, given: Any
    ) -> None:
        """Make the program for `key` the site's first, and trace it if there is none."""
        found = next((one for one in site.programs if one[0] == key), None)

        def program(leaves: Any, bundle: Any, others: Any, arrays: Any, numbers: Any) -> Any:
            tree, loan = self._call, stepper.loan

            def returned(value: Tensor, aux: Any = None) -> Any:
                return value, extras.packed(backend, aux) if self._has_aux else None, changes()

            with _tracing(stepper, site, numbers), self._arguments[backend].joined(key[0], arrays) as (args, changes):
                if backend.in_place:
                    loan.arrangement.fill(stepper.state, loan.bundle)
                    _, *results = self._two_calls(Differentiator(), stepper, tree, args)
                    self._taken(stepper, loan)
                    return (), (), [()], returned(*results)
                counters, *buffers = others
                loan.arrangement.fill(stepper.state, loan.packing.unpack(bundle))
                stepper.state.counters = Progress(*counters)
                with tree.lent(leaves, buffers) as (model, changed):
                    weights, *results = self._two_calls(Differentiator(), stepper, flatten(model), args)
                    new = [list(stepper.state.counters), *changed()]
                    updated = flatten(weights).leaves
                cells = self._taken(stepper, loan)
                bundle = cells if self._grown else loan.packing.pack(cells)
                return (
                    extras.changed(updated, leaves),
                    bundle,
                    list(map(extras.changed, new, others)),
                    returned(*results),
                )

        self._grown = None
        found = found or (key, compiler.compile(program, given))
        site.programs = [found, *(one for one in site.programs if one is not found)][:PROGRAMS_KEPT]

    def _taken(self, stepper: Stepper, loan: Loan) -> list[Tensor]:
        after = Arrangement(stepper.state)
        self._grown = None if after.key == loan.arrangement.key else after
        cells = after.take(stepper.state)
        if stepper.state.backend and stepper.state.backend.in_place and self._grown:
            loan.grow(after, cells)
            self._grown = None
        return cells


_new = tuple.__new__


@contextlib.contextmanager
def _tracing(stepper: Stepper, site: Site, numbers: Tensor) -> Iterator[None]:
    """The step runs on the optimizer's own state, which must keep none of the traced values."""
    state, counters = stepper.state, stepper.state.counters
    try:
        stepper.is_compiling = True
        for place, (recipe, name) in enumerate(site.inputs.passed):
            recipe.inputs[name] = numbers[place]
        yield
    finally:
        for recipe, _ in site.inputs.passed:
            recipe.inputs.clear()
        stepper.loan.arrangement.forget(state)
        stepper.is_compiling, stepper.plans, state.counters = False, [], counters


def _needed(stepper: Stepper, counters: Progress) -> list[Tensor]:
    """Each array that is passed costs as much as a small weight's update."""
    recipes = stepper.recipes
    if recipes.window > 1 or recipes.measures:
        return list(counters)
    return [counters.step, None, None, None]
