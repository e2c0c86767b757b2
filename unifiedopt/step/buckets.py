"""One update, applied to a few weights at a time as a backward pass hands over their gradients.

Each bucket of weights gets the ordinary step on the optimizer's own state, from a stepper that keeps its plans. The
optimizer's counters are put back after each, and move once at the end.
"""

import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step import replacement
from unifiedopt.step.recipes import Recipes
from unifiedopt.step.state import Entry, Progress
from unifiedopt.step.statistics import WithStatistics
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

LARGEST_DEFAULT = 32 << 20
"""Bytes of waiting gradients. Half of this keeps a GPU busy for about as long as a launch takes the host."""
DEFAULT_SHARE = 8
"""A smaller model's limit is its gradients' size over this."""
NEED_ALL_GRADIENTS = ("global_clip_norm", "skip_nonfinite", "track_global_norm")


def check_options(recipes: Recipes) -> None:
    if rule := next((rule for rule in recipes.rules() if rule.sums_over_weights()), None):
        raise UnsupportedError(
            f"{rule.__name__} sums over all gradients at once, so it cannot be used with in_backward"
        )
    if recipes.measures:
        name = next(name for name in NEED_ALL_GRADIENTS if getattr(recipes.optimizer, name))
        raise UnsupportedError(
            f"{name} needs all gradients at once, so it cannot be used with in_backward; "
            "clip_norm, clip_value and track_norms work on each gradient alone"
        )


@dataclass(eq=False)
class Bucket:
    """Neighbouring weights. It stays the same whichever get gradients, so that its plans can be replayed."""

    stepper: Stepper
    entries: list[Entry] = field(default_factory=list)
    size: int = 0
    trainable: int = 0


