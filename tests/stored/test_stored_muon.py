"""A run of Muon that a bridge stored goes on with the routing and the rates that it began with."""

import copy
import os

import pytest
from stored_muon import KERAS, OPTAX

import unifiedopt as uo

FRAMEWORK = os.environ.get("KERAS_BACKEND", "tensorflow")


@pytest.mark.backend(FRAMEWORK)
@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize("run", KERAS, ids=str)
def test_keras(run):
    copy.copy(run).check()


@pytest.mark.backend("jax")
def test_flax_restores_an_optax_state_into_one_that_the_model_routes(tmp_path):
    uo.set_backend("jax")
    (run := copy.copy(OPTAX)).check()
    uo.save(tmp_path / "run", run.optimizer(), run.tree["params"], state=run.tree["state"])
    opt, params = uo.load(tmp_path / "run")
    assert "b" in opt.state()["Dense_1/kernel"]
    assert opt.as_optax().init(params).slots["b"]["Dense_1"]["kernel"].shape == (4, 2)
