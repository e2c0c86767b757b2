"""What a step needs once there is a process group: refusals, gradients in place, and workers that agree."""

import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.interop.replicas import ReplicaCheck, Team, instances
from unifiedopt.rules import Adafactor
from unifiedopt.step.rows import as_sparse
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

from . import fsdp, shards, streams

has_process_group = torch.distributed.is_initialized if torch.distributed.is_available() else bool
_SHARED_OUT: weakref.WeakSet[Any] = weakref.WeakSet()
"""The plans that `_share_out` has seen."""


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


def prepare(stepper: Stepper, tree: Tree, gradients: list[Any]) -> tuple[list[Any], Callable[[Tree], None] | None]:
    """The gradients to step with and, if workers may share the work, what to call after planning."""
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
    if streams.is_capturing():
        return gradients, None
    shares = any(rule.uses_shape and rule.update is not Adafactor.update for rule in stepper.recipes.rules())
    shares = shares and not stepper.on_change
    teams = _CHECK(stepper, tree, gradients, shares) if stepper.checks_replicas else ()
    if shares and not all(plan in _SHARED_OUT for plan in stepper.plans):
        stepper.forget_plans()
    return gradients, functools.partial(_share_out, stepper, teams) if shares else None


def _share_out(stepper: Stepper, teams: Sequence[Any], tree: Tree) -> None:
    """Give the matrices of a new plan their owners. Replicas share work only where they are checked."""

    def replicas(weight: Tensor) -> list[Any]:
        return [team.group for team in teams if id(weight) in team.replicas and team.is_together()]

    if stepper.plans and (plan := stepper.plans[0]) not in _SHARED_OUT:
        if not stepper.state.traced:
            owners = importlib.import_module(".owners", __package__)
            plan.runners = owners.shared_out(plan.runners, tree.leaves, replicas)
        _SHARED_OUT.add(plan)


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
        self.group, self._device = group, device
        self.replicas: set[int] = set()
        """The ids of the weights that torch itself holds to be replicas in this group."""
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_parted = False

    def is_together(self) -> bool:
        self._has_parted = self._has_parted or not has_process_group() or any(map(_joins, self.models))
        return not self._has_parted

    def exchange_number(self, number: int) -> list[int]:
        own = torch.tensor([number], device=self._device)
        everyone = own.new_empty(self.group.size())
        torch.distributed.all_gather(list(everyone.split(1)), own, group=self.group)
        return everyone.tolist()  # type: ignore[no-any-return]

    def exchange(self, value: Any) -> list[Any]:
        values = [None] * self.group.size()
        torch.distributed.all_gather_object(values, value, group=self.group)
        return values


def _joins(model: Any) -> bool:
    """Under `Join`, a worker that has run out of data takes part in no collective operation but the model's own."""
    return bool(model._join_config.enable)


def _find_teams(tree: Tree, models: list[Any]) -> Sequence[Team]:
    teams: dict[Any, ProcessTeam] = {}
    plain = {position: weight for position, weight in enumerate(tree.leaves) if not shards.is_sharded(weight)}

    def join(group: Any, device: Any, position: int, alike: bool, model: Any = None) -> None:
        if group.size() > 1:
            team = teams.get(group) or teams.setdefault(group, ProcessTeam(group, device))
            team.members[position] = alike
            team.replicas.update([id(tree.leaves[position])] if alike else ())
            team.models.update(() if model is None else [model])

    for position, weight in enumerate(tree.leaves):
        if position not in plain and (mesh := weight.device_mesh).get_coordinate() is not None:
            for direction, how in enumerate(weight.placements):
                join(mesh.get_group(direction), mesh.device_type, position, how.is_replicate())
    for team in teams.values():  # the global norm counts a plain weight once, which is right only for a replica
        team.members |= dict.fromkeys(plain, True)

    owners = {
        id(parameter): model
        for model in models
        if hasattr(model, "reducer") and not _joins(model)
        for name, parameter in model.module.named_parameters()
        if name not in model.parameters_to_ignore
    }
    for position, weight in plain.items():
        if id(weight) in owners:
            join(owners[id(weight)].process_group, weight.device, position, True, owners[id(weight)])
    return list(teams.values())


_CHECK = ReplicaCheck(lambda: [torch.nn.parallel.DistributedDataParallel], _find_teams)