class Buckets:
    """What is kept between backward passes. As a plan does, it keeps no weight alive."""

    def __init__(self, stepper: Stepper, tree: Tree, key: Any, limit: int | None) -> None:
        backend, entries = tree.backend(), stepper.find(tree)
        replacement.check_claimed(stepper.state, entries)
        stepper.recipes.check_patterns([entry.name for entry in entries])
        weights = dict(zip(entries, tree.leaves))
        sizes = backend.autodiff.hooks.gradient_sizes(list(weights.values()), [entry.name for entry in weights])
        stepper.state.keep(backend, entries)
        self.key, self.limit = key, limit or min(sum(sizes) // DEFAULT_SHARE, LARGEST_DEFAULT)
        self.all: list[Bucket] = []
        self.places: dict[int, tuple[Bucket, Entry, int]] = {}
        """By the id of a trainable weight, with the size of its gradient."""
        for (entry, weight), size in zip(weights.items(), sizes):
            # Gradients come only roughly in the weights' order, so two buckets must be able to wait.
            if not self.all or (size and self.all[-1].size + size > self.limit // 2):
                self.all.append(Bucket(_sharing(stepper)))
            bucket = self.all[-1]
            bucket.entries.append(entry)
            if not backend.is_frozen(weight):
                bucket.size, bucket.trainable = bucket.size + size, bucket.trainable + 1
                self.places[id(weight)] = bucket, entry, size
        self.of_statistics = _sharing(stepper)

    # These let it stand as the plan of the last update.

    def matches(self, tree: Tree, gradients: list[Any]) -> bool:
        return False

    @property
    def runners(self) -> list[Any]:
        return [runner for bucket in self.all if bucket.stepper.plan for runner in bucket.stepper.plan.runners]


class Update:
    """One backward pass. The caller holds the optimizer's lock, but `take` may be called on any thread."""

    def __init__(self, stepper: Stepper, tree: Tree, limit: int | None) -> None:
        self._stepper, self._tree, self._backend = stepper, tree, tree.backend()
        key = list(map(id, tree.leaves)), list(map(self._backend.is_frozen, tree.leaves)), limit
        is_new = not (stepper.buckets and stepper.buckets.key == key)
        self._buckets: Buckets = Buckets(stepper, tree, key, limit) if is_new else stepper.buckets
        stepper.plans = []  # they could not follow what the buckets' steps do to the state
        stepper.buckets, self._before = self._buckets, stepper.state.counters
        self._lock = threading.Lock()
        self._waiting: defaultdict[Hashable, dict[Bucket, dict[Entry, int]]] = defaultdict(dict)
        self._waiting_bytes: defaultdict[Hashable, int] = defaultdict(int)
        self._done: set[Entry] = set()
        self._after: Progress | None = None
        self.has_written = False
        self.trained: list[Tensor] = []
        """The weights whose gradients it has used."""

    @property
    def trainable(self) -> list[Tensor]:
        return [entry.weight for _, entry, _ in self._buckets.places.values()]

    def take(self, weight: Tensor, queue: Hashable) -> None:
        """The gradient of `weight` is complete. Only those of one `queue`, such as a CUDA stream, share a step."""
        bucket, entry, size = self._buckets.places[id(weight)]
        with self._lock:
            if entry in self._done:
                raise UnsupportedError(
                    f"weight {entry.name!r} got another gradient after in_backward had updated it. Call backward "
                    "once in the block, on the sum of the losses; a weight that is used more than once needs "
                    "use_reentrant=False in gradient checkpointing"
                )
            waiting = self._waiting[queue]
            arrived = waiting.get(bucket) or waiting.setdefault(bucket, {})
            if entry not in arrived:
                arrived[entry] = size
                self._waiting_bytes[queue] += size
            if len(arrived) == bucket.trainable:
                self._flush(queue, bucket)
            while self._waiting_bytes[queue] > self._buckets.limit:  # unused weights are holding buckets up
                self._flush(queue, max(waiting, key=lambda one: sum(waiting[one].values())))

    def finish(self) -> None:
        """Step what is left, and count the update. Without any gradient there is none."""
        stepper, state, recipes, done = self._stepper, self._stepper.state, self._stepper.recipes, self._done
        rests = {bucket: [entry for entry in bucket.entries if entry not in done] for bucket in self._buckets.all}
        kept = self._backend.autodiff.kept
        if not done and all(gradient is None for gradient in kept(self._tree.leaves)):
            return
        for bucket, rest in rests.items():
            if rest and (self._touches_unused() or any(g is not None for g in kept([e.weight for e in rest]))):
                self._step_bucket(bucket, rest)
        assert self._after
        if self._after.step != self._before.step:
            if recipes.window > 1 and (left := [e for e in state.entries.values() if e.accumulated_kind]):
                self._step(_sharing(stepper), _tree_of(left), [None] * len(left))  # from other calls of the window
            if recipes.averages == "model":
                self._average_statistics()
            stepper.plan = self._buckets
        state.counters, stepper.continues_elsewhere = self._after, None

    def _flush(self, queue: Hashable, bucket: Bucket) -> None:
        arrived = self._waiting[queue].pop(bucket)
        self._waiting_bytes[queue] -= sum(arrived.values())
        self._step_bucket(bucket, [entry for entry in bucket.entries if entry in arrived])

    def _touches_unused(self) -> bool:
        """Whether a step does anything to a weight that is listed without a gradient."""
        recipes = self._stepper.recipes
        return bool(recipes.averages) or recipes.window > 1

    def _step_bucket(self, bucket: Bucket, entries: list[Entry]) -> None:
        autodiff, weights = self._backend.autodiff, [entry.weight for entry in entries]
        gradients = autodiff.kept(weights)
        used = [weight for weight, gradient in zip(weights, gradients) if gradient is not None]
        listed = entries
        if len(entries) < len(bucket.entries) and not self._touches_unused():  # then one plan can serve any of them
            listed, gradients = bucket.entries, list(map(dict(zip(entries, gradients)).get, bucket.entries))
        self._step(bucket.stepper, _tree_of(listed), gradients)
        autodiff.clear(used)
        self._done.update(entries)
        self.trained += used

    def _average_statistics(self) -> None:
        """Last, since gradient checkpointing changes them during the backward pass."""
        statistics = [self._backend.models.statistics(model) for _, model in self._tree.owners]
        if any(statistics):
            no_weights = _tree_of([])
            no_weights.names, no_weights.owners = (), self._tree.owners
            tree = WithStatistics(no_weights, statistics)
            registry.owner(tree.leaves[0])  # which a tree expects to know the type of its first leaf
            self._step(self._buckets.of_statistics, tree, [None] * len(tree.leaves))

    def _step(self, stepper: Stepper, tree: Tree, gradients: list[Any]) -> None:
        state = stepper.state
        if self._stepper.buckets is not self._buckets:
            raise UnsupportedError("the optimizer's options or state were changed inside in_backward; do that outside")
        try:
            state.is_torn = False
            self._backend.execution.run(stepper, tree, gradients)
            self._after, self.has_written = state.counters, True
        finally:
            self.has_written |= state.is_torn
            state.counters, state.is_torn = self._before, True


def _sharing(stepper: Stepper) -> Stepper:
    other = Stepper(stepper.recipes)
    other.state = stepper.state
    return other


def _tree_of(entries: Sequence[Entry]) -> Tree:
    weights = [entry.weight for entry in entries]
    return Tree(weights, weights, (list, len(weights), None), [entry.name for entry in entries])
