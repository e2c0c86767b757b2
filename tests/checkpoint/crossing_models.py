"""The same networks in every framework, each built of that framework's own layers."""

import functools

import numpy as np

import unifiedopt as uo

BACKENDS = {"nnx": "jax", "linen": "jax", "equinox": "jax", "keras": "tensorflow"}
X = np.random.default_rng(1).normal(size=(2, 3, 4)).astype("float32")
"""Batch, time and features."""


class Model:
    """`call(weights, x)` takes and gives its framework's tensors."""

    def __init__(self, framework, weights, call, x=X):
        self.backend, self.weights, self.x = BACKENDS.get(framework, framework), weights, x
        self.call = call
        if self.backend == "jax":
            self.call = __import__("equinox").filter_jit(call)

    def randomised(self):
        """Frameworks start biases at 0 and scales at 1, which would hide a mix-up."""
        opt, random = uo.SGD(), np.random.default_rng(2)
        state = opt.state_dict(self.weights)
        for record in state["weights"].values():
            if record["value"].dtype == np.float32:
                record["value"] = random.uniform(-0.7, 0.7, record["shape"]).astype("float32")
        self.weights = opt.load_state_dict(state, self.weights)
        return self

    def output(self):
        with uo.use_backend(self.backend):
            return uo.to_numpy(self.call(self.weights, uo.tensor(self.x)))

    def train(self, opt, steps):
        """The output afterwards."""
        with uo.use_backend(self.backend):
            x = uo.tensor(self.x)
            target = uo.tensor(np.random.default_rng(3).normal(size=self.output().shape).astype("float32"))
            for _ in range(steps):
                pairs = opt.gradient(lambda weights: uo.ops.mean((self.call(weights, x) - target) ** 2), self.weights)
                self.weights = opt.apply_gradients(pairs)
        return self.output()

    def load(self, path, **arguments):
        opt, self.weights = uo.load(path, into=self.weights, **arguments)
        return opt


def adam(**options):
    return uo.Adam(0.02, **{"epsilon": 1e-3, "engine": "reference"} | options)


def assert_goes_on(path, make, route, make_optimizer=adam, **arguments):
    """Three steps in each framework of the route end as all of them do in the first."""
    model, unbroken = make(route[0]).randomised(), make(route[0]).randomised()
    opt, unbroken_opt = make_optimizer(), make_optimizer()
    model.train(opt, 3)
    wanted = unbroken.train(unbroken_opt, 3)
    for framework in route[1:]:
        uo.save(path, opt, model.weights)
        model = make(framework)
        opt = model.load(path, **arguments)
        np.testing.assert_allclose(model.output(), wanted, atol=1e-5, err_msg=framework)
        before, wanted = wanted, unbroken.train(unbroken_opt, 3)
        assert np.abs(model.train(opt, 3) - wanted).max() <= 2e-4 * np.abs(wanted - before).max(), framework


def linen_model(module, x=X, call=lambda output: output, *arguments):
    """Its variables start at 0, since tracing is quicker than running."""
    import jax

    shapes = jax.eval_shape(module.init, jax.random.key(0), *arguments, x)
    variables = jax.tree.map(lambda one: jax.device_put(np.zeros(one.shape, "float32")), shapes)
    model = Model("linen", variables, lambda variables, x: call(module.apply(variables, *arguments, x)), x)
    model.module = module
    return model


def nnx_module(make):
    """`make(nnx, rngs)` with zeros for weights."""
    import jax
    from flax import nnx

    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx, nnx.Rngs(0))))

    def zeros(one):
        is_key = jax.dtypes.issubdtype(one.dtype, jax.dtypes.prng_key)
        return jax.random.key(0) if is_key else jax.device_put(np.zeros(one.shape, one.dtype))

    return nnx.merge(graph, jax.tree.map(zeros, state))


def equinox_module(make):
    """`make(nn, arguments of each layer)` with zeros for weights."""
    import equinox
    import jax

    shapes = equinox.filter_eval_shape(make, equinox.nn, {"key": jax.random.key(0), "dtype": "float32"})
    is_array = lambda one: isinstance(one, jax.ShapeDtypeStruct)  # noqa: E731
    return jax.tree.map(lambda one: jax.device_put(np.zeros(one.shape, one.dtype)) if is_array(one) else one, shapes)


