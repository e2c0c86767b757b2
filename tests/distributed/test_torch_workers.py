"""DistributedDataParallel, fully_shard and DTensors on two processes, against one process on the whole batch."""

import distributed_problem as problem
import distributed_workers
import numpy as np
import pytest

pytestmark = pytest.mark.backend("torch")

RUNS = {
    "ddp": ["adamw", "accumulate", "lazy", "skip", "prodigy"],
    "bucket view": ["adamw", "accumulate"],
    "sparse ddp": ["adamw", "lazy"],
    "ddp bridge": ["lars"],
    "fsdp": [case for case in problem.CASES if case not in ("lazy", "normuon", "soap")],
    "fsdp bridge": ["lars"],
    "native": ["global_clip"],
    "ops": ["global_clip"],
    "reference": ["global_clip"],
    "replicated grid": ["lars"],
    "sharded grid": ["lars"],
    "by hand": ["lars", "adafactor", "muon", "global_clip", *problem.NEWER],
    "resumed": ["accumulate", "adafactor"],
    "listed after forward": ["adamw"],
    "in slices": ["lars"],
    "distributed checkpoint": ["lars"],
    "taken over": ["adamw"],
}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    return distributed_workers.start("worker_torch.py", tmp_path_factory.mktemp("torch"), [{}, {}])


@pytest.mark.parametrize(("setup", "case"), [(setup, case) for setup, cases in RUNS.items() for case in cases])
def test_two_workers_equal_one_on_the_whole_batch(workers, setup, case):
    first, second = workers[setup, case]
    np.testing.assert_equal(first, second)
    problem.assert_matches(first, case)


@pytest.mark.parametrize("setup", ["ddp", "fsdp"])
def test_a_checkpoint_of_two_workers_resumes_on_one(workers, setup):
    assert workers["save", setup] == [None, None]
    problem.assert_resumes_on_one(workers.folder / setup, "accumulate", saved_after=3)


@pytest.mark.parametrize("how", [("Adam", 8), ("Lamb", 8), ("Lamb", 16)], ids=str)
def test_compact_state_of_shards_equals_that_of_whole_weights(workers, how):
    for (weights, codes), (wanted, their_codes) in workers["compact", *how]:
        np.testing.assert_array_equal(codes, their_codes, strict=True)
        for weight, whole in zip(weights, wanted):
            np.testing.assert_allclose(weight, whole, rtol=1e-12)


def test_a_later_backward_pass_leaves_returned_bucket_views_alone(workers):
    for kept, wanted in workers["kept_gradients"][0]:
        for name in wanted:
            np.testing.assert_allclose(kept[name], wanted[name], atol=1e-14)


def test_a_weight_that_one_worker_uses_is_updated_on_both(workers):
    for weights in workers["unused_on_one_worker"]:
        assert {name: value[0] for name, value in weights.items()} == {"both": -0.25, "first": 0.25, "neither": 1.0}


def test_state_is_sharded_and_updated_by_the_compiled_kernel(workers):
    (first, kernels), (second, _) = workers["shard_sizes"]
    assert (first["table"], second["table"], second["w"]) == ((6, 4), (5, 4), (0, 5))
    assert kernels == ["numba"]


@pytest.mark.parametrize(("case", "sums"), [("adamw", 0), ("global_clip", 1), ("prodigy", 2), ("lars", 3)])
def test_a_sharded_step_sends_one_message_for_each_kind_of_norm(workers, case, sums):
    assert workers["collectives", case][0] == ["c10d::allgather_"] + ["c10d::allreduce_"] * sums


@pytest.mark.parametrize("bits", [32, 8])
def test_the_evaluation_weights_of_shards_are_those_of_whole_weights(workers, bits):
    for (inside, after), (wanted, trained) in workers["evaluation weights", bits]:
        for name in wanted:
            np.testing.assert_allclose(inside[name], wanted[name], atol=1e-12)
            np.testing.assert_allclose(after[name], trained[name], atol=1e-12)
            assert np.abs(inside[name] - after[name]).max() > 1e-4


