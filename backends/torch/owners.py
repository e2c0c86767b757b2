"""One worker makes the whole update of each weight whose rule multiplies or factors matrices.

The owner sends back all that changes, slots included, so the state is laid out as if nothing had been shared.
Workers make their plans at different times, and so batch differently. Whatever leads to a message therefore follows
from the positions, global shapes and rules of the weights that have a gradient, and from nothing else.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.engines import choose
from unifiedopt.engines.batch import Batch, Numbers, Slots
from unifiedopt.engines.replay import COSTLY
from unifiedopt.engines.runner import Runner, Write, joint_norm
from unifiedopt.program import stages
from unifiedopt.program.task import Task, cached_by_task
from unifiedopt.program.tracing import trace

from . import fsdp, shards
from .transfers import Parcel, Route

BYTES_AT_ONCE = 1 << 28
"""The most that an owner holds or sends in one round, unless one weight with its slots has more."""
ALIGNMENT = 64

Replicas = Callable[[Tensor], Sequence[Any]]
"""The process groups whose workers are known to take the same step on the same values of a weight."""


@cached_by_task
def cost(task: Task) -> int:
    """About the multiplications in one weight's products and factorisations."""
    if task.stage is not stages.update or task.shape is None or 0 in task.shape:
        return 0
    costly = (node for node in trace(task).nodes if node.op in COSTLY)
    return sum(math.prod(node.args[0].shape) * math.prod(node.shape[-1:]) for node in costly)


def shared_out(runners: list[Runner], weights: list[Tensor], replicas: Replicas) -> list[Runner]:
    """A plan's runners, with one in place of all those that have work to share."""

    def shares(runner: Runner) -> bool:
        return any(_route(batch, weights[p], replicas) for batch in runner.batches for p in batch.positions)

    sharing = list(filter(shares, runners))
    return [one for one in runners if one not in sharing] + [OwnersRunner(sharing, replicas)] if sharing else runners


def _route(batch: Batch, weight: Tensor, replicas: Replicas) -> Route | None:
    if batch.numbers[0]["engine"] == "reference" or not cost(batch.task):
        return None
    if not shards.is_sharded(weight):
        return Route(tuple(groups), weight.device) if (groups := replicas(weight)) else None
    groups = [group for group, axis in shards.nesting(weight).items() if axis is not None or group in replicas(weight)]
    return Route(tuple(groups), weight.device_mesh.device_type) if groups else None


class _Share(NamedTuple):
    """One weight."""

    position: int
    batch: Batch
    slots: Slots
    route: Route
    owner: tuple[int, ...] = ()

    def cells(self, weights: list[Tensor], gradients: list[Any]) -> Slots:
        """Those that its update reads or writes. A plain gradient never travels."""
        program, weight = trace(self.batch.task), weights[self.position]
        cells = self.slots | {"weight": weight}
        cells |= {"gradient": gradients[self.position]} if shards.is_sharded(weight) else {}
        return {n: cells[n] for n in sorted(cells) if n in ("weight", *program.inputs) or n in program.outputs}


def _rounds(shares: list[_Share], weights: list[Tensor], gradients: list[Any]) -> list[list[_Share]]:
    """The costliest first, each to the worker that has the least to do so far. A round has one route."""
    loads: Counter[Any] = Counter()
    rounds: list[list[_Share]] = []
    latest: dict[Route, tuple[list[_Share], Counter[Any]]] = {}
    for share in sorted(shares, key=lambda share: (-cost(share.batch.task), share.position)):
        route, size = share.route, sum(map(_size, share.cells(weights, gradients).values()))
        ranks = itertools.product(*(range(group.size()) for group in route.groups))
        workers = {frozenset(zip(route.groups, own)): own for own in ranks}
        worker = min(workers, key=loads.__getitem__)
        loads[worker] += cost(share.batch.task)
        if route not in latest or 0 < latest[route][1][worker] > BYTES_AT_ONCE - size:
            latest[route] = [], Counter()
            rounds.append(latest[route][0])
        members, held = latest[route]
        members.append(share._replace(owner=workers[worker]))
        held[worker] += size
    return rounds


