import functools

import numpy as np
import pytest
from takeover_runs import EXACT, ROUNDED, SHAPES, draw, gradients, take_over

import unifiedopt as uo

pytestmark = pytest.mark.backend("paddle")


@pytest.fixture(autouse=True)
def paddle():
    import paddle

    uo.set_backend("paddle")
    return paddle


class Run:
    def __init__(self, make, start):
        self.weights = uo.variables(start)
        self.native = make(self.weights)

    def step(self, values):
        self.native.clear_grad(set_to_zero=False)
        for name, value in values.items():
            if value is not None:
                (self.weights[name] * uo.tensor(value)).sum().backward()
        self.native.step()
        if callable(self.native._learning_rate):
            self.native._learning_rate.step()

    def hand_over(self, **options):
        return uo.from_native(self.native, self.weights, **options)


def runs(make):
    return functools.partial(Run, make)


def plain(name, /, **arguments):
    import paddle

    return lambda weights: getattr(paddle.optimizer, name)(parameters=list(weights.values()), **arguments)


def stepped(make, steps=3, dtype="float64"):
    run = Run(make, draw(0, SHAPES, dtype))
    for step in range(steps):
        run.step(gradients(step, SHAPES, dtype))
    return run


MOMENTS = {"learning_rate": 0.02, "beta1": 0.8, "beta2": 0.95, "epsilon": 1e-3}
DECAYING = MOMENTS | {"weight_decay": 0.1}
CASES = [
    ("SGD", {"learning_rate": 0.1, "weight_decay": 0.1}),
    ("Momentum", {"learning_rate": 0.1, "momentum": 0.8, "use_nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {"learning_rate": 0.1, "epsilon": 1e-3, "initial_accumulator_value": 0.01}),
    ("Adadelta", {"learning_rate": 0.5, "rho": 0.8, "epsilon": 1e-4}),
    ("RMSProp", {"learning_rate": 0.01}),
    ("RMSProp", {"learning_rate": 0.01, "rho": 0.8, "epsilon": 1e-3, "momentum": 0.7, "centered": True}),
    ("Adam", {"name": "adam"}),
    ("Adam", DECAYING | {"amsgrad": True}),
    ("AdamW", DECAYING),
    ("Adamax", DECAYING),
    ("NAdam", DECAYING | {"momentum_decay": 0.1}),
    ("RAdam", DECAYING),
    ("Lamb", MOMENTS | {"lamb_weight_decay": 0.1}),
    ("Lamb", MOMENTS | {"lamb_weight_decay": 0.0, "always_adapt": True}),
]


@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_each_rule_continues(name, arguments):
    opt, _ = take_over(runs(plain(name, **arguments)), ROUNDED)
    assert type(opt).__name__.lower() == name.lower()


def test_float32_before_and_after_the_first_step():
    for at in (0, 10):
        opt, _ = take_over(runs(plain("Adam", **DECAYING)), 1e-4, dtype="float32", at=at)
        assert opt.step_count == 20


def test_each_weight_keeps_its_own_count():
    def absent(step, name):
        return (name == "bias" and step % 3 == 0) or (name == "filter" and step < 12)

    take_over(runs(plain("Adam", **MOMENTS)), EXACT, absent=absent)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Momentum", "RMSProp"])
def test_groups(paddle, name):
    def make(weights):
        own = {"learning_rate": 0.5, "weight_decay": 0.3, "grad_clip": paddle.nn.ClipGradByValue(0.01)}
        own |= {"beta1": 0.5} if "Adam" in name else {"momentum": 0.5}
        groups = [{"params": [weights["kernel"]]}, {"params": [weights["bias"]], **own}]
        return getattr(paddle.optimizer, name)(0.02, parameters=groups, weight_decay=0.1)

    take_over(runs(make), ROUNDED)


@pytest.mark.parametrize("name", ["Adam", "Momentum"])
def test_attributes_of_single_weights(paddle, name):
    def make(weights):
        weights["kernel"].optimize_attr["learning_rate"] = 0.3
        weights["bias"].regularizer = paddle.regularizer.L2Decay(0.4)
        weights["filter"].need_clip = False
        return plain(name, learning_rate=0.2, weight_decay=0.01, grad_clip=paddle.nn.ClipGradByNorm(0.03))(weights)

    take_over(runs(make), 1e-4, dtype="float32")  # Paddle clips by norm in no other dtype


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "LARS"])
def test_decay_exclusions_and_the_global_norm(paddle, name):
    def make(weights):
        bias, clip = weights["bias"], paddle.nn.ClipGradByGlobalNorm(0.05)
        if name == "LARS":
            return paddle.incubate.optimizer.LarsMomentumOptimizer(
                0.1, 0.8, 0.01, 0.1, list(weights.values()), None, clip, None, [bias.name], 1e-3
            )
        choice = {"exclude_from_weight_decay_fn": lambda weight: weight is bias, "lamb_weight_decay": 0.1}
        if name == "AdamW":
            choice = {"apply_decay_param_fun": lambda name: name != bias.name, "weight_decay": 0.1}
        return plain(name, grad_clip=clip, **MOMENTS, **choice)(weights)

    opt, _ = take_over(runs(make), ROUNDED)
    assert opt.exclude_from_weight_decay == ("^(bias)$",)


