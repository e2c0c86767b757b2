"""The runs of models and bridges. Each imports its framework only when it is begun or opened.

The stored files were written from these definitions, so a change to one needs a new file under a new name.
"""

import numpy as np
from stored_support import BEGUN, BLANK, Run, early_nadam, outcome_of, read_json, values, write_json

import unifiedopt as uo
from unifiedopt import schedules


def windowed_nadam(learning_rate, **options):
    return early_nadam(learning_rate, accumulate_steps=2, ema_decay=0.8, global_clip_norm=1.0, **options)


def grouped_nadam(learning_rate):
    groups = [uo.Group("(0|first).bias", uo.Momentum(0.05)), uo.Group("bias", learning_rate_multiplier=0.5)]
    return windowed_nadam(learning_rate, weight_decay=0.1, exclude_from_weight_decay="bias", groups=groups)


def falling():
    return schedules.Cosine(0.1, 12, warmup_steps=2, warmup_learning_rate=0.01)


class Built(Run):
    """A run whose objects a user builds again, with `build(seed)`, before loading into them."""

    def begin(self):
        self.build(BEGUN)

    def open(self, path):
        self.build(BLANK)
        self.load(path)


# torch


def torch_model(seed, dtype, norm=False):
    import torch

    layers = [torch.nn.Linear(2, 3), torch.nn.Linear(3, 2), *([torch.nn.BatchNorm1d(2)] if norm else [])]
    model = torch.nn.Sequential(*layers).to(getattr(torch, dtype))
    for name, weight in model.named_parameters():
        weight.detach().copy_(torch.tensor(values(name, seed, weight.shape)))
    return model


class TorchModel(Built):
    """`uo.save` of a model with batch norm and a frozen weight."""

    def build(self, seed):
        self.model, self.opt = torch_model(seed, "float64", norm=True), grouped_nadam(falling())
        self.model[1].weight.requires_grad_(False)

    def step(self, call):
        import torch

        self.model(torch.tensor(values("batch", call, (4, 2))))  # moves the statistics
        given = {w: torch.tensor(values(name, call, w.shape)) for name, w in self.model.named_parameters()}
        pairs = self.opt.gradient(lambda model: sum((w * given[w]).sum() for w in model.parameters()), self.model)
        self.opt.apply_gradients(pairs)

    def store(self, path):
        uo.save(path, self.opt, self.model)

    def load(self, path):
        self.opt, _ = uo.load(path, into=self.model)

    def outcome(self):
        return outcome_of(self.opt, {name: value.numpy().copy() for name, value in self.model.state_dict().items()})


class TorchBridge(Built):
    def __init__(self, file, stop, optimizer, dtype="float64", two_groups=False, scheduler=False):
        super().__init__(file, stop)
        self.optimizer, self.dtype, self.two_groups, self.scheduled = optimizer, dtype, two_groups, scheduler

    def build(self, seed):
        import torch

        params = self.model = torch_model(seed, self.dtype)
        if self.two_groups:
            named = list(self.model.named_parameters())
            params = [{"params": named[:2]}, {"params": named[2:], "lr": 0.03, "betas": (0.7, 0.9)}]
        self.bridge = self.optimizer().as_torch(params)
        self.parts = {"model": self.model, "optimizer": self.bridge}
        if self.scheduled:
            self.parts["scheduler"] = torch.optim.lr_scheduler.StepLR(self.bridge, 2, 0.8)

    def step(self, call):
        import torch

        if call == 2 and self.two_groups:  # a change that only the state dict knows of
            self.bridge.param_groups[1]["weight_decay"] = 0.3
        for name, weight in self.model.named_parameters():
            absent = name == "1.bias" and call < 2
            weight.grad = None if absent else torch.tensor(values(name, call, weight.shape)).to(weight.dtype)
        self.bridge.step()
        if self.scheduled:
            self.parts["scheduler"].step()

    def store(self, path):
        import torch

        torch.save({key: part.state_dict() for key, part in self.parts.items()}, path)

    def load(self, path):
        import torch

        stored = torch.load(path, weights_only=True)
        for key, part in self.parts.items():
            part.load_state_dict(stored[key])

    def outcome(self):
        rates = np.array([group["lr"] for group in self.bridge.param_groups])
        return outcome_of(self.bridge.unified, uo.to_numpy(self.model)) | {"rates": rates}


class TorchMuon(TorchBridge):
    """The rank routed every weight, though the bridge had the model, and `use_muon` and `betas` were not read."""

    def build(self, seed):
        super().build(seed)
        if seed == BEGUN:
            self.bridge.param_groups[0].update(use_muon=False, betas=(0.1, 0.2))


