"""What some features cost on torch, with AdamW, beside the plain step and torch's fastest way to do the same.

python benchmarks/features.py
"""

import itertools

import numpy as np
import torch
from harness import duration, header, layers, race, random_arrays, row

import unifiedopt.dropin.torch as optim

SIZES = {"8 tensors, 17 thousand values": layers(4, 65), "180 tensors, 11 million values": layers(90, 350)}


def weights_with_gradients(shapes, convert=torch.tensor):
    weights = [convert(array).requires_grad_() for array in random_arrays(shapes, 0)]
    for weight, array in zip(weights, random_arrays(shapes, 1, 0.1)):
        weight.grad = convert(array)
    return weights


def plain(shapes):
    return [module.AdamW(weights_with_gradients(shapes), fused=True).step for module in (optim, torch.optim)]


def tracked_norms(shapes):
    native = torch.optim.AdamW(weights := weights_with_gradients(shapes), fused=True)
    before = [weight.detach().clone() for weight in weights]

    @torch.no_grad()
    def step():
        torch._foreach_copy_(before, weights)
        native.step()
        torch._foreach_sub_(before, weights)
        torch._foreach_norm([*before, *weights, *(weight.grad for weight in weights)])

    return optim.AdamW(weights_with_gradients(shapes), track_norms=True).step, step


def changing_none_gradients(shapes):
    def stepper(module):
        optimizer = module.AdamW(weights := weights_with_gradients(shapes), fused=True)
        gradients = [weight.grad for weight in weights]
        patterns = itertools.cycle((np.random.default_rng(0).random((997, len(weights))) < 0.5).tolist())

        def step():
            for weight, gradient, is_used in zip(weights, gradients, next(patterns)):
                weight.grad = gradient if is_used else None
            optimizer.step()

        return step

    return map(stepper, (optim, torch.optim))


def complex_weights(shapes):
    pair = (weights_with_gradients(shapes, lambda array: torch.tensor(array) * (1 + 1j)) for _ in range(2))
    return [module.AdamW(weights, foreach=True).step for module, weights in zip((optim, torch.optim), pair)]


if __name__ == "__main__":
    header("speed-up (our time)", *SIZES)
    for case in plain, tracked_norms, changing_none_gradients, complex_weights:
        times = [race(dict(zip(("ours", "torch"), case(shapes))), 1.0) for shapes in SIZES.values()]
        row(
            [
                case.__name__.replace("_", " "),
                *(f"{t['torch'] / t['ours']:.1f}× ({duration(t['ours'])})" for t in times),
            ]
        )
