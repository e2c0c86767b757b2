"""Steps that count on the device. Replays run on a card if there is one, and otherwise on `cuda_stand_in`."""

import copy
import math
import os
import shutil

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.adapters import fallback
from unifiedopt.schedules import Cosine

pytestmark = [pytest.mark.backend("torch"), pytest.mark.filterwarnings("ignore::RuntimeWarning", "error::UserWarning")]

if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

SHAPES = [(3, 4), (4,)]
RECIPE = {"weight_decay": 0.1, "clip_value": 1.5, "global_clip_norm": 2.0, "ema_decay": 0.9, "ema_warmup": True}


@pytest.fixture
def torch(monkeypatch):
    import torch

    uo.set_backend("torch")
    monkeypatch.setattr(fallback, "_failed", set())
    return torch


@pytest.fixture
def card(torch, monkeypatch):
    from cuda_stand_in import Card, RealCard

    return RealCard() if torch.cuda.is_available() else Card(monkeypatch)


def draw(torch, seed, device="cpu"):
    random = np.random.default_rng(seed)
    return [torch.tensor(random.standard_normal(shape), device=device) for shape in SHAPES]


class Twins:
    """An optimizer on the card, and its twin on NumPy's reference engine."""

    def __init__(self, torch, card, rule, rate=0.1, **options):
        self.torch, self.card, self.calls = torch, card, 0
        self.ours, self.theirs = rule(rate, **options), rule(rate, **options | {"engine": "reference"})
        self.weights, self.gradients = draw(torch, 0, card.device), draw(torch, 0, card.device)
        self.wanted = [weight.numpy() for weight in draw(torch, 0)]
        self.step = self.eager

    def eager(self):
        self.ours.apply_gradients(self.gradients, self.weights)

    def capture(self):
        with self.card.capture() as graph:
            self.eager()
        self.step = graph.replay

    def run(self, *factors):
        for factor in factors:
            self.calls += 1
            gradients = [gradient * factor for gradient in draw(self.torch, self.calls)]
            for buffer, gradient in zip(self.gradients, gradients):
                buffer.copy_(gradient)
            self.step()
            self.follow([gradient.numpy() for gradient in gradients])

    def follow(self, gradients):
        with uo.use_backend("numpy"):
            self.wanted = self.theirs.apply_gradients(gradients, self.wanted)

    def set(self, **options):
        for name, value in options.items():
            setattr(self.ours, name, value), setattr(self.theirs, name, value)

    def assert_agree(self):
        def run(optimizer, weights):
            counters = optimizer.step_count, optimizer.skipped_steps, optimizer.global_norm or 0
            return [counters, *weights, *(x for slots in optimizer.state().values() for _, x in sorted(slots.items()))]

        for a, b in zip(run(self.ours, uo.to_numpy(self.weights)), run(self.theirs, self.wanted), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(("rule", "engine"), [(uo.Nadam, "auto"), (uo.AdamW, "ops")])
def test_replays_advance_the_whole_recipe(torch, card, rule, engine):
    options = RECIPE | {"accumulate_steps": 2, "skip_nonfinite": True, "engine": engine}
    twins = Twins(torch, card, rule, Cosine(0.1, 5), **options)
    twins.capture()
    assert twins.ours.step_count == 0
    twins.run(1, 1, math.inf, 1, 1, 1, 1)
    twins.assert_agree()
    assert (twins.ours.step_count, twins.ours.skipped_steps) == (2, 1)
    assert twins.ours.kernels_in_use == ["triton" if engine == "auto" else "ops"]


@pytest.mark.parametrize("name", ["muon", "adafactor", "radam", "asgd"])
def test_without_triton_torchs_operations_make_the_numbers(torch, card, name, monkeypatch):
    from unifiedopt_backends.torch import numbers, triton_engine

    monkeypatch.setattr(numbers, "HAS_TRITON", False)
    monkeypatch.setattr(triton_engine.TRITON, "takes", lambda *_: False)
    twins = Twins(torch, card, uo.rules.find(name), Cosine(0.1, 9), skip_nonfinite=True, **RECIPE)
    twins.run(1)
    twins.capture()
    twins.run(1, math.nan, 1, 1, 1, 1, 1)
    twins.assert_agree()


def test_changes_reach_replays_or_are_refused(torch, card):
    twins = Twins(torch, card, uo.Nadam, Cosine(0.1, 5), weight_decay=0.1)
    twins.run(1)
    twins.capture()
    twins.run(1)
    twins.set(learning_rate=0.03, beta_1=0.7)
    for name, value in ("weight_decay", 0), ("ema_decay", 0.9), ("learning_rate", Cosine(1.0, 9)):
        with pytest.raises(uo.UnifiedOptError, match=f"change of {name} cannot reach .* CUDA graph"):
            setattr(twins.ours, name, value)
    with pytest.raises(uo.UnifiedOptError, match="cannot reach"):
        twins.ours.learning_rate = lambda step: 0.1
    twins.run(1)
    replay, twins.step = twins.step, twins.eager
    twins.gradients, kept = draw(torch, 0, card.device), twins.gradients  # other addresses must not reach the graph
    twins.run(1)
    twins.gradients, twins.step = kept, replay
    twins.run(1)
    twins.assert_agree()


def test_save_and_load_between_replays(torch, card, tmp_path):
    twins = Twins(torch, card, uo.Nadam, Cosine(0.1, 9), ema_decay=0.9)
    twins.capture()
    twins.run(1)
    twins.set(beta_1=0.5)  # so that the running product is not the steady one
    twins.run(1)
    uo.save(tmp_path / "run", twins.ours, twins.weights)
    twins.step()
    assert twins.ours.step_count == 3
    uo.load(tmp_path / "run", into=twins.weights, optimizer=twins.ours)
    twins.run(1)
    twins.assert_agree()


def test_what_cannot_be_captured_is_refused_and_eager_steps_go_on(torch, card):
    for rate, options, words in (lambda step: 0.1, {}, "Python function"), (0.1, {"lazy": True}, "sparse or lazy"):
        twins = Twins(torch, card, uo.Momentum, rate, **options)
        with pytest.raises(uo.UnifiedOptError, match=words):
            twins.capture()
        twins.set(weight_decay=0.1)
        twins.run(1)
        twins.assert_agree()


def test_eager_skipping_follows_any_change(torch, card):
    twins = Twins(torch, card, uo.Nadam, Cosine(0.1, 5), skip_nonfinite=True)
    twins.run(1, math.inf)
    twins.set(learning_rate=0.05, beta_1=0.6)
    twins.run(1)
    twins.ours.apply_gradients([twins.gradients[0], None], twins.weights)
    twins.follow([uo.to_numpy(twins.gradients[0]), None])
    twins.run(1)
    twins.ours = copy.copy(twins.ours)
    twins.set(learning_rate=lambda step: 0.1 / step)
    twins.run(math.nan, 1)
    twins.assert_agree()


def test_launches_copies_and_waits_of_a_step(torch, monkeypatch):
    from cuda_stand_in import Card

    if torch.cuda.is_available():  # which can count only the waits
        weights, optimizer = draw(torch, 0, "cuda"), uo.AdamW(Cosine(0.1, 5), skip_nonfinite=True)
        gradients = draw(torch, 1, "cuda")
        optimizer.apply_gradients(gradients, weights)
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.apply_gradients(gradients, weights)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    card = Card(monkeypatch)
    for options, launches in ({}, 1), ({"skip_nonfinite": True}, 3):
        weights, sets = draw(torch, 0), [draw(torch, 1), draw(torch, 2)]
        bridge = uo.AdamW(Cosine(0.1, 5), **options).as_torch(weights)
        with card.watching():
            for step in range(4):
                card.launches = card.copies = card.waits = 0
                for weight, gradient in zip(weights, sets[step % 2]):
                    weight.grad = gradient.detach()  # a new tensor, where an earlier one was
                bridge.step()
                assert step < 2 or (card.launches, card.copies, card.waits) == (launches, 0, 0)
        assert bridge.param_groups[0]["lr"] == pytest.approx(Cosine(0.1, 5)(4))


def test_every_schedule_on_the_device(torch, card):
    s = uo.schedules
    for schedule in (
        s.Warmup(s.Exponential(0.1, 2, 0.5, staircase=True), 2),
        s.Polynomial(0.1, 3, power=2.0),
        s.CosineRestarts(0.1, 1, length_multiplier=1.3),
    ):
        weight, optimizer = torch.zeros(1, dtype=torch.float64, device=card.device), uo.SGD(schedule)
        gradient = -torch.ones_like(weight)
        with card.capture() as graph:
            optimizer.apply_gradients(gradient, weight)
        for step in range(5):
            weight.zero_(), graph.replay()
            assert weight.item() == pytest.approx(schedule(step), rel=1e-13, abs=1e-17)


def network(torch, device):
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2).double().to(device)


