"""One of two workers of a MultiWorkerMirroredStrategy."""

import functools
import json
import os

import distributed_problem as problem
import keras
import numpy as np
import tensorflow as tf
from distributed_problem import CASES, STEPS, outcome
from distributed_workers import arguments, serve

import unifiedopt as uo

FOLDER, RANK = arguments()
CLUSTER = {"worker": ["127.0.0.1:20000", "127.0.0.1:20001"]}  # the network is these workers' own
os.environ["TF_CONFIG"] = json.dumps({"cluster": CLUSTER, "task": {"type": "worker", "index": RANK}})
STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()
uo.set_backend("tensorflow")


def mirrored(values=None):
    with STRATEGY.scope():
        return uo.variables(values or problem.initial())


def finish(opt, weights, case, traced=False, steps=range(STEPS), sparse=False):
    replica = opt.compile(lambda weights, ids, targets: problem.loss(weights, ids, targets, sparse) / 2)

    def step(ids, targets):
        STRATEGY.run(lambda *data: replica(weights, *data)[1], (ids, targets))

    step = tf.function(step, autograph=False) if traced else step
    for number in steps:
        step(*map(tf.constant, problem.batch(number, RANK, case)))
    return outcome(opt, weights)


def run(case, traced):
    return finish(CASES[case](), mirrored(), case, traced, sparse=case == "lazy")


def saved_and_resumed():
    opt, weights = CASES["accumulate"](), mirrored()
    finish(opt, weights, "accumulate", steps=range(3))
    uo.save(FOLDER / f"run{RANK}", opt, weights)
    opt, weights = uo.load(FOLDER / f"run{RANK}", into=mirrored())
    return finish(opt, weights, "accumulate", steps=range(3, STEPS))


def unlike_gradients(traced):
    weights, opt = mirrored({name: np.zeros(2) for name in ("one", "mixed", "rows", "neither")}), uo.SGD(1.0)
    rows, dense = uo.SparseRows([1, 1], np.array([5.0, 6.0])), tf.constant([1.0, 2.0], tf.float64)
    gradients = [[None, dense, rows, None], [dense, rows, None, None]][RANK]

    def step():
        STRATEGY.run(lambda: opt.apply_gradients(dict(zip(weights, gradients)), weights) and None)

    (tf.function(step, autograph=False) if traced else step)()
    return {name: value.tolist() for name, value in uo.to_numpy(weights).items()}


def keras_apply():
    with STRATEGY.scope():
        weight, optimizer = keras.Variable(np.zeros(2, np.float32)), uo.SGD(1.0).as_keras()
    for _ in range(2):
        STRATEGY.run(lambda: optimizer.apply([tf.ones(2) * (RANK + 1)], [weight]))
    return weight.numpy().tolist()


def one_worker_is_ahead():
    weights, opt, gradient = mirrored({"w": np.zeros(2)}), uo.SGD(1.0), {"w": tf.ones(2, tf.float64)}
    if RANK:
        opt.apply_gradients(gradient, {"w": tf.Variable(gradient["w"])})
    return problem.refusal(lambda: STRATEGY.run(lambda: opt.apply_gradients(gradient, weights)))


call = functools.partial
serve(
    {("eager", case): call(run, case, False) for case in ("lamb", "lazy", "skip")}
    | {("traced", case): call(run, case, True) for case in ("accumulate", "lazy")}
    | {("resumed", "accumulate"): saved_and_resumed, "keras_apply": keras_apply, "ahead": one_worker_is_ahead}
    | {("unlike_gradients", traced): call(unlike_gradients, traced) for traced in (False, True)}
)
