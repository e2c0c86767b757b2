"""How soon each rule reaches the held-out loss of tuned, fused torch AdamW. No rule gets groups.

python benchmarks/time_to_loss.py search found.json   # tunes, and finds each rule's steps; any load will do
python benchmarks/time_to_loss.py clock found.json    # repeats those runs and times them; needs a quiet machine

Every rule gets seven trials on one seed and the validation data: five rates, then two values of one more option.
AdamW's trials are of full length, and the others' of half. The figures are means of three other seeds on the test data.
"""

import argparse
import bisect
import functools
import json
import math
import statistics
import time
from pathlib import Path

import torch
from harness import duration, header, row
from tasks import TASKS

import unifiedopt as uo

STEPS, SEEDS = 400, (1, 2, 3)
LADDER = (100, 120, 140, 160, 180, 200, 220, 240, 280, 320, 360, 400)
BASELINE = "torch AdamW, fused"
RULES = {  # the rule, the middle of its rates, and the other option that is tried
    BASELINE: (None, 0.016, "beta_2", (0.95, 0.99)),
    "Muon": (uo.Muon, 0.04, "momentum", (0.8, 0.9)),
    "NorMuon, Polar Express": (
        functools.partial(uo.Muon, normuon=True, ns_coefficients="polar_express"), 0.04, "momentum", (0.8, 0.9),
    ),
    "SOAP": (uo.SOAP, 0.03, "beta_1", (0.8, 0.9)),
    "cautious AdamW": (functools.partial(uo.AdamW, cautious=True), 0.016, "beta_2", (0.95, 0.99)),
    "AdEMAMix": (functools.partial(uo.AdEMAMix, beta_3=0.999), 0.016, "beta_2", (0.95, 0.99)),
    "schedule-free AdamW": (uo.ScheduleFreeAdamW, 0.03, "beta_2", (0.95, 0.99)),
    "Prodigy": (uo.Prodigy, 2.0, "beta_2", (0.95, 0.99)),
}  # fmt: skip


def train(task, name, steps, seed, data, rate, **options):
    """The held-out loss, and the seconds of training. The rate rises for a tenth of the steps, then falls to 0."""
    torch.manual_seed(seed)
    model, rule, warmup = task.model(), RULES[name][0], steps // 10

    def factor(step):
        return min((step + 1) / warmup, (steps - step) / (steps - warmup))

    if rule is uo.ScheduleFreeAdamW:
        opt, schedule = rule(rate, warmup_steps=warmup, **options).as_torch(model), None
    else:
        betas = 0.9, options.get("beta_2", 0.999)
        native = functools.partial(torch.optim.AdamW, model.parameters(), rate, betas, fused=True)
        opt = rule(rate, **options).as_torch(model) if rule else native()
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, factor)
    start = time.perf_counter()
    for _ in range(steps):
        opt.zero_grad()
        model(task.batch()).backward()
        opt.step()
        if schedule:
            schedule.step()
    seconds = time.perf_counter() - start
    if not schedule:
        opt.eval()
    with torch.no_grad():
        loss = float(model(data))
    return loss if math.isfinite(loss) else math.inf, seconds


def tuned(task, name):
    _, middle, option, values = RULES[name]
    steps, trials = STEPS if name == BASELINE else STEPS // 2, []

    def best(*candidates):
        trials.extend((train(task, name, steps, 0, task.validation, **one)[0], one) for one in candidates)
        return min(trials, key=lambda trial: trial[0])[1]

    chosen = best(*({"rate": middle * 2.0**power} for power in range(-2, 3)))
    return best(*(chosen | {option: value} for value in values))


def search(task):
    """Each rule's settings, and the fewest steps of the ladder at which it reaches AdamW's loss."""
    found = {}

    def loss(name, steps):
        return statistics.mean(train(task, name, steps, seed, task.test, **found[name]["options"])[0] for seed in SEEDS)

    for name in RULES:
        found[name] = {"options": tuned(task, name), "steps": STEPS}
        if name == BASELINE:
            target = loss(name, STEPS)
        else:
            rung = bisect.bisect_left(LADDER[:-1], True, key=lambda steps: loss(name, steps) <= target)
            found[name]["steps"] = LADDER[rung]
        print(name, found[name], flush=True)
    return found


def clock(task, found):
    """The rules take turns, so that a slow spell of the machine hits them all."""
    runs = {name: [] for name in found}
    for name, own in found.items():
        train(task, name, 20, 0, task.test, **own["options"])  # loads the kernels
    for seed in SEEDS:
        for name, own in found.items():
            runs[name].append(train(task, name, own["steps"], seed, task.test, **own["options"]))
    header("rule", "tuned to", "steps", "held-out loss (range)", "a step", "sooner by the clock")
    target, slowest = map(statistics.mean, zip(*runs[BASELINE]))
    for name, own in found.items():
        losses, times = zip(*runs[name])
        loss, seconds = statistics.mean(losses), statistics.mean(times)
        settings = ", ".join(f"{key} {value:g}" for key, value in own["options"].items())
        gain = f"{slowest / seconds:.2f}×" if loss <= target else "not reached"
        spread = f"{loss:.3f} ({min(losses):.3f}–{max(losses):.3f})"
        row([name, settings, own["steps"], spread, duration(seconds / own["steps"]), gain])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("search", "clock"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    if args.what == "search":
        args.file.write_text(json.dumps({name: search(TASKS[name]()) for name in args.tasks}, indent=1))
    else:
        for name in args.tasks:
            print(f"\n{name}")
            clock(TASKS[name](), json.loads(args.file.read_text())[name])
