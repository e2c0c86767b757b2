"""EasyRec and Object Detection configs, with weights worked out from upstream's formulas."""

import json

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt import schedules
from unifiedopt.config import read_config
from unifiedopt.errors import InvalidValueError, UnifiedOptWarning

pytestmark = pytest.mark.filterwarnings("error::unifiedopt.errors.UnifiedOptWarning")

WIDE, DEEP, DENSE = "input_layer/a/embedding_weights", "input_layer_1/a/embedding_weights", "dnn/kernel"


def block(kind="momentum", rate=1.0, fields="", top=""):
    schedule = f"constant_learning_rate {{ learning_rate: {rate} }}" if isinstance(rate, float) else rate
    return f"{kind}_optimizer {{ learning_rate {{ {schedule} }} {fields} }} {top}"


def easyrec(*blocks, train="", model="DeepFM"):
    inside = "\n".join(f"optimizer_config {{ {text} }}" for text in blocks)
    return f'train_config {{\n{inside}\n{train}\n}}\nmodel_config {{ model_class: "{model}" }}'


def detection(text, train=""):
    return f"model {{ ssd {{ num_classes: 3 }} }}\ntrain_config: {{\noptimizer {{ {text} }}\n{train} }}"


@pytest.fixture
def load(tmp_path):
    def load(text, name="pipeline.config", **arguments):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return uo.from_config(tmp_path / name, **arguments)

    return load


def first_steps(opt, names=(WIDE, DEEP, DENSE)):
    """How far each weight falls on a gradient of 1."""
    opt.engine = "reference"
    weights = opt.apply_gradients({name: np.ones(1) for name in names}, {name: np.zeros(1) for name in names})
    return pytest.approx([-weights[name][0] for name in names])


@pytest.mark.parametrize(
    ("kind", "decay", "own_count", "lazy_moments"),
    [
        ("adam", 0, False, False),
        ("adamw", 0.1, False, False),
        ("lazy_adam", 0, False, True),
        ("adam_async", 0, True, True),
        ("adam_asyncw", 0.1, True, True),
    ],
)
def test_easyrec_adams_on_sparse_rows(load, kind, decay, own_count, lazy_moments):
    opt = load(easyrec(block(kind, 0.1, "beta1: 0.5 beta2: 0.75" + (f" weight_decay: {decay}" if decay else ""))))
    opt.engine = "reference"
    weights, expected, m, v, t = (
        {"w": np.ones((3, 1))},
        np.ones((3, 1)),
        np.zeros((3, 1)),
        np.zeros((3, 1)),
        0,
    )
    for rows in ([0, 1, 0], [], [2], [0]):
        values = np.full((len(rows), 1), 1e-7)  # beside this, the place of ε shows
        weights = opt.apply_gradients({"w": uo.SparseRows(np.array(rows, dtype=int), values)}, weights)
        g = np.zeros((3, 1))
        np.add.at(g, rows, values)
        t += bool(rows) or not own_count
        expected[rows] *= 1 - decay
        moved = rows if lazy_moments else slice(None)
        m[moved], v[moved] = (0.5 * m + 0.5 * g)[moved], (0.75 * v + 0.25 * g * g)[moved]
        expected[moved] -= (0.1 * np.sqrt(1 - 0.75**t) / (1 - 0.5**t) * m / (np.sqrt(v) + 1e-8))[moved]
    np.testing.assert_allclose(weights["w"], expected, rtol=1e-12)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(
    ("kind", "fields", "name", "arguments"),
    [
        ("rms_prop", "", "RMSPropOptimizer", {"momentum": 0.9, "epsilon": 1.0}),
        ("momentum", "momentum_optimizer_value: 0.5", "MomentumOptimizer", {"momentum": 0.5}),
        ("adagrad", "", "AdagradOptimizer", {}),
        (
            "ftrl",
            "l1_reg: 0.1 l2_shrinkage_reg: 0.2",
            "FtrlOptimizer",
            {"l1_regularization_strength": 0.1, "l2_shrinkage_regularization_strength": 0.2},
        ),
    ],
)
def test_easyrec_matches_tensorflow_1(load, kind, fields, name, arguments):
    import tensorflow as tf

    opt, theirs = (
        load(easyrec(block(kind, 0.5, fields)), engine="reference"),
        getattr(tf.compat.v1.train, name)(0.5, **arguments),
    )
    weights, variable = {"w": np.ones((3, 1))}, tf.Variable(np.ones((3, 1)))
    for rows in ([0, 1, 0], [1], [0]):
        values = np.full((len(rows), 1), 0.3)
        weights = opt.apply_gradients({"w": uo.SparseRows(np.array(rows), values)}, weights)
        theirs.apply_gradients([(tf.IndexedSlices(tf.constant(values), tf.constant(rows), [3, 1]), variable)])
    np.testing.assert_allclose(weights["w"], variable.numpy(), rtol=1e-6)


