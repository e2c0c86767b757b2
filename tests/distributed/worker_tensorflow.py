"""A process of its own, because TensorFlow's devices cannot change once it has run."""

import contextlib
import functools

import distributed_problem as problem
import keras
import numpy as np
import tensorflow as tf
from distributed_problem import CASES, STEPS, outcome, refusal
from distributed_workers import arguments, serve

import unifiedopt as uo

FOLDER, _ = arguments()
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
uo.set_backend("tensorflow")


def mirrored(values=None):
    with STRATEGY.scope():
        return uo.variables(values or problem.initial())


def halves(step, case=None):
    return STRATEGY.experimental_distribute_values_from_function(
        lambda context: tuple(map(tf.constant, problem.batch(step, context.replica_id_in_sync_group, case)))
    )


def stepper(opt, weights, traced):
    def replica(ids, targets):
        opt.apply_gradients(opt.gradient(lambda weights: problem.loss(weights, ids, targets) / 2, weights))

    def step(data):
        STRATEGY.run(replica, data)

    return tf.function(step, autograph=False) if traced else step


def mirrors_agree(weights):
    for weight in weights:
        first, second = STRATEGY.experimental_local_results(weight)
        np.testing.assert_array_equal(first.numpy(), second.numpy())


def finish(opt, weights, case, traced=False, steps=range(STEPS)):
    step = stepper(opt, weights, traced)
    for number in steps:
        step(halves(number, case))
    mirrors_agree(weights.values())
    return outcome(opt, weights)


def run(case, traced, **options):
    return finish(CASES[case](**options), mirrored(), case, traced)


def outside_run():
    opt, weights = CASES["adamw"](), mirrored()
    for step in range(4):
        data = map(tf.constant, problem.batch(step))
        gradients = opt.gradient(problem.loss, uo.variables(uo.to_numpy(weights)), *data).gradients
        with STRATEGY.scope() if step % 2 else contextlib.nullcontext():
            opt.apply_gradients(gradients, weights)
    return finish(opt, weights, "adamw", steps=[4])


def second_device():
    strategy, opt = tf.distribute.OneDeviceStrategy("CPU:1"), CASES["adamw"]()
    with strategy.scope():
        weights = uo.variables(problem.initial())
    problem.train(opt, weights, range(2))
    strategy.run(lambda: problem.train(opt, weights, range(2, STEPS - 1)))
    tf.function(lambda: problem.train(opt, weights, [STEPS - 1]) and None, autograph=False)()
    return outcome(opt, weights)


def saved_and_resumed():
    opt, weights = CASES["accumulate"](), mirrored()
    finish(opt, weights, "accumulate", steps=range(3))
    uo.save(FOLDER / "run", opt, weights)
    opt, weights = uo.load(FOLDER / "run", into=mirrored())
    with opt.averaged(weights):
        mirrors_agree(weights.values())
    return finish(opt, weights, "accumulate", steps=range(3, STEPS))


def per_replica(*values):
    return STRATEGY.experimental_distribute_values_from_function(
        lambda context: values[context.replica_id_in_sync_group]
    )


def replica_id():
    return int(tf.distribute.get_replica_context().replica_id_in_sync_group)


def unlike_gradients():
    weights, opt = mirrored({name: np.zeros(2) for name in ("one", "mixed", "neither")}), uo.SGD(1.0)
    gradients = [
        {"one": None, "mixed": tf.constant([1.0, 2.0], tf.float64), "neither": None},
        {
            "one": tf.constant([3.0, 4.0], tf.float64),
            "mixed": uo.SparseRows([1, 1], np.array([5.0, 6.0])),
            "neither": None,
        },
    ]
    STRATEGY.run(lambda: opt.apply_gradients(gradients[replica_id()], weights))
    mirrors_agree(weights.values())
    return {name: value.tolist() for name, value in uo.to_numpy(weights).items()}


def fit(eagerly):
    """Under the strategy, and without one."""
    random, results = np.random.default_rng(0), []
    x, y, kernel = random.normal(size=(24, 3)), random.normal(size=(24, 2)), random.normal(size=(3, 2))
    for strategy in (STRATEGY, tf.distribute.get_strategy()):
        with strategy.scope():
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
            model.set_weights([kernel, np.ones(2)])
            # Momentum's step grows with the gradient, so a wrong factor between the replicas would show.
            optimizer = (
                uo.Momentum(0.05).as_keras() if strategy is STRATEGY else keras.optimizers.SGD(0.05, momentum=0.9)
            )
            model.compile(optimizer, "mse", run_eagerly=eagerly, jit_compile=False)
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
        if strategy is STRATEGY:
            mirrors_agree(weight.value for weight in model.weights)
        results.append((model.get_weights(), int(optimizer.iterations.numpy())))
    return results


def keras_apply():
    with STRATEGY.scope():
        weight, optimizer = keras.Variable(np.zeros(2, np.float32)), uo.SGD(1.0).as_keras()
    for _ in range(2):
        STRATEGY.run(lambda g: optimizer.apply([g], [weight]), (per_replica(tf.ones(2), 2 * tf.ones(2)),))
    mirrors_agree([weight.value])
    return weight.numpy().tolist()


def refused(what):
    weights, opt, one = mirrored({"a": np.zeros(2), "b": np.zeros(2)}), uo.SGD(1.0), tf.ones(2, tf.float64)
    if what in ("central storage", "its variables"):
        strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0")
        with strategy.scope():
            weight = tf.Variable(one)
        step = functools.partial(opt.apply_gradients, [one], [weight])
        return refusal(step if what == "its variables" else lambda: strategy.run(lambda: step()))
    message = refusal(
        {
            "one mirror": lambda: opt.apply_gradients([one], [weights["a"].values[1]]),
            "other weights": lambda: STRATEGY.run(lambda: opt.apply_gradients([one], [weights["ab"[replica_id()]]])),
            "broadcast": lambda: STRATEGY.run(
                lambda g: opt.apply_gradients([g], [weights["a"]]), (per_replica(one, one[:1]),)
            ),
            "unreduced": lambda: opt.apply_gradients([per_replica(one, one)], [weights["a"]]),
        }[what]
    )
    assert not any(mirror.numpy().any() for weight in weights.values() for mirror in weight.values)
    return message


call = functools.partial
serve(
    {
        ("eager", case): call(run, case, False)
        for case in ("lamb", "accumulate", "lazy", "skip", "normuon", "schedule_free")
    }
    | {("traced", case): call(run, case, True) for case in ("lars", "accumulate", "lazy", "skip", "soap", "cautious")}
    | {("native", "adamw"): call(run, "adamw", False, engine="native"), ("outside run", "adamw"): outside_run}
    | {("resumed", "accumulate"): saved_and_resumed, ("second device", "adamw"): second_device}
    | {("fit", eagerly): call(fit, eagerly) for eagerly in (False, True)}
    | {"unlike_gradients": unlike_gradients, "keras_apply": keras_apply}
    | {
        ("refused", what): call(refused, what)
        for what in ("central storage", "its variables", "one mirror", "other weights", "broadcast", "unreduced")
    }
)