def batch(torch, seed, device, rows=4):
    return torch.tensor(np.random.default_rng(seed).standard_normal((rows, 3)), device=device)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_drop_in_under_torchs_scheduler(torch, card, as_tensor):
    from unifiedopt.dropin import torch as dropin

    def run(module, device, capture):
        model, x = network(torch, device), batch(torch, 0, device)
        rate = torch.tensor(0.1, dtype=torch.float64, device=device) if as_tensor else 0.1
        optimizer = module.AdamW(model.parameters(), rate, **{"capturable": True} if capture else {})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)

        def step():
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()

        step()
        if capture:
            with capture() as graph:
                step()
            step = graph.replay
        for turn in range(4):
            scheduler.step(), step()
            if turn == 1:
                saved = copy.deepcopy(optimizer.state_dict())
            if turn == 2:
                optimizer.load_state_dict(saved)
        if capture:
            with pytest.raises(uo.UnifiedOptError, match="cannot reach"):
                optimizer.param_groups[0]["amsgrad"] = True
            assert optimizer.param_groups[0]["amsgrad"] is False
        return [x.detach().cpu() for x in (*model.parameters(), optimizer.state[model.bias]["step"])]

    torch.testing.assert_close(run(dropin, card.device, card.capture), run(torch.optim, "cpu", None), rtol=0, atol=1e-9)


