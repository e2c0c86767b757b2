"""The options of the matrix rules, schedule-free, Prodigy and AdEMAMix in configs."""

import json

import numpy as np
import pytest
import yaml

import unifiedopt as uo
from unifiedopt.cli import main
from unifiedopt.config import TensorFlowName
from unifiedopt.config.describe import python_call
from unifiedopt.errors import UnifiedOptError, UnsupportedError

OPTIMIZERS = {
    "muon": lambda: uo.Muon(
        normuon=True,
        row_beta=0.8,
        ns_coefficients="polar_express",
        matrix_axes={"kernel": "iio"},
        split={TensorFlowName("qkv:0"): 3},
        adam_weights="table",
        adam_rate_multiplier=0.3,
        groups=[uo.Group("qkv", ns_coefficients=[(4.0, -6.0, 3.0), (3.0, -4.0, 2.0)], cautious=True)],
    ),
    "soap": lambda: uo.SOAP(shampoo_beta=0.8, precondition_frequency=2, max_precondition_dim=4, precondition_1d=True),
    "schedule-free": lambda: uo.ScheduleFreeAdamW(like="keras", warmup_steps=3, r=1.0, weight_decay=0.1),
    "prodigy": lambda: uo.Prodigy(d0=1e-5, beta_3=0.9, growth_rate=1.5, groups=[uo.Group("table", beta_1=0.5)]),
    "ademamix": lambda: uo.AdEMAMix(alpha=2.0, warmup_steps=3, cautious=True),
}


def trained(opt):
    random, shapes = np.random.default_rng(0), {"kernel": (2, 3, 4), "qkv": (6, 2), "table": (5, 3), "bias": (3,)}
    weights, opt.engine = {name: np.ones(shape) for name, shape in shapes.items()}, "reference"
    for _ in range(4):
        opt.apply_gradients({name: random.normal(size=shape) for name, shape in shapes.items()}, weights)
    return weights


@pytest.mark.parametrize(("suffix", "dump"), [("json", json.dumps), ("yaml", yaml.safe_dump)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_file_and_its_call_give_the_same_run(name, suffix, dump, tmp_path, capsys):
    opt, path = OPTIMIZERS[name](), tmp_path / f"config.{suffix}"
    path.write_text(dump(opt.to_config()))
    loaded = uo.from_config(path)
    assert loaded.to_config() == opt.to_config()
    called, expected = eval(python_call(loaded), {"uo": uo}), trained(opt)
    np.testing.assert_equal(trained(loaded), expected)
    np.testing.assert_equal(trained(called), expected)
    assert main(["inspect", str(path)]) == 0
    assert f"uo.{type(opt).__name__}(" in capsys.readouterr().out


def written(tmp_path, options):
    path = tmp_path / "muon.yaml"
    path.write_text(f"format: unifiedopt\nversion: 1\noptimizer: Muon\noptions:\n  {options}\n")
    return path


def test_patterns_with_values_can_be_written_as_a_mapping(tmp_path):
    opt = uo.from_config(written(tmp_path, "split: {qkv: 3}\n  matrix_axes: {conv: iiio, experts: soi}"))
    assert (opt.split, opt.matrix_axes) == ((("qkv", 3),), (("conv", "iiio"), ("experts", "soi")))
    with pytest.raises(UnifiedOptError, match=r"muon.yaml, line 5.*a letter for each axis"):
        uo.from_config(written(tmp_path, "matrix_axes: {conv: hwio}"))


def test_a_function_as_a_pattern_is_refused():
    with pytest.raises(UnsupportedError, match="split is a Python function"):
        uo.Muon(split={(lambda name: True): 3}).to_config()
