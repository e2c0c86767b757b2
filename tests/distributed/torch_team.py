"""A torch worker's process group and model, and the runs that any parallel form of the model can make."""

import datetime
import gc

import distributed_problem as problem
import numpy as np
import torch
import torch.distributed as dist
from distributed_problem import CASES, STEPS, outcome, refusal
from distributed_workers import arguments
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import unifiedopt as uo

FOLDER, RANK = arguments()
dist.init_process_group(
    "gloo",
    store=dist.FileStore(str(FOLDER / "store"), 2),
    rank=RANK,
    world_size=2,
    timeout=datetime.timedelta(seconds=90),
)
MESH = init_device_mesh("cpu", (2,))
uo.set_backend("torch")
gc.freeze()  # every new optimizer searches the live objects, and the imported ones are many


class Hidden(nn.Module):
    def forward(self, x):
        return problem.hidden(x, self.w, self.b)


class Model(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.hidden = Hidden()
        for name, value in problem.initial().items():
            setattr(
                self.hidden if "." in name else self,
                name.split(".")[-1],
                nn.Parameter(torch.tensor(value, dtype=dtype)),
            )

    def lookup(self, ids):
        return self.table[ids]

    def forward(self, ids, targets):
        return problem.error(self.hidden(self.lookup(ids)), self.w, self.b, targets.to(self.w.dtype))


def sharded(mesh=MESH, dtype=torch.float64, **options):
    model = Model(dtype=dtype)
    fully_shard(model.hidden, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def forward(model, step, case=None, rank=RANK):
    return model(*map(torch.tensor, problem.batch(step, rank, case)))


def train(model, case, steps=range(STEPS), opt=None, **options):
    opt = opt or CASES[case](**options)
    for step in steps:  # the loss comes first, so a sharded root holds its temporaries when the weights are listed
        opt.apply_gradients(opt.gradient(forward(model, step, case), model))
    return opt


def run(make, case, **options):
    model = make()
    return outcome(train(model, case, **options), model)


def through_bridge(make):
    model = make()
    optimizer = CASES["lars"]().as_torch(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        forward(model, step).backward()
        optimizer.step()
    return outcome(optimizer.unified, model)


def save(make, name):
    model = make()
    opt = train(model, "accumulate", range(3))
    with torch.no_grad():
        forward(model, 0)
    uo.save(FOLDER / name, opt, model)


def resume(make, case):
    """From a file of one process."""
    alone, opt, path = Model(), CASES[case](engine="ops"), FOLDER / f"alone{RANK}.safetensors"
    for step in range(3):
        opt.apply_gradients(opt.gradient(forward(alone, step, rank=None), alone))
    uo.save(path, opt, alone)
    model = make()
    with torch.no_grad():
        forward(model, 0)
    opt, _ = uo.load(path, into=model)
    return outcome(train(model, case, range(3, STEPS), opt), model)


def evaluation_weights(bits):
    """Inside `opt.averaged` and after it: of shards, and of whole weights that get the same gradients."""
    models, results = (sharded(), Model()), []
    pair = [CASES["schedule_free"](state_bits=bits, engine="ops") for _ in models]
    for step in range(3):
        gradients = pair[0].gradient(forward(models[0], step), models[0]).gradients
        pair[1].apply_gradients({name: g.full_tensor() for name, g in gradients.items()}, models[1])
        pair[0].apply_gradients(gradients, models[0])
    for opt, model in zip(pair, models):
        with torch.no_grad(), opt.averaged(model):
            forward(model, 0)
            inside = uo.to_numpy(model)
        results.append((inside, uo.to_numpy(model)))
    return results


def half_precision(bits):
    results = []
    for model, rank in ((sharded(dtype=torch.bfloat16), RANK), (Model(dtype=torch.bfloat16), None)):
        opt = uo.Lamb(0.1, global_clip_norm=0.3) if bits == 32 else uo.SOAP(0.1, state_bits=bits, engine="ops")
        for step in range(2):
            values = {
                name: torch.tensor(value + step, dtype=torch.bfloat16) for name, value in problem.initial().items()
            }
            opt.apply_gradients(
                {
                    name: value if rank is None else distribute_tensor(value, MESH, [Shard(0)])
                    for name, value in values.items()
                },
                model,
            )
        results.append(opt.state())
    return results


def unchanged_by(call, opt, model):
    before = outcome(opt, model)
    message = refusal(call)
    np.testing.assert_equal(outcome(opt, model), before)
    return message
