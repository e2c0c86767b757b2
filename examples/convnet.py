"""Train a convolutional network on handwritten digits. The same script runs on every backend.

UNIFIEDOPT_BACKEND=jax python examples/convnet.py    # or numpy, torch, tensorflow, paddle, mlx
"""

import numpy as np
from sklearn.datasets import load_digits

import unifiedopt as uo
from unifiedopt import ops

BATCH, TRAINING, HELD_OUT = 50, slice(1400), slice(1400, None)
LAYERS = {"first": (3, 3, 1, 16), "second": (3, 3, 16, 32), "output": (2 * 2 * 32, 10)}


def logits(weights, x):
    for layer in weights["first"], weights["second"]:
        x = ops.max_pool(ops.relu(ops.conv(x, layer["kernel"], padding="same") + layer["bias"]), 2)
    return ops.matmul(ops.reshape(x, (x.shape[0], -1)), weights["output"]["kernel"]) + weights["output"]["bias"]


def loss(weights, images, labels):
    return ops.cross_entropy(logits(weights, images), labels)


def initial(rng, shape):
    kernel = rng.normal(scale=np.prod(shape[:-1]) ** -0.5, size=shape)
    return {"kernel": kernel.astype("float32"), "bias": np.zeros(shape[-1], "float32")}


def digits(part):
    images, labels = load_digits(return_X_y=True)
    chosen = np.random.default_rng(0).permutation(len(images))[part]
    return (images[chosen] / 16).astype("float32").reshape(-1, 8, 8, 1), labels[chosen]


def train(steps=150):
    rng = np.random.default_rng(1)
    images, labels = digits(TRAINING)
    weights = uo.variables({name: initial(rng, shape) for name, shape in LAYERS.items()})
    opt = uo.AdamW(uo.schedules.Cosine(0.02, total_steps=steps, warmup_steps=steps // 10), weight_decay=0.01)
    step = opt.compile(loss)

    print(f"backend: {uo.backend()}")
    for count in range(1, steps + 1):
        batch = rng.choice(len(images), BATCH)
        weights, value = step(weights, uo.tensor(images[batch]), uo.tensor(labels[batch]))
        if count % (steps // 10) == 0:
            print(f"step {count:3}  loss {uo.to_numpy(value):.4f}")
    return weights


def main():
    weights = train()
    images, labels = map(uo.tensor, digits(HELD_OUT))
    accuracy = ops.mean(ops.equal(ops.argmax(logits(weights, images), axis=-1), labels))
    print(f"held-out accuracy: {uo.to_numpy(accuracy):.1%}")


if __name__ == "__main__":
    main()
