"""Threads and forks change neither the result nor the user's settings."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.engines.cpu import threads

SHAPES = [(1500, 1000), (7,), (300, 30, 31)]


def digest(rule=uo.Lamb):
    """The bytes of the weights after some steps that use every kind of sum."""
    random = np.random.default_rng(0)
    weights = uo.variables([random.standard_normal(shape, np.float32) for shape in SHAPES])
    gradients = [uo.tensor(random.standard_normal(shape, np.float32)) for shape in SHAPES]
    optimizer = rule(0.01, clip_norm=100.0, global_clip_norm=10.0)
    for _ in range(3):
        weights = optimizer.apply_gradients(gradients, weights)
    return b"".join(weight.tobytes() for weight in uo.to_numpy(weights))


@pytest.fixture
def thread_counts(monkeypatch):
    """The thread count of each parallel job."""
    counts, run = [], threads.run
    monkeypatch.setattr(threads, "run", lambda kernel, job, n, team: (counts.append(n), run(kernel, job, n, team)))
    return counts


@pytest.mark.parametrize("rule", [uo.Lamb, uo.Adafactor])
def test_any_number_of_threads_gives_the_same_bits(monkeypatch, thread_counts, rule):
    results = set()
    for count in (1, 2, 5):
        monkeypatch.setattr(registry.load("numpy").memory, "threads", lambda count=count: count)
        results.add(digest(rule))
    assert len(results) == 1
    assert {2, 5} <= set(thread_counts)


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_a_limit_of_one_thread_is_respected(monkeypatch, thread_counts, variable):
    expected = digest()
    thread_counts.clear()
    monkeypatch.setenv(variable, "1")
    assert digest() == expected
    assert thread_counts == []


@pytest.mark.backend("torch")
def test_torchs_thread_count_is_used_and_left_alone(thread_counts):
    import torch

    expected, before = digest(), torch.get_num_threads()
    uo.set_backend("torch")
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            thread_counts.clear()
            assert digest() == expected
            assert (torch.get_num_threads(), max(thread_counts, default=1)) == (count, count)
    finally:
        torch.set_num_threads(before)


IN_PLACE = [pytest.param(name, marks=pytest.mark.backend(name)) for name in ("numpy", "torch")]


@pytest.mark.parametrize("name", IN_PLACE)
def test_optimizers_in_two_threads(name):
    uo.set_backend(name)
    expected, together = digest(), threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: (together.wait(), digest())[1], range(2))) == [expected] * 2


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", IN_PLACE)
def test_a_forked_worker_after_threads_have_run(name):
    uo.set_backend(name)
    weight, gradient = uo.variables(np.zeros(SHAPES[0], np.float32)), uo.tensor(np.ones(SHAPES[0], np.float32))
    optimizer = uo.SGD(1.0)
    optimizer.apply_gradients(gradient, weight)
    context = multiprocessing.get_context("fork")
    last = context.Value("d")

    def work():
        last.value = optimizer.apply_gradients(gradient, weight)[-1, -1].item()

    worker = context.Process(target=work, daemon=True)
    worker.start()
    worker.join(60)
    worker.kill()
    assert last.value == -2


@pytest.mark.parametrize(
    ("name", "shared"),
    [
        *(pytest.param(name, True, marks=pytest.mark.backend(name)) for name in ("numpy", "torch", "tensorflow")),
        pytest.param("tensorflow", False, marks=pytest.mark.backend("tensorflow")),
    ],
)
def test_threads_that_train_the_same_weights_lose_no_update(name, shared):
    uo.set_backend(name)
    weights, common = uo.variables([np.zeros(200_000, np.float32) for _ in range(4)]), uo.SGD(1.0)

    def work(size):
        optimizer = common if shared else uo.SGD(1.0)
        for _ in range(50):
            optimizer.apply_gradients([uo.tensor(np.full(200_000, size, np.float32))] * 4, weights)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (1, 100)))
    assert all((weight == -5050).all() for weight in uo.to_numpy(weights))
