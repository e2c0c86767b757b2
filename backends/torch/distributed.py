"""What a step needs once there is a process group: refusals, gradients in place, and workers that agree."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.interop.replicas import ReplicaCheck, Team, instances
from unifiedopt.step.rows import as_sparse
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

from . import fsdp, shards, streams

has_process_group = torch.distributed.is_initialized if torch.distributed.is_available() else bool


def resolve(weights: list[Tensor]) -> None:
    """Refuse the kinds of weight that are not supported, and replace temporaries by what they stand for."""
    for weight in weights:
        if not {"_is_flat_param", "_fsdp_flattened"}.isdisjoint(getattr(weight, "__dict__", ())):
            raise UnsupportedError(
                "FullyShardedDataParallel (FSDP1) cuts its parameters out of flat buffers, so their norms and shapes "
                "are lost; shard the model with torch.distributed.fsdp.fully_shard"
            )
        if type(weight).__name__ == "ShardedTensor":
            raise UnsupportedError("a ShardedTensor cannot be a weight; use a DTensor")
    fsdp.use_sharded(weights)


def prepare(stepper: Stepper, tree: Tree, gradients: list[Any]) -> list[Any]:
    """The gradients to step with."""
    weights, gradients = list(tree.leaves), list(gradients)
    resolve(weights)
    for position, (weight, gradient) in enumerate(zip(weights, gradients)):
        if not shards.is_sharded(weight):
            continue
        if weight is not tree.leaves[position] and not shards.is_sharded(gradient):
            raise UnsupportedError(
                f"weight {tree.names[position]!r} is a gathered copy that fully_shard makes for one pass, and never "
                "has the gradient; take the parameters before the forward pass, or after model.reshard()"
            )
        if shards.is_sharded(gradient):
            if gradient.placements != weight.placements and gradient.device_mesh == weight.device_mesh:
                _check_placement(tree.names[position], weight)
                gradients[position] = shards.placed(gradient, weight.placements)  # which adds up partial sums
        elif as_sparse(tree.backend(), gradient):
            raise _no_rows(tree.names[position], "a sparse gradient")
    tree.leaves[:] = weights
    if any(map(shards.is_sharded, weights)) and not (stepper.plan and stepper.plan.matches(tree, gradients)):
        _check_sharded_weights(stepper, tree)
    if not stepper.plans and (stepper.recipes.measures or stepper.recipes.averages):
        _check_not_partitioned(stepper)
    if stepper.checks_replicas and not streams.is_capturing():
        _CHECK(stepper, tree, gradients)
    return gradients


def _check_not_partitioned(stepper: Stepper) -> None:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    for wrapper in instances([module.ZeroRedundancyOptimizer]) if module else ():
        if getattr(getattr(wrapper, "optim", None), "unified", None) is stepper.recipes.optimizer:
            raise UnsupportedError(
                "ZeroRedundancyOptimizer gives each worker some of the weights, so a global norm or a moving average "
                "would miss the others; use torch's clip_grad_norm_ and AveragedModel, or shard with fully_shard"
            )


def _check_sharded_weights(stepper: Stepper, tree: Tree) -> None:
    for entry, weight in zip(stepper.find(tree), tree.leaves):
        if shards.is_sharded(weight) and (recipe := stepper.recipes.of(entry.name)):
            _check_placement(entry.name, weight)
            if weight.is_complex():
                raise UnsupportedError(f"weight {entry.name!r} is a complex DTensor; keep it as pairs of real numbers")
            if recipe.choice.lazy and weight.ndim:
                raise _no_rows(entry.name, "lazy")


def _check_placement(name: str, weight: Tensor) -> None:
    if any(how.is_partial() for how in weight.placements):
        raise UnsupportedError(f"weight {name!r} is a partial sum; redistribute it to Shard or Replicate")
    if weight.device_mesh.get_coordinate() is None:
        raise UnsupportedError(f"weight {name!r} is on a mesh that this worker is not part of; leave it out here")


def _no_rows(name: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"weight {name!r} is a DTensor, which is updated as a whole: {what} is not supported for it"
    )


class ProcessTeam(Team):
    local = staticmethod(shards.local)

    def __init__(self, group: Any, device: Any) -> None:
        super().__init__()
        self._group, self._device = group, device

    def exchange_number(self, number: int) -> list[int]:
        own = torch.tensor([number], device=self._device)
        everyone = own.new_empty(self._group.size())
        torch.distributed.all_gather(list(everyone.split(1)), own, group=self._group)
        return everyone.tolist()  # type: ignore[no-any-return]

    def exchange(self, value: Any) -> list[Any]:
        values = [None] * self._group.size()
        torch.distributed.all_gather_object(values, value, group=self._group)
        return values


def _find_teams(tree: Tree, models: list[Any]) -> Sequence[Team]:
    teams: dict[Any, ProcessTeam] = {}
    plain = {position: weight for position, weight in enumerate(tree.leaves) if not shards.is_sharded(weight)}

    def join(group: Any, device: Any, position: int, alike: bool) -> None:
        if group.size() > 1:
            teams.setdefault(group, ProcessTeam(group, device)).members[position] = alike

    for position, weight in enumerate(tree.leaves):
        if position not in plain and (mesh := weight.device_mesh).get_coordinate() is not None:
            for direction, how in enumerate(weight.placements):
                join(mesh.get_group(direction), mesh.device_type, position, how.is_replicate())
    for team in teams.values():  # the global norm counts a plain weight once, which is right only for a replica
        team.members |= dict.fromkeys(plain, True)

    owners = {
        id(parameter): model
        for model in models
        # Under `Join`, a worker that has run out of data takes part in no collective operation but the model's own.
        if hasattr(model, "reducer") and not model._join_config.enable
        for name, parameter in model.module.named_parameters()
        if name not in model.parameters_to_ignore
    }
    for position, weight in plain.items():
        if id(weight) in owners:
            join(owners[id(weight)].process_group, weight.device, position, True)
    return list(teams.values())


_CHECK = ReplicaCheck(lambda: [torch.nn.parallel.DistributedDataParallel], _find_teams)
