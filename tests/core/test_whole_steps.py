"""A step is whole or not begun, whatever interrupts it: a signal, an exception, another thread or a fork."""

import os
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from core_support import advance, arrays, assert_close, assert_same, gradients_like, refused, train

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.engines.cpu.job import Job
from unifiedopt.engines.cpu.matrices import job as matrix_job
from unifiedopt.step import interrupts

START = arrays(a=(40, 30), b=7)
GRADIENTS = gradients_like(START, 4)


@pytest.fixture
def alarm():
    """SIGALRM as a second kind of Ctrl-C, which a timer can send."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert signal.signal(signal.SIGALRM, previous) is signal.default_int_handler
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("engine", ["auto", "ops", "native"])
@pytest.mark.parametrize("options", [{}, {"accumulate_steps": 2, "global_clip_norm": 1e9, "ema_decay": 0.5}], ids=len)
def test_signals_at_random_times_leave_whole_steps(backend, engine, options, alarm):
    shape, times = (600_000 if engine == "auto" else 1000,), random.Random(0)
    opt = uo.SGD(1.0, momentum=1.0, engine=engine, groups=[uo.Group("b", learning_rate=2.0)], **options)
    weights, gradients = uo.variables({name: np.zeros(shape) for name in "ab"}), {"a": uo.tensor(np.ones(shape))}
    gradients["b"] = uo.tensor(np.ones(shape))
    for _ in range(2):
        weights = opt.apply_gradients(gradients, weights)
    for _ in range(15):
        try:
            signal.setitimer(signal.ITIMER_REAL, times.uniform(1e-5, 4e-3))
            while True:
                weights = opt.apply_gradients(gradients, weights)
        except KeyboardInterrupt:
            steps, values = opt.step_count, uo.to_numpy(weights)
            assert (values["a"] == -steps * (steps + 1) / 2).all() and (values["b"] == 2 * values["a"]).all()


def test_a_signal_that_comes_while_the_handlers_are_put_back_leaves_none_out(alarm):
    opt, weight, gradient, times = uo.SGD(1.0), np.zeros(3), np.ones(3), random.Random(0)
    opt.apply_gradients(gradient, weight)
    for _ in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, times.uniform(2e-5, 2e-4))
            while True:
                opt.apply_gradients(gradient, weight)
        except KeyboardInterrupt:
            assert signal.getsignal(signal.SIGINT) is signal.getsignal(signal.SIGALRM) is signal.default_int_handler


def test_a_handler_runs_after_the_step_and_can_save_it(backend, monkeypatch, tmp_path):
    opt, run, weights = uo.Momentum(0.1), Job.run, [uo.variables(START)]
    monkeypatch.setattr(Job, "run", lambda job: (signal.raise_signal(signal.SIGUSR1), run(job)))
    previous = signal.signal(signal.SIGUSR1, lambda *_: uo.save(tmp_path / "run", opt, weights[0]))
    try:
        weights[0] = opt.apply_gradients({name: uo.tensor(g) for name, g in GRADIENTS[0].items()}, weights[0])
        monkeypatch.undo()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert_same(advance(*uo.load(tmp_path / "run"), GRADIENTS[1:]), train(uo.Momentum(0.1), START, GRADIENTS))


def test_a_step_that_hangs_yields_to_a_repeated_signal_and_says_so(monkeypatch, tmp_path):
    opt, weights = uo.Momentum(0.1), uo.variables(START)
    with monkeypatch.context() as patch:
        patch.setattr(interrupts, "PATIENCE", 0.0)
        patch.setattr(Job, "run", lambda job: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
        with pytest.raises(KeyboardInterrupt):
            advance(opt, weights, GRADIENTS[:1])
    for call in lambda: advance(opt, weights, GRADIENTS[:1]), lambda: uo.save(tmp_path / "run", opt, weights):
        with refused(RuntimeError, "some weights had that update", opt, weights):
            call()
    opt.reset(weights)
    assert_same(advance(opt, weights, GRADIENTS), train(uo.Momentum(0.1), START, GRADIENTS))


@pytest.mark.parametrize("engine", ["auto", "ops", "reference"])
@pytest.mark.parametrize("window", [1, 2])
def test_lack_of_memory_at_any_allocation_leaves_the_step_not_begun(backend, engine, window, monkeypatch):
    """Muon's matrix takes scratch space or the framework's operations, beside a vector that Numba may take."""
    adapter, calls = registry.load(backend), []
    settings = {"accumulate_steps": window, "engine": engine, "ns_steps": 1, "ema_decay": 0.5}
    expected = train(uo.Muon(0.1, **settings), START, GRADIENTS)

    def failing(function):
        def call(*args):
            calls.append(None)
            if len(calls) == failure:
                raise MemoryError
            return function(*args)

        return call

    for name in "new_slot", "read":
        monkeypatch.setattr(adapter, name, failing(getattr(adapter, name)), raising=False)
    monkeypatch.setattr(matrix_job, "_space", failing(matrix_job._space))
    monkeypatch.setattr(adapter, "write", unwatched(adapter.write, calls), raising=False)
    opt, weights, failure, failures = uo.Muon(0.1, **settings), uo.variables(START), 0, 0
    for gradient in GRADIENTS:
        for failure in (1, 2, 3, 5, 8, 0):  # noqa: B007  (the allocator reads it)
            calls.clear()
            try:
                weights = advance(opt, weights, [gradient])
                break
            except MemoryError:
                failures += 1
    failure = 0
    assert failures
    assert_same(weights, expected)


def unwatched(write, calls):
    """A write allocates nothing, although it may call `read`."""

    def call(*args):
        before, calls[:] = calls[:], [None] * 99
        result = write(*args)
        calls[:] = before
        return result

    return call


def test_a_rate_that_fails_as_the_window_closes_adds_nothing(backend):
    rates = iter([None, 1.0])
    opt, weight, gradient = uo.SGD(lambda step: next(rates), accumulate_steps=2), uo.variables([0.0]), np.ones(1)
    weight = advance(opt, weight, [gradient])
    with refused(TypeError, "learning_rate", opt, weight):
        advance(opt, weight, [gradient])
    assert_same(advance(opt, weight, [gradient]), [-1])


@pytest.fixture
def training():
    """Plain SGD in a tight loop in another thread. Every value of the weights is minus the number of steps."""
    opt, weights, stop = uo.SGD(1.0), [np.zeros(600_000), np.zeros(5)], threading.Event()
    gradients = list(map(np.ones_like, weights))
    opt.apply_gradients(gradients, weights)

    def loop():
        while not stop.is_set():
            opt.apply_gradients(gradients, weights)

    (thread := threading.Thread(target=loop)).start()
    yield opt, weights, gradients
    stop.set()
    thread.join()


def test_a_save_during_another_threads_steps_holds_a_whole_one(training, tmp_path):
    for _ in range(5):
        uo.save(tmp_path / "run", *training[:2])
        opt, weights = uo.load(tmp_path / "run")
        assert all((weight == -opt.step_count).all() for weight in weights)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_another_threads_steps_gets_a_whole_one(training):
    opt, weights, gradients = training
    for _ in range(5):
        if not (child := os.fork()):
            status = 1
            try:
                signal.alarm(30)
                status = int(not all((w == -opt.step_count).all() for w in opt.apply_gradients(gradients, weights)))
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0


FORK_BEFORE_IMPORT = """
import os, signal, torch
torch.set_num_threads(2)
weight, gradient = torch.zeros(1000, 1000), torch.ones(1000, 1000)
assert (weight + gradient).sum() == 1e6  # OpenMP's threads have started
if not (child := os.fork()):
    signal.alarm(60)
    import unifiedopt as uo
    for engine in "auto", "ops":
        uo.Momentum(1.0, engine=engine).apply_gradients(gradient, weight)
    os._exit(int(weight[-1, -1].item() != -2 or torch.get_num_threads() != 2))
