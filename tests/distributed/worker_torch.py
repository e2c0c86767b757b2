"""One of two torch workers."""

import contextlib
import functools
import os
from unittest import mock

import distributed_problem as problem
import numpy as np
import torch
import torch.distributed as dist
import torch_matrices
import torch_team
from distributed_problem import CASES, NEWER, STEPS, outcome, refusal
from distributed_workers import serve
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch_team import (
    FOLDER,
    MESH,
    RANK,
    Model,
    forward,
    resume,
    run,
    save,
    sharded,
    through_bridge,
    train,
    unchanged_by,
)

import unifiedopt as uo
from unifiedopt_backends.torch import foreach
from unifiedopt_backends.torch.adapter import TorchBackend

# DistributedDataParallel


def ddp(**options):
    return DistributedDataParallel(Model(), **options)


def sparse_ddp(case):
    model, opt = Model(), CASES[case]()
    weights = dict(model.named_parameters())
    # DistributedDataParallel expects a sparse gradient only of a weight that an Embedding owns.
    model.embedding = nn.Embedding.from_pretrained(model.table.data, freeze=False, sparse=True)
    model.lookup, weights["table"], model.table = model.embedding.forward, model.embedding.weight, None
    model = DistributedDataParallel(model)
    for step in range(STEPS):
        pairs = opt.gradient(forward(model, step), weights)
        assert pairs.gradients["table"].is_sparse
        opt.apply_gradients(pairs)
    return outcome(opt, weights)


def kept_gradients():
    model, opt = ddp(gradient_as_bucket_view=True), uo.SGD()
    pairs = [opt.gradient(forward(model, step), model) for step in range(4)]
    alone = Model()
    return [
        uo.to_numpy([one.gradients, opt.gradient(forward(alone, step, rank=None), alone).gradients])
        for step, one in enumerate(pairs)
    ]


def drift(how, make=ddp):
    model = make()
    weights, opt = dict(model.named_parameters()), uo.Adam(0.1, accumulate_steps=2, skip_nonfinite=True, engine="ops")
    for step in range(2):
        opt.apply_gradients(opt.gradient(forward(model, step), weights))
    with model.no_sync() if how == "no_sync" else contextlib.nullcontext():
        gradients = opt.gradient(forward(model.module if how == "inner module" else model, 2), weights).gradients
    first = next(iter(gradients))
    if RANK == 1 and how == "None":
        gradients[first] = None
    if RANK == 1 and how == "NaN":
        gradients[first] = gradients[first] * np.nan
    if RANK == 1 and how == "rate":
        opt.learning_rate = 0.2
    if RANK == 1 and how in ("weight", "rounding"):
        weights[first].data *= 1.001 if how == "weight" else 1 + 1e-15
    return (
        unchanged_by(lambda: opt.apply_gradients(gradients, weights), opt, model)
        if how != "rounding"
        else refusal(lambda: opt.apply_gradients(gradients, weights))
    )


def late_drift(on_host):
    """The number of the call that is refused, when call 20 had gradients that were not reduced."""
    model, opt = ddp(), uo.SGD(0.01, engine="ops")
    with mock.patch.object(TorchBackend, "is_on_host", lambda self, tensor: on_host):
        train(model, None, range(19), opt)
        message = refusal(lambda: [train(model.module, None, range(1), opt), train(model, None, range(100), opt)])
    return message, opt.step_count + 1


def meant_to_differ():
    model, opt = ddp(), uo.SGD(0.1, engine="ops")
    with mock.patch.dict(os.environ, UNIFIEDOPT_CHECK_REPLICAS="0"), model.no_sync():
        return outcome(train(model, None, range(1), opt), model)


def uneven_inputs():
    model, opt = ddp(), uo.SGD(0.1, engine="ops")
    with Join([model]):
        train(model, None, range(2 + RANK), opt)
    return outcome(opt, model)


def one_worker_alone():
    """Weights that belong to no parallel model need no other worker."""
    opt = CASES["adamw"]()
    return outcome(opt, problem.train(opt, uo.variables(problem.initial()), range(STEPS))) if RANK == 0 else None


def unused_on_one_worker():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.first, self.neither = (nn.Parameter(torch.ones(2, dtype=torch.float64)) for _ in range(3))

        def forward(self):
            return self.both.sum() + (self.first.sum() if RANK == 0 else 0)

    model, opt = (
        DistributedDataParallel(Branches(), find_unused_parameters=True),
        uo.SGD(1.0, weight_decay=0.25, engine="ops"),
    )
    opt.apply_gradients(opt.gradient(lambda model: model(), model))
    return uo.to_numpy(model)


# fully_shard and DTensor


def shard_sizes():
    model = sharded()
    opt = train(model, "adamw")
    slots = {entry.name: entry.slots["m"] for entry in opt._stepper.state.entries.values()}
    return {name: tuple(slot.to_local().shape) for name, slot in slots.items()}, opt.kernels_in_use


