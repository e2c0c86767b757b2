"""TensorFlow and JAX in two processes, each with half of the batch, against one process on all of it."""

import socket
import subprocess
import sys
from pathlib import Path

import distributed_problem as problem
import distributed_workers
import pytest

on_jax = pytest.mark.backend("jax")


def on_tensorflow(test):
    reason = "only Linux can keep TensorFlow's server to loopback"
    return pytest.mark.skipif(sys.platform != "linux", reason=reason)(pytest.mark.backend("tensorflow")(test))


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder, launcher = tmp_path_factory.mktemp("workers"), Path(__file__).with_name("loopback_network.py")
    isolated = ["unshare", "--map-root-user", "--net", sys.executable, launcher]
    subprocess.run([*isolated, "worker_multi_tensorflow.py", folder], check=True)
    return distributed_workers.Results(folder, 2)


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        environment = {"PORT": str(free.getsockname()[1]), "JAX_PLATFORMS": "cpu"}
    return distributed_workers.start("worker_multi_jax.py", tmp_path_factory.mktemp("processes"), [environment] * 2)


@on_tensorflow
@pytest.mark.parametrize(
    "run",
    [("eager", case) for case in ("lamb", "lazy", "skip")]
    + [("traced", "accumulate"), ("traced", "lazy"), ("resumed", "accumulate")],
    ids=str,
)
def test_two_tensorflow_workers_equal_one(workers, run):
    for result in workers[run]:
        problem.assert_matches(result, run[1])


@on_tensorflow
@pytest.mark.parametrize("traced", [False, True])
def test_none_dense_and_sparse_gradients_add_up_across_workers(workers, traced):
    assert (
        workers["unlike_gradients", traced]
        == [{"one": [-1, -2], "mixed": [-1, -13], "rows": [0, -11], "neither": [0, 0]}] * 2
    )


@on_tensorflow
def test_the_keras_bridge_sums_across_workers(workers):
    assert workers["keras_apply"] == [[-6, -6]] * 2


@on_tensorflow
def test_workers_whose_optimizers_differ_are_all_refused(workers):
    assert all("step_count" in message for message in workers["ahead"])


@on_jax
@pytest.mark.parametrize(
    "run",
    [("sharded", case) for case in ("adafactor", "muon", "skip")]
    + [("unplaced", "lamb"), ("two calls", "lars"), ("explicit", "muon"), ("resumed", "accumulate")],
    ids=str,
)
def test_two_jax_processes_equal_one(processes, run):
    for result in processes[run]:
        problem.assert_matches(result, run[1])


@on_jax
def test_a_checkpoint_of_two_jax_processes_resumes_on_one(processes):
    problem.assert_resumes_on_one(processes.folder / "run", "accumulate", saved_after=3)