def test_evaluating_with_averages_leaves_no_gathered_copy_behind(workers):
    result, loss = workers["evaluated_with_averages"][0]
    problem.assert_matches(result, "global_clip")
    averages = {name: slots["average"] for name, slots in problem.expected("global_clip")["state"].items()}
    assert loss == pytest.approx(problem.loss(averages, *problem.batch(0)), rel=1e-12)


def test_the_remainders_of_half_precision_weights_travel_to_their_owner_and_can_be_read(workers):
    sharded, alone = workers["half", 16][0]
    assert alone["table"]["master"].dtype == np.int16
    np.testing.assert_equal(sharded["table"], alone["table"])


def test_half_precision_shards_keep_float32_state(workers):
    sharded, alone = workers["half", 32][0]
    for name, slots in alone.items():
        assert "master" in slots
        for slot, value in slots.items():
            assert sharded[name][slot].dtype == np.float32
            np.testing.assert_allclose(sharded[name][slot], value, atol=1e-5 * np.abs(value).max())


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        (("drift", "no_sync"), "the gradient of 'module.table' is not the same"),
        (("drift", "inner module"), "the gradient of 'module.table' is not the same"),
        (("drift", "NaN"), "the gradient of 'module.table' is not the same"),
        (("drift", "None"), "which gradients are None"),
        (("drift", "rate"), "learning_rate, [0.1] against [0.2]"),
        (("drift", "weight"), "weight 'module.table' is not the same"),
        (("sharded drift", "None"), "which gradients are None"),
        (("sharded drift", "rate"), "learning_rate"),
        (("grid drift", "NaN"), "the gradient of 'table' is not the same"),
        ("ignored_parameter", "the gradient of 'b' is not the same"),
    ],
)
def test_a_step_that_would_part_the_workers_is_refused_on_both(workers, scenario, cause):
    for message in workers[scenario]:
        assert message.startswith("UnsupportedError: the workers would drift apart")
        assert cause in message


@pytest.mark.parametrize(("on_host", "cause", "caught_at"), [(True, "the gradient of", 20), (False, "weight '", 64)])
def test_late_drift_is_caught_at_once_or_on_an_accelerator_at_the_next_full_check(workers, on_host, cause, caught_at):
    for message, call in workers["late drift", on_host]:
        assert f"drift apart: {cause}" in message
        assert call == caught_at


def test_workers_may_differ_by_rounding_or_on_purpose(workers):
    assert workers["drift", "rounding"] == ["nothing was refused"] * 2
    first, second = workers["meant_to_differ"]
    assert not np.allclose(first["weights"]["b"], second["weights"]["b"])


def test_the_check_waits_for_no_worker_that_need_not_come(workers):
    problem.assert_matches(workers["one_worker_alone"][0], "adamw")
    first, second = workers["uneven_inputs"]
    assert (first["counts"], second["counts"]) == ((2, 0), (3, 0))
    np.testing.assert_equal(first["weights"], second["weights"])


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("lazy", "lazy is not supported"),
        ("sparse", "a sparse gradient is not supported"),
        ("plain gradient", "must be on cpu, placed as (Shard(dim=0),)"),
        ("unreduced", "set_requires_gradient_sync"),
        ("temporaries", "is a gathered copy"),
        ("ShardedTensor", "use a DTensor"),
        ("partial", "is a partial sum"),
    ],
)
def test_what_shards_cannot_do_is_refused(workers, what, words):
    assert all(words in message for message in workers["refused", what])


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_the_first_fsdp_is_refused(workers, use_orig_params):
    assert all("(FSDP1)" in message for messages in workers["fsdp1", use_orig_params] for message in messages)


def test_the_drop_in_under_zero_redundancy(workers):
    for theirs, ours, error in workers["zero_redundancy"]:
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-12)
        assert "some of the weights" in error


def test_norms_and_idle_averages_span_the_shards(workers):
    for sharded, whole in zip(*workers["sharded_norms_and_idle_averages"][0]):
        np.testing.assert_allclose(sharded, whole, atol=1e-12)


