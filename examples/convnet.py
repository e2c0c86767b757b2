"""Train a convolutional network on handwritten digits. The same script runs on every backend.

UNIFIEDOPT_BACKEND=jax python examples/convnet.py    # or numpy, torch, tensorflow, paddle, mlx
"""

import numpy as np
from sklearn.datasets import load_digits

import unifiedopt as uo
from unifiedopt import ops

BATCH, TRAINING_IMAGES = 50, 1400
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


def main(steps=150):
    rng = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32").reshape(-1, 8, 8, 1)
    training, held_out = np.split(rng.permutation(len(images)), [TRAINING_IMAGES])

    weights = uo.variables({name: initial(rng, shape) for name, shape in LAYERS.items()})
    opt = uo.AdamW(uo.schedules.Cosine(0.02, total_steps=steps, warmup_steps=steps // 10), weight_decay=0.01)
    step = opt.compile(loss)

    print(f"backend: {uo.backend()}")
    for count in range(1, steps + 1):
        batch = rng.choice(training, BATCH)
        weights, value = step(weights, uo.tensor(images[batch]), uo.tensor(labels[batch]))
        if count % (steps // 10) == 0:
            print(f"step {count:3}  loss {uo.to_numpy(value):.4f}")

    predicted = ops.argmax(logits(weights, uo.tensor(images[held_out])), axis=-1)
    accuracy = ops.mean(ops.equal(predicted, uo.tensor(labels[held_out])))
    print(f"held-out accuracy: {uo.to_numpy(accuracy):.1%}")


if __name__ == "__main__":
    main()