def _size(cell: Tensor) -> int:
    """The bytes that the whole of it takes in an owner's space."""
    return int(-(-cell.numel() * cell.dtype.itemsize // ALIGNMENT) * ALIGNMENT)


class OwnersRunner(Runner):
    """Stands in for runners that would do all the work on every worker. They still measure, which is cheap."""

    def __init__(self, runners: list[Runner], replicas: Replicas) -> None:
        super().__init__(runners[0].backend, [batch for one in runners for batch in one.batches], [], [], HOST)
        self._unshared, self._replicas = runners, replicas
        self._varies = any(batch.each is not None for batch in self.batches)
        self._arranged_for: list[Any] = []
        self._rest: list[Runner] = []
        self._averaging: list[Runner] = []
        self._rounds: list[_Round] = []
        self._name_after(runners)

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        runners = _with_gradients(self._unshared, gradients)
        return joint_norm(self.backend, [runner.measure(weights, gradients) for runner in runners])

    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, in_turn: bool) -> Write:
        each = (zip(batch.positions, batch.each or itertools.repeat(batch.numbers)) for batch in self.batches)
        numbers = dict(itertools.chain.from_iterable(each))
        if in_turn:  # weights that share memory cannot have separate owners
            runners, rounds, averaging = _with_gradients(self._unshared, gradients), [], []
        else:
            self._arrange(weights, gradients)
            runners, rounds, averaging = self._rest, self._rounds, self._averaging
            for runner in (*runners, *averaging, *(runner for one in rounds for runner in one.runners)):
                for batch in runner.batches:
                    batch.each = None if batch.each is None else [numbers[position] for position in batch.positions]
        writes = [runner.prepare(weights, gradients, norm, in_turn) for runner in runners]
        writes += [one.prepare(weights, gradients, norm, numbers) for one in rounds[:1]]

        def write() -> None:
            for one in writes:
                one()
            for later in rounds[1:]:  # they take turns in one space
                later.prepare(weights, gradients, norm, numbers)()
            for runner in averaging:
                runner.prepare(weights, gradients, norm, in_turn)()

        return write

    def _arrange(self, weights: list[Tensor], gradients: list[Any]) -> None:
        key = [gradients[p] is not None and tuple(self._replicas(weights[p])) for p in self.positions]
        if key == self._arranged_for:
            return
        shares, rest, averages = [], [], []
        for batch in self.batches:
            given = {position for position in batch.positions if gradients[position] is not None}
            routes = {p: route for p in given if (route := _route(batch, weights[p], self._replicas))}
            rest.append(_part(batch, given - routes.keys(), batch.task))
            own = _part(batch, routes, batch.task._replace(averages=False))
            shares += [_Share(p, own, slots, routes[p]) for p, slots in zip(own.positions, own.slots)]
            if batch.task.averages:  # cheaper to compute than to send
                later = _part(batch, routes, batch.task._replace(stage=stages.average, form="dense"))
                averages += choose.split(self.backend, later, weights, False)
        self._arranged_for, self._rounds = [], []
        self._rest, self._averaging = (
            choose.runners(self.backend, [b for b in some if b.positions], weights, gradients, HOST, self._varies)[0]
            for some in (rest, averages)
        )
        rounds, spaces = _rounds(shares, weights, gradients), dict[Any, Tensor]()
        needs = [_needed_space(members, weights, gradients) for members in rounds]
        with torch.inference_mode(False):
            for device, size in sorted(needs, key=lambda need: -need[1]):
                if device not in spaces:
                    spaces[device] = torch.empty(size, dtype=torch.uint8, device=device)
            for members, (device, _) in zip(rounds, needs):
                self._rounds.append(_Round(self.backend, members, weights, gradients, spaces[device]))
        self._arranged_for = key
        self._name_after(self._rest + [runner for one in self._rounds for runner in one.runners] or self._unshared)

    def _name_after(self, runners: list[Runner]) -> None:
        self.engine = "+".join(sorted({name for runner in runners for name in runner.engine.split("+")}))
        self.kernel = "+".join(sorted({name for runner in runners for name in runner.kernel.split("+")}))


def _with_gradients(runners: list[Runner], gradients: list[Any]) -> list[Runner]:
    return [runner for runner in runners if any(gradients[position] is not None for position in runner.positions)]


def _part(batch: Batch, positions: Collection[int], task: Task) -> Batch:
    kept = [(p, slots) for p, slots in zip(batch.positions, batch.slots) if p in positions]
    return dataclasses.replace(batch, task=task, positions=[p for p, _ in kept], slots=[slots for _, slots in kept])


def _owned(members: list[_Share]) -> list[_Share]:
    here = members[0].route.here
    return [share for share in members if share.owner == here]


def _needed_space(members: list[_Share], weights: list[Tensor], gradients: list[Any]) -> tuple[Any, int]:
    cells = [cell for share in _owned(members) for cell in share.cells(weights, gradients).values()]
    return weights[members[0].position].device, sum(map(_size, filter(shards.is_sharded, cells)))


class _Round:
    """Some weights, whose owners work at the same time. DTensors are put together in `space`; others stay in place."""

    def __init__(
        self, backend: Backend, members: list[_Share], weights: list[Tensor], gradients: list[Any], space: Tensor
    ) -> None:
        self._members, self._route = members, members[0].route
        self._axes = {
            share.position: {
                name: tuple(map(shards.nesting(cell).get, self._route.groups))
                for name, cell in share.cells(weights, gradients).items()
            }
            for share in members
        }
        self._copies: dict[int, Slots] = {}
        batches: dict[Batch, Batch] = {}
        for share in _owned(members):
            slots, weight = share.slots, weights[share.position]
            if shards.is_sharded(weight):
                whole = self._copies[share.position] = {}
                for name, cell in share.cells(weights, gradients).items():
                    room, space = space[: _size(cell)], space[_size(cell) :]
                    whole[name] = room.view(cell.dtype)[: cell.numel()].view(cell.shape)
                slots = {name: cell for name, cell in whole.items() if name in slots}
            if share.batch not in batches:
                device = backend.describe(shards.local(weight)).device
                batches[share.batch] = dataclasses.replace(share.batch, device=device, positions=[], slots=[])
            batches[share.batch].positions.append(share.position)
            batches[share.batch].slots.append(slots)
        self._slots = {p: slots for batch in batches.values() for p, slots in zip(batch.positions, batch.slots)}
        call = self._whole(weights, "weight"), self._whole(gradients, "gradient")
        parts = [part for batch in batches.values() for part in choose.split(backend, batch, call[0], False)]
        self.runners = choose.runners(backend, parts, *call, HOST, any(part.each is not None for part in parts))[0]

    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, numbers: dict[int, Any]) -> Write:
        call = self._whole(weights, "weight"), self._whole(gradients, "gradient"), norm, False
        sharded = [share for share in self._members if shards.is_sharded(weights[share.position])]
        self._route.gather([p for share in sharded for p in self._parcels(share, weights, gradients).values()])
        writes = [runner.prepare(*call) for runner in self.runners]
        alike = {(share.batch, id(numbers[share.position])): numbers[share.position] for share in self._members}
        results = {key: _results(key[0].task, own) for key, own in alike.items()}

        def write() -> None:
            for one in writes:
                one()
            self._route.spread(
                [
                    parcel
                    for share in self._members
                    for name, parcel in self._parcels(share, weights, gradients).items()
                    if name in results[share.batch, id(numbers[share.position])]
                ]
            )
            if changed := [weights[share.position] for share in sharded]:
                torch.autograd.graph.increment_version(changed)
                fsdp.drop_gathered(changed)

        return write

    def _parcels(self, share: _Share, weights: list[Tensor], gradients: list[Any]) -> dict[str, Parcel]:
        """They are made anew, since a kernel or a user may have replaced a slot's memory."""
        position, parcels = share.position, {}
        for name, cell in share.cells(weights, gradients).items():
            whole = part = shards.local(cell).detach()
            if position in self._copies:
                whole = self._slots[position].get(name, self._copies[position][name])
            axes = self._axes[position][name]
            parcels[name] = Parcel(cell.shape, axes, share.owner, part, whole if position in self._slots else None)
        return parcels

    def _whole(self, values: list[Any], name: str) -> list[Any]:
        """The call's list, as this owner's engines see it."""
        return [self._copies.get(position, {}).get(name, value) for position, value in enumerate(values)]


def _results(task: Task, numbers: Numbers) -> set[str]:
    """The arrays that this step changes: not those that its numbers keep, as SOAP's bases between refreshes."""
    program = trace(task)
    scalars = dict(zip(program.scalar_nodes, program.scalars(HOST, *numbers)))

    def is_kept(name: str, node: Any) -> bool:
        if node.op == "where" and node.args[0] in scalars:
            return is_kept(name, node.args[1 if scalars[node.args[0]] else 2])
        return bool(node.op == "input" and node.detail == name)

    return {name for name, node in program.outputs.items() if not is_kept(name, node)}
