"""The torch packages that have the rules which torch lacks, behind the call of `live_optimizers`."""

import functools
import importlib
import importlib.util
import sys
import types
from unittest import mock

import numpy as np
from live_optimizers import steps

SPELLING = {"learning_rate": "lr", "epsilon": "eps", "cautious": "caution"}


def arguments(options, spelling=(), betas=()):
    """`betas` has the package's defaults for those of ours that it takes as one tuple."""
    options, spelling = dict(options), SPELLING | dict(spelling)
    if callable(options.get("learning_rate")):
        options["learning_rate"] = 1.0  # some refuse to start at 0
    together = {"betas": tuple(options.pop(name, default) for name, default in dict(betas).items())}
    given = {spelling.get(name, name): value for name, value in options.items()}
    return given | (together if together["betas"] != tuple(dict(betas).values()) else {})


def train(make, options, problem):
    """`make` takes the tensors by name. Returns those, and the optimizer."""
    import torch

    weights = {name: torch.tensor(value, requires_grad=True) for name, value in problem.weights().items()}
    optimizer = make(weights)
    getattr(optimizer, "train", int)()

    def set_rate(rate):
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("multiplier", 1.0)

    for gradients in steps(options, problem, set_rate):
        for name, gradient in gradients.items():
            weights[name].grad = None if gradient is None else torch.tensor(gradient)
        optimizer.step()
    return weights, optimizer


def arrays(weights):
    return {name: np.array(weight.detach().numpy()) for name, weight in weights.items()}


def schedulefree(name, options, problem):
    import schedulefree

    if name == "ScheduleFreeSGD":
        kind, given = schedulefree.SGDScheduleFree, arguments(options)
    else:
        kind, given = schedulefree.AdamWScheduleFree, arguments(options, betas={"beta_1": 0.9, "beta_2": 0.999})
    return train(lambda weights: kind(weights.values(), **given), options, problem)


def prodigyopt(name, options, problem):
    import prodigyopt

    spelling = {"beta_3": "beta3", "bias_correction": "use_bias_correction"}
    given = arguments(options, spelling, {"beta_1": 0.9, "beta_2": 0.999})
    given["decouple"] = given.pop("weight_decay_mode", "decoupled") == "decoupled"
    return train(lambda weights: prodigyopt.Prodigy(weights.values(), **given), options, problem)


def ademamix(name, options, problem):
    import pytorch_optimizer

    given = arguments(options, {"warmup_steps": "t_alpha_beta3"}, {"beta_1": 0.9, "beta_2": 0.999, "beta_3": 0.9999})
    mode = given.pop("weight_decay_mode", "decoupled")
    given |= {"weight_decouple": mode != "l2", "fixed_decay": mode == "unscaled"}
    return train(lambda weights: pytorch_optimizer.AdEMAMix(weights.values(), **given), options, problem)


def timm(module):
    """A module of `timm.optim`, without the models, which need torchvision."""
    if "timm_optim" not in sys.modules:
        package = sys.modules["timm_optim"] = types.ModuleType("timm_optim")
        package.__path__ = [f"{importlib.util.find_spec('timm').submodule_search_locations[0]}/optim"]
    return importlib.import_module(f"timm_optim.{module}")


def in_float64(module, function):
    """These packages orthogonalise in bfloat16 unless their function is told otherwise."""
    import torch

    module = importlib.import_module(module)
    return mock.patch.object(module, function, functools.partial(getattr(module, function), dtype=torch.float64))


AUTHORS = {
    "ScheduleFreeSGD": schedulefree,
    "ScheduleFreeAdamW": schedulefree,
    "Prodigy": prodigyopt,
    "AdEMAMix": ademamix,
}
