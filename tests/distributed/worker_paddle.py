"""One of two Paddle workers."""

import contextlib
import functools
import gc
import os
from unittest import mock

import distributed_problem as problem
import numpy as np
import paddle
import paddle.distributed as dist
from distributed_problem import CASES, STEPS, outcome, refusal
from distributed_workers import arguments, serve
from paddle.distributed.fleet.meta_parallel import PipelineParallel
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

import unifiedopt as uo

FOLDER, RANK = arguments()
store = paddle.base.core.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), False, 2, 90)
with mock.patch.object(paddle.base.core, "create_or_get_global_tcp_store", lambda: store):
    dist.init_parallel_env()
uo.set_backend("paddle")
gc.freeze()  # every new optimizer searches the live objects, and the imported ones are many


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden = paddle.nn.Layer()
        for name, weight in uo.variables(problem.initial()).items():
            (self.hidden if "." in name else self).add_parameter(name.split(".")[-1], weight)

    def forward(self, ids, targets):
        return problem.loss(dict(self.named_parameters()), ids, targets)


def forward(model, step, case=None):
    return model(*map(uo.tensor, problem.batch(step, RANK, case)))


def train(model, case, steps=range(STEPS), opt=None):
    opt = opt or CASES[case]()
    for step in steps:
        opt.apply_gradients(opt.gradient(forward(model, step, case), model))
    return opt


def run(case):
    model = paddle.DataParallel(Model())
    return outcome(train(model, case), model)


def through_bridge():
    model = paddle.DataParallel(Model())
    optimizer = CASES["lars"]().as_paddle(model)
    for step in range(STEPS):
        forward(model, step).backward()
        optimizer.step()
        optimizer.clear_grad()
    return outcome(optimizer.unified, model)


def save():
    model = paddle.DataParallel(Model())
    opt = train(model, "accumulate", range(3))
    if RANK == 0:
        uo.save(FOLDER / "run", opt, model)


def kept_gradients():
    model, alone, opt = paddle.DataParallel(Model()), Model(), uo.SGD()
    kept = [opt.gradient(forward(model, step), model).gradients for step in range(3)]
    wanted = [opt.gradient(alone(*map(uo.tensor, problem.batch(step))), alone).gradients for step in range(3)]
    return uo.to_numpy([kept, wanted])


def unused_on_one_worker():
    class Branches(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.both, self.first, self.neither = uo.variables([np.ones(2)] * 3)

        def forward(self):
            return self.both.sum() + (self.first.sum() if RANK == 0 else 0)

    model, opt = (
        paddle.DataParallel(Branches(), find_unused_parameters=True),
        uo.SGD(1.0, weight_decay=0.25, engine="ops"),
    )
    opt.apply_gradients(opt.gradient(lambda model: model(), model))
    return uo.to_numpy(model)


def drift(how):
    model = paddle.DataParallel(Model())
    opt = train(model, "accumulate", range(2))
    with model.no_sync() if how == "no_sync" else contextlib.nullcontext():
        gradients = opt.gradient(forward(model, 2), model).gradients
    if RANK == 1 and how == "None":
        gradients["w"] = None
    if RANK == 1 and how == "NaN":
        gradients["w"] = gradients["w"] * np.nan
    before = outcome(opt, model)
    message = refusal(lambda: opt.apply_gradients(gradients, model))
    np.testing.assert_equal(outcome(opt, model), before)
    return message


def step_of(model):
    weights = model.parameters()
    return refusal(lambda: uo.Adam().apply_gradients([paddle.ones(w.shape, w.dtype) for w in weights], weights))


def sharding_stage(kind):
    """Their constructors need a GPU or a fleet, so these wrap the layer and do no more."""
    wrapper = kind.__new__(kind)
    paddle.nn.Layer.__init__(wrapper)
    wrapper._layer = Model()
    return step_of(wrapper._layer)


def tensor_parallel():
    model = Model()
    model.w.is_distributed = True  # the mark of fleet's ColumnParallelLinear and its kin
    return step_of(model)


def auto_parallel():
    model = Model()
    model.w = dist.shard_tensor(model.w, dist.ProcessMesh([0, 1]), [dist.Replicate()])
    return step_of(model)


call = functools.partial
serve(
    {case: call(run, case) for case in ("adamw", "lars", "accumulate", "lazy", "skip", "cautious", "schedule_free")}
    | {("drift", how): call(drift, how) for how in ("no_sync", "None", "NaN")}
    | {kind.__name__: call(sharding_stage, kind) for kind in (GroupShardedStage2, GroupShardedStage3, PipelineParallel)}
    | {
        scenario.__name__: scenario
        for scenario in (through_bridge, save, kept_gradients, unused_on_one_worker, tensor_parallel, auto_parallel)
    }
)
dist.barrier()