def attention(framework, heads=2):
    if framework == "torch":
        from torch import nn

        return Model(framework, nn.MultiheadAttention(4, heads, batch_first=True), lambda m, x: m(x, x, x)[0])
    if framework == "paddle":
        from paddle import nn

        return Model(framework, nn.MultiHeadAttention(4, heads), lambda m, x: m(x))
    if framework == "keras":
        import keras

        (layer := keras.layers.MultiHeadAttention(heads, 4 // heads)).build(X.shape, X.shape)
        return Model(framework, layer, lambda m, x: m(x, x))
    if framework == "nnx":
        layer = nnx_module(lambda nnx, rngs: nnx.MultiHeadAttention(heads, 4, decode=False, rngs=rngs))
        return Model(framework, layer, lambda m, x: m(x))
    if framework == "linen":
        from flax import linen

        return linen_model(linen.MultiHeadDotProductAttention(heads))
    if framework == "mlx":
        from mlx import nn

        return Model(framework, nn.MultiHeadAttention(4, heads, bias=True), lambda m, x: m(x, x, x))
    import jax

    biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
    layer = equinox_module(lambda nn, own: nn.MultiheadAttention(heads, 4, **biases, **own))
    return Model(framework, layer, lambda m, x: jax.vmap(m)(x, x, x))


def encoder(framework):
    """Two transformer layers. Keras and Flax have none built in, so there they are written as users write them."""
    if framework == "torch":
        from torch import nn

        layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
        return Model(framework, nn.TransformerEncoder(layer, 2), lambda m, x: m(x))
    if framework == "paddle":
        from paddle import nn

        return Model(framework, nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0.0), 2), lambda m, x: m(x))

    def block(self, x, attended, relu):
        x = self.norm1(x + attended)
        return self.norm2(x + self.linear2(relu(self.linear1(x))))

    if framework == "keras":
        import keras

        class KerasBlock(keras.Layer):
            def __init__(self):
                super().__init__()
                self.norm2, self.norm1 = (keras.layers.LayerNormalization(epsilon=1e-5) for _ in range(2))
                self.linear2, self.linear1 = keras.layers.Dense(4), keras.layers.Dense(4)
                self.attention = keras.layers.MultiHeadAttention(2, 2)

            def call(self, x):
                return block(self, x, self.attention(x, x), keras.ops.relu)

        return Model(framework, keras.Sequential([keras.Input((3, 4)), KerasBlock(), KerasBlock()]), lambda m, x: m(x))
    from flax import nnx

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm2, self.norm1 = (nnx.LayerNorm(4, epsilon=1e-5, rngs=rngs) for _ in range(2))
            self.linear2, self.linear1 = (nnx.Linear(4, 4, rngs=rngs) for _ in range(2))
            self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)

        def __call__(self, x):
            return block(self, x, self.attention(x), nnx.relu)

    return Model(framework, nnx_module(lambda nnx, rngs: nnx.Sequential(Block(rngs), Block(rngs))), lambda m, x: m(x))


def recurrent(kind, framework, **options):
    """Two bidirectional layers of "RNN", "LSTM" or "GRU". All their kernels have four inputs or two."""
    if framework == "torch":
        from torch import nn

        layer = getattr(nn, kind)(4, 2, 2, batch_first=True, bidirectional=True, **options)
        return Model(framework, layer, lambda m, x: m(x)[0])
    name = "SimpleRNN" if kind == "RNN" else kind
    if framework == "paddle":
        from paddle import nn

        return Model(framework, getattr(nn, name)(4, 2, 2, "bidirect"), lambda m, x: m(x)[0])
    if framework == "keras":
        import keras

        make = functools.partial(getattr(keras.layers, name), 2, return_sequences=True, unroll=True, **options)
        layers = [keras.layers.Bidirectional(make()) for _ in range(2)]
        return Model(framework, keras.Sequential([keras.Input((3, 4)), *layers]), lambda m, x: m(x))

    def stack(nnx, rngs):
        def direction():
            cell = getattr(nnx, "SimpleCell" if kind == "RNN" else f"{kind}Cell")(4, 2, rngs=rngs)
            if kind == "GRU":
                cell.dense_h = nnx.Linear(2, 6, rngs=rngs)
            return nnx.RNN(cell)

        return nnx.Sequential(*(nnx.Bidirectional(direction(), direction()) for _ in range(2)))

    return Model(framework, nnx_module(stack), lambda m, x: m(x))


def cell(kind, framework):
    """One step from a state that is not 0. `framework` may end in a prefix of Flax's class."""
    framework, _, prefix = framework.partition(" ")
    name = f"{prefix}{'Simple' if kind == 'RNN' else kind}Cell"

    def state(x):
        return (x[:, 1], x[:, 1]) if kind == "LSTM" else x[:, 1]

    def first(output):
        return output[0] if kind == "LSTM" else output

    if framework == "torch":
        from torch import nn

        return Model(framework, getattr(nn, f"{kind}Cell")(4, 4), lambda m, x: first(m(x[:, 0], state(x))))
    if framework == "nnx":
        layer = nnx_module(lambda nnx, rngs: getattr(nnx, name)(4, 4, rngs=rngs))
        return Model(framework, layer, lambda m, x: m(state(x), x[:, 0])[1])
    if framework == "linen":
        from flax import linen

        return linen_model(getattr(linen, name)(4), X[:, 0], lambda output: output[1], state(X))
    if framework == "mlx":
        from mlx import nn

        states = lambda x: state(x) if kind == "LSTM" else [state(x)]  # noqa: E731
        return Model(framework, getattr(nn, kind)(4, 4), lambda m, x: first(m(x[:, :1], *states(x)))[:, 0])
    import jax

    layer = equinox_module(lambda nn, own: getattr(nn, name)(4, 4, **own))
    return Model(framework, layer, lambda m, x: first(jax.vmap(m)(x[:, 0], state(x))))