def test_the_scalers_flag_and_scale_on_the_device(torch, card):
    model, twin = network(torch, card.device).float(), network(torch, "cpu").float()
    options = {"accumulate_steps": 2, "global_clip_norm": 1.0}
    ours, theirs = uo.Momentum(0.1, **options), uo.Momentum(0.1, engine="reference", **options)
    bridge, scaler = ours.as_torch(model), torch.amp.GradScaler(card.device, growth_interval=1)
    for step in range(5):
        bridge.zero_grad()
        scaler.scale(model(batch(torch, step, card.device).float()).sum() * (math.inf if step == 1 else 1)).backward()
        scaler.step(bridge), scaler.update()
        if step != 1:
            theirs.apply_gradients(theirs.gradient(twin(batch(torch, step, "cpu").float()).sum(), twin))
    assert ours._stepper.state.traced
    assert (ours.step_count, ours.skipped_steps, ours.global_norm) == (2, 1, pytest.approx(theirs.global_norm))
    torch.testing.assert_close(list(model.cpu().parameters()), list(twin.parameters()))


def test_a_captured_training_step(torch, card, tmp_path):
    def run(device, capture, **options):
        calls = []

        def loss(model, data, power):
            calls.append(None)
            y = model(data["x"])
            return y.pow(power).mean(), {"y": y}

        model, optimizer = network(torch, device), uo.Momentum(Cosine(0.1, 20), **options)
        step, results = optimizer.compile(loss, has_aux=True, capture=capture), []
        for turn, rows in enumerate([4, 4, 4, 4, 2, 4, 2, 2, 2, 4, 4, 4, 4]):
            if turn == 9:
                optimizer.learning_rate = 0.01
                uo.save(tmp_path / "run", optimizer, model)
            if turn == 10:
                optimizer.weight_decay = 0.1
            if turn == 12:
                uo.load(tmp_path / "run", into=model, optimizer=optimizer)
            returned, value, aux = step(model, {"x": batch(torch, turn, device, rows)}, 2)
            results += value, aux["y"]
            assert returned is model
        return [x.detach().cpu() for x in (*results, *model.parameters())], optimizer.step_count, len(calls)

    with card.watching():  # torch's guards would take the recorder's coming and going for a change of the tensors
        got, count, calls = run(card.device, True)
    wanted, _, _ = run("cpu", False, engine="reference")
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-12)
    assert (count, calls) == (10, 8)  # for each shape two warm-ups and a capture; one after the option, one the load


def test_capture_on_the_cpu_is_the_plain_step(torch):
    model, optimizer = network(torch, "cpu"), uo.SGD(lambda step: 0.5)
    before, step = model.bias.detach().clone(), optimizer.compile(lambda model: model.bias.sum(), capture=True)
    for _ in range(4):
        step(model)
    torch.testing.assert_close(model.bias.detach(), before - 2)