MULTIPLIER = "embedding_learning_rate_multiplier: 10"


@pytest.mark.parametrize(
    ("rates", "top", "model", "expected"),
    [
        ([1.0], MULTIPLIER, "DeepFM", [10, 10, 1]),
        ([1.0, 2.0], "", "DeepFM", [1, 1, 2]),
        ([1.0, 2.0], MULTIPLIER, "DeepFM", [10, 10, 2]),
        ([1.0, 2.0], "", "WideAndDeep", [1, 2, 2]),
        ([1.0, 2.0], MULTIPLIER, "WideAndDeep", [10, 20, 2]),
        ([1.0, 2.0, 3.0], "", "WideAndDeep", [1, 2, 3]),
        ([1.0, 2.0, 3.0], MULTIPLIER, "WideAndDeep", [10, 20, 3]),
    ],
)
def test_blocks_and_multiplier_pick_weights_by_name(load, rates, top, model, expected):
    text = easyrec(block(rate=rates[0], top=top), *(block(rate=rate) for rate in rates[1:]), model=model)
    assert load(text).learning_rate_at(0) == 1
    assert first_steps(load(text)) == expected
    assert first_steps(uo.from_config(load(text).to_config())) == expected
    ported, patterns = ("linear.weight", "table.weight", "mlp.weight"), {}
    with pytest.warns(UnifiedOptWarning, match="matches no weight"):
        first_steps(load(text), ported)
    if model == "WideAndDeep":
        patterns["wide"] = "^linear"
    if top or expected != [1, 2, 2]:
        patterns["embeddings"] = ["^linear", "table"]
    assert first_steps(load(text, **patterns), ported) == expected


def test_one_norm_spans_the_blocks_and_follows_the_multiplier(load):
    text = easyrec(block(top="embedding_learning_rate_multiplier: 2"), block(), train="gradient_clipping_by_norm: 1")
    assert first_steps(load(text)) == [2 / 3, 2 / 3, 1 / 3]


def test_the_callers_gradient_scale_reaches_multiplied_embeddings(load):
    assert first_steps(load(easyrec(block(top=MULTIPLIER)), gradient_scale=0.5)) == [5, 5, 0.5]
    assert first_steps(load(easyrec(block(top=MULTIPLIER), block(rate=2.0)), gradient_scale=0.5)) == [5, 5, 1]


@pytest.mark.parametrize("first", ["", "use_moving_average: true moving_average_decay: 0.25"])
def test_blocks_with_different_averages_need_a_choice(load, first):
    averaged = block(top="use_moving_average: true moving_average_decay: 0.5")
    text = easyrec(block(top=first), averaged)
    with pytest.raises(InvalidValueError, match=r"line 3: optimizer_config\[1\] has another moving.*ema_decay="):
        load(text)
    assert [load(text, ema_decay=decay).ema_decay for decay in (0.75, None)] == [0.75, None]
    assert load(easyrec(averaged, averaged)).ema_decay == 0.5


def test_easyrec_freezing(load):
    freeze = 'freeze_gradient: ["layer_1"] freeze_gradient: "kernel:0$"'
    assert first_steps(load(easyrec(block(), train=freeze))) == [1, 0, 0]
    assert first_steps(load(easyrec(block(), train=freeze), frozen="dnn")) == [1, 1, 0]
    with pytest.warns(UnifiedOptWarning, match="line 4: freeze_gradient has no effect"):
        assert first_steps(load(easyrec(block(), block(), train=freeze))) == [1, 1, 1]


def test_detection_freezing(load):
    text = detection(block(), 'update_trainable_variables: "input" freeze_variables: ".*_1/"')
    assert first_steps(load(text, like="tf1")) == [1, 0, 0]
    with pytest.warns(UnifiedOptWarning, match="no effect under the TF2 builder"):
        assert first_steps(load(text)) == [1, 1, 1]
    assert first_steps(load(text, frozen="dnn")) == [1, 1, 0]


