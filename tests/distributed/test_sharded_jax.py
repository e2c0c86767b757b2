"""JAX arrays that are sharded over two devices, against one device on the whole batch."""

import distributed_problem as problem
import distributed_workers
import numpy as np
import pytest

pytestmark = pytest.mark.backend("jax")

RUNS = {
    "auto": ["lamb", "adafactor", "muon", "skip", "soap", "cautious", "schedule_free"],
    "native": ["adamw"],
    "reference": ["adamw"],
    "explicit": ["lars"],
    "set_mesh": ["muon", "lazy", "normuon"],
    "unplaced": ["lazy"],
    "moved": ["adamw"],
    "sparse": ["lazy"],
    "resumed": ["accumulate"],
}


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    return distributed_workers.start("worker_jax.py", tmp_path_factory.mktemp("jax"), [{"JAX_PLATFORMS": "cpu"}])


@pytest.mark.parametrize(("setup", "case"), [(setup, case) for setup, cases in RUNS.items() for case in cases])
def test_two_devices_equal_one_and_all_stays_sharded(process, setup, case):
    problem.assert_matches(process[setup, case][0], case)


def test_a_checkpoint_of_two_devices_resumes_on_one(process):
    problem.assert_resumes_on_one(process.folder / "run", "accumulate", saved_after=3)


def test_the_pure_form_shards_its_state(process):
    ((weights, state_is_split),) = process["pure_form"]
    assert state_is_split
    for name, wanted in problem.expected("lars")["weights"].items():
        np.testing.assert_allclose(weights[name], wanted, atol=1e-12)
