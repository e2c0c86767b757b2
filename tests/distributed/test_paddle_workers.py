"""paddle.DataParallel on two processes, against one process on the whole batch."""

import distributed_problem as problem
import distributed_workers
import loopback_store
import numpy as np
import pytest

pytestmark = pytest.mark.backend("paddle")


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with loopback_store.serving() as port:
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "PADDLE_DISTRI_BACKEND": "gloo",
            "PADDLE_TRAINERS_NUM": "2",
            "PADDLE_CURRENT_ENDPOINT": f"127.0.0.1:{port}",
            "PADDLE_TRAINER_ENDPOINTS": f"127.0.0.1:{port},127.0.0.1:{port}",
        }
        environments = [shared | {"PADDLE_TRAINER_ID": rank} for rank in "01"]
        return distributed_workers.start("worker_paddle.py", tmp_path_factory.mktemp("paddle"), environments)


@pytest.mark.parametrize("case", ["adamw", "lars", "accumulate", "lazy", "skip", "cautious", "schedule_free"])
def test_two_workers_equal_one_on_the_whole_batch(workers, case):
    first, second = workers[case]
    np.testing.assert_equal(first, second)
    problem.assert_matches(first, case)


def test_the_bridge_trains_a_parallel_model(workers):
    for result in workers["through_bridge"]:
        problem.assert_matches(result, "lars")


def test_a_checkpoint_of_two_workers_resumes_on_one(workers):
    assert workers["save"] == [None, None]
    problem.assert_resumes_on_one(workers.folder / "run", "accumulate", saved_after=3)


def test_a_later_backward_pass_leaves_returned_gradients_alone(workers):
    for kept, wanted in zip(*workers["kept_gradients"][0]):
        for name in wanted:
            np.testing.assert_allclose(kept[name], wanted[name], atol=1e-14)


def test_a_weight_that_one_worker_uses_is_updated_on_both(workers):
    for weights in workers["unused_on_one_worker"]:
        assert {name: value[0] for name, value in weights.items()} == {"both": -0.25, "first": 0.25, "neither": 1.0}


@pytest.mark.parametrize(
    ("how", "cause"),
    [("no_sync", "the gradient of 'table'"), ("NaN", "the gradient of 'w'"), ("None", "which gradients are None")],
)
def test_a_step_that_would_part_the_workers_is_refused_on_both(workers, how, cause):
    for message in workers["drift", how]:
        assert message.startswith("UnsupportedError: the workers would drift apart")
        assert cause in message


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ("GroupShardedStage2", "GroupShardedStage2 is not supported"),
        ("GroupShardedStage3", "GroupShardedStage3 is not supported"),
        ("PipelineParallel", "PipelineParallel is not supported"),
        ("tensor_parallel", "tensor parallelism"),
        ("auto_parallel", "auto-parallel"),
    ],
)
def test_other_engines_are_refused(workers, scenario, words):
    assert all(words in message for message in workers[scenario])
