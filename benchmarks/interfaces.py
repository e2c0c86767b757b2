"""Every other way in: bridges beside the direct call, files, commands, the import, and a long run for leaks.

python benchmarks/interfaces.py bridges torch | rules jax | files numpy | commands | leaks torch
"""

import argparse
import compileall
import functools
import gc
import importlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
from costs import resident_bytes
from harness import SIZES, duration, header, layers, race, random_arrays, row, timed
from peers import RATE, RECIPE, optax_optimizer, optax_step, our_step, ours

import unifiedopt as uo
import unifiedopt_backends

PIPELINE = """train_config { optimizer { momentum_optimizer {
  learning_rate { cosine_decay_learning_rate { learning_rate_base: 0.04 total_steps: 25000 } } } } }
"""
UNTUNED = {"8 tensors, 17 thousand values": layers(4, 65), "180 tensors, 11 million values": layers(90, 350)}
NEWER = "muon", "soap", "ademamix", "schedulefreeadamw", "prodigy", "cautious"
NEWER_SIZES = {"8 tensors, 17 thousand values": layers(4, 65), "12 tensors, 1 million values": layers(6, 410)}
FILE_SIZES = {"100 tensors, 40 million values": SIZES["large"], "10,000 tensors of 8 values": [(8,)] * 10_000}


def bridge_steps(weights, gradients):
    """By column. Keras and optax run a bridge inside their own compiled step, so their own AdamW is shown too."""
    if uo.backend() == "jax":
        optimizers = {"bridge": uo.AdamW(RATE).as_optax(), "optax.adamw": optax_optimizer("adamw")}
        return {name: optax_step(optimizer, weights, gradients) for name, optimizer in optimizers.items()}
    tensors = [uo.tensor(gradient) for gradient in gradients]
    if uo.backend() == "tensorflow":
        import keras

        optimizers = {"bridge": uo.AdamW(RATE).as_keras(), "Keras's AdamW": keras.optimizers.AdamW(RATE)}
        return {name: keras_step(optimizer, weights, tensors) for name, optimizer in optimizers.items()}

    def bridge(make=None):
        variables = uo.variables(weights)
        for variable, gradient in zip(variables, tensors):
            (variable * gradient).sum().backward()
        return (make or getattr(uo.AdamW(RATE), f"as_{uo.backend()}"))(variables)

    scheduled, idle = bridge(), bridge()
    scheduler = one_cycle(scheduled)
    drop_in = uo.backend() == "torch" and importlib.import_module("unifiedopt.dropin.torch")
    return {
        "bridge": bridge().step,
        **({"drop-in": bridge(drop_in.AdamW).step} if drop_in else {}),
        "bridge and OneCycleLR": lambda: (scheduled.step(), scheduler.step()),
        "OneCycleLR alone": one_cycle(idle).step,
    }


def one_cycle(optimizer):
    """torch's cycles beta_1 as well as the rate."""
    if uo.backend() == "torch":
        import torch

        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=10**7)
    else:
        import paddle

        optimizer.set_lr_scheduler(scheduler := paddle.optimizer.lr.OneCycleLR(RATE, 10**7))
    optimizer.step()
    return scheduler


def keras_step(optimizer, weights, gradients):
    import keras
    import tensorflow as tf

    variables = [keras.Variable(weight) for weight in weights]
    optimizer.build(variables)
    step = tf.function(lambda g: optimizer.apply(g, variables) and None, jit_compile=True, autograph=False)
    return lambda: step(gradients)


def bridges(backend):
    uo.set_backend(backend)
    for place, (size, shapes) in enumerate(UNTUNED.items()):
        weights, gradients = random_arrays(shapes, 0), random_arrays(shapes, 1, 0.1)
        steps = {"direct": our_step("adamw", weights, gradients)} | bridge_steps(weights, gradients)
        if not place:
            header(backend, *steps)
        row([size, *map(duration, race(steps, 1.5).values())])


def bridge_step(case, weights, gradients):
    optimizer = ours(case)
    if uo.backend() == "jax":
        return optax_step(optimizer.as_optax(), weights, gradients)
    tensors = [uo.tensor(gradient) for gradient in gradients]
    if uo.backend() == "tensorflow":
        return keras_step(optimizer.as_keras(), weights, tensors)
    variables = uo.variables(weights)
    for variable, gradient in zip(variables, tensors):
        (variable * gradient).sum().backward()
    return getattr(optimizer, f"as_{uo.backend()}")(variables).step


