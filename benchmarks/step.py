"""`apply_gradients`, guards included, beside the framework's fastest own optimizer.

python benchmarks/step.py torch [--cases adamw,recipe] [--sizes tiny,mid] [--compile] [--device cuda]
"""

import argparse
import statistics

from harness import SIZES, duration, header, race, random_arrays, row
from peers import PEERS, RECIPE, our_step

import unifiedopt as uo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", choices=PEERS)
    parser.add_argument("--cases", default=",".join([*uo.rules.RULES, RECIPE]))
    parser.add_argument("--sizes", default=",".join(SIZES))
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on timing each cell")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile, which takes minutes to start")
    parser.add_argument("--device", help="for torch; the other frameworks take a GPU by themselves")
    args = parser.parse_args()
    uo.set_backend(args.backend)
    if args.device:
        import torch

        torch.set_default_device(args.device)

    data = {size: (random_arrays(SIZES[size], 0), random_arrays(SIZES[size], 1, 0.1)) for size in args.sizes.split(",")}
    ratios = []
    header(args.backend, *data)
    for case in args.cases.split(","):
        cells = []
        for weights, gradients in data.values():
            peers = PEERS[args.backend](case, weights, gradients, args.compile)
            times = race({"ours": our_step(case, weights, gradients)} | peers, args.seconds)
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
