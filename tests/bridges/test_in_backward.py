"""Updating during the backward pass: the ordinary step's weights, bit for bit, from few gradients at a time."""

import contextlib
import copy
import signal
import threading
import weakref

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.errors import InvalidValueError, UnsupportedError

on_torch = pytest.mark.backend("torch")
WIDTH = 16


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture(autouse=True)
def _one_thread(request):
    """Batch norm wakes torch's threads however small it is, which is slow on a busy machine."""
    if on_torch.mark not in request.node.own_markers:
        yield
        return
    from unifiedopt_backends.torch.memory import single_threaded

    with single_threaded():
        yield


def network(depth=6, checkpointing=None, dtype="float32", sparse=False):
    """It has tied, frozen and unused weights, running statistics, and layers that sit some steps out."""
    import torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.embed = nn.Embedding(9, WIDTH, sparse=sparse), nn.Embedding(9, WIDTH)
            self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
            self.norm, self.unused, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(3, 3), nn.Linear(WIDTH, 9)
            self.head.weight = self.embed.weight
            self.layers[1].bias.requires_grad_(False)

        def forward(self, step, skips=True):
            ids = (torch.arange(5) * 2 + step) % 9
            x = self.embed(ids) + self.table(ids)
            used = [layer for k, layer in enumerate(self.layers) if not (skips and (step + k) % 5 == 0)]
            for layer in (*used, self.norm):
                x = (
                    x
                    + (layer(x) if checkpointing is None else checkpoint(layer, x, use_reentrant=checkpointing)).tanh()
                )
            return self.head(x).float().square().mean()

    torch.manual_seed(0)
    return Network().to(getattr(torch, dtype))


def forward(model, *args):
    return model(*args)


def everything(optimizer, model):
    arrays = {name: value.double().numpy() for name, value in model.state_dict().items()}
    state = {name: slots for name, slots in optimizer.state().items() if slots}
    return arrays, {n: {s: v.tobytes() for s, v in slots.items()} for n, slots in state.items()}, optimizer.step_count


def assert_equal(ours, theirs):
    np.testing.assert_equal(everything(*ours), everything(*theirs))


def cosine():
    return uo.schedules.Cosine(0.05, 8)


CASES = {
    "plain": (lambda: uo.AdamW(cosine(), exclude_from_weight_decay=["head.bias"]), {}),
    "averages": (lambda: uo.AdamW(cosine(), ema_decay=0.9, ema_warmup=True, ema_covers="model"), {}),
    "accumulation": (lambda: uo.Adam(cosine(), accumulate_steps=2, ema_decay=0.9, engine="ops"), {}),
    "shared count": (lambda: uo.Nadam(cosine(), like="keras", clip_norm=0.1, track_norms=True, engine="ops"), {}),
    "groups": (lambda: uo.AdamW(0.01, groups=[uo.Group("layers.2", frozen=True)]), {}),
    "compact": (lambda: uo.AdamW(cosine(), state_bits=8), {"dtype": "bfloat16"}),
    "lazy": (lambda: uo.Adam(cosine(), lazy=["table"], engine="ops"), {"sparse": True}),
    "checkpointing": (lambda: uo.AdamW(cosine(), ema_decay=0.9, ema_warmup=True), {"checkpointing": False}),
    "reentrant": (lambda: uo.AdamW(cosine(), ema_decay=0.9, ema_warmup=True), {"checkpointing": True}),
}


@on_torch
@pytest.mark.parametrize(("make", "kind"), CASES.values(), ids=CASES)
def test_it_is_the_ordinary_step(make, kind):
    ours, theirs = (make(), network(**kind)), (make(), network(**kind))
    step, ordinary = ours[0].compile(forward, in_backward=True), theirs[0].compile(forward)
    for number in range(9):
        wanted = ordinary(theirs[1], number)[1]
        if number == 4:  # the two kinds of step can alternate
            ours[0].apply_gradients(ours[0].gradient(forward, ours[1], number))
        elif number % 2:
            assert step(ours[1], number)[1] == wanted
        else:
            with ours[0].in_backward(ours[1], bucket_bytes=[1, 5000, 10**6][number % 3]):
                ours[1](number).backward()
        assert number == 4 or all(weight.grad is None for weight in ours[1].parameters())
        assert_equal(ours, theirs)
    assert ours[0].kernels_in_use == theirs[0].kernels_in_use


@on_torch
def test_a_window_closes_on_the_weights_of_its_other_calls():
    ours, theirs = ((uo.Adam(0.1, accumulate_steps=2, engine="ops"), network()) for _ in "ab")
    for number, part in enumerate([lambda model: model, lambda model: model.layers] * 2):
        with ours[0].in_backward(part(ours[1])):
            ours[1](number).backward()
        theirs[0].apply_gradients(theirs[0].gradient(theirs[1](number), part(theirs[1])))
    assert_equal(ours, theirs)


