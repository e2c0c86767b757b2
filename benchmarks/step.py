"""`apply_gradients`, guards included, beside the framework's fastest own optimizer.

python benchmarks/step.py torch [--cases adamw,recipe] [--sizes tiny,mid] [--compile] [--device cuda]
"""

import argparse
import statistics

from harness import MATRIX_SIZES, SIZES, duration, header, race, random_arrays, row
from peers import ORTHOGONALISING, PEERS, RECIPE, VARIANTS, our_step, ours

import unifiedopt as uo

ON_MATRICES = *ORTHOGONALISING, "soap"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", choices=PEERS)
    parser.add_argument("--cases", default=",".join([*uo.rules.RULES, *VARIANTS]))
    parser.add_argument("--sizes", help=f"of {', '.join(SIZES | MATRIX_SIZES)}")
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on timing each cell")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile, which takes minutes to start")
    parser.add_argument("--device", help="for torch; the other frameworks take a GPU by themselves")
    args = parser.parse_args()
    uo.set_backend(args.backend)
    if args.device:
        import torch

        torch.set_default_device(args.device)

    cases = args.cases.split(",")
    for sizes, on_matrices in (SIZES, False), (MATRIX_SIZES, True):
        if own := [case for case in cases if (case in ON_MATRICES) == on_matrices]:
            table(args, own, args.sizes.split(",") if args.sizes else list(sizes))


def table(args: argparse.Namespace, cases: list[str], sizes: list[str]) -> None:
    shapes = [(SIZES | MATRIX_SIZES)[size] for size in sizes]
    data, ratios = [(random_arrays(own, 0), random_arrays(own, 1, 0.1)) for own in shapes], []
    header(args.backend, *sizes)
    for case in cases:
        cells = []
        for arrays in data:
            if case in ORTHOGONALISING:  # not every peer flattens a convolution's kernel by itself
                arrays = [[x.reshape(len(x), -1) if x.ndim > 2 else x for x in own] for own in arrays]
            peers = PEERS[args.backend](case, *arrays, args.compile)
            period = getattr(ours(case), "precondition_frequency", 1)
            times = race({"ours": our_step(case, *arrays)} | peers, args.seconds, period)
            if peers:
                best = min(peers, key=times.__getitem__)
                ratio = times[best] / times["ours"]
                cells.append(f"**{ratio:.1f}×** {duration(times['ours'])} ({best})")
                ratios += [] if case == RECIPE else [ratio]
            else:
                cells.append(f"no peer, {duration(times['ours'])}")
        row([case, *cells])
    if ratios:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}×. Worst: {min(ratios):.2f}×.")


if __name__ == "__main__":
    main()
