"""Every other way in: bridges beside the direct call, files, commands, the import, and a long run for leaks.

python benchmarks/interfaces.py bridges torch | files | commands | leaks torch
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from costs import resident_bytes
from harness import SIZES, duration, header, layers, race, random_arrays, row, timed
from peers import RATE, RECIPE, optax_optimizer, optax_step, our_step, ours

import unifiedopt as uo

PIPELINE = """train_config { optimizer { momentum_optimizer {
  learning_rate { cosine_decay_learning_rate { learning_rate_base: 0.04 total_steps: 25000 } } } } }
"""
UNTUNED = {"8 tensors, 17 thousand values": layers(4, 65), "180 tensors, 11 million values": layers(90, 350)}


def bridge_step(weights, gradients):
    optimizer, variables = uo.AdamW(RATE), uo.variables(weights)
    tensors = [uo.tensor(gradient) for gradient in gradients]
    if uo.backend() == "jax":
        return optax_step(optimizer.as_optax(), weights, gradients)
    if uo.backend() == "tensorflow":
        return keras_step(optimizer.as_keras(), weights, tensors)
    for variable, gradient in zip(variables, tensors):
        (variable * gradient).sum().backward()
    return (optimizer.as_torch if uo.backend() == "torch" else optimizer.as_paddle)(variables).step


def keras_step(optimizer, weights, gradients):
    import keras
    import tensorflow as tf

    variables = [keras.Variable(weight) for weight in weights]
    optimizer.build(variables)
    step = tf.function(lambda g: optimizer.apply(g, variables) and None, jit_compile=True, autograph=False)
    return lambda: step(gradients)


def bridges(backend):
    """Keras and optax run a bridge inside their own compiled step, so there their own AdamW is shown as well."""
    uo.set_backend(backend)
    header(backend, "direct", "bridge", "own AdamW through the same interface")
    for size, shapes in UNTUNED.items():
        weights, gradients = random_arrays(shapes, 0), random_arrays(shapes, 1, 0.1)
        steps = {"direct": our_step("adamw", weights, gradients), "bridge": bridge_step(weights, gradients)}
        if backend == "jax":
            steps["own"] = optax_step(optax_optimizer("adamw"), weights, gradients)
        if backend == "tensorflow":
            import keras

            steps["own"] = keras_step(keras.optimizers.AdamW(RATE), weights, list(map(uo.tensor, gradients)))
        row([size, *map(duration, race(steps, 1.5).values())])


def files():
    header("AdamW on NumPy", "uo.save", "safetensors and fsync", "uo.load", "safetensors")
    with tempfile.TemporaryDirectory() as folder:
        path, plain = Path(folder, "run.safetensors"), Path(folder, "plain.safetensors")
        for size, shapes in (UNTUNED | {"large": SIZES["large"]}).items():
            optimizer, weights = uo.AdamW(), random_arrays(shapes, 0)
            optimizer.apply_gradients(random_arrays(shapes, 1), weights)
            uo.save(path, optimizer, weights)
            arrays = safetensors.numpy.load_file(path)

            def write_plain(arrays=arrays):
                safetensors.numpy.save_file(arrays, plain)
                with plain.open("rb") as file:
                    os.fsync(file.fileno())

            steps = {
                "save": lambda optimizer=optimizer, weights=weights: uo.save(path, optimizer, weights),
                "plain save": write_plain,
                "load": lambda: uo.load(path),
                "plain load": lambda: safetensors.numpy.load_file(plain),
            }
            row([size, *map(duration, race(steps, 1.0).values())])

        header("uo.from_config", "time")
        filler = "".join(f'input {{ name: "feature {i}" size: {i} }}\n' for i in range(2000))
        own = json.dumps(ours(RECIPE).to_config())
        for name, text in {"short.config": PIPELINE, "long.config": filler + PIPELINE, "own.json": own}.items():
            file = Path(folder, name)
            file.write_text(text)
            time = race({"": lambda file=file: uo.from_config(file)}, 0.5)[""]
            row([f"{name}, {len(text):,} bytes", duration(time)])


def commands():
    header("command", "time")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pipeline.config").write_text(PIPELINE)
        lines = ["backends", "explain nadam", "diff rmsprop torch keras", "inspect pipeline.config"]
        lines += ["compare adam momentum lars --problem rosenbrock --out page.html", "conform"]
        calls = {f"import {name}": ["-c", f"import {name}"] for name in ("numpy", "unifiedopt")}
        calls |= {f"unifiedopt {line}": ["-m", "unifiedopt", *line.split()] for line in lines}
        environment = os.environ | {"UNIFIEDOPT_CACHE_DIR": folder}  # as on a first run
        for name, arguments in calls.items():

            def call(arguments=arguments):
                done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True)
                assert done.returncode == ("diff" in arguments), done.stderr.decode()

            row([f"`{name}`", duration(timed(call, 1))])


def leaks(backend):
    uo.set_backend(backend)
    weights, gradients = random_arrays(SIZES["tiny"], 0), random_arrays(SIZES["tiny"], 1, 0.1)
    step = our_step(RECIPE, weights, gradients)
    header(backend, "step", "resident memory", "Python objects")
    for done in np.arange(1, 5) * 25_000:
        time = timed(step, 25_000)
        row([f"{done:,} steps", duration(time), f"{resident_bytes() / 1e6:.1f} MB", len(gc.get_objects())])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bridges, files, commands, leaks)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("backend", nargs="*")
    args = parser.parse_args()
    parts[args.part](*args.backend)
