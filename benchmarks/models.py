"""Real models, trained side by side with the framework's own optimizer. Exits with 1 if the losses part.

python benchmarks/models.py distilgpt2 | keras | paddle | mlx
"""

import argparse
import copy
import inspect
import statistics
import sys
import time

import numpy as np
from harness import duration, header, row

import unifiedopt as uo

TOLERANCE = 1e-3
"""Relative, on each loss. Training amplifies the last-digit differences between two float32 implementations."""


def distilgpt2():
    """Warm-up, global clipping and AdamW without decay on biases and norms, on Python's own source as text."""
    import torch
    import transformers

    name, steps, warmup, no_decay = "distilbert/distilgpt2", 30, 10, ["bias", "ln_"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(inspect.getsource(statistics), return_tensors="pt", verbose=False).input_ids
    batches = tokens[0, : steps * 128].reshape(steps, 2, 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()  # no dropout, so that the runs compare
    twin = copy.deepcopy(model)

    optimizer = uo.AdamW(
        lambda step: 5e-5 * min(1, step / warmup), global_clip_norm=1.0, exclude_from_weight_decay=no_decay
    )
    groups = {0.01: [], 0.0: []}
    for key, parameter in twin.named_parameters():
        groups[0.0 if any(part in key for part in no_decay) else 0.01].append(parameter)
    native = torch.optim.AdamW([{"params": p, "weight_decay": d} for d, p in groups.items()], 5e-5, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(native, lambda step: min(1, step / warmup))

    def ours(step):
        pairs = optimizer.gradient(lambda m: m(batches[step], labels=batches[step]).loss, model)
        optimizer.apply_gradients(pairs)
        return pairs.loss

    def theirs(step):
        native.zero_grad()
        loss = twin(batches[step], labels=batches[step]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0, foreach=True)
        native.step()
        scheduler.step()
        return loss.detach()

    return steps, ours, theirs


def images(shape):
    random = np.random.default_rng(0)
    return random.standard_normal(shape, np.float32), random.integers(0, 10, shape[0])


def keras_mobilenet():
    import keras

    x, y = images((16, 64, 64, 3))
    models = [keras.applications.MobileNet((64, 64, 3), 0.5, dropout=0, weights=None, classes=10) for _ in range(2)]
    models[1].set_weights(models[0].get_weights())
    optimizers = uo.Momentum(1e-6, like="keras").as_keras(), keras.optimizers.SGD(1e-6, momentum=0.9)
    for model, optimizer in zip(models, optimizers):
        model.compile(optimizer, "sparse_categorical_crossentropy")
    return 12, *(lambda step, model=model: model.train_on_batch(x, y) for model in models)


def paddle_resnet():
    import paddle

    x, y = map(paddle.to_tensor, images((8, 3, 64, 64)))
    model, twin = (paddle.vision.models.resnet18(num_classes=10) for _ in range(2))
    twin.set_state_dict(model.state_dict())
    optimizer = uo.Momentum(1e-4, weight_decay=1e-4)
    native = paddle.optimizer.Momentum(1e-4, parameters=twin.parameters(), weight_decay=1e-4, use_multi_tensor=True)

    def ours(step):
        pairs = optimizer.gradient(lambda m: paddle.nn.functional.cross_entropy(m(x), y), model)
        optimizer.apply_gradients(pairs)
        return pairs.loss

    def theirs(step):
        native.clear_grad(False)
        loss = paddle.nn.functional.cross_entropy(twin(x), y)
        loss.backward()
        native.step()
        return loss

    return 12, ours, theirs


def mlx_transformer():
    """MLX's side is compiled whole, as its manual advises."""
    import mlx.core as mx
    from mlx import nn, optimizers

    def make():
        mx.random.seed(0)
        return nn.Sequential(nn.Embedding(512, 128), nn.TransformerEncoder(2, 128, 4), nn.Linear(128, 512))

    tokens = mx.array(np.random.default_rng(0).integers(0, 512, (4, 33)))
    model, twin, optimizer, native = make(), make(), uo.AdamW(1e-3, like="mlx"), optimizers.AdamW(1e-3)

    def loss(model, tokens):
        embed, encode, decode = model.layers
        logits = decode(encode(embed(tokens[:, :-1]), "causal"))
        return nn.losses.cross_entropy(logits, tokens[:, 1:], reduction="mean")

    def update(tokens):
        value, gradients = nn.value_and_grad(twin, loss)(twin, tokens)
        native.update(twin, gradients)
        return value

    native.init(twin.trainable_parameters())
    state, step = [twin.state, native.state], optimizer.compile(loss)
    compiled = mx.compile(update, state, state)

    def theirs(_):
        mx.eval(value := compiled(tokens), state)
        return value

    return 12, lambda _: step(model, tokens)[1], theirs


MODELS = {"distilgpt2": distilgpt2, "keras": keras_mobilenet, "paddle": paddle_resnet, "mlx": mlx_transformer}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    model_name = parser.parse_args().model
    count, *contenders = MODELS[model_name]()
    losses, times = np.zeros((2, count)), np.zeros((2, count))
    for number in range(count):
        for side, contender in enumerate(contenders):
            start = time.perf_counter()
            losses[side, number] = float(contender(number))
            times[side, number] = time.perf_counter() - start
    gap, (our_time, their_time) = np.max(np.abs(losses[0] / losses[1] - 1)), np.median(times[:, 2:], axis=1)
    header("model", "steps", "loss", "largest relative gap", "ours", "native", "speed-up")
    progress = f"{losses[0, 0]:.3f} → {losses[0, -1]:.3f}"
    row(
        [
            model_name,
            count,
            progress,
            f"{gap:.0e}",
            *map(duration, (our_time, their_time)),
            f"{their_time / our_time:.2f}×",
        ]
    )
    sys.exit(0 if gap < TOLERANCE else 1)
