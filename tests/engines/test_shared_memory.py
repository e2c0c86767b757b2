"""JAX and TensorFlow share memory between arrays, and promise that none of them changes."""

import threading

import numpy as np
import pytest
from default_device import assert_numba_on_a_cpu

import unifiedopt as uo
from unifiedopt.adapters.memory import WEIGHTS_PER_CALL
from unifiedopt.engines.cpu.job import CHUNK, Job


def ones(shape=(4, 3)):
    return uo.tensor(np.ones(shape, np.float32))


@pytest.mark.backend("jax")
class TestJax:
    @pytest.fixture
    def jax(self):
        import jax

        uo.set_backend("jax")
        return jax

    @pytest.mark.parametrize("lazy", [False, True])
    def test_no_array_that_the_user_holds_changes(self, jax, lazy):
        shapes = [(4, 3), (4, 3), (CHUNK, 4)]
        weights, optimizer, held = list(map(ones, shapes)), uo.Adam(0.1, ema_decay=0.5, lazy=lazy), []
        for _ in range(3):
            gradients = list(map(ones, shapes))
            weights = optimizer.apply_gradients(gradients, weights)
            held += [(array, np.array(array)) for array in (*weights, *gradients, *optimizer.averages().values())]
        assert_numba_on_a_cpu(optimizer)
        assert all(np.array_equal(array, copy) for array, copy in held)

    @pytest.mark.parametrize("lazy", [False, True])
    def test_a_small_model_gets_new_arrays_in_every_step(self, jax, lazy):
        optimizer, history = uo.SGD(1.0, lazy=lazy), [[ones(), ones((2,))]]
        for _ in range(WEIGHTS_PER_CALL + 2):  # past the arrays that one call into XLA makes
            history.append(optimizer.apply_gradients([ones(), ones((2,))], history[-1]))
        assert all((np.asarray(weight) == 1 - step).all() for step, weights in enumerate(history) for weight in weights)

    def test_a_gradient_that_python_still_computes_is_waited_for(self, jax):
        started = threading.Event()

        def late(x):
            started.wait(10)
            return 2 * np.asarray(x)

        @jax.jit
        def gradient(x):
            return jax.pure_callback(late, jax.ShapeDtypeStruct(x.shape, x.dtype), x @ x / len(x))

        optimizer = uo.SGD(1.0)
        weight = optimizer.apply_gradients(ones((200, 200)), ones((200, 200)))
        threading.Timer(0.2, started.set).start()
        assert (np.asarray(optimizer.apply_gradients(gradient(ones((200, 200))), weight)) == -2).all()

    @pytest.mark.parametrize("first_committed", [False, True])
    def test_column_major_arrays_at_any_step(self, jax, first_committed):
        from jax.experimental.layout import Format, Layout

        values, optimizer = np.arange(12, dtype=np.float32).reshape(4, 3), uo.SGD(0.5)
        plain = jax.device_put(values, jax.devices()[0] if first_committed else None)
        turned = jax.device_put(plain, Format(Layout((1, 0)), plain.sharding))
        pairs = (plain, plain), (turned, plain + 0), (plain, turned)
        results = [optimizer.apply_gradients(gradient, weight) for gradient, weight in pairs]
        np.testing.assert_array_equal(results, [values / 2] * 3)

    def test_deleting_live_arrays_does_not_reach_later_weights(self, jax):
        before, optimizer = jax.live_arrays(), uo.SGD(1.0)
        weight = optimizer.apply_gradients(ones(), ones())
        kept = {array.unsafe_buffer_pointer() for array in (weight, *before) if array.shape == (4, 3)}
        for array in jax.live_arrays():
            if array.shape == (4, 3) and not array.is_deleted() and array.unsafe_buffer_pointer() not in kept:
                array.delete()
        assert (np.asarray(optimizer.apply_gradients(ones(), weight)) == -1).all()

    def test_one_array_in_every_place(self, jax):
        array = ones()
        assert (np.array(uo.SGD(0.25).apply_gradients([array, array], [array, array])) == 0.75).all()

    @pytest.mark.parametrize("mode", ["debug_nans", "disable_jit", "transfer_guard"])
    def test_debugging_modes(self, jax, mode):
        optimizer, weight, gradient = uo.SGD(1.0), ones((64, 64)), ones((64, 64))
        for _ in range(3):
            jax.numpy.full((64, 64), np.nan, np.float32).block_until_ready()  # leaves its memory to the new weight
            with getattr(jax, mode)("disallow" if mode == "transfer_guard" else True):
                weight = optimizer.apply_gradients(gradient, weight)
        assert (np.asarray(weight) == -2).all()

    @pytest.mark.parametrize("deleted", ["weight", "gradient"])
    @pytest.mark.parametrize("options", [{}, {"global_clip_norm": 100.0}])
    def test_an_array_that_was_deleted_is_refused(self, jax, deleted, options):
        optimizer = uo.Momentum(1.0, 0.5, **options)
        arrays = {"weight": optimizer.apply_gradients(ones(), ones()), "gradient": ones()}
        arrays[deleted].delete()
        with pytest.raises(uo.UnifiedOptError, match="deleted"):
            optimizer.apply_gradients(arrays["gradient"], arrays["weight"])
        assert optimizer.step_count == 1
        assert (optimizer.state()["weight"]["b"] == 1).all()


