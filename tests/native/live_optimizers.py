"""The frameworks' own optimizers behind one call: `(rule name, options, problem)` to the final weights.

Only the options that are given are passed on, under the framework's spelling, so all else is its own default.
"""

import importlib
import inspect

import numpy as np

import unifiedopt as uo

REQUIRED_RATE = 0.001
"""Ours, for an optimizer that has no default rate."""


def spelled(function, name, options, spelling, rate_name="learning_rate"):
    """The keyword arguments for a constructor, with a rate that changes left for the caller to set."""
    options = ({"momentum": 0.9} if name == "Momentum" else {}) | options
    arguments = {spelling.get(key, key): value for key, value in options.items()}
    declared = inspect.signature(function).parameters
    if callable(arguments.get(rate_name)):
        arguments[rate_name] = arguments[rate_name](0)
    elif declared[rate_name].default is inspect.Parameter.empty:
        arguments.setdefault(rate_name, REQUIRED_RATE)
    return arguments


def steps(options, problem, set_rate):
    rate = options.get("learning_rate")
    for step, gradients in enumerate(problem.gradients()):
        if callable(rate):
            set_rate(rate(step))
        yield gradients


def run_torch(name, options, problem):
    import torch

    kind = getattr(torch.optim, {"Momentum": "SGD", "Nadam": "NAdam"}.get(name, name))
    spelling = {"learning_rate": "lr", "epsilon": "eps", "beta_2_decay": "beta2_decay", "clip_threshold": "d"}
    arguments = spelled(kind, name, options, spelling | ({"rho": "alpha"} if name == "RMSprop" else {}), "lr")
    pairs = [("betas", "beta_1", "beta_2"), ("eps", "epsilon_1", "epsilon_2"), ("etas", "eta_minus", "eta_plus")]
    for pair, first, second in *pairs, ("step_sizes", "min_step_size", "max_step_size"):
        if first in arguments:
            arguments[pair] = (
                arguments.pop(first),
                arguments.pop(second, inspect.signature(kind).parameters[pair].default[1]),
            )
    weights = {key: torch.tensor(value, requires_grad=True) for key, value in problem.weights().items()}
    torch.set_default_dtype(torch.float64)  # that of Nadam's momentum product
    try:
        optimizer = kind(weights.values(), **arguments)
        for gradients in steps(options, problem, lambda rate: optimizer.param_groups[0].update(lr=rate)):
            for key, gradient in gradients.items():
                weights[key].grad = None if gradient is None else torch.tensor(gradient)
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    return {key: weight.detach().numpy() for key, weight in weights.items()}


def run_paddle(name, options, problem):
    import paddle

    if name == "Ftrl":
        return _run_paddle_ftrl(options, problem)
    spelling = {"beta_1": "beta1", "beta_2": "beta2", "nesterov": "use_nesterov", "trust_coefficient": "lars_coeff"}
    weights = {key: paddle.nn.Parameter(paddle.to_tensor(value)) for key, value in problem.weights().items()}
    if name == "LARS":
        kind, spelling = (
            paddle.incubate.optimizer.LarsMomentumOptimizer,
            spelling | {"weight_decay": "lars_weight_decay"},
        )
        own = {"parameter_list": list(weights.values()), "momentum": 0.9}  # it has no default momentum
    else:
        names = {"RMSprop": "RMSProp", "Nadam": "NAdam", "SGD": "Momentum" if "momentum" in options else "SGD"}
        kind, own = getattr(paddle.optimizer, names.get(name, name)), {"parameters": list(weights.values())}
        spelling |= {"weight_decay": "lamb_weight_decay"} if name == "Lamb" else {}
    optimizer = kind(**own | spelled(kind, "", options, spelling))
    for gradients in steps(options, problem, optimizer.set_lr):
        optimizer.clear_grad(set_to_zero=False)
        present = [key for key, gradient in gradients.items() if gradient is not None]
        sum((weights[key] * paddle.to_tensor(gradients[key])).sum() for key in present).backward()
        optimizer.step()
    return {key: weight.numpy() for key, weight in weights.items()}