@pytest.mark.parametrize(
    ("text", "like", "average"),
    [
        (detection(block(top="moving_average_decay: 0.75")), "tf1", 0.75 * 4 + 0.25 * 3),
        (detection(block(top="moving_average_decay: 0.75")), None, 9 / 11 * 3),
        (easyrec(block(top="use_moving_average: true moving_average_decay: 0.5")), None, 3.5),
    ],
)
def test_moving_averages(load, text, like, average):
    opt = load(text, like=like, engine="reference")
    opt.apply_gradients({"w": np.ones(1)}, {"w": np.full(1, 4.0)})
    assert opt.averages()["w"][0] == pytest.approx(average)


def test_detection_rmsprop_depends_on_the_builder(load):
    text = detection(block("rms_prop", fields="decay: 0.5"))
    for opt in (load(text), load(text, like="tf1")):
        assert (opt.like, opt.rho, opt.learning_rate_at(2)) == ("tf1", 0.5, 1)
    opt = load(text, like="tf2")
    assert (opt.like, opt.rho, opt.learning_rate_at(2)) == ("tf2", 0.9, 0.5)


BURNIN = "exponential_decay_learning_rate { initial_learning_rate: 1 burnin_learning_rate: .5 burnin_steps: 2 }"


@pytest.mark.parametrize(
    ("system", "rate", "expected"),
    [
        (easyrec, BURNIN, {1: 0.75, 4_000_001: 1, 4_000_002: 0.95}),
        (detection, BURNIN, {1: 0.5, 2: 1}),
        (detection, "cosine_decay_learning_rate {}", {0: 0.0002, 10_000: 0.002, 4_000_000: 0}),
        (detection, "cosine_decay_learning_rate { learning_rate_base: 1e-5 warmup_steps: 0 }", {0: 1e-5}),
        (
            easyrec,
            "manual_step_learning_rate { schedule [{step: 2 learning_rate: 1}, {step: 3}] }",
            {1: 0.002, 2: 1, 3: 0.002},
        ),
        (easyrec, "poly_decay_learning_rate { learning_rate_base: 1 total_steps: 4 power: 2 }", {2: 0.25}),
        (
            easyrec,
            "transformer_learning_rate { learning_rate_base: 2 hidden_size: 16 warmup_steps: 4 }",
            {15: 0.125},
        ),
        (
            easyrec,
            "exponential_decay_learning_rate { decay_steps: 1 decay_factor: .9999 }",
            {10**4: 0.002 * float(np.float32(0.9999)) ** 10**4},
        ),
    ],
)
def test_rates(load, system, rate, expected):
    opt = load(system(block(rate=rate)))
    assert {step: opt.learning_rate_at(step) for step in expected} == pytest.approx(expected, rel=1e-6)


def test_text_is_merged(load):
    opt = load(
        "train_config { optimizer { adam_optimizer { epsilon: 1 learning_rate { cosine_decay_learning_rate {"
        "total_steps: 9 }}}}} train_config: < optimizer { adam_optimizer { epsilon: 0.5f; learning_rate {"
        "cosine_decay_learning_rate { warmup_steps: 0x2, }}} use_moving_average: False } >"
    )
    assert (opt.epsilon, opt.ema_decay, opt.learning_rate) == (
        0.5,
        None,
        schedules.Cosine(0.002, 9, 2, 0.0002),
    )
    with pytest.warns(UnifiedOptWarning, match="'adam_optimizer' replaces the earlier 'momentum_optimizer'"):
        assert isinstance(load(easyrec(block() + block("adam"))), uo.Adam)


def test_files_as_people_save_them(load):
    clean = easyrec(block("adam", fields="\nbeta1: 0.5\n"), train="[my.ext] { a: [1, -inf] b: 'x' \"}#\" c: [] }")
    commented = clean.replace("\n", " # 学习率 }\n")
    variants = [
        commented.encode("utf-8-sig"),
        commented.encode("gbk"),
        commented.replace("\n", "\r\n"),
        commented.replace("\n", "\r"),
    ]
    assert [load(text).given for text in variants] == [load(clean).given] * 4
    assert load(clean).beta_1 == 0.5


def test_json_form(load):
    rate = {"polyDecayLearningRate": {"learningRateBase": 1, "total_steps": "4", "power": 2}}
    data = {"trainConfig": {"optimizerConfig": [{"adamOptimizer": {"learningRate": rate, "beta1": None}}]}}
    for opt in (load(json.dumps(data, indent="\t"), "a.json"), uo.from_config(data)):
        assert (opt.learning_rate_at(2), opt.beta_1) == (0.25, 0.9)
    with pytest.raises(InvalidValueError, match=r"a.json, line 13: unknown field 'beta3'"):
        load(json.dumps(data, indent=1).replace("beta1", "beta3"), "a.json")


