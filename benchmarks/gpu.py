"""Checks and then times the step on a GPU, on the shapes of public models, beside its peers.

python benchmarks/gpu.py [--cases adamw,muon] [--device cpu]

A ratio is the peer's time over ours. A failed check exits with 1; a missed goal is only shown. It needs 60 GB on
the card. With --device cpu the shapes are scaled down, and the goals do not apply.
"""

import argparse
import functools
import importlib.util
import os
import sys
import time

from gpu_report import COLUMNS, Report
from gpu_shapes import MODELS
from harness import header

SHRINK = 16
TABLE, ROWS = 5_000_000, 65_536
TIME_LIMIT = 420
"""Seconds, after which no case is begun."""

ON_TORCH = {
    "adamw": MODELS,
    "momentum": MODELS,
    "host": ["mlp"],
    "graph": ["mlp"],
    "compact": ["llama1b"],
    "muon": ["gpt2", "llama1b"],
    "lazy": ["uniform", "zipf"],
    "adafactor": ["llama1b"],
    "backward": ["llama1b"],
}
ON_JAX = {"jax-adamw": ["mlp", "gpt2"], "jax-lamb": ["mlp", "gpt2"]}


def on_torch(device: str):
    import gpu_torch
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. To try the script on small shapes, pass --device cpu.")
    gpu_torch.device = device
    if device == "cpu":
        return gpu_torch, f"torch {torch.__version__} on the CPU", lambda: None, lambda: None
    name = f"torch {torch.__version__} on {torch.cuda.get_device_name()}"
    return gpu_torch, name, torch.cuda.synchronize, torch.cuda.empty_cache


def on_jax(device: str):
    if missing := [name for name in ("jax", "optax") if importlib.util.find_spec(name) is None]:
        return f"{missing[0]} is not installed"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # it shares the card with torch
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    import gpu_jax
    import jax

    if device == "cuda" and jax.default_backend() == "cpu":
        return "the installed JAX finds no GPU"
    return gpu_jax, f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", gpu_jax.wait, lambda: None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--cases", default=",".join([*ON_TORCH, *ON_JAX]), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, help="spent on timing each case; default 1.5, and 0.1 on a CPU")
    args, start = parser.parse_args(), time.perf_counter()
    chosen, on_card, failures = args.cases.split(","), args.device == "cuda", []
    if unknown := [case for case in chosen if case not in ON_TORCH | ON_JAX]:
        parser.error(f"there is no case {unknown[0]!r}")
    shrink = 1 if on_card else SHRINK

    for cases, load in ((ON_TORCH, on_torch), (ON_JAX, on_jax)):
        if not (own := [case for case in cases if case in chosen]):
            continue
        if isinstance(framework := load(args.device), str):
            print(f"\nNot run, since {framework}: {', '.join(own)}.")
            continue
        module, title, wait, free_memory = framework
        report = Report(on_card, args.seconds or (1.5 if on_card else 0.1), wait)
        print(f"\n{title}")
        header(*COLUMNS)
        for case, model in [(name, model) for name in own for model in cases[name]]:
            if on_card and time.perf_counter() - start > TIME_LIMIT:
                report.failures.append(f"{case} on {model} (out of time; run it with --cases)")
                continue
            shapes = MODELS[model](shrink) if model in MODELS else [(TABLE // shrink**2, 64), (ROWS // shrink, 64)]
            function = getattr(module, case.removeprefix("jax-"))
            report.run(case, model, functools.partial(function, report, shapes, model))
            free_memory()
        failures += report.failures

    outcome = f"Failed: {'; '.join(failures)}" if failures else "Every check that ran has passed"
    print(f"\n{outcome}. It took {time.perf_counter() - start:.0f} s.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
