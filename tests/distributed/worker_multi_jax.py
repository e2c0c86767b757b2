"""One of two JAX processes, each with one device."""

import functools
import os

import distributed_problem as problem
import jax
import numpy as np
from distributed_problem import CASES, STEPS, outcome
from distributed_workers import arguments, serve
from jax._src import xla_bridge
from jax._src.lib import _jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import unifiedopt as uo

FOLDER, RANK = arguments()
ADDRESS = f"127.0.0.1:{os.environ['PORT']}"
# JAX has no setting for the address on which its collectives listen.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
assert xla_bridge._jax is _jax
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(ADDRESS, 2, RANK, cluster_detection_method="deactivate", coordinator_bind_address=ADDRESS)
AUTO, EXPLICIT = (jax.make_mesh((2,), ("x",), axis_types=(kind,)) for kind in (AxisType.Auto, AxisType.Explicit))
SPLIT = {"table": P(None, "x"), "hidden.w": P(None, "x")}
uo.set_backend("jax")


def sharded(mesh=AUTO):
    return {name: jax.device_put(w, NamedSharding(mesh, SPLIT.get(name, P()))) for name, w in problem.initial().items()}


def finish(opt, weights, case, steps=range(STEPS), compiled=True):
    step, function, first = opt.compile(problem.loss), jax.jit(problem.loss), weights
    for number in steps:
        halves = problem.batch(number, RANK, case)
        data = [jax.make_array_from_process_local_data(NamedSharding(AUTO, P("x")), half) for half in halves]
        weights = step(weights, *data)[0] if compiled else opt.apply_gradients(opt.gradient(function, weights, *data))
    for name, weight in weights.items():
        homes = [slot for slot in opt._stepper.state.entries[name].slots.values() if slot.shape == weight.shape]
        for array in (weight, *homes) if first[name].committed else ():
            assert array.sharding.is_equivalent_to(first[name].sharding, weight.ndim), name
    return weights


def run(case, make=sharded, **how):
    opt = CASES[case]()
    return outcome(opt, finish(opt, make(), case, **how))


def saved_and_resumed():
    opt = CASES["accumulate"]()
    weights = finish(opt, sharded(), "accumulate", range(3))
    uo.save(FOLDER / "run", opt, weights)
    opt, weights = uo.load(FOLDER / "run", into=sharded())
    weights = finish(opt, weights, "accumulate", range(3, 4))
    with opt.averaged(weights) as averaged:
        np.testing.assert_array_equal(uo.to_numpy(averaged["table"]), opt.state()["table"]["average"])
    edited = jax.tree.map(lambda weight: weight * 1, weights)
    return outcome(opt, finish(opt, edited, "accumulate", range(4, STEPS)))


def explicit():
    """Muon's products cannot stay sharded along explicit axes."""
    opt, weights = CASES["muon"](), sharded(EXPLICIT)

    def loss(weights, *data):
        return problem.loss(jax.sharding.reshard(weights, P()), *data)

    step = opt.compile(loss)
    with jax.set_mesh(EXPLICIT):
        for number in range(STEPS):
            weights, _ = step(weights, *problem.batch(number))
    assert weights["table"].sharding.spec == SPLIT["table"]
    return outcome(opt, weights)


call = functools.partial
serve(
    {("sharded", case): call(run, case) for case in ("adafactor", "muon", "skip")}
    | {("unplaced", "lamb"): call(run, "lamb", lambda: uo.variables(problem.initial()))}
    | {("two calls", "lars"): call(run, "lars", compiled=False), ("explicit", "muon"): explicit}
    | {("resumed", "accumulate"): saved_and_resumed}
)