def _run_paddle_ftrl(options, problem):
    """Paddle has the kernel alone. It adds 1e-10 to both penalties, which is taken off here."""
    import paddle

    rate = options.get("learning_rate", lambda step: REQUIRED_RATE)
    numbers = options.get("l1", 0) - 1e-10, options.get("l2", 0) - 1e-10, options.get("learning_rate_power", -0.5)
    start = options.get("initial_accumulator_value", 0.1)
    state = {
        key: [paddle.to_tensor(x) for x in (w, np.full_like(w, start), np.zeros_like(w))]
        for key, w in problem.weights().items()
    }
    for step, gradients in enumerate(problem.gradients()):
        for key, g in gradients.items():
            if g is not None:
                tensors = paddle.to_tensor(g), paddle.to_tensor([rate(step)], "float32")
                state[key] = paddle._C_ops.ftrl(*state[key], *tensors, *numbers)
    return {key: tensors[0].numpy() for key, tensors in state.items()}


OPTAX_CONTRIB = {name: name.lower() for name in ("Muon", "Prodigy", "AdEMAMix")}
OPTAX_CONTRIB |= {"ScheduleFreeSGD": "schedule_free_sgd", "ScheduleFreeAdamW": "schedule_free_adamw"}


def make_optax(name, options):
    import optax

    options = dict(options)
    if name in OPTAX_CONTRIB:
        function = getattr(optax.contrib, OPTAX_CONTRIB[name])
    else:
        function = getattr(optax, "sgd" if name == "Momentum" else name.lower())
    if name == "Prodigy" and "beta_1" in options:
        options["betas"] = options.pop("beta_1"), options.pop("beta_2")
    if options.pop("amsgrad", False):
        function = optax.amsgrad
    spelling = {"beta_1": "b1", "beta_2": "b2", "epsilon": "eps"} | {
        "RMSprop": {"rho": "decay"},
        "Adafactor": {"weight_decay": "weight_decay_rate", "epsilon_1": "eps", "clip_threshold": "clipping_threshold"},
        "Muon": {"momentum": "beta", "adam_beta_1": "adam_b1", "adam_beta_2": "adam_b2"},
        "ScheduleFreeSGD": {"momentum": "b1"},
        "Prodigy": {"beta_3": "beta3", "d0": "estim_lr0", "d_coef": "estim_lr_coef"},
        "AdEMAMix": {"beta_3": "b3"},
    }.get(name, {})
    arguments = spelled(function, name, options, spelling)
    if callable(options.get("learning_rate")):
        arguments["learning_rate"] = lambda count: options["learning_rate"](int(count))
    elif name == "Adadelta":
        arguments.setdefault("learning_rate", 1.0)  # None stands for 1, but leaves out the minus sign as well
    if (
        "weight_decay" in arguments
        and "weight_decay" not in inspect.signature(getattr(function, "func", function)).parameters
    ):
        decay = optax.add_decayed_weights(arguments.pop("weight_decay"))
        return optax.chain(decay, function(**arguments))
    return function(**arguments)


def run_transformation(transformation, problem):
    """Not jitted: the single operations compile once for all tests."""
    import jax
    import optax

    weights = jax.device_put(problem.weights())
    state = transformation.init(weights)
    for gradients in problem.gradients():
        updates, state = transformation.update(jax.device_put(gradients), state, weights)
        weights = optax.apply_updates(weights, updates)
    return jax.device_get(weights)


def run_optax(name, options, problem):
    import jax

    with jax.disable_jit(name == "Muon"):  # its loop would be compiled anew in every step
        return run_transformation(make_optax(name, options), problem)


FTRL_SPELLING = {name: f"{name}_regularization_strength" for name in ("l1", "l2", "l2_shrinkage")}


def _run_tensorflow(optimizer, weights, gradient_steps):
    import tensorflow as tf

    def tensor(gradient, weight):
        if isinstance(gradient, uo.SparseRows):
            parts = map(tf.constant, (gradient.values, gradient.indices, tuple(weight.shape)))
            return tf.IndexedSlices(*parts)
        return tf.constant(gradient)

    for gradients in gradient_steps:
        optimizer.apply_gradients(
            [(tensor(g, weights[key]), weights[key]) for key, g in gradients.items() if g is not None]
        )
    return {key: weight.numpy() for key, weight in weights.items()}


