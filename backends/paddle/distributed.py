"""What a step needs once there is a process group: refusals, and workers that agree."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.interop.replicas import ReplicaCheck, Team
from unifiedopt.weights.tree import Tree

_SHARDING = "paddle.distributed.fleet.meta_parallel.sharding"
SHARDING_WRAPPERS = {
    f"{_SHARDING}.group_sharded_stage2": "GroupShardedStage2",
    f"{_SHARDING}.group_sharded_stage3": "GroupShardedStage3",
    "paddle.distributed.fleet.meta_parallel.meta_parallel_base": "MetaParallelBase",
}
"""By module. They spread the gradients over the workers, or leave their reduction to an optimizer of their own."""
_hooked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def check_weight(weight: Tensor) -> None:
    if weight.is_dist():
        raise _unsupported("auto-parallel (a tensor made by shard_tensor)")
    if getattr(weight, "is_distributed", False):
        raise _unsupported("tensor parallelism (a layer that is split over workers)")


def keep_gradients_reducible(weights: Sequence[Tensor]) -> None:
    """A weight that is used transposed gets a strided gradient, which DataParallel silently leaves unreduced."""
    for weight in weights:
        if id(weight) not in _hooked and isinstance(weight, paddle.Tensor) and not weight.stop_gradient:
            _hooked[id(weight)] = weight
            if weight.ndim > 1:
                weight.register_hook(_row_major)


def _row_major(gradient: Tensor) -> Tensor:
    return gradient.contiguous() if gradient.is_dense() else gradient


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported; of Paddle's distributed engines, only paddle.DataParallel is")


class ProcessTeam(Team):
    def __init__(self, group: Any) -> None:
        super().__init__()
        self._group = group

    def exchange_number(self, number: int) -> list[int]:
        everyone: list[Tensor] = []
        paddle.distributed.all_gather(everyone, paddle.full([1], number, "int64"), self._group)
        return paddle.concat(everyone).tolist()  # type: ignore[no-any-return]

    def exchange(self, value: Any) -> list[Any]:
        values: list[Any] = []
        paddle.distributed.all_gather_object(values, value, self._group)
        return values


def _model_kinds() -> list[type]:
    wrappers = [
        getattr(sys.modules[module], name) for module, name in SHARDING_WRAPPERS.items() if module in sys.modules
    ]
    return [paddle.DataParallel, *wrappers]


def _find_teams(tree: Tree, models: list[Any]) -> Sequence[Team]:
    positions = {id(weight): position for position, weight in enumerate(tree.leaves)}
    teams: dict[int, ProcessTeam] = {}
    for model in models:
        own = [p for p in (model.parameters() if hasattr(model, "_sub_layers") else ()) if id(p) in positions]
        if own and not isinstance(model, paddle.DataParallel):
            raise _unsupported(type(model).__name__)
        for parameter in own:
            if hasattr(model, "_reducer") and not getattr(parameter, "no_sync", False):
                teams.setdefault(model.group.id, ProcessTeam(model.group)).members[positions[id(parameter)]] = True
    for team in teams.values():
        team.members = dict(sorted(team.members.items()))
    return [teams[key] for key in sorted(teams)]


check_replicas = ReplicaCheck(_model_kinds, _find_teams)
