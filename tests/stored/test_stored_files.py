"""What users stored with commit d2ed3db opens whole, and goes on to the weights that that commit reaches.

`write_stored.py` wrote the files. Only the public interface is used here, so no test should change with the library.
"""

import copy
import json
import subprocess
import sys

import pytest
from safetensors import safe_open
from stored_runs import CHECKPOINTS, CONFIGS, CONFORM, RULES, STATE_DICT, ModelAsPlainWeights
from stored_support import FILES
from stored_trainers import KERAS, KERAS_MODEL, OPTAX, PADDLE, TORCH, TORCH_MODEL

import unifiedopt as uo

# Keras only warns when it leaves out an optimizer's state.
pytestmark = pytest.mark.filterwarnings("error:Skipping variable loading", "error::unifiedopt.UnifiedOptWarning")

PLAIN = [RULES, *CHECKPOINTS, ModelAsPlainWeights(TORCH_MODEL), ModelAsPlainWeights(KERAS_MODEL)]
NATIVE = {"torch": TORCH, "tensorflow": KERAS, "paddle": PADDLE, "jax": OPTAX}


def check(run, **options):
    copy.copy(run).check(**options)  # the copy takes its model and optimizer away with it


def assert_holds(got, stored, where=""):
    """A later release may have more options, but keeps each one that was stored."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"version"}:
            assert key in got, f"{where}/{key}"
            assert_holds(got[key], stored[key], f"{where}/{key}")
    elif isinstance(stored, list):
        assert len(got) == len(stored), where
        for place, item in enumerate(stored):
            assert_holds(got[place], item, f"{where}/{place}")
    else:
        assert got == stored, where


def conform(*arguments):
    done = subprocess.run([sys.executable, "-m", "unifiedopt", "conform", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("run", PLAIN, ids=str)
def test_a_checkpoint_goes_on_on_every_backend(run, backend):
    """NumPy takes the saved engine. The others take the one that compiles no kernels."""
    check(run, **({} if backend == "numpy" else {"engine": "ops"}))


@pytest.mark.parametrize("run", [run for run in PLAIN if not run.functions], ids=str)
def test_a_checkpoint_keeps_its_settings(run):
    uo.set_backend("numpy")
    with safe_open(FILES / run.file, "np") as file:
        stored = json.loads(file.metadata()["run"])["settings"]
    assert_holds(uo.load(FILES / run.file)[0].to_config(), stored)


def test_a_state_dict_without_weights_goes_on(backend):
    check(STATE_DICT)


@pytest.mark.parametrize(
    ("backend_name", "run"),
    [
        pytest.param(name, run, marks=pytest.mark.backend(name), id=str(run))
        for name, runs in NATIVE.items()
        for run in runs
    ],
)
def test_a_model_or_bridge_goes_on(backend_name, run):
    uo.set_backend(backend_name)
    check(run)


@pytest.mark.parametrize("run", CONFIGS, ids=str)
def test_a_config_gives_the_same_run(run):
    uo.set_backend("numpy")
    assert_holds(uo.from_config(FILES / run.file).to_config(), json.loads((FILES / run.file).read_text()))
    check(run, engine="ops")


def test_a_conformance_record_compares_with_a_fresh_one(tmp_path):
    fresh, result = tmp_path / "fresh.json", tmp_path / "result.json"
    conform(*CONFORM, "--json", fresh)
    conform("--compare", FILES / "conformance.json", fresh, "--json", result)
    between = {tuple(pair["between"]): pair for pair in json.loads(result.read_text())["differences"]}
    assert between["numpy", "numpy#2"]["float64"] <= 1e-12