def collectives(case):
    model = sharded()
    opt = train(model, case, range(1))
    pairs = opt.gradient(forward(model, 1), model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        opt.apply_gradients(pairs)
    return sorted(event.name for event in profile.events() if event.name.startswith("c10d::"))


def listed_after_forward():
    model, opt = sharded(), CASES["adamw"]()
    for step in range(STEPS):
        loss = forward(model, step)
        named = dict(model.named_parameters())
        assert not isinstance(named["table"], DTensor)
        pairs = opt.gradient(loss, named)
        with torch.no_grad():  # leaves the root gathered, with the weights from before the update
            forward(model, 0)
        opt.apply_gradients(pairs.gradients, named)
    return outcome(opt, model)


def evaluated_with_averages():
    model, opt, losses = sharded(), CASES["global_clip"](), []
    for step in range(STEPS):
        opt.apply_gradients(opt.gradient(lambda model: forward(model, step), model))  # noqa: B023
        with torch.no_grad():
            forward(model, 0)
            with opt.averaged(model):
                losses.append(float(forward(model, 0, rank=None)))
    return outcome(opt, model), losses[-1]


def in_slices():
    with mock.patch.object(foreach, "VALUES_AT_ONCE", 22):  # one worker's part of the table is above this, one's below
        return run(sharded, "lars")


def by_hand(case):
    """Columns split, replicas, plain tensors beside DTensors, and gradients that are partial sums."""
    placements = {"table": Shard(1), "w": Shard(1), "hidden.w": Replicate(), "hidden.b": Shard(0)}
    weights = {
        name: nn.Parameter(
            distribute_tensor(torch.tensor(value), MESH, [placements[name]])
            if name in placements
            else torch.tensor(value)
        )
        for name, value in problem.initial().items()
    }
    opt = CASES[case](engine="ops" if case in ("normuon", "soap") else "auto")  # their kernels take long to compile
    for step in range(STEPS):
        whole = {name: torch.tensor(value, requires_grad=True) for name, value in uo.to_numpy(weights).items()}
        (problem.loss(whole, *map(torch.tensor, problem.batch(step, RANK))) / 2).backward()
        gradients = {name: DTensor.from_local(weight.grad, MESH, [Partial()]) for name, weight in whole.items()}
        opt.apply_gradients(gradients | {"b": gradients["b"].full_tensor()}, weights)
    return outcome(opt, weights)


def distributed_checkpoint():
    def steps(model, optimizer, numbers):
        for step in numbers:
            forward(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()

    model = sharded()
    optimizer = CASES["lars"]().as_torch(model)
    steps(model, optimizer, range(3))
    dist.checkpoint.save(dict(zip("mo", dcp.get_state_dict(model, optimizer))), checkpoint_id=FOLDER / "dcp")
    model = sharded()
    optimizer = CASES["lars"]().as_torch(model)
    state = dict(zip("mo", dcp.get_state_dict(model, optimizer)))
    dist.checkpoint.load(state, checkpoint_id=FOLDER / "dcp")
    dcp.set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    steps(model, optimizer, range(3, STEPS))
    return outcome(optimizer.unified, model)


def taken_over():
    model = sharded()
    native = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)
    for step in range(2):
        native.zero_grad()
        forward(model, step).backward()
        native.step()
    return outcome(train(model, "adamw", range(2, STEPS), uo.from_native(native, model)), model)


def refused(what):
    model, opt = sharded(), uo.Adam(lazy=what == "lazy", accumulate_steps=2)
    if what == "unreduced":
        model.set_requires_gradient_sync(False)
        return refusal(lambda: opt.gradient(forward(model, 0), model))
    if what == "temporaries":
        loss = forward(model, 0)
        optimizer = opt.as_torch(model)
        loss.backward()
        return refusal(optimizer.step)
    if what == "partial":
        weight = DTensor.from_local(torch.ones(2), MESH, [Partial()])
        return refusal(lambda: opt.apply_gradients([weight.clone()], [weight]))
    if what == "ShardedTensor":
        weight = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4)
        return refusal(lambda: opt.apply_gradients([weight], [weight]))
    gradients = opt.gradient(forward(model, 0), model).gradients
    if what == "sparse":
        gradients["table"] = uo.SparseRows([1], torch.ones(1, 4, dtype=torch.float64))
    if what == "plain gradient":
        gradients["table"] = gradients["table"].full_tensor()
    return unchanged_by(lambda: opt.apply_gradients(gradients, model), opt, model)


def ignored_parameter():
    model = Model()
    fully_shard(model, mesh=MESH, ignored_params={model.b})
    return refusal(lambda: train(model, "adamw"))


