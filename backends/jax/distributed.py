"""Arrays on several devices. XLA partitions the update and its norms; this keeps every array where its weight is."""

import dataclasses
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.engines import choose
from unifiedopt.engines.program import trace
from unifiedopt.engines.runner import Runner, add_up
from unifiedopt.step.batch import Batch
from unifiedopt.step.clock import Clock


class ShardedRunner(Runner):
    """Left alone, XLA would give a new weight or slot the sharding of whatever it was computed from."""

    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], xp: Namespace
    ) -> None:
        super().__init__(backend, batches, weights, gradients, xp)
        apart = [batch for batch in batches if _must_gather(batch, weights)]
        together = [batch for batch in batches if batch not in apart]
        self._parts = [_Part(backend, [batch], weights, gradients, gathers=True) for batch in apart]
        self._parts += [_Part(backend, together, weights, gradients, gathers=False)] if together else []
        self._runners = [runner for part in self._parts for runner in part.runners]
        self.engine = "+".join(sorted({runner.engine for runner in self._runners}))
        self.kernel = "+".join(sorted({runner.kernel for runner in self._runners}))

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        return add_up(self.backend, [runner.measure(weights, gradients) for runner in self._runners])

    def update(self, weights: list[Tensor], gradients: list[Any], norm: Tensor) -> None:
        for part in self._parts:
            part.update(weights, list(gradients), norm)


class _Part:
    def __init__(
        self, backend: Backend, batches: list[Batch], weights: list[Tensor], gradients: list[Any], gathers: bool
    ) -> None:
        anywhere = [dataclasses.replace(batch, device=None) for batch in batches]
        self.runners, self._followers = choose.runners(backend, anywhere, weights, gradients, Clock())
        # A plan holds only for weights that are sharded as these are.
        self._homes = [
            (position, entry.slots, weights[position].sharding)
            for batch in batches
            for position, entry in zip(batch.positions, batch.entries)
        ]
        self._gathers = gathers

    def update(self, weights: list[Tensor], gradients: list[Any], norm: Tensor) -> None:
        for position, slots, home in self._homes:
            where = _replicated(home) if self._gathers else home
            _place(weights, position, slots, where)
            if isinstance(gradients[position], jax.Array):
                gradients[position] = _placed(gradients[position], where)
        for runner in self.runners + self._followers:
            runner.update(weights, gradients, norm)
        for position, slots, home in self._homes:
            _place(weights, position, slots, home)


def _place(weights: list[Tensor], position: int, slots: dict[str, Tensor], sharding: Any) -> None:
    weight = weights[position] = _placed(weights[position], sharding)
    for name, slot in slots.items():
        slots[name] = _placed(slot, sharding if slot.shape == weight.shape else _replicated(sharding))


def _placed(array: Tensor, sharding: Any) -> Tensor:
    return array if getattr(array, "sharding", None) == sharding else jax.device_put(array, sharding)


def _replicated(sharding: Any) -> Any:
    return NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else None


def _must_gather(batch: Batch, weights: list[Tensor]) -> bool:
    """On explicit mesh axes, JAX refuses to choose the sharding of a product of sharded matrices."""
    explicit = any(any(jax.typeof(weights[position]).sharding.spec) for position in batch.positions)
    return explicit and "matmul" in trace(batch.task).operations
