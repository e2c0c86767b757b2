"""Train a small network on handwritten digits. Every backend prints the same losses.

UNIFIEDOPT_BACKEND=torch python examples/digits.py    # or numpy, tensorflow, paddle, jax
"""

import numpy as np
from sklearn.datasets import load_digits

import unifiedopt as uo

EPOCHS, BATCH, TRAINING_IMAGES = 10, 100, 1400


def logits(weights, images):
    hidden = uo.ops.tanh(uo.ops.matmul(images, weights["hidden"]["kernel"]) + weights["hidden"]["bias"])
    return uo.ops.matmul(hidden, weights["output"]["kernel"]) + weights["output"]["bias"]


def loss(weights, images, labels):
    return uo.ops.cross_entropy(logits(weights, images), labels)


def layer(rng, inputs, outputs):
    kernel = rng.normal(scale=inputs**-0.5, size=(inputs, outputs))
    return {"kernel": kernel.astype("float32"), "bias": np.zeros(outputs, "float32")}


def main():
    rng = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    training, held_out = np.split(rng.permutation(len(images)), [TRAINING_IMAGES])

    weights = uo.variables({"hidden": layer(rng, 64, 64), "output": layer(rng, 64, 10)})
    rate = uo.schedules.Cosine(0.03, total_steps=EPOCHS * TRAINING_IMAGES // BATCH, warmup_steps=10)
    opt = uo.AdamW(rate, weight_decay=0.01, exclude_from_weight_decay="bias")

    print(f"backend: {uo.backend()}")
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for batch in rng.permutation(training).reshape(-1, BATCH):
            pairs = opt.gradient(loss, weights, uo.tensor(images[batch]), uo.tensor(labels[batch]))
            weights = opt.apply_gradients(pairs)
            losses.append(uo.to_numpy(pairs.loss))
        print(f"epoch {epoch:2}  loss {np.mean(losses):.4f}")

    predicted = uo.to_numpy(logits(weights, uo.tensor(images[held_out]))).argmax(axis=1)
    print(f"held-out accuracy: {np.mean(predicted == labels[held_out]):.1%}")


if __name__ == "__main__":
    main()
