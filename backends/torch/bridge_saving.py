"""The bridge's state dict, beyond what torch writes and reads by itself."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from unifiedopt.errors import InvalidValueError
from unifiedopt.interop.link import TRAINING_WEIGHT
from unifiedopt.interop.takeover import authors

from .bridge_groups import COUNTERS, ParamGroups
from .bridge_numbers import of_mode, saved_mode
from .spelling import AUX_ADAM_KEYS, Base, ParamGroup, main_arguments, with_group_state

PRECISION = "matmul_precision"
"""A state dict notes that its rule had this option. One from before it keeps exact products."""
ROUTES = "routes"
"""What a model made of the weights. A state dict without this is from when the rank alone decided."""


@contextlib.contextmanager
def with_counters(groups: ParamGroups, param_groups: list[ParamGroup]) -> Iterator[None]:
    """A block in which the groups carry all that a weight's state has no lasting key for."""
    link, param_groups = groups.link, param_groups if groups.needs_counters() else []
    link.stepper.check_whole()
    groups.show_numbers()
    for place, group in enumerate(param_groups):
        base, entries = groups.base(link.sections[place].place), link.enrol(group["params"])
        unlisted = dict(enumerate(map(groups.state.unlisted, entries)))
        more: dict[str, Any] = {"weights": {position: own for position, own in unlisted.items() if own}}
        more["statistics"] = link.statistics(groups.tree) if place == 0 and groups.tree else {}
        more[PRECISION] = PRECISION in base.values
        more |= {ROUTES: link.routes(entries)} if base.rule.uses_shape else {}
        group[COUNTERS] = link.counters() + ((more,) if any(more.values()) else ())
    try:
        yield
    finally:
        for group in param_groups:
            group[COUNTERS] = link.counters()


def complete(groups: ParamGroups, param_groups: list[ParamGroup], saved: dict[str, Any]) -> None:
    """Add to what torch has written. A distributed checkpoint needs the same keys in every mode, and wants state for
    every weight that has a gradient, even one that a group freezes."""
    link, states = groups.link, saved["state"]
    mode, values = link.follower.saved() if link.follower else ("", {})
    for group, packed in zip(param_groups, saved["param_groups"]):
        packed |= of_mode(mode) if authors.TRAIN_MODE in packed and mode else {}
        for weight, key in zip(group["params"], packed["params"]) if states else ():
            entry = link.entry(weight)
            if entry in values:
                states[key] = states[key] | {TRAINING_WEIGHT: values[entry]}
            elif entry and key not in states and weight.requires_grad and not link.stepper.recipes.of(entry.name):
                states[key] = {}


def restore(groups: ParamGroups, new: list[ParamGroup], previous: list[ParamGroup], saved: dict[str, Any]) -> None:
    """`new` are the groups that torch has made from `saved`."""
    link, states, routes, values = groups.link, {}, dict[Any, Any](), {}
    counters, statistics = new[0].get(COUNTERS), dict[str, Any]()
    rates = []  # a graph goes on reading the tensors that it has captured
    for old, group in zip(previous, new) if groups.is_watched else ():
        if isinstance(rate := old.get("lr"), torch.Tensor):
            rates.append((rate, float(group["lr"])))
            group["lr"] = rate
    for section, group, packed in zip(link.sections, new, saved["param_groups"]):
        base, more = groups.base(section.place), dict(*group.get(COUNTERS, ())[3:])
        _adopt(groups, base, group, more)
        statistics |= more.get("statistics", {})
        entries = link.enrol(group["params"])
        routes |= dict(zip(entries, more.get(ROUTES) or [None] * len(entries)))
        for position, (key, entry) in enumerate(zip(packed["params"], entries)):
            state = (saved["state"].get(key) or {}) | more.get("weights", {}).get(position, {})
            values[entry] = state.pop(TRAINING_WEIGHT, None)
            states[entry] = with_group_state(base.native, state, saved["param_groups"], packed, entry.weight)
    mode = saved_mode(saved["param_groups"])
    with link.loading(routes, mode, values):
        groups.follow(new)
        groups.state.load(states, counters and counters[:3], statistics)
    for rate, value in rates:
        rate.fill_(value)
    keys = {key for group in saved["param_groups"] for key in group["params"]}
    groups.state.others = {key: saved["state"][key] for key in saved["state"].keys() - keys}


def _adopt(groups: ParamGroups, base: Base, group: ParamGroup, more: dict[str, Any]) -> None:
    """Make a saved group mean here what it meant to the optimizer that saved it."""
    link, is_ours = groups.link, COUNTERS in group
    needed = main_arguments(base.rule).keys() & base.keys
    if missing := needed - group.keys() - {"weight_decay"}:  # torch's Rprop has none
        raise InvalidValueError(f"this state dict is of another optimizer: it lacks {sorted(missing)}")
    if "k" in group and not groups.drop_in and (own := [one for one in authors.PACKAGED if one.rule is base.rule]):
        raise InvalidValueError(
            f"this state dict has the keys of {own[0].path}; load it into unifiedopt.dropin.torch.{own[0].name}"
        )
    if not (is_ours or groups.drop_in):
        group |= base.torchs_formula(link.optimizer.given)
    if is_ours and PRECISION in base.values and not more.get(PRECISION):
        group[PRECISION] = link.optimizer.given.get(PRECISION, "highest")
    unread = AUX_ADAM_KEYS if base.has_aux_adam and ROUTES not in more else ()
    for key in {*groups.strays(group), *unread} if is_ours else ():  # these had no effect on the saved run
        group.pop(key, None)
    group.pop(COUNTERS, None)
    group |= {COUNTERS: link.counters()} if groups.needs_counters() else {}