def first_fsdp(use_orig_params):
    model = FullyShardedDataParallel(nn.Linear(3, 3), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    return [
        refusal(lambda: uo.Adam().gradient(lambda model: model(torch.ones(3)).sum(), model)),
        refusal(uo.Adam().as_torch(model.parameters()).step),
        refusal(lambda: uo.save(FOLDER / "never", uo.Adam(), model)),
    ]


def zero_redundancy():
    """The weights under torch's class and the drop-in, and the error for a global norm."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    import unifiedopt.dropin.torch as optim

    def run_with(kind, **options):
        optimizer = ZeroRedundancyOptimizer((model := ddp()).parameters(), kind, lr=0.1, **options)
        for step in range(STEPS):
            optimizer.zero_grad()
            forward(model, step).backward()
            optimizer.step()
        return uo.to_numpy(model)

    results = [run_with(torch.optim.AdamW), run_with(optim.AdamW)]
    try:
        run_with(optim.AdamW, global_clip_norm=1.0)
    except uo.UnsupportedError as error:
        results.append(str(error))
    return results


def sharded_norms_and_idle_averages():
    """Of shards, and of the same gradients on whole weights."""
    model, whole = sharded(), Model()
    pair = [uo.Lamb(0.1, track_norms=True, ema_decay=0.5) for _ in range(2)]
    for step in range(3):
        gradients = pair[0].gradient(forward(model, step), model).gradients | ({"table": None} if step else {})
        pair[1].apply_gradients({name: g if g is None else g.full_tensor() for name, g in gradients.items()}, whole)
        pair[0].apply_gradients(gradients, model)
    return [([list(norms) for norms in opt.norms().values()], uo.to_numpy(opt.averages())["table"]) for opt in pair]


def compact_state(rule, bits):
    """Rows that fill blocks are updated where they lie, and other weights are gathered. Returns both runs."""
    from torch.distributed.tensor import Shard, distribute_tensor

    random, results = torch.Generator().manual_seed(0), []
    steps = [[torch.randn(s, generator=random, dtype=torch.float64) for s in ((5, 128), (3, 50))] for _ in range(4)]
    for place in (lambda x: distribute_tensor(x.clone(), MESH, [Shard(0)])), torch.clone:
        opt, weights = getattr(uo, rule)(0.1, state_bits=bits, global_clip_norm=1.0), list(map(place, steps[0]))
        for gradients in steps[1:]:
            opt.apply_gradients(list(map(place, gradients)), weights)
        results.append((uo.to_numpy(weights), opt.state()["0"]["v"]))
    return results


def grid(shape):
    return functools.partial(sharded, init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")))


call = functools.partial
bucket_view = call(ddp, gradient_as_bucket_view=True)
serve(
    torch_matrices.SCENARIOS
    | {("ddp", case): call(run, ddp, case) for case in ("adamw", "accumulate", "lazy", "skip", "prodigy")}
    | {("bucket view", case): call(run, bucket_view, case) for case in ("adamw", "accumulate")}
    | {("sparse ddp", case): call(sparse_ddp, case) for case in ("adamw", "lazy")}
    | {("fsdp", case): call(run, sharded, case) for case in CASES if case not in ("lazy", "normuon", "soap")}
    | {
        (engine, "global_clip"): call(run, sharded, "global_clip", engine=engine)
        for engine in ("native", "ops", "reference")
    }
    | {
        ("replicated grid", "lars"): call(run, grid((2, 1)), "lars"),
        ("sharded grid", "lars"): call(run, grid((1, 2)), "lars"),
    }
    | {("by hand", case): call(by_hand, case) for case in ("lars", "adafactor", "muon", "global_clip", *NEWER)}
    | {
        ("ddp bridge", "lars"): call(through_bridge, bucket_view),
        ("fsdp bridge", "lars"): call(through_bridge, sharded),
    }
    | {("resumed", case): call(resume, sharded, case) for case in ("accumulate", "adafactor")}
    | {("listed after forward", "adamw"): listed_after_forward, ("in slices", "lars"): in_slices}
    | {("distributed checkpoint", "lars"): distributed_checkpoint, ("taken over", "adamw"): taken_over}
    | {("save", name): call(save, make, name) for name, make in (("ddp", ddp), ("fsdp", sharded))}
    | {
        ("drift", how): call(drift, how)
        for how in ("no_sync", "inner module", "None", "NaN", "rate", "weight", "rounding")
    }
    | {("sharded drift", how): call(drift, how, sharded) for how in ("None", "rate")}
    | {("grid drift", "NaN"): call(drift, "NaN", grid((2, 1)))}
    | {
        ("refused", what): call(refused, what)
        for what in ("lazy", "sparse", "plain gradient", "unreduced", "temporaries", "partial", "ShardedTensor")
    }
    | {("compact", *how): call(compact_state, *how) for how in (("Adam", 8), ("Lamb", 8), ("Lamb", 16))}
    | {("half", bits): call(torch_team.half_precision, bits) for bits in (32, 16)}
    | {("late drift", on_host): call(late_drift, on_host) for on_host in (False, True)}
    | {("fsdp1", original): call(first_fsdp, original) for original in (False, True)}
    | {("collectives", case): call(collectives, case) for case in ("adamw", "global_clip", "prodigy", "lars")}
    | {("evaluation weights", bits): call(torch_team.evaluation_weights, bits) for bits in (32, 8)}
    | {
        scenario.__name__: scenario
        for scenario in (
            *(
                kept_gradients,
                meant_to_differ,
                uneven_inputs,
                one_worker_alone,
                unused_on_one_worker,
            ),
            *(shard_sizes, evaluated_with_averages, ignored_parameter),
            *(zero_redundancy, sharded_norms_and_idle_averages),
        )
    }
)
dist.barrier()
dist.destroy_process_group()
