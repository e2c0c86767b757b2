"""Each framework's own optimizers, in every mode that may be its fastest.

A peer function takes a case's name and NumPy weights and gradients, and returns steps by mode. It returns
none where the framework has no such optimizer.
"""

import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable

from harness import Step

import unifiedopt as uo

RATE = 1e-3
RECIPE = "recipe"
"""Global clipping, AdamW and a moving average."""
VARIANTS = {
    "cautious": functools.partial(uo.AdamW, cautious=True),
    "normuon": functools.partial(uo.Muon, normuon=True),
    RECIPE: functools.partial(uo.AdamW, global_clip_norm=1.0, ema_decay=0.999),
}
"""The cases that are no rule's name."""
ORTHOGONALISING = "muon", "normuon"


def ours(case: str, **options: object) -> uo.Optimizer:
    return (VARIANTS.get(case) or uo.rules.find(case))(RATE, **options)


def our_step(case, weights, gradients, **options) -> Step:
    optimizer, held = ours(case, **options), [uo.variables(weights)]
    tensors = [uo.tensor(gradient) for gradient in gradients]
    if uo.backend() == "mlx":  # its step evaluates the new weights
        return lambda: held.append(optimizer.apply_gradients(tensors, held.pop()))
    if uo.backend() != "jax":
        return waiting(lambda: optimizer.apply_gradients(tensors, held[0]))

    def step():
        held[0] = optimizer.apply_gradients(tensors, held[0])
        held[0][-1].block_until_ready()

    return step


def waiting(step: Step) -> Step:
    """On a GPU, a step has taken its time only when the device is done."""
    if uo.backend() == "torch":
        import torch

        if torch.get_default_device().type == "cuda":
            return lambda: (step(), torch.cuda.synchronize())
    return step


def numpy_peers(case, weights, gradients, compiled) -> dict[str, Step]:
    return {"reference": our_step(case, weights, gradients, engine="reference")}


def timm_adamw():
    """Without timm's models, which need torchvision."""
    package = sys.modules.setdefault("timm_optim", types.ModuleType("timm_optim"))
    package.__path__ = [f"{importlib.util.find_spec('timm').submodule_search_locations[0]}/optim"]
    return importlib.import_module("timm_optim.adamw").AdamWLegacy


def torch_makers(case) -> dict[str, Callable]:
    """The optimizers of this case, by the package that has them."""
    import pytorch_optimizer
    import torch

    match case:
        case "cautious":
            return {"timm": functools.partial(timm_adamw(), caution=True)}
        case "momentum":
            return {"torch": functools.partial(torch.optim.SGD, momentum=0.9)}
        case "prodigy":
            makers = {"prodigyopt": importlib.import_module("prodigyopt").Prodigy}
        case "schedulefreeadamw" | "schedulefreesgd":
            name = "AdamWScheduleFree" if case.endswith("adamw") else "SGDScheduleFree"
            makers = {"schedulefree": getattr(importlib.import_module("schedulefree"), name)}
        case _:
            own = classes_of(torch.optim).get("adamw" if case == RECIPE else case)
            makers = {"torch": own} if own else {}
    if "torch" not in makers or case == "muon":
        makers["pytorch_optimizer"] = classes_of(pytorch_optimizer)[case]
    return makers


def classes_of(module) -> dict[str, type]:
    return {name.lower(): maker for name, maker in vars(module).items() if isinstance(maker, type)}


def torch_peers(case, weights, gradients, compiled) -> dict[str, Step]:
    import torch

    def make(maker, **mode):
        parameters = uo.variables(weights)
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = uo.tensor(gradient)
        if case in ORTHOGONALISING:  # torch's takes matrices only, and its fused AdamW is the fastest for the others
            group = {"params": [p for p in parameters if p.ndim == 2], "use_muon": True}
            matrices = maker([group], lr=RATE, **mode)
            others = torch.optim.AdamW([p for p in parameters if p.ndim != 2], RATE, fused=True)
            return lambda: (matrices.step(), others.step())
        optimizer = maker(parameters, lr=RATE, **mode)
        if case.startswith("schedulefree"):
            optimizer.train()
        if case != RECIPE:
            return optimizer.step
        averages = [parameter.detach().clone() for parameter in parameters]

        @torch.no_grad()
        def step():
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            torch._foreach_lerp_(averages, parameters, 0.001)

        return step

    makers, steps = torch_makers(case), {}
    for package, maker in makers.items():
        accepted = inspect.signature(maker).parameters
        modes = {"default": {"foreach": False} if "foreach" in accepted and package != "torch" else {}}
        modes |= {mode: {mode: True} for mode in ("foreach", "fused") if mode in accepted}
        own = {mode: make(maker, **options) for mode, options in modes.items()}
        if compiled:
            torch.compiler.reset()
            own["compile"] = torch.compile(make(maker))
        steps |= {f"{package}, {mode}" if len(makers) > 1 else mode: waiting(step) for mode, step in own.items()}
    return steps


