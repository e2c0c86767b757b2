"""Predict clicks with sparse embeddings: Ftrl trains the wide part, and lazy Adam the deep part.

The data are synthetic, and every backend prints the same figures.

UNIFIEDOPT_BACKEND=torch python examples/wide_and_deep.py    # or numpy, tensorflow, paddle, jax
"""

import numpy as np

import unifiedopt as uo

IDS, ACTIVE_IDS, FIELDS, WIDTH, BATCH, STEPS = 5000, 200, 4, 8, 128, 100


def clicks(rng, appeal, count):
    """Each example has one id in each field. Most rows of the tables are never looked up."""
    ids = rng.integers(ACTIVE_IDS, size=(count, FIELDS))
    clicked = rng.logistic(size=count) < appeal[ids].sum(axis=1)
    return uo.tensor(ids), uo.tensor(clicked.astype("float32"))


def loss(weights, ids, clicked):
    wide = uo.ops.sum(uo.ops.embedding(weights["wide"], ids, sparse=True), axis=(1, 2))
    deep = weights["deep"]
    features = uo.ops.reshape(uo.ops.embedding(deep["table"], ids, sparse=True), (-1, FIELDS * WIDTH))
    hidden = uo.ops.tanh(uo.ops.matmul(features, deep["kernel"]))
    return uo.ops.binary_cross_entropy(wide + uo.ops.matmul(hidden, deep["head"]), clicked)


def main():
    rng = np.random.default_rng(0)
    appeal = rng.normal(scale=2, size=ACTIVE_IDS) * (rng.random(ACTIVE_IDS) < 0.5)
    held_out = clicks(rng, appeal, 2000)

    shapes = {"table": (IDS, WIDTH), "kernel": (FIELDS * WIDTH, 16), "head": (16,)}
    deep = {name: rng.normal(scale=0.1, size=shape).astype("float32") for name, shape in shapes.items()}
    weights = uo.variables({"wide": np.zeros((IDS, 1), "float32"), "deep": deep})

    wide_optimizer = uo.Ftrl(0.5, initial_accumulator_value=1e-3, l1=0.02, lazy=True)
    opt = uo.Adam(0.01, groups=[uo.Group("^wide", wide_optimizer), uo.Group("^deep", lazy="table")])

    print(f"backend: {uo.backend()}")
    for step in range(1, STEPS + 1):
        weights = opt.apply_gradients(opt.gradient(loss, weights, *clicks(rng, appeal, BATCH)))
        if step == 1 or step % 20 == 0:
            print(f"step {step:3}  held-out loss {uo.to_numpy(loss(weights, *held_out)):.4f}")

    trained = uo.to_numpy(weights)
    print(f"deep rows that moved: {np.any(trained['deep']['table'] != deep['table'], axis=1).sum()} of {IDS}")
    print(f"wide weights that are not 0: {np.count_nonzero(trained['wide'])} of {IDS}")


if __name__ == "__main__":
    main()
