"""Return more than the loss from the loss function. This runs on every backend."""

import numpy as np

import unifiedopt as uo

points = np.random.default_rng(0).normal(size=(200, 2)).astype("float32")
labels = (points[:, 0] > 2 * points[:, 1]).astype("int32")
weight = uo.variables(np.zeros((2, 2), "float32"))


def loss(weight, points, labels):
    logits = uo.ops.matmul(points, weight)
    return uo.ops.cross_entropy(logits, labels), {"logits": logits}


opt = uo.Adam(0.2)
for step in range(41):
    pairs = opt.gradient(loss, weight, uo.tensor(points), uo.tensor(labels), has_aux=True)
    weight = opt.apply_gradients(pairs)
    if step % 10 == 0:
        accuracy = np.mean(uo.to_numpy(pairs.aux["logits"]).argmax(axis=1) == labels)
        print(f"step {step:2}  loss {uo.to_numpy(pairs.loss):.4f}  accuracy {accuracy:.1%}")
