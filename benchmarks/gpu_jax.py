"""The case of gpu.py on JAX: the direct call, beside optax in a jitted step that donates only its state."""

import functools

import jax
import jax.numpy as jnp
import optax
from gpu_report import CHECKED_STEPS, Report, require
from harness import Shapes, random_arrays

import unifiedopt as uo

RATE = 1e-3
_results: dict[str, list[jax.Array]] = {}
"""The newest weights of each contender."""


def wait() -> None:
    jax.block_until_ready([weights[-1] for weights in _results.values()])


def _direct(report: Report, shapes: Shapes, optimizer: uo.Optimizer, peer: optax.GradientTransformation) -> None:
    @functools.partial(jax.jit, donate_argnums=1)
    def update(weights, state, gradients):
        updates, state = peer.update(gradients, state, weights)
        return state, optax.apply_updates(weights, updates)  # in this order XLA updates the state where it lies

    def ours() -> None:
        _results["ours"] = optimizer.apply_gradients(gradients, _results["ours"])

    def theirs() -> None:
        nonlocal state
        state, _results["optax"] = update(_results["optax"], state, gradients)

    start, gradients = (jax.device_put(random_arrays(shapes, seed, 0.02)) for seed in range(2))
    state = jax.tree.map(jnp.array, peer.init(start))  # equal arrays cannot both be donated
    _results.update(ours=start, optax=start)
    for _ in range(CHECKED_STEPS):
        ours()
        theirs()
    shares = [jnp.linalg.norm(a - b) / jnp.linalg.norm(b - c) for a, b, c in zip(*_results.values(), start)]
    check = require(float(jnp.stack(shares).max()), 1e-3, "a weight's change")
    report.ratios(check, report.race({"ours": ours, "optax": theirs}), {"optax": 0.9})


def adamw(report: Report, shapes: Shapes, model: str) -> None:
    _direct(report, shapes, uo.AdamW(RATE, like="optax"), optax.adamw(RATE))


def lamb(report: Report, shapes: Shapes, model: str) -> None:
    _direct(report, shapes, uo.Lamb(RATE, like="optax"), optax.lamb(RATE))
