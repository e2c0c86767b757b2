"""tf.distribute.MirroredStrategy on two devices, against one device on the whole batch."""

import distributed_problem as problem
import distributed_workers
import numpy as np
import pytest

pytestmark = pytest.mark.backend("tensorflow")

RUNS = {
    "eager": ["lamb", "accumulate", "lazy", "skip", "normuon", "schedule_free"],
    "traced": ["lars", "accumulate", "lazy", "skip", "soap", "cautious"],
    "native": ["adamw"],
    "outside run": ["adamw"],
    "second device": ["adamw"],
    "resumed": ["accumulate"],
}


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    return distributed_workers.start("worker_tensorflow.py", tmp_path_factory.mktemp("tensorflow"), [{}])


@pytest.mark.parametrize(("setup", "case"), [(setup, case) for setup, cases in RUNS.items() for case in cases])
def test_two_replicas_equal_one_on_the_whole_batch(process, setup, case):
    problem.assert_matches(process[setup, case][0], case)


def test_a_checkpoint_of_two_replicas_resumes_on_one(process):
    problem.assert_resumes_on_one(process.folder / "run", "accumulate", saved_after=3)


def test_none_dense_and_sparse_gradients_add_up(process):
    assert process["unlike_gradients"] == [{"one": [-3, -4], "mixed": [-1, -13], "neither": [0, 0]}]


@pytest.mark.parametrize("eagerly", [False, True])
def test_fit_equals_keras_own_optimizer_on_one_device(process, eagerly):
    (((ours, steps), (theirs, their_steps)),) = process["fit", eagerly]
    assert steps == their_steps == 3
    for a, b in zip(ours, theirs):
        np.testing.assert_allclose(a, b, atol=2e-6)


def test_the_bridge_is_built_inside_a_replica(process):
    assert process["keras_apply"] == [[-6, -6]]


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("central storage", "CentralStorageStrategy is not supported"),
        ("its variables", "CentralStorageStrategy is not supported"),
        ("one mirror", "is one mirror of a variable"),
        ("other weights", "to the same weights"),
        ("broadcast", "must have shape (2,), got (1,)"),
        ("unreduced", "got PerReplica"),
    ],
)
def test_what_would_part_the_mirrors_is_refused(process, what, words):
    assert words in process["refused", what][0]
