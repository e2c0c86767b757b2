"""Lazy Adam beside torch's SparseAdam: 8,192 rows of a table of 2 million × 64.

python benchmarks/sparse.py
"""

import itertools

import torch
from harness import duration, header, race, row

import unifiedopt as uo

WIDTH, BATCH = 64, 8192


def steps(height):
    random = torch.Generator().manual_seed(0)
    batches = [
        torch.sparse_coo_tensor(
            torch.randint(height, (1, BATCH), generator=random),
            torch.randn(BATCH, WIDTH, generator=random),
            (height, WIDTH),
            check_invariants=True,
        )
        for _ in range(16)  # so that the rows of a step are not in the cache
    ]
    ours, theirs = (torch.nn.Parameter(torch.randn(height, WIDTH)) for _ in range(2))
    lazy_adam, sparse_adam = uo.Adam(lazy=True), torch.optim.SparseAdam([theirs])
    our_batches, their_batches = itertools.cycle(batches), itertools.cycle(batches)

    def native():
        theirs.grad = next(their_batches)
        sparse_adam.step()

    return {"ours": lambda: lazy_adam.apply_gradients(next(our_batches), ours), "SparseAdam": native}


if __name__ == "__main__":
    header("rows in the table", "ours", "SparseAdam", "speed-up")
    for height in (20_000, 2_000_000):
        times = race(steps(height), 3.0)
        row([f"{height:,}", *map(duration, times.values()), f"{times['SparseAdam'] / times['ours']:.1f}×"])