def run_keras(name, options, problem):
    import keras

    kind = getattr(keras.optimizers, "SGD" if name == "Momentum" else name)
    spelling = FTRL_SPELLING | {"adam_epsilon": "epsilon"}
    weights = {key: keras.Variable(value, dtype=problem.dtype, name=key) for key, value in problem.weights().items()}
    keras.config.set_floatx("float64")  # its Muon fails on float64 weights otherwise
    try:
        optimizer = kind(**spelled(kind, name, options, spelling))
        optimizer.build(list(weights.values()))
        for z in optimizer._momentums if name == "ScheduleFreeAdamW" else ():
            # It keeps `value` as the old z. Only on JAX is that a snapshot; here it would follow the update.
            z.__class__ = type("Snapshots", (type(z),), {"value": property(lambda z: z._value.read_value())})
            optimizer.assign_sub = lambda z, step: z._value.assign_sub(step)
        return _run_tensorflow(optimizer, weights, steps(options, problem, optimizer.learning_rate.assign))
    finally:
        keras.config.set_floatx("float32")


def run_tf1(name, options, problem):
    import tensorflow as tf

    names = {"SGD": "Momentum" if "momentum" in options else "GradientDescent", "RMSprop": "RMSProp"}
    kind = getattr(tf.compat.v1.train, f"{names.get(name, name)}Optimizer")
    spelling = FTRL_SPELLING | {"beta_1": "beta1", "beta_2": "beta2", "nesterov": "use_nesterov"}
    arguments = spelled(kind, name, options, spelling | ({"rho": "decay"} if name == "RMSprop" else {}))
    rate = tf.Variable(0.0)
    if callable(options.get("learning_rate")):
        arguments["learning_rate"] = rate
    weights = {key: tf.Variable(value) for key, value in problem.weights().items()}
    return _run_tensorflow(kind(**arguments), weights, steps(options, problem, rate.assign))


def run_tf2(name, options, problem):
    """Legacy Keras, which TensorFlow still carries under a private name."""
    import tensorflow as tf

    name_there = "SGD" if name == "Momentum" else name
    module = "gradient_descent" if name_there == "SGD" else name.lower()
    kind = getattr(importlib.import_module(f"tensorflow.python.keras.optimizer_v2.{module}"), name_there)
    optimizer = kind(**spelled(kind, name, options, FTRL_SPELLING | {"momentum_decay": "schedule_decay"}))
    weights = {key: tf.Variable(value) for key, value in problem.weights().items()}
    set_rate = lambda rate: setattr(optimizer, "learning_rate", rate)  # noqa: E731
    return _run_tensorflow(optimizer, weights, steps(options, problem, set_rate))


def run_djl(name, options, problem):
    """DJL is Java, so Keras's AdamW, which has its formula, stands in with DJL's defaults and count from 1."""
    rate = options.get("learning_rate")
    shifted = {"learning_rate": lambda step: rate(step + 1)} if callable(rate) else {}
    return run_keras({"AdamW": "AdamW"}[name], {"epsilon": 1e-8, "weight_decay": 0.01} | options | shifted, problem)


def run_mlx(name, options, problem):
    import mlx.core as mx
    import mlx.optimizers

    kind = getattr(mlx.optimizers, {"Momentum": "SGD", "Adadelta": "AdaDelta"}.get(name, name))
    spelling = {"epsilon": "eps", "beta_2_decay": "decay_rate"} | ({"rho": "alpha"} if name == "RMSprop" else {})
    arguments = spelled(kind, name, options, spelling)
    if "beta_1" in arguments:
        arguments["betas"] = arguments.pop("beta_1"), arguments.pop("beta_2")
    if "epsilon_1" in arguments:
        arguments["eps"] = arguments.pop("epsilon_1"), arguments.pop("epsilon_2", 1e-3)
    optimizer = kind(**arguments)

    def set_rate(rate):
        optimizer.learning_rate = mx.array(rate, mx.float64)

    if arguments.get("learning_rate"):
        set_rate(arguments["learning_rate"])  # in place of its float32 neighbour
    weights = {key: mx.array(value, mx.float64) for key, value in problem.weights().items()}
    optimizer.init(weights)
    for gradients in steps(options, problem, set_rate):
        given = {key: mx.array(g, mx.float64) for key, g in gradients.items() if g is not None}
        weights |= optimizer.apply_gradients(given, weights)
    return {key: np.array(weight) for key, weight in weights.items()}


LIVE = {
    "torch": ("torch", run_torch),
    "keras": ("tensorflow", run_keras),
    "paddle": ("paddle", run_paddle),
    "optax": ("jax", run_optax),
    "mlx": ("mlx", run_mlx),
    "tf1": ("tensorflow", run_tf1),
    "tf2": ("tensorflow", run_tf2),
    "djl": ("tensorflow", run_djl),
}
"""For each `like=`, the backend that its optimizers need, and how to run them."""
