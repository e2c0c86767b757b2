"""Updating during the backward pass: the block around a user's own, and the step of `opt.compile`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from unifiedopt.adapters.compilers import is_compiling, uncompiled
from unifiedopt.errors import UnsupportedError
from unifiedopt.options import POSITIVE_COUNT, optional
from unifiedopt.step import interrupts
from unifiedopt.step.buckets import Update, check_options
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.gradient import Differentiator
from unifiedopt.weights.tree import Tree, flatten


class Block:
    """A context manager, made of a generator function, that torch.compile does not look into."""

    def __init__(self, generator: Callable[..., Iterator[None]], *args: Any) -> None:
        self._generator, self._args = generator, args

    def __enter__(self) -> None:
        if is_compiling():
            return uncompiled(Block.__enter__)(self)
        self._inner = contextlib.contextmanager(self._generator)(*self._args)
        return self._inner.__enter__()

    def __exit__(self, *error: Any) -> None:
        if is_compiling():
            return uncompiled(Block.__exit__)(self, *error)
        self._inner.__exit__(*error)  # none of the generators swallows an error
        return None


def direct(stepper: Stepper, weights: Any, bucket_bytes: int | None) -> Iterator[None]:
    """The block of `Optimizer.in_backward`."""
    tree = flatten(weights)
    backend = tree.backend()
    autodiff = backend.autodiff
    if autodiff.hooks:
        with updating(stepper, tree, bucket_bytes, constrains=True):
            autodiff.clear(tree.leaves)
            yield
        return
    _checked_limit(stepper, bucket_bytes)
    backend.models.resolve(tree.leaves)
    autodiff.kept(tree.leaves)  # refuses if the framework keeps none
    autodiff.clear(tree.leaves)
    yield
    gradients = autodiff.kept(tree.leaves)
    if any(gradient is not None for gradient in gradients):
        stepper.apply(tree, gradients, True)
        autodiff.clear(tree.leaves)


@contextlib.contextmanager
def updating(stepper: Stepper, tree: Tree, bucket_bytes: int | None, constrains: bool) -> Iterator[Update]:
    """The state counts as torn throughout, and stays so if the block fails after a weight has changed."""
    backend, state, limit = tree.backend(), stepper.state, _checked_limit(stepper, bucket_bytes)
    with stepper.turns.taken(), interrupts.held():
        stepper.check_can_step()
        backend.autodiff.hooks.check()
        backend.execution.settle(stepper)
        if state.traced:
            raise UnsupportedError("this optimizer's step is in a CUDA graph, so it cannot be used with in_backward")
        update = Update(stepper, tree, limit)
        try:
            state.is_torn = state.is_in_backward = True
            with backend.autodiff.hooks.installed(update.trainable, update.take):
                yield update
            update.finish()
            state.is_torn = False
        except BaseException:
            state.is_torn, stepper.buckets = update.has_written, None
            raise
        finally:
            state.is_in_backward = False
        if constrains:
            entries, trained = state.entries, update.trained
            backend.models.constrain(
                tree.leaves, lambda: [w for w in trained if stepper.recipes.of(entries[id(w)].name)]
            )


def _checked_limit(stepper: Stepper, bucket_bytes: int | None) -> int | None:
    check_options(stepper.recipes)
    return optional(POSITIVE_COUNT)("bucket_bytes", bucket_bytes)  # type: ignore[no-any-return]


class StepInBackward:
    """A backend without hooks takes the `ordinary` step."""

    def __init__(self, optimizer: Any, loss: Callable[..., Any], has_aux: bool, ordinary: Callable[..., Any]) -> None:
        check_options(optimizer._stepper.recipes)
        self._optimizer, self._loss, self._has_aux, self._ordinary = optimizer, loss, has_aux, ordinary

    def step(self, weights: Any, *args: Any) -> tuple[Any, ...]:
        if is_compiling():
            return uncompiled(StepInBackward.step)(self, weights, *args)
        tree, stepper = flatten(weights), self._optimizer._stepper
        check_options(stepper.recipes)
        if not (hooks := tree.backend().autodiff.hooks):
            return self._ordinary(tree.source, *args)  # type: ignore[no-any-return]
        stepper.check_can_step()
        hooks.check()
        differentiate: Differentiator = self._optimizer._differentiate
        updates: list[Update] = []

        def loss(*given: Any) -> Any:
            result = self._loss(*given)  # which may have backward passes of its own
            updates.append(block.enter_context(updating(stepper, tree, None, constrains=True)))
            return result

        with contextlib.ExitStack() as block:
            pairs = differentiate(loss, tree, args, self._has_aux, False, lambda: bool(updates[0].trained))
            differentiate.recent = None
        return (tree.source, pairs.loss, pairs.aux) if self._has_aux else (tree.source, pairs.loss)
