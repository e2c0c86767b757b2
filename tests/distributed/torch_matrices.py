"""A torch worker's runs of rules on matrices, with a count of the products and factorisations that it really makes."""

import contextlib
import copy
import functools
import os
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from distributed_problem import outcome, refusal
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch_team import FOLDER, MESH, RANK

import unifiedopt as uo
import unifiedopt.dropin.torch as optim
from unifiedopt.engines.cpu.matrices.job import MatrixJob
from unifiedopt.optimizer import Slot
from unifiedopt_backends.torch import owners
from unifiedopt_backends.torch.adapter import TorchBackend

STEPS = 5
ALONE = [dist.new_group([rank]) for rank in range(2)][RANK]


class Whitened(uo.Optimizer, enrol=False):
    """A user's rule with a product."""

    uses_shape = True

    @staticmethod
    def slots(h):
        return {"m": Slot()}

    @staticmethod
    def update(xp, w, g, s, h):
        s.m = 0.5 * s.m + g
        return w - h.lr * (xp.tanh(s.m @ s.m.T) @ g if len(h.shape) == 2 else s.m)


RULES = {
    "muon": lambda **more: uo.Muon(0.05, split={"qkv.weight": 3}, global_clip_norm=0.5, **more),
    "normuon": lambda: uo.Muon(0.05, normuon=True, cautious=True, track_norms=True, ema_decay=0.5, engine="ops"),
    "soap": lambda: uo.SOAP(0.05, precondition_frequency=5, epsilon=1e-3, engine="ops"),
    "own": lambda: Whitened(0.1, engine="ops"),
}
"""torch's operations can be counted one by one, and need no compiling."""


class Network(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.conv = nn.Embedding(9, 5), nn.Conv1d(5, 5, 3, padding=1)
        self.qkv = nn.Linear(5, 15, bias=False)
        self.experts = nn.Parameter(torch.randn(3, 5, 5) / 2)
        self.blocks = nn.ModuleList(nn.Linear(5, 5, bias=False) for _ in range(4))
        self.head = nn.Linear(5, 9, bias=False)
        self.double()

    def forward(self, ids, without=None):
        x = self.conv(self.embedding(ids).mT).mT
        q, k, v = self.qkv(x).chunk(3, -1)
        x = x + (q @ k.mT).softmax(-1) @ v + (x[:, None] @ self.experts).tanh().mean(1)
        for place, block in enumerate(self.blocks):
            x = x if place == without else x + block(x).tanh()
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids.flip(1).flatten())


def loss(model, step, rank=RANK, **options):
    ids = torch.randint(9, (8, 6), generator=torch.Generator().manual_seed(step))
    return model(ids if rank is None else ids.chunk(2)[rank], **options)


class Work(TorchDispatchMode):
    """Counts multiplications in products, matrices that are factored, and messages."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    @contextlib.contextmanager
    def with_kernels(self):
        """The generated kernels multiply without torch."""
        run_all = MatrixJob.run_all

        def run(jobs):
            self.counts["products"] += sum(job.size for job in jobs)
            run_all(jobs)

        with self, mock.patch.object(MatrixJob, "run_all", run):
            yield

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.split(".")[0]
        if name.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
            a, b = args[1:3] if "add" in name else args[:2]
            self.counts["products"] += a.numel() * b.shape[-1]
        elif name in ("linalg_qr", "geqrf"):
            self.counts["factored"] += args[0].shape[:-2].numel()
        elif function.namespace in ("c10d", "_c10d_functional") and name != "wait_tensor":
            self.counts[name] += 1
        return function(*args, **kwargs or {})


def train(model, opt, steps=range(STEPS), rank=RANK, bridge=None, work=None, varies=False):
    for step in steps:
        model.zero_grad()
        loss(model, step, rank, without=step % 5 if varies else None).backward()
        with work.with_kernels() if work else contextlib.nullcontext():
            bridge.step() if bridge else opt.apply_gradients([p.grad for p in model.parameters()], model)
    return opt


def counted(model, opt, steps=range(STEPS), bridged=False, **options):
    """The outcome, and the work of the last two steps. One of those refreshes SOAP's bases."""
    bridge, work = opt.as_torch(model) if bridged else None, Work()
    train(model, opt, steps[:-2], bridge=bridge, **options)
    train(model, opt, steps[-2:], bridge=bridge, work=work, **options)
    return outcome(opt, model), work.counts


@functools.cache
def alone(rule):
    return counted(Network(), RULES[rule](), rank=None)


