"""Flax NNX, Linen and Equinox, against torch."""

import numpy as np
import pytest
from crossing_models import Model, X, adam, assert_goes_on, equinox_module, linen_model, nnx_module
from crossing_nets import suggested

import unifiedopt as uo

pytestmark = [pytest.mark.backend("torch", "jax"), pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning")]
IMAGES = np.random.default_rng(4).normal(size=(2, 2, 3, 3)).astype("float32")


def linear(framework):
    if framework == "torch":
        from torch import nn

        return Model(framework, nn.Linear(4, 4), lambda m, x: m(x))
    if framework == "nnx":
        return Model(framework, nnx_module(lambda nnx, rngs: nnx.Linear(4, 4, rngs=rngs)), lambda m, x: m(x))
    if framework == "equinox":
        import jax

        layer = equinox_module(lambda nn, own: nn.Linear(4, 4, **own))
        return Model(framework, layer, lambda m, x: jax.vmap(jax.vmap(m))(x))
    from flax import linen

    model = linen_model(linen.Dense(4))
    if framework == "linen params":
        model.weights, call = model.weights["params"], model.call
        model.call = lambda params, x: call({"params": params}, x)
    return model


def test_a_square_kernel_is_turned(path):
    assert_goes_on(path, linear, ("torch", "nnx", "equinox", "linen", "torch", "linen params", "nnx", "torch"))


@pytest.mark.parametrize(
    ("framework", "kernel", "bias"),
    [
        ("nnx", "kernel/value", "bias/value"),
        ("linen", "params/kernel", "params/bias"),
        ("linen params", "kernel", "bias"),
        ("equinox", "weight", "bias"),
    ],
)
def test_also_when_a_mapping_names_it(path, framework, kernel, bias):
    old, new = linear("torch"), linear(framework)
    uo.save(path, adam(), old.weights)
    new.load(path, mapping={kernel: "weight", bias: "bias"})
    np.testing.assert_allclose(new.output(), old.output(), atol=1e-6)
    if framework != "equinox":  # without its model, a kernel has no layout
        uo.save(path, adam(), dict(old.weights.named_parameters()))
        with pytest.raises(uo.InvalidValueError, match="save and load whole models"):
            new.load(path, mapping={kernel: "weight", bias: "bias"})


def test_a_state_of_nnx_and_plain_weights_with_the_saved_names(path):
    import torch
    from flax import nnx

    old, new = linear("torch"), linear("nnx")
    uo.save(path, adam(), old.weights)
    nnx.update(new.weights, uo.load(path, into=nnx.state(new.weights))[1])
    np.testing.assert_allclose(new.output(), old.output(), atol=1e-6)
    uo.save(path, adam(), new.weights)
    plain = uo.load(path, into={"kernel/value": torch.zeros(4, 4), "bias/value": torch.zeros(4)})[1]
    np.testing.assert_array_equal(plain["kernel/value"], new.weights.kernel[...])
    up = Model("nnx", nnx_module(lambda nnx, rngs: nnx.ConvTranspose(2, 2, 2, rngs=rngs)), abs).randomised().weights
    uo.save(path, adam(), up)
    np.testing.assert_array_equal(uo.load(path, into=nnx.state(up))[1]["kernel"][...], up.kernel[...])


def convnet(framework):
    """It takes IMAGES with their channels first or last, and flattens as is usual in its framework."""
    if framework == "torch":
        from torch import nn

        layers = nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)
        return Model(framework, nn.Sequential(*layers).eval(), lambda m, x: m(x), IMAGES)
    from flax import linen, nnx

    class Linen(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(True)(linen.Conv(2, (2, 2), padding="VALID")(x))
            return linen.Dense(8)(nnx.tanh(linen.Dense(8)(x.reshape(len(x), -1))))  # the last is Dense_0

    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.conv, self.norm = nnx.Conv(2, 2, (2, 2), padding="VALID", rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
            self.a_head, self.hidden = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.a_head(self.dropout(nnx.tanh(self.hidden(self.norm(self.conv(x)).reshape(len(x), -1)))))

    x = np.moveaxis(IMAGES, 1, -1)
    if framework == "linen":
        return linen_model(Linen(), x)
    return Model(framework, nnx_module(lambda nnx, rngs: Nnx(rngs)), lambda m, x: m(x), x)


@pytest.mark.parametrize("framework", ["nnx", "linen"])
def test_the_order_of_layers_and_of_a_feature_map_take_mappings_or_an_example(path, framework):
    old, new = convnet("torch"), convnet(framework)
    old.weights[1].running_mean += 0.3
    uo.save(path, adam(), old.weights)
    (guessed,) = suggested(path, new.weights, "only by their order")
    order = {name: source.replace("3", "x").replace("5", "3").replace("x", "5") for name, source in guessed.items()}
    reordered, _ = suggested(path, new.weights, "Flatten", mapping=order)
    uo.save(path.with_name("example"), adam(), old.weights, example=IMAGES)
    forward = {"forward": new.module.apply} if framework == "linen" else {}
    for file, arguments in ((path, {"mapping": order | reordered}), (path.with_name("example"), forward)):
        new = convnet(framework)
        new.load(file, **arguments)
        if framework == "nnx":
            assert not new.weights.dropout.deterministic
            assert new.weights.dropout.rngs.count[...] == 0
            new.weights.eval()
        np.testing.assert_allclose(new.output(), old.output(), atol=1e-5)


@pytest.mark.parametrize("framework", ["nnx", "nnx transposing", "equinox"])
def test_transposed_convolutions_and_embeddings(path, framework):
    def make(framework):
        ids = np.arange(8).reshape(2, 2, 2) % 3
        if framework == "torch":
            from torch import nn

            layers = nn.Sequential(nn.Embedding(3, 2), nn.ConvTranspose2d(2, 2, 2), nn.Conv2d(2, 2, 2))
            return Model(framework, layers, lambda m, x: m[1:](m[0](x).permute(0, 3, 1, 2)), ids)
        if framework == "equinox":
            import jax

            layers = equinox_module(
                lambda nn, own: nn.Sequential(
                    [nn.Embedding(3, 2, **own), nn.ConvTranspose2d(2, 2, 2, **own), nn.Conv2d(2, 2, 2, **own)]
                )
            )
            return Model(framework, layers, lambda m, x: jax.vmap(m[1:])(m[0].weight[x].transpose(0, 3, 1, 2)), ids)
        layers = nnx_module(
            lambda nnx, rngs: nnx.Sequential(
                nnx.Embed(3, 2, rngs=rngs),
                nnx.ConvTranspose(2, 2, (2, 2), padding="VALID", transpose_kernel=framework != "nnx", rngs=rngs),
                nnx.Conv(2, 2, (2, 2), padding="VALID", rngs=rngs),
            )
        )
        return Model("nnx", layers, lambda m, x: m(x).transpose(0, 3, 1, 2), ids)

    assert_goes_on(path, make, ("torch", framework))


def test_linens_transposed_convolution_needs_a_mapping(path):
    from flax import linen
    from torch import nn

    class Up(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.ConvTranspose(4, 4)(x)

    uo.save(path, adam(), nn.ConvTranspose1d(4, 4, 4))
    with pytest.raises(uo.InvalidValueError, match="types of its layers do not tell"):
        linen_model(Up()).load(path)


def test_an_equinox_model_runs_an_example_sample_by_sample_and_names_a_layer(path):
    import equinox
    import jax
    from torch import nn

    uo.save(path, adam(), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), example=X[0])
    make = lambda f: equinox_module(lambda nn, own: nn.MLP(4, 4, 4, 1, f, **own))  # noqa: E731
    assert isinstance(uo.load(path, into=make(jax.nn.tanh))[1], equinox.nn.MLP)
    with pytest.raises(uo.InvalidValueError, match="'layers.1', whose input differs already"):
        uo.load(path, into=make(jax.nn.relu))


def test_blocks_pair_by_their_index_in_lists_of_one_name(path):
    from torch import nn

    old = nn.ModuleDict(
        {"net": nn.ModuleDict({"blocks": nn.ModuleList(nn.ModuleDict({"a": nn.Linear(4, 4)}) for _ in range(11))})}
    )
    uo.save(path, adam(), old)
    zeros = {"kernel": np.zeros((4, 4), "float32"), "bias": np.zeros(4, "float32")}
    names = sorted(f"blocks_{index}" for index in range(11))
    new = uo.load(path, into={name: {"b": {key: one.copy() for key, one in zeros.items()}} for name in names})[1]
    for index, block in enumerate(old.net.blocks):
        np.testing.assert_array_equal(new[f"blocks_{index}"]["b"]["kernel"], block.a.weight.detach().T)


def test_sizes_find_the_layers_at_a_feature_map_in_any_order_of_definition(path):
    from torch import nn

    def flagged(**layers):
        uo.save(path, adam(), nn.ModuleDict(layers))
        kernels = {name: one.weight.detach().numpy().T.copy() for name, one in layers.items()}
        params = {name: {"kernel": kernel} for name, kernel in kernels.items()}
        try:
            uo.load(path, into=params)
        except uo.InvalidValueError:
            return [name.split("/")[0] for name in suggested(path, params, "Flatten")[0]]
        return []

    def conv(inputs, outputs):
        return nn.Conv1d(inputs, outputs, 3, bias=False)

    def dense(inputs, outputs):
        return nn.Linear(inputs, outputs, bias=False)

    assert flagged(last=dense(8, 3), middle=dense(16, 8), first=dense(32, 16), conv=conv(2, 4)) == ["first"]
    assert flagged(down=conv(3, 4), encode=dense(32, 5), decode=dense(5, 32), up=conv(4, 3)) == ["encode", "decode"]
    assert flagged(conv=conv(1, 4), joined=dense(35, 2)) == ["joined"]
    assert flagged(a=conv(3, 4), b=conv(4, 8), pooled=dense(8, 32), head=dense(32, 2)) == []