@pytest.mark.backend("tensorflow")
class TestTensorFlow:
    @pytest.fixture(params=["first steps", "inline"])
    def tf(self, request, monkeypatch):
        import tensorflow as tf

        uo.set_backend("tensorflow")
        if request.param == "inline":
            monkeypatch.setattr("unifiedopt_backends.tensorflow.memory.INLINE_FROM", 1)
            monkeypatch.setattr("unifiedopt.adapters.fallback.warn", pytest.fail)
        return tf

    @pytest.mark.parametrize("shape", [(), (1,), (64, 16)])
    @pytest.mark.parametrize("looked_up", [False, True])
    def test_nothing_that_shares_a_variables_memory_changes(self, tf, shape, looked_up):
        source = np.ones(shape, np.float32)
        initial = tf.constant(source)
        weight, optimizer = tf.Variable(initial), uo.SGD(1.0, ema_decay=0.5)
        held = [(source, 1), (initial, 1), (tf.Variable(initial), 1)]
        for step in range(4):
            if looked_up and shape:
                tf.gather(weight, [0])
            # Each kind alone must be enough to keep its values.
            share = [
                weight.read_value,
                lambda: tf.Variable(weight.read_value()),
                lambda: np.asarray(memoryview(weight.value())),
                tf.function(lambda: weight.assign(weight + 0), jit_compile=True),
            ][step]
            held.append((share(), 1 - step))
            optimizer.apply_gradients(ones(shape), weight)
            average = optimizer.averages()["weight"]
            held.append((average, average.numpy().flat[0]))
        assert_numba_on_a_cpu(optimizer)
        assert (weight.numpy() == -3).all()
        assert all((uo.to_numpy(tensor) == value).all() for tensor, value in held)

    def test_snapshots_of_many_variables_of_several_kinds_keep_their_values(self, tf):
        shapes, dtypes = [(), (2,), (3, 2)], [np.float32, np.float64]
        weights = [tf.Variable(np.zeros(shapes[k % 3], dtypes[k % 2])) for k in range(WEIGHTS_PER_CALL + 6)]
        optimizer, gradients, held = uo.SGD(1.0), [tf.ones_like(weight) for weight in weights], []
        for _ in range(10):
            held.append([weight.read_value() for weight in weights])
            optimizer.apply_gradients(gradients, weights)
        assert all((one.numpy() == -step).all() for step, own in enumerate([*held, weights]) for one in own)

    def test_a_cached_constant_keeps_its_value(self, tf):
        weight = tf.Variable(0.25)
        uo.SGD(1.0).apply_gradients(tf.constant(0.25), weight)
        assert (float(weight), float(tf.constant(0.25))) == (0, 0.25)

    def test_a_tape_keeps_the_values_that_it_saw(self, tf):
        weight = tf.Variable([3.0, 3.0])
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * weight)
        uo.SGD(1.0).apply_gradients(ones((2,)), weight)
        assert tape.gradient(loss, weight).numpy().tolist() == [6, 6]

    def test_a_gradient_that_is_another_weight_is_read_first(self, tf):
        a, b = tf.Variable([1.0]), tf.Variable([10.0])
        uo.SGD(0.5).apply_gradients([b, a.read_value()], [a, b])
        assert (float(a[0]), float(b[0])) == (-4, 9.5)

    def test_a_variable_that_shares_nothing_is_not_copied(self, tf):
        weight, optimizer, addresses = tf.Variable(ones((CHUNK,))), uo.Adam(), set()
        for _ in range(3):
            optimizer.apply_gradients(ones((CHUNK,)), weight)
            addresses.add(np.asarray(memoryview(weight.value())).ctypes.data)
        assert len(addresses) == 1

    def test_a_lookup_during_the_step_does_not_lose_it(self, tf, monkeypatch):
        weight, run = tf.Variable(ones()), Job.run
        monkeypatch.setattr(Job, "run", lambda *args: (tf.gather(weight, [0]), run(*args)))
        uo.SGD(1.0).apply_gradients(ones(), weight)
        assert (weight.numpy() == 0).all()

    def test_a_value_of_another_shape_is_refused(self, tf):
        weight, optimizer = tf.Variable(ones()), uo.Adam()
        optimizer.apply_gradients(ones(), weight)
        tf.raw_ops.AssignVariableOp(resource=weight.handle, value=ones((2,)))
        with pytest.raises(uo.UnifiedOptError, match=r"shape \(4, 3\) holds a value of shape \(2,\)"):
            optimizer.apply_gradients(ones(), weight)
        assert optimizer.step_count == 1

    @pytest.mark.parametrize("shape", [None, [None, 3]])
    def test_a_variable_of_open_shape_is_refused(self, tf, shape):
        with pytest.raises(uo.UnifiedOptError, match="is not fixed"):
            uo.Adam().apply_gradients([ones()], [tf.Variable(ones(), shape=tf.TensorShape(shape))])

    def test_traces_of_some_weights_keep_every_count_right(self, tf):
        def train(wrap):
            weights, optimizer = [tf.Variable(ones()) for _ in range(3)], uo.Adam(0.1)
            optimizer.apply_gradients([ones()], weights[2:])

            def step(chosen):
                return wrap(lambda: optimizer.apply_gradients([w * w for w in chosen], chosen) and None)

            first, second, third = step(weights[:2]), step(weights[1:]), step(weights[::-2])
            for one in (first, second, second, first, third, first):
                one()
            return uo.to_numpy(weights)

        np.testing.assert_allclose(train(tf.function), train(lambda step: step), rtol=1e-5)
