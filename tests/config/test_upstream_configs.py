"""Upstream's own files, with the rates and weights that upstream's code gives.

The files are not part of the project. UNIFIEDOPT_UPSTREAM_CONFIGS names their folder; without it, these tests
are not generated.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.config import read_config
from unifiedopt.config.describe import python_call

FOLDER = os.environ.get("UNIFIEDOPT_UPSTREAM_CONFIGS")
__test__ = bool(FOLDER)


def cases(name):
    return json.loads((Path(FOLDER) / name).read_text(encoding="utf-8")) if FOLDER else {}


def assert_rates(opt, rates):
    got = [opt.learning_rate_at(int(step)) for step in rates]
    np.testing.assert_allclose(got, list(rates.values()), rtol=1e-5, atol=2e-7 * max(rates.values()))


EXPECTED = cases("expected.json")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EXPECTED)
def test_real_file(name):
    path, expected = Path(FOLDER) / name, EXPECTED[name]
    if expected.get("incomplete"):
        with pytest.raises(uo.UnifiedOptError, match=r"lacks optimizer\.type.*base="):
            uo.from_config(path)
        return
    reading = read_config(path)
    assert reading.kinds[0] == expected["optimizer"]
    assert len(reading.kinds) == expected.get("blocks", 1)
    opt = uo.from_config(path)
    assert_rates(opt, expected["lr"])
    assert uo.from_config(opt.to_config()).to_config() == opt.to_config()
    assert eval(python_call(opt), {"uo": uo}).to_config() == opt.to_config()


@pytest.mark.parametrize("case", cases("schedule-cases.json"), ids=lambda case: case["family"])
def test_schedule(case, tmp_path):
    block = "optimizer_config" if case["family"] == "easyrec" else "optimizer"
    path = tmp_path / "pipeline.config"
    rate = f"learning_rate {{ {case['learning_rate']} }}"
    path.write_text(f"train_config {{ {block} {{ adam_optimizer {{ {rate} }} }} }}")
    if "raises" in case:
        with pytest.raises(uo.UnifiedOptError, match="pipeline.config, line 1"):
            uo.from_config(path)
    else:
        assert_rates(uo.from_config(path), case["lr"])


def gradient(value):
    if isinstance(value, dict):
        return uo.SparseRows(uo.tensor(np.array(value["indices"])), gradient(value["values"]))
    return uo.tensor(np.float32(value))


# Some cases hold a pattern that matches nothing upstream either.
@pytest.mark.filterwarnings("ignore:.*matches no weight")
@pytest.mark.parametrize("case", cases("trajectories.json"), ids=lambda case: case["name"])
def test_trajectory(case, backend, tmp_path):
    path = tmp_path / ("params.yaml" if case["family"] == "model_garden" else "pipeline.config")
    path.write_text(case["config"])
    opt = uo.from_config(path, like=case.get("builder"))
    start = {name: np.float32(value) for name, value in case["weights"].items()}
    weights = uo.variables(start)
    for gradients in case["gradients"]:
        weights = opt.apply_gradients({name: gradient(gradients[name]) for name in start}, weights)
    results = {"final": weights} | ({"average": opt.averages()} if "average" in case else {})
    for key, result in results.items():
        for name, got in uo.to_numpy(result).items():
            want = np.array(case[key][name])
            assert np.abs(got - want).max() <= 1e-4 * np.abs(want - start[name]).max(), (key, name)