TORCH_MODEL = TorchModel("torch-model.safetensors", 5)
TORCH = [
    TORCH_MODEL,
    TorchBridge("torch-groups.pt", 5, lambda: uo.AdamW(0.1, 0.9, 0.5, amsgrad=True), two_groups=True, scheduler=True),
    TorchBridge("torch-schedule.pt", 5, lambda: grouped_nadam(falling())),
    TorchBridge("torch-scaled-schedule.pt", 3, lambda: early_nadam(falling()), "float32", scheduler=True),
    TorchBridge("torch-bfloat16.pt", 5, lambda: windowed_nadam(0.03), "bfloat16"),
    TorchMuon("torch-muon.pt", 3, lambda: uo.Muon(0.05), scheduler=True),
]


# Paddle


class PaddleBridge(Built):
    """With no scheduler, the rate is set by hand before the run is stored."""

    def __init__(self, file, stop, optimizer, dtype="float64", scheduler=False):
        super().__init__(file, stop)
        self.optimizer, self.dtype, self.scheduled = optimizer, dtype, scheduler

    def build(self, seed):
        import paddle

        self.model = paddle.nn.Sequential(paddle.nn.Linear(2, 3), paddle.nn.Linear(3, 2)).to(dtype=self.dtype)
        for name, weight in self.model.named_parameters():
            weight.set_value(values(name, seed, weight.shape, self.dtype))
        self.bridge = self.optimizer().as_paddle(self.model)
        if self.scheduled:
            self.scheduler = paddle.optimizer.lr.StepDecay(0.1, step_size=2, gamma=0.8)
            self.bridge.set_lr_scheduler(self.scheduler)

    def step(self, call):
        import paddle

        if call == 2 and not self.scheduled:
            self.bridge.set_lr(0.04)
        self.bridge.clear_grad(set_to_zero=False)
        for name, weight in self.model.named_parameters():
            if name != "1.bias" or call >= 2:
                (weight * paddle.to_tensor(values(name, call, weight.shape, self.dtype))).sum().backward()
        self.bridge.step()
        if self.scheduled:
            self.scheduler.step()

    def store(self, path):
        import paddle

        paddle.save(self.bridge.state_dict(), str(path))
        paddle.save(self.model.state_dict(), str(path.with_suffix(".pdparams")))

    def load(self, path):
        import paddle

        self.bridge.set_state_dict(paddle.load(str(path)))
        self.model.set_state_dict(paddle.load(str(path.with_suffix(".pdparams"))))

    def outcome(self):
        return outcome_of(self.bridge.unified, uo.to_numpy(self.model)) | {"rate": np.array(self.bridge.get_lr())}


PADDLE = [
    PaddleBridge("paddle-set-lr.pdopt", 5, lambda: grouped_nadam(0.1)),
    PaddleBridge("paddle-scaled-schedule.pdopt", 3, lambda: uo.AdamW(falling()), "float32"),
    PaddleBridge("paddle-scheduler.pdopt", 5, lambda: windowed_nadam(0.1), scheduler=True),
    PaddleBridge("paddle-muon.pdopt", 3, lambda: uo.Muon(0.05)),
]


# Keras


def keras_model(seed, norm=False):
    import keras

    layers = [keras.layers.Dense(units, dtype="float64", name=name) for name, units in [("first", 3), ("last", 2)]]
    layers += [keras.layers.BatchNormalization(dtype="float64", name="norm")] if norm else []
    model = keras.Sequential([keras.Input((2,), dtype="float64", name="x"), *layers], name="model")
    for name, weight in keras_weights(model).items():
        weight.assign(np.abs(values(name, seed, weight.shape)))
    return model


def keras_weights(model):
    return {f"{layer.name}/{weight.name}": weight for layer in model.layers for weight in layer.weights}


def keras_pairs(model, call):
    import keras

    trained = [(name, weight) for name, weight in keras_weights(model).items() if weight.trainable]
    return [(weight, keras.ops.array(values(name, call, weight.shape), "float64")) for name, weight in trained]


def keras_outcome(opt, model):
    return outcome_of(opt, {name: weight.numpy() for name, weight in keras_weights(model).items()})


class KerasModel(Built):
    """`uo.save` of a model with batch norm and a frozen weight."""

    def build(self, seed):
        self.model, self.opt = keras_model(seed, norm=True), grouped_nadam(falling())
        self.model.get_layer("last").kernel.trainable = False

    def step(self, call):
        gradients = {id(weight): gradient for weight, gradient in keras_pairs(self.model, call)}
        pairs = self.opt.gradient(
            lambda model: sum(uo.ops.sum(weight * gradients[id(weight)]) for weight in model.trainable_weights),
            self.model,
        )
        self.opt.apply_gradients(pairs)

    def store(self, path):
        uo.save(path, self.opt, self.model)

    def load(self, path):
        self.opt, _ = uo.load(path, into=self.model)

    def outcome(self):
        return keras_outcome(self.opt, self.model)


