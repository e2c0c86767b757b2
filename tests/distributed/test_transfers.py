"""The ways to an owner and back on a mesh of six workers, who are threads here, against torch's own chunks."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.backend("torch")

SIZES, SHAPE = (2, 3), (7, 2, 5)
WORKERS = list(itertools.product(*map(range, SIZES)))


class Group:
    """One worker's end of a line of the mesh."""

    def __init__(self, rank, barrier, board):
        self.rank, self.size = lambda: rank, lambda: barrier.parties
        self._barrier, self._board = barrier, board

    def exchange(self, value):
        self._board[self.rank()] = value
        self._barrier.wait()
        values = [self._board[rank] for rank in range(self.size())]
        self._barrier.wait()
        return values


@pytest.fixture
def groups(monkeypatch):
    import torch

    def all_to_all(answer, message, answer_sizes, sizes, group):
        pieces = [sent[group.rank()] for sent in group.exchange(message.split(sizes))]
        assert list(map(len, pieces)) == answer_sizes
        answer.copy_(torch.cat(pieces))

    def broadcast(message, source, group):
        message[:] = group.exchange(message.clone())[source]

    monkeypatch.setattr(torch.distributed, "all_to_all_single", all_to_all)
    monkeypatch.setattr(torch.distributed, "broadcast", broadcast)
    monkeypatch.setattr(torch.distributed, "get_global_rank", lambda group, rank: rank)
    lines = [[(threading.Barrier(SIZES[way], timeout=30), {}) for _ in range(SIZES[1 - way])] for way in (0, 1)]
    return {here: tuple(Group(here[way], *lines[way][here[1 - way]]) for way in (0, 1)) for here in WORKERS}


def part_of(whole, axes, here):
    for axis, size, rank in zip(axes, SIZES, here):
        if axis is not None:
            chunks = whole.chunk(size, axis)
            whole = chunks[rank] if rank < len(chunks) else whole.narrow(axis, 0, 0)
    return whole


@pytest.mark.parametrize("first", [[None], [None, 0, 1]], ids=["replicas", "mixed"])
def test_each_owner_gets_the_whole_and_each_worker_its_part_of_the_result(groups, first):
    import torch

    from unifiedopt_backends.torch.transfers import Parcel, Route

    cases = list(itertools.product(itertools.product(first, [None, 0, 1]), WORKERS))
    dtypes = itertools.cycle([torch.float64] * 4 + [torch.int16])
    wholes = [(torch.arange(70).view(SHAPE) + 100 * place).to(next(dtypes)) for place in range(len(cases))]

    def work(here):
        route = Route(groups[here], "cpu")
        parcels = [
            Parcel(SHAPE, axes, owner, part_of(whole, axes, here).clone(), whole * 0 if owner == here else None)
            for (axes, owner), whole in zip(cases, wholes)
        ]
        route.gather(parcels)
        for parcel in (parcel for parcel in parcels if parcel.owner == here):
            parcel.whole.neg_()
        route.spread(parcels)
        return parcels

    with ThreadPoolExecutor(len(WORKERS)) as pool:
        for here, parcels in zip(WORKERS, pool.map(work, WORKERS)):
            for parcel, whole in zip(parcels, wholes):
                assert torch.equal(parcel.part, part_of(-whole, parcel.axes, here))
                assert parcel.whole is None or torch.equal(parcel.whole, -whole)
