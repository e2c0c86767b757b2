"""Train a causal transformer to sort digits: after "4 1 7 1 0 =" it writes "0 1 1 4 7". One script for every backend.

UNIFIEDOPT_BACKEND=jax python examples/transformer.py    # or numpy, torch, tensorflow, paddle, mlx
"""

import numpy as np

import unifiedopt as uo
from unifiedopt import ops

DIGITS, EQUALS, IGNORED = 5, 10, -1
BATCH, LENGTH, BLOCKS = 32, 2 * DIGITS, 2
HEADS, DEPTH, WIDTH = 4, 8, 4 * 8


def self_attention(block, x):
    mixed = ops.reshape(ops.matmul(ops.layer_norm(x, **block["norm_1"]), block["qkv"]), (-1, LENGTH, 3 * HEADS, DEPTH))
    heads = ops.transpose(mixed, (0, 2, 1, 3))
    query, key, value = (heads[:, first : first + HEADS] for first in range(0, 3 * HEADS, HEADS))
    attended = ops.transpose(ops.attention(query, key, value, causal=True), (0, 2, 1, 3))
    return ops.matmul(ops.reshape(attended, x.shape), block["out"])


def feed_forward(block, x):
    return ops.matmul(ops.gelu(ops.matmul(ops.layer_norm(x, **block["norm_2"]), block["up"])), block["down"])


def logits(weights, tokens):
    x = ops.embedding(weights["tokens"], tokens) + weights["positions"]
    for block in weights["blocks"]:
        x = x + self_attention(block, x)
        x = x + feed_forward(block, x)
    return ops.matmul(ops.layer_norm(x, **weights["norm"]), weights["head"])


def loss(weights, tokens, labels):
    return ops.cross_entropy(logits(weights, tokens), labels, ignore_index=IGNORED)


def initial(rng):
    def matrix(rows, columns):
        return rng.normal(scale=rows**-0.5, size=(rows, columns)).astype("float32")

    def norm():
        return {"scale": np.ones(WIDTH, "float32"), "bias": np.zeros(WIDTH, "float32")}

    def block():
        attention = {"norm_1": norm(), "qkv": matrix(WIDTH, 3 * WIDTH), "out": matrix(WIDTH, WIDTH)}
        return attention | {"norm_2": norm(), "up": matrix(WIDTH, 2 * WIDTH), "down": matrix(2 * WIDTH, WIDTH)}

    inputs = {"tokens": matrix(EQUALS + 1, WIDTH), "positions": matrix(LENGTH, WIDTH)}
    return inputs | {"blocks": [block() for _ in range(BLOCKS)], "norm": norm(), "head": matrix(WIDTH, 10)}


def examples(rng, count):
    """Tokens, and the one that follows each. The question is random, so only the answer has labels."""
    question = rng.integers(10, size=(count, DIGITS))
    answer = np.sort(question)
    tokens = np.hstack([question, np.full((count, 1), EQUALS), answer[:, :-1]])
    return uo.tensor(tokens), uo.tensor(np.hstack([np.full_like(question, IGNORED), answer]))


def train(steps=200):
    rng = np.random.default_rng(0)
    weights = uo.variables(initial(rng))
    rate = uo.schedules.Cosine(0.01, total_steps=steps, warmup_steps=steps // 10)
    opt = uo.AdamW(rate, weight_decay=0.01, exclude_from_weight_decay="norm", global_clip_norm=1.0)
    step = opt.compile(loss)

    print(f"backend: {uo.backend()}")
    for count in range(1, steps + 1):
        weights, value = step(weights, *examples(rng, BATCH))
        if count % (steps // 10) == 0:
            print(f"step {count:3}  loss {uo.to_numpy(value):.4f}")
    return weights


def main():
    weights = train()
    tokens, labels = examples(np.random.default_rng(1), 200)
    is_right = ops.equal(ops.argmax(logits(weights, tokens), axis=-1), labels)[:, DIGITS:]
    print(f"held-out accuracy: {uo.to_numpy(ops.mean(ops.min(is_right, axis=1))):.1%} of lists wholly sorted")


if __name__ == "__main__":
    main()