class KerasBridge(Built):
    """The rate is set by hand before the run is stored."""

    def __init__(self, file, stop, optimizer):
        super().__init__(file, stop)
        self.optimizer = optimizer

    def build(self, seed):
        self.model = keras_model(seed)
        self.model.compile(self.optimizer().as_keras(), "mse")
        self.model.optimizer.build(self.model.trainable_variables)

    def step(self, call):
        if call == 2:
            self.model.optimizer.learning_rate = 0.04
        self.model.optimizer.apply_gradients([(gradient, w) for w, gradient in keras_pairs(self.model, call)])

    def store(self, path):
        self.model.save_weights(path)

    def load(self, path):
        self.model.load_weights(path)

    def outcome(self):
        bridge = self.model.optimizer
        own = {"rate": uo.to_numpy(bridge.learning_rate), "iterations": int(bridge.iterations.numpy())}
        return keras_outcome(bridge.unified, self.model) | own


class WholeKerasModel(KerasBridge):
    def store(self, path):
        self.model.save(path)

    def open(self, path):
        import keras

        uo.set_backend(keras.backend.backend())
        self.model = keras.saving.load_model(path)


KERAS_MODEL = KerasModel("keras-model.safetensors", 5)
KERAS = [
    KERAS_MODEL,
    WholeKerasModel("bridge.keras", 5, lambda: grouped_nadam(0.1)),
    KerasBridge("bridge.weights.h5", 5, lambda: grouped_nadam(falling())),
]


# optax


class OptaxLeaves(Built):
    """Stored as the leaves in order, and put back into the structure of a fresh `init`."""

    def __init__(self, file, stop, optimizer, dtypes, overflows=()):
        super().__init__(file, stop)
        self.optimizer, self.dtypes, self.overflows = optimizer, dtypes, overflows

    def build(self, seed):
        import jax
        import jax.numpy as jnp
        import optax

        tx = self.optimizer().as_optax()
        params = {name: jnp.asarray(values(name, seed, (3, 2)), dtype) for name, dtype in self.dtypes.items()}
        self.tree = {"params": params, "state": tx.init(params)}

        @jax.jit
        def update(gradients, params, state):
            updates, state = tx.update(gradients, state, params)
            return {"params": optax.apply_updates(params, updates), "state": state}

        self.update = update

    def step(self, call):
        gradients = {name: values(name, call, w.shape, w.dtype) for name, w in self.tree["params"].items()}
        if "table" in gradients:  # it misses the first update, and a row of each later one
            gradients["table"][slice(None) if call < 2 else call // 2 % 3] = 0
        if call in self.overflows:
            gradients["kernel"][0, 0] = np.inf
        self.tree = self.update(gradients, **self.tree)

    def store(self, path):
        import jax

        write_json(path, [np.asarray(leaf) for leaf in jax.tree.leaves(self.tree)])

    def load(self, path):
        import jax

        fresh, structure = jax.tree.flatten(self.tree)
        leaves = read_json(path)
        assert [(leaf.shape, leaf.dtype) for leaf in fresh] == [(leaf.shape, leaf.dtype) for leaf in leaves]
        self.tree = jax.tree.unflatten(structure, leaves)

    def outcome(self):
        import jax

        state = self.tree["state"]
        seen = {
            "weights": self.tree["params"],
            "masters": state.masters or {},
            "averages": state.slots.get("average", {}),
            "lazy_counts": state.lazy_counts or {},
            "count": state.count,
            "pending": state.pending,
            "skipped": state.skipped,
        }
        return jax.tree.map(np.asarray, seen)


class OptaxFlax(OptaxLeaves):
    def store(self, path):
        from flax import serialization

        path.write_bytes(serialization.to_bytes(self.tree))

    def load(self, path):
        from flax import serialization

        self.tree = serialization.from_bytes(self.tree, path.read_bytes())


def busy_optax():
    return windowed_nadam(falling(), lazy="table", skip_nonfinite=True, groups=[uo.Group("wide", uo.Adagrad(0.1))])


OPTAX = [
    run
    for kind, ending in [(OptaxLeaves, "leaves.json"), (OptaxFlax, "flax.msgpack")]
    for run in [
        kind(f"optax-busy-{ending}", 9, busy_optax, dict.fromkeys(["kernel", "table", "wide"], "float64"), [4, 10]),
        kind(f"optax-half-{ending}", 3, lambda: early_nadam(0.03), {"kernel": "bfloat16", "scale": "float32"}),
    ]
]
