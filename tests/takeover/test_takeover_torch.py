import copy
import functools
import warnings

import numpy as np
import pytest
from takeover_runs import EXACT, MATRICES, SHAPES, draw, gradients, take_over

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(autouse=True)
def torch():
    import torch

    uo.set_backend("torch")
    return torch


class Run:
    def __init__(self, make, schedule, start):
        self.weights = uo.variables(start)
        self.native = make(self.weights)
        self.scheduler = schedule and schedule(self.native)

    def step(self, values):
        for name, weight in self.weights.items():
            weight.grad = None if values[name] is None else uo.tensor(values[name])
        self.native.step()
        if self.scheduler:
            self.scheduler.step()

    def hand_over(self, **options):
        return uo.from_native(self.native, self.weights, scheduler=self.scheduler, **options)


def runs(make, schedule=None):
    return functools.partial(Run, make, schedule)


def plain(name, **arguments):
    import torch

    return lambda weights: getattr(torch.optim, name)(weights.values(), **arguments)


def stepped(make, schedule=None, steps=3):
    run = Run(make, schedule, draw(0, SHAPES))
    for step in range(steps):
        run.step(gradients(step, SHAPES))
    return run


MOMENTS = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
CASES = [
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "foreach": True}),
    ("Adagrad", {"eps": 1e-3, "initial_accumulator_value": 0.01, "lr_decay": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}),
    ("ASGD", {"lambd": 0.1, "t0": 2, "weight_decay": 0.1}),
    ("Rprop", {"etas": (0.4, 1.3)}),
    ("Adadelta", {"rho": 0.8, "eps": 1e-4, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-3, "momentum": 0.7, "centered": True}),
    ("Adam", MOMENTS | {"amsgrad": True}),
    ("Adam", MOMENTS | {"decoupled_weight_decay": True, "fused": True}),
    ("Adam", MOMENTS | {"maximize": True}),
    ("AdamW", {}),
    ("AdamW", MOMENTS | {"amsgrad": True}),
    ("Adamax", MOMENTS),
    ("NAdam", MOMENTS | {"momentum_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", MOMENTS),
    ("Adafactor", {}),
    ("Adafactor", {"lr": 0.5, "beta2_decay": -0.5, "eps": (1e-2, 2.0), "d": 1.1, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_each_rule_continues(name, arguments):
    # torch keeps Nadam's product and ASGD's rate in float32.
    opt, _ = take_over(runs(plain(name, **arguments)), 1e-7 if name in ("NAdam", "ASGD") else EXACT)
    assert type(opt).__name__.lower() == name.lower()


@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_muon_continues_as_far_as_bfloat16_allows(adjust):
    take_over(runs(plain("Muon", lr=0.02, momentum=0.9, adjust_lr_fn=adjust)), 2e-2, MATRICES)


@pytest.mark.parametrize("engine", ["auto", "native"])
def test_float32_on_the_fast_engines(engine):
    opt, _ = take_over(runs(plain("AdamW", **MOMENTS)), 1e-4, dtype="float32", engine=engine)
    assert opt.step_count == 20


def test_before_the_first_step():
    take_over(runs(plain("Adam", **MOMENTS)), EXACT, at=0)


def test_each_weight_keeps_its_own_count():
    def absent(step, name):
        return (name == "bias" and step % 3 == 0) or (name == "filter" and step < 12)

    take_over(runs(plain("Adam", **MOMENTS)), EXACT, absent=absent)


def grouped(weights):
    import torch

    own = {"params": [weights["bias"]], "lr": 0.05, "weight_decay": 0.0, "betas": (0.5, 0.9), "name": "biases"}
    return torch.optim.AdamW([{"params": [weights["kernel"]]}, own], **MOMENTS)


def test_groups_and_weights_that_the_optimizer_does_not_hold():
    opt, _ = take_over(runs(grouped), EXACT)
    assert [group.frozen for group in opt.groups] == [False, True]


def schedulers():
    from torch.optim import lr_scheduler as s

    return {
        "exponential": lambda o: s.ExponentialLR(o, 0.9),
        "step": lambda o: s.StepLR(o, 4, 0.5),
        "multistep": lambda o: s.MultiStepLR(o, [5, 12, 12, 15], 0.5),
        "constant": lambda o: s.ConstantLR(o, 0.3, 13),
        "linear": lambda o: s.LinearLR(o, 1.0, 0.1, 15),
        "polynomial": lambda o: s.PolynomialLR(o, 17, 2.0),
        "cosine": lambda o: s.CosineAnnealingLR(o, 200, 1e-3),
        "restarts": lambda o: s.CosineAnnealingWarmRestarts(o, 4, 2, 1e-3),
        "one cycle": lambda o: s.OneCycleLR(o, [0.1, 0.2], 25, cycle_momentum=False),
        "sequential": lambda o: s.SequentialLR(o, [s.LinearLR(o, 0.1, 1, 13), s.ExponentialLR(o, 0.8)], [13]),
        "cosine past its end": lambda o: s.CosineAnnealingLR(o, 14),
        "lambda": lambda o: s.LambdaLR(o, [lambda step: 1 / (1 + step), lambda step: 1 + step % 3]),
        "chained": lambda o: s.ChainedScheduler([s.ConstantLR(o, 0.5, 12), s.ExponentialLR(o, 0.9)]),
        "cyclic": lambda o: s.CyclicLR(o, 0.01, 0.1, 3, cycle_momentum=False),
    }


PORTABLE = [
    "exponential",
    "step",
    "multistep",
    "constant",
    "linear",
    "polynomial",
    "cosine",
    "cosine past its end",
    "restarts",
    "one cycle",
    "sequential",
]


@pytest.mark.parametrize("kind", [*PORTABLE, "lambda", "chained", "cyclic"])
def test_schedulers_continue_in_every_group(kind):
    opt, _ = take_over(runs(grouped, schedulers()[kind]), EXACT)
    assert isinstance(opt.learning_rate, uo.schedules.Schedule) == (kind in PORTABLE)


def test_a_scheduler_gives_the_step_where_the_optimizer_counts_none():
    opt, _ = take_over(runs(plain("SGD", lr=0.1, momentum=0.9), schedulers()["step"]), EXACT)
    assert opt.step_count == 20


def test_a_new_schedule_needs_the_step_where_the_optimizer_counts_none():
    run, rate = stepped(plain("SGD", momentum=0.9)), uo.schedules.Exponential(0.2, 1, 0.5)
    with pytest.raises(uo.InvalidValueError, match="pass step="):
        run.hand_over(learning_rate=rate)
    assert run.hand_over(learning_rate=rate, step=3).step_count == 3
    with pytest.raises(uo.InvalidValueError, match="step is 5, but the optimizer's state shows 3"):
        stepped(plain("Adam")).hand_over(step=5)


def test_a_new_rate_keeps_the_ratio_between_groups():
    run = stepped(grouped, schedulers()["step"])
    opt = uo.from_native(run.native, run.weights, learning_rate=uo.schedules.Exponential(0.2, 1, 0.5))
    assert [opt.learning_rate_at(1, name) for name in ("kernel", "bias")] == pytest.approx([0.1, 0.25])


def test_the_native_optimizer_and_scheduler_stay_as_they_were(torch):
    run = stepped(grouped, schedulers()["cyclic"])
    before = copy.deepcopy(run.native.state_dict())
    opt = run.hand_over(engine="reference")
    opt.apply_gradients({name: torch.ones_like(weight) for name, weight in run.weights.items()}, run.weights)
    opt.learning_rate_at(30)
    torch.testing.assert_close(run.native.state_dict()["state"], before["state"], rtol=0, atol=0)
    assert (run.native.state_dict()["param_groups"], run.scheduler.last_epoch) == (before["param_groups"], 3)


@pytest.mark.parametrize("named", [True, False])
def test_groups_follow_the_weights_of_a_model_whether_or_not_it_was_passed(torch, named, tmp_path):
    def train(model, steps, native):
        for _ in range(steps):
            native.zero_grad()
            loss(model).backward()
            native.step()

    def loss(model):
        return (model(x) ** 2).mean()

    torch.manual_seed(0)
    x, model = torch.randn(8, 3).double(), torch.nn.Linear(3, 2).double()
    twin = copy.deepcopy(model)
    natives = [torch.optim.Adam([{"params": [m.bias], "lr": 0.1}, {"params": [m.weight]}]) for m in (model, twin)]
    train(twin, 20, natives[1])
    train(model, 10, natives[0])
    opt = uo.from_native(natives[0], model if named else None, engine="reference")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(10):
            if step == 5:
                assert sorted(opt.state()) == (["bias", "weight"] if named else ["0", "1"])
                uo.save(tmp_path / "run.safetensors", opt, model)
                opt, _ = uo.load(tmp_path / "run.safetensors", into=model)
            opt.apply_gradients(opt.gradient(loss, model))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-13)


def test_sparse_adam_stays_lazy(torch):
    def rows(step):
        values = torch.tensor(gradients(step, {"g": (3, 4)})["g"])
        return torch.sparse_coo_tensor([[step % 6, 2, step % 4]], values, (6, 4), check_invariants=True)

    whole, half = (uo.variables(draw(0, SHAPES)["kernel"]) for _ in range(2))
    natives = [torch.optim.SparseAdam([weight], lr=0.1, eps=1e-3) for weight in (whole, half)]
    for weight, native, steps in zip((whole, half), natives, (20, 10)):
        for step in range(steps):
            weight.grad = rows(step)
            native.step()
    opt = uo.from_native(natives[1], engine="reference")
    for step in range(10, 20):
        opt.apply_gradients(rows(step), half)
    torch.testing.assert_close(half, whole, rtol=0, atol=1e-12)


def test_half_precision_state_is_widened(torch):
    weight = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    native = torch.optim.Adam([weight])
    weight.grad = torch.full_like(weight, 0.3)
    native.step()
    m = uo.from_native(native).state()["0"]["m"]
    np.testing.assert_array_equal(m, native.state[weight]["exp_avg"].float().numpy(), strict=True)


def test_a_class_without_a_counterpart_is_refused(torch):
    with pytest.raises(uo.UnsupportedError, match="no such rule"):
        uo.from_native(torch.optim.LBFGS([torch.zeros(1, requires_grad=True)]))


def test_a_late_phase_of_a_scheduler_has_its_rates(torch):
    native, kinds = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1), torch.optim.lr_scheduler
    parts = [kinds.ConstantLR(native, 1.0, 200), kinds.CosineAnnealingLR(native, 100)]
    parts.append(kinds.OneCycleLR(native, 0.5, total_steps=600, cycle_momentum=False))
    opt = uo.from_native(native, scheduler=(scheduler := kinds.SequentialLR(native, parts, [200, 300])))
    for step in range(400):
        assert opt.learning_rate_at(step) == pytest.approx(native.param_groups[0]["lr"], 1e-9)
        native.step()
        scheduler.step()


def test_what_would_be_lost_is_refused(torch):
    def refused(run, message):
        with pytest.raises(uo.UnsupportedError, match=message):
            run.hand_over()

    s = torch.optim.lr_scheduler
    refused(stepped(plain("Adam"), lambda o: s.OneCycleLR(o, 0.1, 20)), "momentum that a scheduler cycles")
    refused(stepped(plain("Adam"), s.ReduceLROnPlateau, steps=0), "follows a metric")

    run = stepped(plain("Adam"), schedulers()["step"])
    run.native.step()
    refused(run, "at step 3 and its optimizer at 4")
    run.scheduler = None
    refused(run, "a scheduler drives it")

    run = stepped(plain("Adam"))
    run.native.param_groups[0]["amsgrad"] = True
    refused(run, "has no 'v_max'")
    run.native.state[run.weights["bias"]]["slow_weight"] = run.weights["bias"]
    refused(run, "'slow_weight'")
    run.native.register_step_post_hook(lambda *_: None)
    refused(run, "step hooks")


def test_a_subclass_passes_only_without_code_of_its_own(torch):
    class Preset(torch.optim.Adam):
        def __init__(self, weights):
            super().__init__(weights.values(), lr=0.1)

    class Noisy(Preset):
        def step(self):
            super().step()

    take_over(runs(Preset), EXACT)
    with pytest.raises(uo.UnsupportedError, match=r"code of its own \(step\)"):
        stepped(Noisy).hand_over()


def test_wrong_arguments_are_named():
    run, other = stepped(plain("Adam")), stepped(plain("Adam"), schedulers()["step"])
    with pytest.raises(uo.InvalidValueError, match="lacks 3 of the 3 weights"):
        uo.from_native(run.native, other.weights)
    with pytest.raises(uo.InvalidValueError, match="another optimizer"):
        uo.from_native(run.native, scheduler=other.scheduler)
    for arguments, message in [
        ({"state": {}}, "state is for optax"),
        ({"scheduler": 3}, "scheduler must be"),
        ({"scheduler": other.scheduler, "learning_rate": 0.1}, "not both"),
        ({"like": "keras"}, "takes like from the native"),
        ({"lr": 0.1}, "use learning_rate"),
    ]:
        with pytest.raises(uo.InvalidTypeError, match=message):
            uo.from_native(run.native, **arguments)
    with pytest.raises(uo.InvalidTypeError, match="got dict"):
        uo.from_native(run.native.state_dict())


def test_a_run_that_was_taken_over_can_be_saved_and_resumed(tmp_path):
    class ThroughAFile(Run):
        def hand_over(self, **options):
            uo.save(tmp_path / "run.safetensors", super().hand_over(**options), self.weights)
            opt, self.weights = uo.load(tmp_path / "run.safetensors")
            return opt

    take_over(functools.partial(ThroughAFile, grouped, schedulers()["step"]), EXACT)