raise SystemExit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.backend("torch")
def test_a_child_of_a_process_that_has_used_torchs_threads():
    subprocess.run([sys.executable, "-c", FORK_BEFORE_IMPORT], check=True)


@pytest.mark.parametrize("engine", ["auto", "ops", "native", "reference"])
@pytest.mark.parametrize(
    "name", ["numpy", *(pytest.param(n, marks=pytest.mark.backend(n)) for n in ("torch", "paddle"))]
)
def test_a_gradient_that_is_a_view_into_a_weight_is_read_first(name, engine):
    uo.set_backend(name)
    y, x = uo.tensor(np.arange(1.0, 4)), uo.tensor(np.ones(2))
    groups = [uo.Group("x", weight_decay=0.5)]
    uo.SGD(1.0, engine=engine, groups=groups).apply_gradients(
        {"y": uo.tensor(np.ones(3)), "x": y[1:]}, {"y": y, "x": x}
    )
    assert_close({"x": x, "y": y}, {"x": [-1.5, -2.5], "y": [0, 1, 2]})


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("xla", [False, True])
def test_a_traced_step_inside_averaged_is_undone(xla):
    import tensorflow as tf

    weight, opt = tf.Variable([8.0]), uo.Momentum(1.0, 0.5, ema_decay=0.5)
    step = tf.function(lambda: [opt.apply_gradients(tf.ones(1), weight)][:0], jit_compile=xla, autograph=False)
    step()
    with refused(RuntimeError, "undone", opt, weight), opt.averaged(weight):
        step()
    step()
    assert_same(weight, [5.5])