def test_blocks_alone(load, tmp_path):
    assert load(f"optimizer_config {{ {block()} }}").given == load(easyrec(block())).given
    assert load(f"optimizer {{ {block()} }}").given == load(detection(block())).given
    with pytest.raises(InvalidValueError, match='like="easyrec" or like="object_detection"'):
        load(block())
    assert load(block(), like="easyrec").given == load(easyrec(block())).given
    assert load(block(), like="object_detection").given == load(detection(block())).given
    assert load(block("adam", top="use_moving_average: false")).epsilon == 1e-8
    for text, system in (
        (block("ftrl"), "EasyRec"),
        (block("adam", fields="epsilon: 1"), "Object Detection"),
    ):
        load(text)
        assert read_config(tmp_path / "pipeline.config").system.startswith(system)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (easyrec(block("adam", fields="\n\nbeta_1: 1")), "line 4: unknown field 'beta_1'.*'beta1'"),
        (detection(block("adm")), "line 3: unknown field 'adm_optimizer'.*'adam_optimizer'"),
        (detection(block("adam", fields="beta1: 1")), "unknown field 'beta1'"),
        (block(fields="momentum: 1"), "line 1: unknown field 'momentum'"),
        (easyrec(block(fields="typo: 1") + block("adam")), "unknown field 'typo'"),
        (easyrec(block("adam", fields="beta1: 2")), r"line 2: .*beta_1 must be a number in \[0, 1\)"),
        (easyrec(block("adam", fields="beta1: nan")), "beta1 must be a finite number"),
        (easyrec(block("adam", fields="beta1 { }")), "beta1 must be a finite number, got a section"),
        (easyrec(block("adam", fields="beta1: 0,5")), "expected ':'"),
        (easyrec(block(top="use_moving_average: no")), "must be true or false"),
        (easyrec(block(), train="freeze_gradient: '('"), "must be a regular expression"),
        (easyrec("adam_optimizer {}"), "learning_rate needs a schedule"),
        (easyrec(block("adagrad", fields="initial_accumulator_value: 0")), "must be above 0"),
        (easyrec(""), "needs an optimizer"),
        (easyrec(block(), block(), block()), "line 4: EasyRec takes at most 2"),
        (easyrec(block(rate="poly_decay_learning_rate { power: 1 }")), "learning_rate_base is required"),
        (easyrec(block(rate="manual_step_learning_rate {}")), "at least one entry"),
        (easyrec(block(rate="manual_step_learning_rate { schedule {} }")), "start after step 0"),
        (easyrec(block(rate="cosine_decay_learning_rate { total_steps: 5 }")), "at most total_steps"),
        (easyrec(block(rate="exponential_decay_learning_rate { decay_steps: 1.5 }")), "whole number"),
        (easyrec(block(rate=BURNIN.replace("steps: 2", "steps: 0"))), "needs burnin_steps"),
        (easyrec(block(), train="gradient_cliping_by_norm: 1"), "did you mean 'gradient_clipping_by_norm'"),
        (detection(block(), "use_moving_average: false"), "belongs inside optimizer"),
        ("train_config { optimiser { } }", "did you mean 'optimizer' for 'optimiser'"),
        ("train_config { optimizer: 3 }", "optimizer must be a section"),
        ("\ntrain_config {\n a {}", "line 2: the section that starts here has no closing"),
        ("a: 'open\n", "line 1: expected a string with a closing quote"),
        ("a {} }", "expected a field name"),
        ("", "no optimizer section"),
    ],
)
def test_refused_files(load, text, message):
    with pytest.raises(InvalidValueError, match=f"pipeline.config.*{message}"):
        load(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"like": "tf2"}, "does not fit this EasyRec config"),
        ({"like": "torch"}, "like must be one of"),
        ({"base": {}}, "base= is for Model Garden"),
        ({"embeddings": "a"}, "nothing to act on"),
        ({"wide": "a"}, "nothing to act on"),
        ({"frozen": "a", "groups": []}, "groups= replaces the groups that frozen="),
        ({"momentun": 0.5}, "use momentum"),
    ],
)
def test_refused_arguments(load, arguments, message):
    with pytest.raises(uo.UnifiedOptError, match=message):
        load(easyrec(block()), **arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (easyrec(block(), block(top=MULTIPLIER)), "reads the first block's"),
        (detection(block(), "bias_grad_multiplier: 2"), "legacy trainer"),
    ],
)
def test_fields_without_their_effect_warn(load, text, message):
    with pytest.warns(UnifiedOptWarning, match=message):
        load(text)