@on_torch
def test_a_run_resumes_from_a_checkpoint(tmp_path):
    ours, theirs = ((CASES["averages"][0](), network()) for _ in "ab")
    for number in range(6):
        if number == 2:
            uo.save(tmp_path / "run", *ours)
        ours[0].compile(forward, in_backward=True)(ours[1], number)
        theirs[0].compile(forward)(theirs[1], number)
    model = network()
    optimizer = uo.load(tmp_path / "run", into=model)[0]
    for number in range(2, 6):
        optimizer.compile(forward, in_backward=True)(model, number)
    assert_equal((optimizer, model), theirs)


@on_torch
@pytest.mark.parametrize("calls_step", [True, False])
def test_the_drop_in_with_a_scheduler_and_micro_batches(torch, calls_step):
    import unifiedopt.dropin.torch as optim

    def run(in_backward):
        model = network()
        optimizer = optim.AdamW(model.parameters(), 0.05, ema_decay=0.9, engine="ops")
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for number in range(6):
            if number == 3:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer.zero_grad()
            model(number + 1).backward()
            if in_backward:
                with optimizer.in_backward():
                    model(number).backward()
            else:
                model(number).backward()
            if calls_step or not in_backward:
                optimizer.step()
            scheduler.step()
        return optimizer.unified, model

    assert_equal(run(True), run(False))


@on_torch
@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.9, "ema_warmup": True}], ids=["plain", "averages"])
def test_few_gradients_exist_at_once(torch, options):
    """By the storages that are still alive, so that a gradient which anything holds on to counts."""
    model, optimizer, storages, peaks = network(depth=100), uo.AdamW(**options), [], []

    def measure(weight):
        storages.append(weakref.ref(weight.grad.untyped_storage()))
        peaks[-1] = max(peaks[-1], sum(storage.nbytes() for one in storages if (storage := one()) is not None))

    for weight in model.parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(measure)
    for number, limit in enumerate([None, None, 4000]):
        peaks.append(0)
        with optimizer.in_backward(model, limit):
            model(number).backward()
        assert not any(one() is not None for one in storages)
    peaks.append(0)
    model(0, False).backward()
    largest, whole = 4 * WIDTH**2, peaks[-1]
    assert whole > 100 * largest
    assert max(peaks[:2]) <= whole / 8 + 2 * largest
    assert peaks[2] <= 4000 + largest


@on_torch
def test_hundreds_of_weights_are_planned_once_and_share_steps(monkeypatch):
    from unifiedopt.step import plans

    model, optimizer, made, steps = network(depth=150), uo.AdamW(cosine()), [], []
    step, plan, update = optimizer.compile(forward, in_backward=True), plans.Plan, plans.update
    for number in range(2):
        step(model, number, False)
    monkeypatch.setattr(plans, "Plan", lambda *args: made.append(None) or plan(*args))
    monkeypatch.setattr(plans, "update", lambda *args: steps.append(None) or update(*args))
    optimizer.learning_rate = 0.01
    step(model, 2, False)
    assert (len(made), 8 < len(steps) < 24) == (0, True)
    for number in range(10):  # now layers come and go
        made.clear()
        step(model, number)
    assert not made


@on_torch
def test_discarded_weights_are_not_kept():
    model, optimizer = network(), uo.AdamW()
    for _ in range(2):
        optimizer.compile(forward, in_backward=True)(model, 0, False)
        old = weakref.ref(model.layers.pop(-1).weight)
    optimizer.compile(forward, in_backward=True)(model, 0, False)
    assert old() is None


def failing_at(module, error):
    def fail(_):
        raise error

    def after_forward(_, __, output):
        output.register_hook(fail)

    return module.register_forward_hook(after_forward)


@on_torch
@pytest.mark.parametrize("checkpointing", [None, True])
@pytest.mark.parametrize("caught_inside", [False, True])
def test_a_pass_that_fails_half_way_tears_the_run(tmp_path, checkpointing, caught_inside):
    model, optimizer = network(checkpointing=checkpointing), uo.AdamW()
    model.head.bias.requires_grad_(False)  # so that only the checkpoints' inner passes give gradients before the error
    failing_at(model.table, MemoryError)
    raised, caught = (UnsupportedError, [MemoryError]) if caught_inside else (MemoryError, [])
    with pytest.raises(raised), optimizer.in_backward(model), contextlib.suppress(*caught):
        model(1).backward()
    model.table._forward_hooks.clear()
    for call in (lambda: uo.save(tmp_path / "run", optimizer, model), lambda: optimizer.compile(forward)(model, 1)):
        with pytest.raises(UnsupportedError, match="some weights had that update"):
            call()
    optimizer.reset(model)
    optimizer.compile(forward, in_backward=True)(model, 1)
    assert optimizer.step_count == 1


@on_torch
def test_a_block_that_has_changed_nothing_leaves_the_run_whole():
    ours, theirs = ((uo.AdamW(), network().eval()) for _ in "ab")
    with failing_at(ours[1].head, MemoryError), pytest.raises(MemoryError), ours[0].in_backward(ours[1]):
        ours[1](0).backward()
    with ours[0].in_backward(ours[1]):
        for call in (ours[0].state_dict, lambda: ours[0].reset(ours[1]), ours[0].in_backward(ours[1]).__enter__):
            with pytest.raises(UnsupportedError, match="inside in_backward"):
                call()
    with pytest.raises(InvalidValueError, match="depend"):
        ours[0].compile(lambda _: theirs[1](0), in_backward=True)(ours[1])
    ours[0].compile(forward, in_backward=True)(ours[1], 1)
    theirs[0].compile(forward)(theirs[1], 1)
    assert_equal(ours, theirs)