def assert_same_run(result, wanted):
    assert result["counts"] == wanted["counts"]
    for name, weight in wanted["weights"].items():
        np.testing.assert_allclose(result["weights"][name], weight, rtol=0, atol=1e-11, err_msg=name)
        assert result["state"][name].keys() == wanted["state"][name].keys(), name
        for slot, value in wanted["state"][name].items():
            np.testing.assert_allclose(result["state"][name][slot], value, rtol=0, atol=1e-10 * np.abs(value).max())


@pytest.mark.parametrize(
    ("setup", "rule"),
    [(setup, rule) for setup in ("ddp", "fsdp") for rule in ("muon", "normuon", "soap", "own")]
    + [(setup, "muon") for setup in ("ddp bridge", "fsdp bridge")]
    + [(setup, "soap") for setup in ("ddp in rounds", "fsdp in rounds", "replicated grid")],
)
def test_each_matrix_is_worked_on_by_one_worker(workers, setup, rule):
    ((first, work), (wanted, all_work)), ((second, other_work), _) = workers["shared", setup, rule]
    np.testing.assert_equal(first, second)
    assert_same_run(first, wanted)
    for kind in ("products", "factored"):
        assert work[kind] + other_work[kind] == all_work[kind]
    assert 0.4 < work["products"] / all_work["products"] < 0.6
    assert rule != "soap" or min(work["factored"], other_work["factored"]) > 0


@pytest.mark.parametrize(("setup", "kind"), [("ddp", "broadcast_"), ("fsdp", "alltoall_base_")])
def test_all_matrices_travel_in_two_messages_unless_they_take_too_much_memory(workers, setup, kind):
    (_, in_two_steps), _ = workers["shared", setup, "soap"][0]
    assert {name: n for name, n in in_two_steps.items() if name.endswith("_")} == {"allgather_": 2, kind: 4}
    (_, in_rounds), _ = workers["shared", f"{setup} in rounds", "soap"][0]
    assert in_rounds[kind] > 8


def test_the_global_norm_of_sharded_matrices_takes_one_message(workers):
    (_, in_two_steps), _ = workers["shared", "fsdp", "muon"][0]
    assert in_two_steps["allreduce_"] == 2


def test_workers_that_plan_at_different_times_choose_the_same_owners(workers):
    (first, wanted), (second, _) = workers["unused_weights"]
    np.testing.assert_equal(first["weights"], second["weights"])
    assert_same_run(first, wanted)


def test_a_sharded_model_is_routed_as_the_bare_one(workers):
    for setup in ("ddp", "fsdp", "ddp bridge", "fsdp bridge"):
        (result, _), _ = workers["shared", setup, "muon"][0]
        with_adam = {name for name, slots in result["state"].items() if "v" in slots}
        assert with_adam == {"embedding.weight", "conv.bias", "head.weight"}


def test_square_factors_are_sharded(workers):
    assert workers["factor_sizes"] == [[(8, 15), (3, 5)], [(7, 15), (2, 5)]]


@pytest.mark.parametrize("how", ["by one", "soap", "normuon"])
def test_shared_work_leaves_whole_state_to_store(workers, how):
    for results, wanted in workers["stored", how]:
        for result in results:
            assert_same_run(result, wanted)


@pytest.mark.parametrize("how", ["separate models", "one worker", "subgroup", "local steps"])
def test_workers_that_are_no_replicas_share_nothing(workers, how):
    for (result, work), (wanted, all_work) in workers["apart", how]:
        np.testing.assert_equal(result, wanted)
        assert work == all_work


def test_a_drop_in_steps_without_the_other_workers(workers):
    assert workers["drop_in_on_one_worker"][0].keys() == {"products"}


def test_sharing_ends_where_join_begins(workers):
    first, second = workers["joined_later"]
    assert (first["counts"], second["counts"]) == ((2, 0), (3, 0))
    np.testing.assert_equal(first["weights"], second["weights"])


def test_no_owner_steps_for_all_on_a_gradient_of_its_own(workers):
    assert all("would drift apart: the gradient of" in message for message in workers["unreduced_on_an_accelerator"])


def test_workers_that_would_send_other_slots_are_refused_before_they_wait(workers):
    assert all("they differ in normuon of" in message for message in workers["unlike_settings"])