def rules(backend):
    """The newer rules. SOAP's time is the mean of ten steps."""
    uo.set_backend(backend)
    header(f"{backend}: direct / bridge", *NEWER_SIZES)
    for case in NEWER:
        cells = []
        for shapes in NEWER_SIZES.values():
            arrays = random_arrays(shapes, 0), random_arrays(shapes, 1, 0.1)
            steps = {"direct": our_step(case, *arrays), "bridge": bridge_step(case, *arrays)}
            times = race(steps, 0.3, getattr(ours(case), "precondition_frequency", 1))
            cells.append(" / ".join(map(duration, times.values())))
        row([case, *cells])


def timed_load(load, backend, small, path):
    uo.set_backend(backend)
    load(small)  # for the imports
    start = time.perf_counter()
    loaded = load(path)  # noqa: F841  (freeing it is not timed)
    return time.perf_counter() - start


def load_times(*arguments):
    """Each in a new process, as when a run resumes. A loop would get back the memory of its last turn, or not, at the
    allocator's whim, and fresh pages cost several times more than copying into them does."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return [
            statistics.median(pool.apply(timed_load, (load, *arguments)) for _ in range(3))
            for load in (uo.load, safetensors.numpy.load_file)
        ]


def files(backend="numpy"):
    uo.set_backend(backend)
    header(f"AdamW on {backend}", "uo.save", "safetensors and fsync", "uo.load", "safetensors")
    with tempfile.TemporaryDirectory() as folder:
        path, plain, small = (Path(folder, f"{name}.safetensors") for name in ("run", "plain", "small"))
        uo.save(small, uo.AdamW(), uo.variables(random_arrays([(1,)], 0)))
        for size, shapes in (UNTUNED | FILE_SIZES).items():
            optimizer, gradients = uo.AdamW(), list(map(uo.tensor, random_arrays(shapes, 1)))
            weights = optimizer.apply_gradients(gradients, uo.variables(random_arrays(shapes, 0)))
            uo.save(path, optimizer, weights)
            arrays = safetensors.numpy.load_file(path)

            def write_plain(arrays=arrays):
                safetensors.numpy.save_file(arrays, plain)
                with plain.open("rb") as file:
                    os.fsync(file.fileno())

            saves = race({"ours": functools.partial(uo.save, path, optimizer, weights), "plain": write_plain}, 1.0)
            row([size, *map(duration, [*saves.values(), *load_times(backend, small, path)])])

        header("uo.from_config", "time")
        filler = "".join(f'input {{ name: "feature {i}" size: {i} }}\n' for i in range(2000))
        own = json.dumps(ours(RECIPE).to_config())
        for name, text in {"short.config": PIPELINE, "long.config": filler + PIPELINE, "own.json": own}.items():
            file = Path(folder, name)
            file.write_text(text)
            seconds = race({"": functools.partial(uo.from_config, file)}, 0.5)[""]
            row([f"{name}, {len(text):,} bytes", duration(seconds)])


def commands():
    header("command", "time")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pipeline.config").write_text(PIPELINE)
        lines = ["backends", "explain nadam", "diff rmsprop torch keras", "inspect pipeline.config"]
        lines += ["compare adam momentum lars --problem rosenbrock --out page.html", "conform"]
        calls = {f"import {name}": ["-c", f"import {name}"] for name in ("numpy", "unifiedopt")}
        calls |= {f"unifiedopt {line}": ["-m", "unifiedopt", *line.split()] for line in lines}
        # As on a first run after pip: no kernel is compiled, and all Python source is.
        for package in (uo, unifiedopt_backends):
            compileall.compile_dir(package.__path__[0], quiet=1)
        environment = os.environ | {"UNIFIEDOPT_CACHE_DIR": folder}
        for name, arguments in calls.items():

            def call(arguments=arguments):
                done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True)
                assert done.returncode == ("diff" in arguments), done.stderr.decode()

            repeats = 9 if name.startswith("import") else 1
            row([f"`{name}`", duration(statistics.median(timed(call, 1) for _ in range(repeats)))])


def leaks(backend):
    uo.set_backend(backend)
    weights, gradients = random_arrays(SIZES["tiny"], 0), random_arrays(SIZES["tiny"], 1, 0.1)
    step = our_step(RECIPE, weights, gradients)
    header(backend, "step", "resident memory", "Python objects")
    for done in np.arange(1, 5) * 25_000:
        seconds = timed(step, 25_000)
        row([f"{done:,} steps", duration(seconds), f"{resident_bytes() / 1e6:.1f} MB", len(gc.get_objects())])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bridges, rules, files, commands, leaks)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("backend", nargs="*")
    args = parser.parse_args()
    parts[args.part](*args.backend)
