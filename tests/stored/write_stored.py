"""Wrote `files/`. Run it on commit d2ed3db only, with all five backends and Flax installed:

    git worktree add ../released d2ed3db
    pip install "../released[all]" flax
    python tests/stored/write_stored.py NEW_FOLDER

The files stand for those that users hold, so they are never written again: if a test of one fails, the library is
wrong. To cover more, add a run, write a new folder, and copy only that run's files from it.

`expected/` holds what that commit sees when it opens each file, and what it reaches when it goes on. The frameworks
were NumPy 2.4.6, torch 2.13.0, TensorFlow 2.22.1, Paddle 3.3.1 and JAX 0.10.2.
"""

import os
import subprocess
import sys
from pathlib import Path

from stored_runs import CHECKPOINTS, CONFIGS, CONFORM, RULES, STATE_DICT, ModelAsPlainWeights
from stored_support import assert_same, write_json
from stored_trainers import KERAS, KERAS_MODEL, OPTAX, PADDLE, TORCH, TORCH_MODEL

import unifiedopt as uo

RUNS = {
    "numpy": [RULES, *CHECKPOINTS, STATE_DICT, *CONFIGS],
    "torch": TORCH,
    "tensorflow": KERAS,
    "paddle": PADDLE,
    "jax": OPTAX,
}


def record(run, folder):
    run.open(folder / run.file)
    resumed = run.go_on()
    write_json(run.expected_in(folder), resumed)
    return resumed


def write(run, folder):
    run.begin()
    for call in range(run.stop):
        run.step(call)
    run.store(folder / run.file)
    unbroken = run.go_on()
    assert_same(record(run, folder), unbroken)


def main(folder):
    os.environ["JAX_ENABLE_X64"] = "1"
    folder.mkdir()
    (folder / "expected").mkdir()
    for backend, runs in RUNS.items():
        uo.set_backend(backend)
        for run in runs:
            print(run, flush=True)
            write(run, folder)
    uo.set_backend("numpy")
    for run in TORCH_MODEL, KERAS_MODEL:
        record(ModelAsPlainWeights(run), folder)
    conform = [sys.executable, "-m", "unifiedopt", "conform", *CONFORM, "--json", "conformance.json"]
    subprocess.run(conform, cwd=folder, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