def schedulers():
    from paddle.optimizer import lr

    return {
        "exponential": lambda: lr.ExponentialDecay(0.1, 0.9),
        "natural": lambda: lr.NaturalExpDecay(0.1, 0.1),
        "step": lambda: lr.StepDecay(0.1, 4, 0.5),
        "multistep": lambda: lr.MultiStepDecay(0.1, [5, 13], 0.5),
        "piecewise": lambda: lr.PiecewiseDecay([5, 13], [0.1, 0.02, 0.05]),
        "inverse": lambda: lr.InverseTimeDecay(0.1, 0.3),
        "polynomial": lambda: lr.PolynomialDecay(0.1, 8, 0.01, 2.0, cycle=True),
        "noam": lambda: lr.NoamDecay(16, 13),
        "restarts": lambda: lr.CosineAnnealingWarmRestarts(0.1, 4, 2, 1e-3),
        "warm-up": lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.1, 200, 1e-3), 13, 0.01, 0.1),
        "lambda": lambda: lr.LambdaDecay(0.1, lambda step: 1 + step % 3),
        "one cycle": lambda: lr.OneCycleLR(0.1, 25),
    }


PORTABLE = [
    "exponential",
    "natural",
    "step",
    "multistep",
    "piecewise",
    "inverse",
    "polynomial",
    "noam",
    "restarts",
    "warm-up",
]


@pytest.mark.parametrize("kind", [*PORTABLE, "lambda", "one cycle"])
def test_schedulers_continue(kind):
    name = "Momentum" if kind == "step" else "Adam"  # one that counts no steps itself
    opt, _ = take_over(runs(lambda weights: plain(name, learning_rate=schedulers()[kind]())(weights)), ROUNDED)
    assert isinstance(opt.learning_rate, uo.schedules.Schedule) == (kind in PORTABLE)


def test_state_that_was_loaded_and_not_yet_used():
    run = stepped(plain("Adam", **MOMENTS))
    resumed = plain("Adam", **MOMENTS)(run.weights)
    resumed.set_state_dict(run.native.state_dict())
    opt = uo.from_native(resumed, run.weights)
    assert opt.step_count == 3
    np.testing.assert_equal(opt.state(), run.hand_over().state())


def test_the_count_of_a_long_float32_run(paddle):
    weight = uo.variables(np.ones(1, "float32"))
    natives = [paddle.optimizer.Adam(parameters=[weight]), paddle.optimizer.Adamax(parameters=[weight])]
    natives.append(paddle.optimizer.NAdam(beta2=0.9, parameters=[weight]))
    weight.sum().backward()
    for _ in range(1200):
        for native in natives:
            native.step()
    adam, adamax = map(uo.from_native, natives[:2])
    assert adam.step_count == 1200
    assert 1 - 0.9**adamax.step_count == 1  # its power has underflowed, and so has no more effect
    with pytest.raises(uo.UnsupportedError, match="pass step="):
        uo.from_native(natives[2])
    assert uo.from_native(natives[2], step=1200).step_count == 1200


def test_master_weights_come_along(paddle):
    weight = paddle.base.framework.EagerParamBase.from_tensor(paddle.ones([3], "float16"))
    native = paddle.optimizer.Adam(1e-5, parameters=[weight], multi_precision=True)
    native._create_accumulators(paddle.static.default_main_program().global_block(), [weight])  # no CPU kernel can
    native._master_weights[weight.name].set_value(np.full(3, 1.0002, "float32"))
    native._get_accumulator_master("moment1", weight).set_value(np.full(3, 0.25, "float32"))
    state = uo.from_native(native).state()["0"]
    assert (state["master"][0], state["m"][0]) == (np.float32(1.0002), 0.25)


def test_what_would_be_lost_is_refused(paddle):
    def refused(run, message):
        with pytest.raises(uo.UnsupportedError, match=message):
            run.hand_over()

    def two_norms(weights):
        groups = [{"params": [weight]} for weight in weights.values()]
        return paddle.optimizer.Adam(parameters=groups, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))

    refused(stepped(two_norms), "one norm for each group")
    refused(stepped(plain("SGD", weight_decay=paddle.regularizer.L1Decay(0.1))), "L1Decay")
    refused(stepped(plain("SGD", grad_clip=paddle.nn.ClipGradByValue(1.0, -0.5))), "grad_clip")
    refused(stepped(plain("Momentum", rescale_grad=0.5)), "rescale_grad=0.5")
    refused(stepped(plain("Rprop"), steps=0), "no such rule")
    refused(stepped(plain("SGD", learning_rate=paddle.optimizer.lr.ReduceOnPlateau(0.1)), steps=0), "metric")

    run = stepped(plain("Adam", grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0)))
    run.weights["bias"].need_clip = False
    refused(run, "global_clip_norm")

    run = stepped(plain("AdamW"))
    run.native._beta1 = 0.5
    refused(run, "a beta has changed")
    run.weights["kernel"].regularizer = paddle.regularizer.L2Decay(0.1)
    refused(run, "two kinds of decay")

    run = stepped(plain("Adam", learning_rate=schedulers()["step"]()))
    run.native.step()
    refused(run, "at step 3 and its optimizer at 4")
    assert run.hand_over(learning_rate=0.5).learning_rate == 0.5
