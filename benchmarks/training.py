"""A whole training step, `opt.compile`, beside the framework's own loop with AdamW.

python benchmarks/training.py torch
"""

import argparse
import functools

from harness import SIZES, duration, header, race, random_arrays, row
from peers import RATE

import unifiedopt as uo

BATCH = 32


def loss(weights, x):
    for kernel, bias in zip(weights[::2], weights[1::2]):
        x = uo.ops.tanh(uo.ops.matmul(x, kernel) + bias)
    return uo.ops.mean(x * x)


def our_loop(weights, x):
    step, held = uo.AdamW(RATE).compile(loss), [uo.variables(weights)]

    def run():
        held[0], value = step(held[0], x)
        wait(value)

    return run


def wait(value):
    if hasattr(value, "block_until_ready"):
        value.block_until_ready()


def compiled_modes(make_step):
    import tensorflow as tf

    return {
        mode: tf.function(make_step(), jit_compile=mode == "XLA", autograph=False) for mode in ("tf.function", "XLA")
    }


def torch_loop(weights, x):
    import torch

    parameters = uo.variables(weights)
    optimizer = torch.optim.AdamW(parameters, RATE, fused=True)
    return {"fused": lambda: (optimizer.zero_grad(), loss(parameters, x).backward(), optimizer.step())}


def paddle_loop(weights, x):
    import paddle

    parameters = uo.variables(weights)
    optimizer = paddle.optimizer.AdamW(RATE, parameters=parameters)
    return {"default": lambda: (optimizer.clear_grad(False), loss(parameters, x).backward(), optimizer.step())}


def tensorflow_loop(weights, x):
    import keras
    import tensorflow as tf

    def make_step():
        variables, optimizer = uo.variables(weights), keras.optimizers.AdamW(RATE)
        optimizer.build(variables)

        def step():
            with tf.GradientTape() as tape:
                value = loss(variables, x)
            optimizer.apply(tape.gradient(value, variables), variables)
            return value

        return step

    return compiled_modes(make_step)


def jax_loop(weights, x):
    import jax
    import optax

    transformation = optax.adamw(RATE)

    def make_step(order):
        """Donated memory goes to the first result of its shape, so the order of the results matters."""

        @functools.partial(jax.jit, donate_argnums=1)
        def update(parameters, state, x):
            value, gradients = jax.value_and_grad(loss)(parameters, x)
            updates, state = transformation.update(gradients, state, parameters)
            return (optax.apply_updates(parameters, updates), state)[::order], value

        held = [parameters := uo.variables(weights), transformation.init(parameters)]

        def step():
            held[::order], value = update(*held, x)
            value.block_until_ready()

        return step

    return {"weights returned first": make_step(1), "state first": make_step(-1)}


LOOPS = {"torch": torch_loop, "paddle": paddle_loop, "tensorflow": tensorflow_loop, "jax": jax_loop}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", choices=LOOPS)
    parser.add_argument("--sizes", default=",".join(SIZES))
    args = parser.parse_args()
    uo.set_backend(args.backend)
    header(args.backend, "ours", "speed-up over each native mode")
    for size in args.sizes.split(","):
        shapes = SIZES[size]
        # At this scale the signal neither dies out, which would time denormal numbers, nor saturates.
        weights = [a * (1.1 / len(a) ** 0.5 if a.ndim == 2 else 0.05) for a in random_arrays(shapes, 0)]
        x = uo.tensor(random_arrays([(BATCH, shapes[0][0])], 1)[0])
        times = race({"ours": our_loop(weights, x)} | LOOPS[args.backend](weights, x), 4.0)
        ours = times.pop("ours")
        row([size, duration(ours), ", ".join(f"{time / ours:.2f}× ({mode})" for mode, time in times.items())])
