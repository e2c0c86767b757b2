"""A process of its own, because JAX's devices cannot change once it has run."""

import contextlib
import functools

import distributed_problem as problem
import jax
import numpy as np
import optax
from distributed_problem import CASES, STEPS, outcome
from distributed_workers import arguments, serve
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import unifiedopt as uo

FOLDER, _ = arguments()
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)  # compiling is nearly all that this process does
AUTO, EXPLICIT = (jax.make_mesh((2,), ("x",), axis_types=(kind,)) for kind in (AxisType.Auto, AxisType.Explicit))
SPLIT = {"table": P(None, "x"), "hidden.w": P(None, "x")}
loss = jax.jit(problem.loss)
uo.set_backend("jax")


def placed(values, mesh=AUTO, split=SPLIT):
    return {name: jax.device_put(value, NamedSharding(mesh, split.get(name, P()))) for name, value in values.items()}


def gradients_of(opt, weights, step, case=None):
    data = jax.device_put(problem.batch(step, case=case), NamedSharding(AUTO, P("x")))
    return opt.gradient(loss, placed(weights), *data).gradients


def assert_placed(opt, weights, like):
    for name, weight in weights.items():
        assert weight.sharding.is_equivalent_to(like[name].sharding, weight.ndim), name
        for slot in opt._stepper.state.entries[name].slots.values():
            assert slot.shape != weight.shape or slot.sharding.is_equivalent_to(weight.sharding, weight.ndim), name


def finish(opt, weights, case, steps=range(STEPS)):
    first = weights
    for step in steps:
        weights = opt.apply_gradients(gradients_of(opt, weights, step, case), weights)
    assert_placed(opt, weights, first)
    return weights


def run(case, **options):
    opt = CASES[case](**options)
    return outcome(opt, finish(opt, placed(problem.initial()), case))


def explicit(case, in_context):
    opt, first = CASES[case](), placed(problem.initial(), EXPLICIT)
    weights = first
    for step in range(STEPS):
        gradients = placed(gradients_of(opt, weights, step), EXPLICIT)
        with jax.set_mesh(EXPLICIT) if in_context else contextlib.nullcontext():
            weights = opt.apply_gradients(gradients, weights)
    assert_placed(opt, weights, first)
    return outcome(opt, weights)


def unplaced_under_a_mesh():
    opt, weights = CASES["lazy"](), uo.variables(problem.initial())
    for step in range(STEPS):
        gradients = opt.gradient(loss, weights, *problem.batch(step)).gradients
        with jax.set_mesh(AUTO):
            weights = opt.apply_gradients(gradients, weights)
    return outcome(opt, weights)


def moved():
    """From one device to replicas, whose gradients are split, and then to shards."""
    opt = CASES["adamw"]()
    weights = problem.train(opt, uo.variables(problem.initial()), range(1))
    weights = finish(opt, placed(weights, split={}), "adamw", range(1, 3))
    return outcome(opt, finish(opt, placed(weights), "adamw", range(3, STEPS)))


def sparse_rows():
    opt, first = CASES["lazy"](), placed(problem.initial())
    weights = first
    for step in range(STEPS):
        gradients, rows = gradients_of(opt, weights, step), np.unique(problem.batch(step)[0])
        sparse = uo.SparseRows(rows, np.asarray(gradients["table"])[rows])
        weights = opt.apply_gradients(gradients | {"table": sparse}, weights)
    assert_placed(opt, weights, first)
    return outcome(opt, weights)


def saved_and_resumed():
    opt = CASES["accumulate"]()
    uo.save(FOLDER / "run", opt, finish(opt, placed(problem.initial()), "accumulate", range(3)))
    opt, weights = uo.load(FOLDER / "run", into=placed(problem.initial()))
    assert_placed(opt, weights, placed(problem.initial()))
    return outcome(opt, finish(opt, weights, "accumulate", range(3, STEPS)))


def pure_form():
    transformation, weights = CASES["lars"]().as_optax(), placed(problem.initial())
    state = transformation.init(weights)

    @jax.jit
    def step(weights, state, *data):
        updates, state = transformation.update(jax.grad(loss)(weights, *data), state, weights)
        return optax.apply_updates(weights, updates), state

    split = not state.slots["b"]["table"].is_fully_replicated
    for number in range(STEPS):
        weights, state = step(weights, state, *jax.device_put(problem.batch(number), NamedSharding(AUTO, P("x"))))
    return uo.to_numpy(weights), split


call = functools.partial
serve(
    {
        ("auto", case): call(run, case)
        for case in ("lamb", "adafactor", "muon", "skip", "soap", "cautious", "schedule_free")
    }
    | {(engine, "adamw"): call(run, "adamw", engine=engine) for engine in ("native", "reference")}
    | {("explicit", case): call(explicit, case, False) for case in ("lars",)}
    | {("set_mesh", case): call(explicit, case, True) for case in ("muon", "lazy", "normuon")}
    | {("moved", "adamw"): moved, ("sparse", "lazy"): sparse_rows, ("resumed", "accumulate"): saved_and_resumed}
    | {("unplaced", "lazy"): unplaced_under_a_mesh}
    | {"pure_form": pure_form}
)