def paddle_peers(case, weights, gradients, compiled) -> dict[str, Step]:
    import paddle

    makers = classes_of(paddle.optimizer)
    makers["lars"] = functools.partial(paddle.incubate.optimizer.LarsMomentumOptimizer, momentum=0.9)
    if case not in makers:
        return {}

    def make(**mode):
        parameters = uo.variables(weights)
        for parameter, gradient in zip(parameters, gradients):
            (parameter * uo.tensor(gradient)).sum().backward()
        keyword = "parameter_list" if case == "lars" else "parameters"
        return makers[case](RATE, **{keyword: parameters}, **mode).step

    has_multi_tensor = "use_multi_tensor" in inspect.signature(makers[case]).parameters
    return {"default": make()} | ({"multi-tensor": make(use_multi_tensor=True)} if has_multi_tensor else {})


def tensorflow_peers(case, weights, gradients, compiled) -> dict[str, Step]:
    import keras
    import tensorflow as tf

    makers = classes_of(keras.optimizers) | {
        "momentum": functools.partial(keras.optimizers.SGD, momentum=0.9),
        RECIPE: functools.partial(keras.optimizers.AdamW, global_clipnorm=1.0, use_ema=True),
    }
    if case not in makers:
        return {}

    def make(jit_compile):
        optimizer, variables = makers[case](RATE), [keras.Variable(weight) for weight in weights]
        tensors = [tf.constant(gradient) for gradient in gradients]
        optimizer.build(variables)
        step = tf.function(lambda g: optimizer.apply(g, variables) and None, jit_compile=jit_compile, autograph=False)
        return lambda: step(tensors)

    return {"tf.function": make(False), "XLA": make(True)}


def optax_optimizer(case):
    import optax

    special = {
        "momentum": lambda: optax.sgd(RATE, momentum=0.9),
        "muon": lambda: optax.contrib.muon(RATE),
        "ademamix": lambda: optax.contrib.ademamix(RATE),
        "prodigy": lambda: optax.contrib.prodigy(RATE),
        "schedulefreeadamw": lambda: optax.contrib.schedule_free_adamw(RATE),
        "schedulefreesgd": lambda: optax.contrib.schedule_free_sgd(RATE),
        "adafactor": lambda: optax.adafactor(RATE, min_dim_size_to_factor=0),
        RECIPE: lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE), optax.ema(0.999)),
    }
    return special[case]() if case in special else getattr(optax, case)(RATE) if hasattr(optax, case) else None


def optax_step(transformation, weights, gradients) -> Step:
    import jax
    import optax

    # The state is donated and the weights are not: `apply_gradients` leaves the caller's arrays valid too.
    @functools.partial(jax.jit, donate_argnums=1)
    def update(parameters, state, gradients):
        updates, state = transformation.update(gradients, state, parameters)
        return state, optax.apply_updates(parameters, updates)  # in this order XLA updates the state where it lies

    parameters, tensors = uo.variables(weights), [uo.tensor(gradient) for gradient in gradients]
    held = [parameters, jax.tree.map(jax.numpy.array, transformation.init(parameters))]

    def step():
        held[::-1] = update(*held, tensors)
        held[0][-1].block_until_ready()

    return step


def jax_peers(case, weights, gradients, compiled) -> dict[str, Step]:
    transformation = optax_optimizer(case)
    return {"optax": optax_step(transformation, weights, gradients)} if transformation else {}


def mlx_peers(case, weights, gradients, compiled) -> dict[str, Step]:
    import mlx.core as mx
    from mlx import optimizers

    makers = classes_of(optimizers) | {
        "momentum": functools.partial(optimizers.SGD, momentum=0.9),
        RECIPE: optimizers.AdamW,
    }
    if case not in makers:
        return {}

    def make(compiles):
        optimizer, parameters = makers[case](RATE), {"w": uo.variables(weights)}
        tensors = {"w": [uo.tensor(gradient) for gradient in gradients]}
        averages = uo.variables(weights) if case == RECIPE else []
        optimizer.init(parameters)
        state = [parameters, optimizer.state, averages]

        def update(tensors):
            tensors = optimizers.clip_grad_norm(tensors, 1.0)[0] if case == RECIPE else tensors
            parameters["w"][:] = optimizer.apply_gradients(tensors, parameters)["w"]
            averages[:] = [old + 0.001 * (new - old) for old, new in zip(averages, parameters["w"])]

        update = mx.compile(update, state, state) if compiles else update
        return lambda: (update(tensors), mx.eval(state))

    return {"eager": make(False), "mx.compile": make(True)}


PEERS = {
    "numpy": numpy_peers,
    "torch": torch_peers,
    "paddle": paddle_peers,
    "tensorflow": tensorflow_peers,
    "jax": jax_peers,
    "mlx": mlx_peers,
}