def sharded(mesh=MESH, **options):
    model = Network()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def grid(shape):
    return lambda: sharded(init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")))


MODELS = {
    "ddp": lambda **options: DistributedDataParallel(Network(), **options),
    "fsdp": sharded,
    "replicated grid": grid((2, 1)),
}


def shared(setup, rule, bridged):
    return counted(MODELS[setup](), RULES[rule](), bridged=bridged), alone(rule)


def in_rounds(setup):
    with mock.patch.object(owners, "BYTES_AT_ONCE", 2500):
        return shared(setup, "soap", False)


def unused_weights():
    """A block sits out in each step, and one worker plans afresh where the other replays a plan for any gradients."""
    model, opt, steps = MODELS["ddp"](find_unused_parameters=True), RULES["muon"](ema_decay=0.5), range(10)
    train(model, opt, steps[:7], varies=True)
    if RANK == 0:
        opt._stepper.forget_plans()
    wanted, _ = counted(Network(), RULES["muon"](ema_decay=0.5), steps, rank=None, varies=True)
    return counted(model, opt, steps[7:], varies=True)[0], wanted


def saved_by_one():
    """The first worker alone saves. Sharded workers go on from its file, and replicas from its state dict."""
    model, opt = MODELS["ddp"](), RULES["soap"]()
    bridge = opt.as_torch(model)
    train(model, opt, range(2), bridge=bridge)
    if RANK == 0:
        uo.save(FOLDER / "soap", opt, model)
        torch.save([model.state_dict(), bridge.state_dict()], FOLDER / "soap.pt")
    train(model, opt, range(2, STEPS), bridge=bridge)
    results = [outcome(opt, model)]
    dist.barrier()
    opt, model = uo.load(FOLDER / "soap", into=sharded())
    results.append(outcome(train(model, opt, range(2, STEPS)), model))
    model, opt = MODELS["ddp"](), RULES["soap"]()
    bridge = opt.as_torch(model)
    for owner, saved in zip((model, bridge), torch.load(FOLDER / "soap.pt")):
        owner.load_state_dict(saved)
    return [*results, outcome(train(model, opt, range(2, STEPS), bridge=bridge), model)], alone("soap")[0]


def distributed_checkpoint(rule):
    """From shards to one whole model on each worker."""
    model, opt, folder = sharded(), RULES[rule](), FOLDER / f"dcp of {rule}"
    train(model, opt, range(2), bridge=(bridge := opt.as_torch(model)))
    dist.checkpoint.save(dict(zip("mo", dcp.get_state_dict(model, bridge))), checkpoint_id=folder)
    model, opt = Network(seed=1), RULES[rule]()
    state = dict(zip("mo", dcp.get_state_dict(model, bridge := opt.as_torch(model))))
    dist.checkpoint.load(state, checkpoint_id=folder)
    dcp.set_state_dict(model, bridge, model_state_dict=state["m"], optim_state_dict=state["o"])
    return [outcome(train(model, opt, range(2, STEPS), rank=None, bridge=bridge), model)], alone(rule)[0]


def factor_sizes():
    opt = train(sharded(), RULES["soap"](), range(1))
    slots = next(entry.slots for entry in opt._stepper.state.entries.values() if entry.name == "qkv.weight")
    return [tuple(slots[name].to_local().shape) for name in ("basis_0", "statistics_1")]


def apart(how):
    """Workers that each train a model of their own, and the same run of one process."""
    network, opt = Network(seed=RANK * (how != "local steps")), RULES["muon"]()
    wanted = counted(copy.deepcopy(network), RULES["muon"]())
    if how == "subgroup":
        return counted(DistributedDataParallel(network, process_group=ALONE), opt), wanted
    if how == "local steps":
        model = DistributedDataParallel(network)
        with mock.patch.dict(os.environ, UNIFIEDOPT_CHECK_REPLICAS="0"), model.no_sync():
            return counted(model, opt), wanted
    return counted(network, opt) if RANK == 0 or how == "separate models" else wanted, wanted


def drop_in_on_one_worker():
    """torch's classes let one worker step alone, so their stand-ins must too."""
    model, work = MODELS["ddp"](), Work()
    loss(model, 0).backward()
    if RANK == 0:
        with work.with_kernels():
            optim.Muon(model.module.blocks.parameters()).step()
    return work.counts


def joined_later():
    model, opt = MODELS["ddp"](), RULES["muon"]()
    train(model, opt, range(1))
    with Join([model]):
        train(model, opt, range(1, 2 + RANK))
    return outcome(opt, model)


def unreduced_on_an_accelerator():
    """Other rules are checked there only now and then."""
    model, opt = MODELS["ddp"](), RULES["own"]()
    with mock.patch.object(TorchBackend, "is_on_host", lambda self, tensor: False):
        train(model, opt, range(17))
        with model.no_sync():
            return refusal(lambda: train(model, opt, range(1)))


def unlike_settings():
    return refusal(lambda: train(MODELS["ddp"](), uo.Muon(normuon=RANK == 1, engine="ops")))


call = functools.partial
SCENARIOS = (
    {("shared", setup, rule): call(shared, setup, rule, False) for setup in ("ddp", "fsdp") for rule in RULES}
    | {("shared", f"{setup} bridge", "muon"): call(shared, setup, "muon", True) for setup in ("ddp", "fsdp")}
    | {("shared", f"{setup} in rounds", "soap"): call(in_rounds, setup) for setup in ("ddp", "fsdp")}
    | {("shared", "replicated grid", "soap"): call(shared, "replicated grid", "soap", False)}
    | {"unused_weights": unused_weights}
    | {("stored", "by one"): saved_by_one}
    | {("stored", rule): call(distributed_checkpoint, rule) for rule in ("soap", "normuon")}
    | {("apart", how): call(apart, how) for how in ("separate models", "one worker", "subgroup", "local steps")}
    | {"unlike_settings": unlike_settings}
    | {one.__name__: one for one in (factor_sizes, drop_in_on_one_worker, joined_later, unreduced_on_an_accelerator)}
)
