"""What `fully_shard` keeps beside a sharded parameter. torch has no public way from one to the other."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError


def use_sharded(weights: list[Tensor]) -> None:
    """After a forward pass a module may hold gathered temporaries, which never end up with a gradient."""
    originals = {
        id(temporary): parameter.sharded_param
        for _, group in _groups()
        for parameter in group.fsdp_params
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (temporary := getattr(parameter, name, None)) is not None
    }
    if originals:
        weights[:] = [originals.get(id(weight), weight) for weight in weights]


def drop_gathered(weights: Iterable[Tensor]) -> None:
    """The next forward pass would use a gathered copy that is left over, however the shards have changed since."""
    gathered = [(module, group) for module, group in _groups() if not group.is_sharded]
    identities = set(map(id, weights)) if gathered else set()
    for module, group in gathered:
        if _holds(group, identities):
            module.reshard()


def require_reduction(weights: list[Tensor]) -> None:
    for _, group in _groups():
        if not (group.reduce_grads and group.all_reduce_grads) and _holds(group, set(map(id, weights))):
            raise UnsupportedError(
                "fully_shard keeps the gradients to itself while set_requires_gradient_sync or set_requires_all_reduce "
                "is off; call loss.backward() yourself for such passes, or leave both on and use accumulate_steps"
            )


def _holds(group: Any, identities: set[int]) -> bool:
    return any(id(parameter.sharded_param) in identities for parameter in group.fsdp_params)


def _groups() -> Iterator[tuple[Any, Any]]:
    registry = sys.modules.get("torch.distributed._composable_state")
    for module in list(registry._module_state_mapping) if registry else ():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            yield from ((module, group) for group in groups if group is not None)