@on_torch
def test_signals_and_other_threads_find_the_update_whole():
    ours, theirs, saved = (uo.AdamW(), network()), (uo.AdamW(), network()), []
    saver = threading.Thread(target=lambda: saved.append(ours[0].state_dict()))

    def interrupt(_):
        signal.raise_signal(signal.SIGINT)
        saver.start()
        saver.join(0.05)

    ours[1].layers[2].weight.register_hook(interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ours[0].compile(forward, in_backward=True)(ours[1], 1)
    finally:
        signal.signal(signal.SIGINT, previous)
    saver.join()
    theirs[0].compile(forward)(theirs[1], 1)
    assert_equal(ours, theirs)
    resumed = uo.AdamW()
    resumed.load_state_dict(saved[0])
    assert resumed.step_count == 1


@on_torch
def test_hooks_may_run_on_another_thread_as_they_do_on_a_gpu():
    ours, theirs = (uo.AdamW(), network()), (uo.AdamW(), network())
    with ours[0].in_backward(ours[1]):
        (worker := threading.Thread(target=ours[1](1).backward, daemon=True)).start()
        worker.join(30)
        assert ours[1].layers[2].weight.grad is None
    theirs[0].compile(forward)(theirs[1], 1)
    assert_equal(ours, theirs)


@on_torch
def test_a_second_gradient_is_refused():
    model, optimizer = network(checkpointing=True), uo.AdamW()
    model.layers[3] = model.layers[2]
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        optimizer.compile(forward, in_backward=True)(model, 1)
    with pytest.raises(UnsupportedError, match="some weights had that update"):
        optimizer.state_dict()


@on_torch
def test_what_it_cannot_serve_is_refused_before_any_change(torch):
    model, optimizer = network().eval(), uo.AdamW()
    before, bridge = everything(optimizer, model), optimizer.as_torch(model)

    def refused(match, loss=lambda: model(1)):
        for block in (optimizer.in_backward(model), bridge.in_backward()):
            with pytest.raises(UnsupportedError, match=match), block:
                loss().backward()
        np.testing.assert_equal(everything(optimizer, model), before)
        optimizer.state_dict()

    refused("GradScaler", lambda scaler=torch.amp.GradScaler("cpu"): scaler.scale(model(1)))  # noqa: B008
    optimizer.global_clip_norm = 1.0
    refused("global_clip_norm")
    optimizer.global_clip_norm = None
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        refused("DistributedDataParallel")
    finally:
        torch.distributed.destroy_process_group()
    model.layers[2].weight.data = model.layers[3].weight.data
    before = everything(optimizer, model)
    refused("share memory")
    with pytest.raises(UnsupportedError, match="capture"):
        optimizer.compile(forward, capture=True, in_backward=True)
    with pytest.raises(InvalidValueError, match="bucket_bytes"):
        optimizer.in_backward(model, 0).__enter__()
    with bridge.register_step_pre_hook(print), pytest.raises(UnsupportedError, match="pre-hooks"):
        bridge.in_backward().__enter__()


@on_torch
def test_a_scaler_is_found_whenever_it_comes(torch):
    model = network()
    bridge, scalers = uo.AdamW().as_torch(model), [torch.amp.GradScaler("cpu", enabled=False)]

    def step():
        with bridge.in_backward():
            scalers[0].scale(model(1)).backward()

    step()
    scalers[0] = torch.amp.GradScaler("cpu")
    with pytest.raises(UnsupportedError, match="GradScaler"):
        step()
    assert bridge.state_dict() and bridge.unified.step_count == 1


@pytest.mark.parametrize("option", [{"global_clip_norm": 1.0}, {"skip_nonfinite": True}, {"track_global_norm": True}])
def test_what_needs_all_gradients_is_refused(option):
    with pytest.raises(UnsupportedError, match=f"{min(option)} needs all gradients"):
        uo.Adam(**option).compile(forward, in_backward=True)


def test_every_backend_gives_the_same_weights(backend):
    def loss(weights):
        return uo.ops.sum(weights["a"] * weights["a"] * weights["b"])

    def start():
        return uo.SGD(0.25), uo.variables({"a": np.float32([1, 2]), "b": np.float32([3, 4])})

    optimizer, weights = start()
    results = [optimizer.compile(loss, in_backward=True)(weights)[0]]
    optimizer, weights = start()
    if uo.backend() in ("torch", "paddle"):
        with optimizer.in_backward(weights):
            loss(weights).backward()
        results.append(weights)
    else:
        with pytest.raises(UnsupportedError, match="compile"):
            optimizer.in_backward(weights).__enter__()
    for result in results:
        assert {name: uo.to_numpy(w).tolist() for name, w in result.items()} == {"a": [-0.5, -2], "b": [2.75, 3]}
