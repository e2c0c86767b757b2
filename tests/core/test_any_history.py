"""Any mix of steps, changes, failures, saves and loads ends where the reference engine's plain steps do."""

import contextlib
import copy
import pickle
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from core_support import arrays, assert_close, tensors
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import unifiedopt as uo
from unifiedopt.step import update

START = arrays(table=(5, 3), kernel=(3, 3), bias=3)
CHANGES = [
    {"learning_rate": 0.03},
    {"learning_rate": uo.schedules.Exponential(0.1, 2, 0.5)},
    {"beta_1": 0.5},
    {"weight_decay": 0.2},
    {"weight_decay": 0.0},
    {"global_clip_norm": 1.0},
    {"global_clip_norm": None},
    {"lazy": "table"},
    {"groups": [uo.Group("bias", learning_rate_multiplier=0.5)]},
]
calls = {"seed": st.integers(0, 99), "absent": st.sets(st.sampled_from(list(START))), "sparse": st.booleans()}


class Run(RuleBasedStateMachine):
    """The reference gets only the steps and the changes of options, on NumPy arrays that it keeps throughout."""

    @initialize(kind=st.sampled_from([uo.Nadam, uo.Lamb]), window=st.sampled_from([1, 1, 2, 3]))
    def start(self, kind, window):
        options = {"learning_rate": 0.1, "accumulate_steps": window, "ema_decay": 0.5, "skip_nonfinite": True}
        self.opt, self.weights = kind(**options), uo.variables(START)
        self.reference, self.expected = kind(engine="reference", **options), copy.deepcopy(START)

    def gradients(self, seed, absent, sparse):
        gradients = arrays(seed, **{name: value.shape for name, value in START.items()})
        gradients["bias"][0] *= np.nan if seed == 7 else 1
        if sparse:
            gradients["table"] = uo.SparseRows([seed % 5, 1], gradients["table"][:2])
        return gradients | dict.fromkeys(absent)

    def step_reference(self, gradients):
        with uo.use_backend("numpy"):
            self.reference.apply_gradients(gradients, self.expected)

    @rule(**calls)
    def step(self, **call):
        self.weights = self.opt.apply_gradients(tensors(gradients := self.gradients(**call)), self.weights)
        self.step_reference(gradients)

    @rule(**calls)
    def steps_with_changing_gaps(self, seed, absent, sparse):
        for turn, name in enumerate([*START, *START]):
            self.step(seed=seed + turn, absent=absent ^ {name} if turn % 2 else {name}, sparse=sparse)

    @rule(**calls, place=st.sampled_from(["read_numbers", "decide"]))
    def step_that_runs_out_of_memory(self, place, **call):
        gradients = self.gradients(**call | {"absent": call["absent"] - {"kernel"}})
        with mock.patch.object(update, place, side_effect=MemoryError), pytest.raises(MemoryError):
            self.opt.apply_gradients(tensors(gradients), self.weights)

    @rule(**calls)
    def step_with_a_bad_gradient(self, **call):
        with pytest.raises(uo.InvalidValueError):
            self.opt.apply_gradients(tensors(self.gradients(**call) | {"kernel": np.ones(2)}), self.weights)

    @rule(**calls)
    def interrupted_step(self, **call):
        def interrupted(*args, real=update.decide):
            signal.raise_signal(signal.SIGINT)
            return real(*args)

        given = tensors(gradients := self.gradients(**call))
        with pytest.raises(KeyboardInterrupt), mock.patch.object(update, "decide", interrupted):
            self.weights = self.opt.apply_gradients(given, self.weights)
            uo.backend()  # on JAX the signal waits until the new weights are stored
        self.step_reference(gradients)

    @rule(change=st.sampled_from(CHANGES))
    def change_an_option(self, change):
        for opt in self.opt, self.reference:
            setattr(opt, *next(iter(change.items())))

    @rule(engine=st.sampled_from(["auto", "ops", "reference"]))
    def change_the_engine(self, engine):
        self.opt.engine = engine

    @rule(names=st.sets(st.sampled_from(list(START)), min_size=1))
    def replace_weights(self, names):
        self.weights = self.weights | {name: uo.variables(uo.to_numpy(self.weights[name])) for name in names}

    @rule()
    def move_storage(self):
        if uo.backend() in ("torch", "paddle"):
            slots = [slot for entry in self.opt._stepper.state.entries.values() for slot in entry.slots.values()]
            for tensor in *self.weights.values(), *slots:
                tensor.data = tensor.detach().clone()

    @rule(way=st.sampled_from(["new weights", "into", "state_dict", "pickle"]))
    def save_and_load(self, way):
        with tempfile.TemporaryDirectory() as folder:
            uo.save(path := Path(folder, "run"), self.opt, self.weights)
            if way == "pickle":
                self.opt, self.weights = pickle.loads(pickle.dumps((self.opt, self.weights)))
            elif way == "state_dict":
                self.weights = self.opt.load_state_dict(self.opt.state_dict(self.weights), self.weights)
            else:
                self.opt, self.weights = uo.load(path, uo.variables(START) if way == "into" else None)

    @invariant()
    def agrees(self):
        assert_close(self.weights, self.expected, 1e-9)
        assert (self.opt.step_count, self.opt.skipped_steps) == (
            self.reference.step_count,
            self.reference.skipped_steps,
        )

    def teardown(self):
        with contextlib.suppress(AttributeError):  # Hypothesis may end a run before it starts
            averages = self.reference.averages()
            assert_close({name: a for name, a in self.opt.averages().items() if name in averages}, averages, 1e-9)


def test_any_history(backend):
    examples = 40 if backend in ("numpy", "torch") else 8
    run_state_machine_as_test(Run, settings=settings(max_examples=examples, stateful_step_count=20))
