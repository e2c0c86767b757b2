"""What a step costs besides time per value: the first call, extra memory, and growth with the model.

python benchmarks/costs.py
"""

import itertools
import math
import os
import resource
import subprocess
import sys
import tempfile
import tracemalloc

import numpy as np
from harness import SIZES, duration, header, layers, race, row, timed
from peers import RECIPE, our_step

import unifiedopt as uo

GROWTH = (500, 48), (5000, 48), (15000, 48), (50, 895), (50, 2830)
"""Layers and their width: more and more tensors, then "large" and ten times that."""


def step_on(shapes, case="adamw"):
    ones = [np.ones(shape, np.float32) for shape in shapes]
    return our_step(case, ones, ones)


def in_new_process(*arguments, cache):
    environment = os.environ | {"UNIFIEDOPT_CACHE_DIR": cache, "TF_CPP_MIN_LOG_LEVEL": "2"}
    command = [sys.executable, __file__, *arguments]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.split()


def first_step(backend, case, size):
    uo.set_backend(backend)
    print(timed(step_on(SIZES[size], case), 1))


def growth(backend, count, width):
    """Seconds for the first and for a later step, and the growth of the process over the model's size."""
    uo.set_backend(backend)
    step_on(SIZES["tiny"])()
    shapes = layers(int(count), int(width))
    step = step_on(shapes)
    before = resident_bytes()
    first, later = timed(step, 1), race({"": step}, 1.0)[""]
    print(first, later, (resident_bytes() - before) / (4 * sum(map(math.prod, shapes))))


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def main():
    header("first step", "AdamW, tiny: empty cache", "cached", "recipe, many: empty cache", "cached")
    for backend in ("numpy", "torch", "paddle", "jax", "tensorflow"):
        cells = []
        for case, size in (("adamw", "tiny"), (RECIPE, "many")):
            with tempfile.TemporaryDirectory() as cache:
                cells += [float(in_new_process("first_step", backend, case, size, cache=cache)[0]) for _ in range(2)]
        row([backend, *map(duration, cells)])

    header(
        "AdamW", "model", "first step", "later steps", "per tensor", "per value", "memory beyond model and gradients"
    )
    with tempfile.TemporaryDirectory() as cache:
        for backend, (count, width) in itertools.product(("torch", "tensorflow", "jax"), GROWTH):
            first, later, memory = map(float, in_new_process("growth", backend, str(count), str(width), cache=cache))
            values = sum(map(math.prod, layers(count, width)))
            name = f"{2 * count:,} tensors, {values / 1e6:.3g} million values"
            shares = f"{later / count * 5e5:,.1f} µs", f"{later / values * 1e9:.2f} ns"
            row([backend, name, duration(first), duration(later), *shares, f"{memory:.2f} × model"])

    header("NumPy, large", "allocated during a step")
    for case in ("adamw", "lamb", "adafactor", RECIPE):
        step = step_on(SIZES["large"], case)
        step()
        tracemalloc.start()
        step()
        row(
            [case, f"{tracemalloc.get_traced_memory()[1] / (4 * sum(map(math.prod, SIZES['large']))):.3%} of the model"]
        )
        tracemalloc.stop()


if __name__ == "__main__":
    {"first_step": first_step, "growth": growth}[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
