"""Weights that are replaced by new objects, discarded or resized, on the backends that update in place."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from core_support import adam, adam_each, advance, arrays, assert_close, gradients_like, on, refused

import unifiedopt as uo

pytestmark = pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning")
START = arrays(a=(2, 3), b=(2, 3))
GRADIENTS = gradients_like(START, 6)
in_place = on("numpy", "torch", "tensorflow", "paddle")


@in_place
@pytest.mark.parametrize("keeps_old", [False, True])
@pytest.mark.parametrize("window", [1, 2])
def test_state_follows_a_copy_in_every_step(backend, keeps_old, window, tmp_path):
    opt, weights, history = uo.Adam(0.1, accumulate_steps=window), uo.variables(START), []
    for gradient in GRADIENTS:
        for _ in range(window):
            history += [weights] * keeps_old
            weights = uo.variables(uo.to_numpy(advance(opt, weights, [gradient])))
    assert_close(weights, adam_each(START, GRADIENTS, 0.1))
    uo.save(tmp_path / "run", opt, weights)
    assert_close(uo.load(tmp_path / "run")[0].state()["a"]["m"], opt.state()["a"]["m"])
    assert list(opt.state()) == ["a", "b"]


@pytest.mark.parametrize("edit", [lambda w: np.clip(w, -0.5, 0.5), lambda w: 0.9 * w], ids=["clip", "shrink"])
@pytest.mark.parametrize("apart", [False, True], ids=["one call", "a call each"])
def test_state_follows_an_edit_and_the_old_weight_is_freed(edit, apart):
    opt, twin, weights, expected = uo.Adam(0.1), uo.Adam(0.1), uo.variables(START), uo.variables(START)
    first = weakref.ref(weights["a"])
    for gradient in GRADIENTS:
        for names in "ab" if apart else ["ab"]:
            opt.apply_gradients({name: gradient[name] for name in names}, {name: weights[name] for name in names})
        weights = {name: edit(weight) for name, weight in weights.items()}
        for weight in twin.apply_gradients(gradient, expected).values():
            weight[...] = edit(weight)
    assert_close(weights, expected)
    assert first() is None


def test_an_edit_whose_old_weight_is_still_held_is_followed_or_refused():
    opt, weight = uo.Adam(0.1), uo.variables(START["a"])
    for gradient in GRADIENTS:
        held = opt.apply_gradients(gradient["a"], weight)
        weight = np.clip(held, -0.5, 0.5)
    assert opt.state_dict(weight)["weights"]["weight"]["count"] == 6
    with pytest.raises(uo.InvalidValueError, match="not clear whose state"):
        for gradient in GRADIENTS:
            held = opt.apply_gradients(gradient["a"], weight)
            weight = np.tanh(held)


def test_state_follows_a_normalised_weight_whose_old_one_is_still_held():
    opt, twin, weight, expected, history = uo.Adam(0.1), uo.Adam(0.1), START["a"].copy(), START["a"].copy(), []
    for gradient in GRADIENTS:
        history.append(opt.apply_gradients(gradient["a"], weight))
        weight = weight / np.linalg.norm(weight)
        expected /= np.linalg.norm(twin.apply_gradients(gradient["a"], expected))
    assert_close(weight, expected)


@in_place
@pytest.mark.parametrize("keeps_first", [False, True])
def test_each_fold_of_a_cross_validation_starts_afresh(backend, keeps_first):
    opt, kept = uo.Adam(0.01), []
    for fold in range(3):
        start = arrays(10 + fold, kernel=(8, 8), bias=8)
        weights = advance(opt, uo.variables(start), gradients := gradients_like(start, 2))
        assert_close(weights, adam_each(start, gradients, 0.01))
        kept += [weights] * (keeps_first and not fold)
        del weights


def test_copies_of_weights_that_have_no_slots_are_never_refused():
    opt, shared = uo.SGD(1.0), np.zeros(3)
    for _ in range(3):
        clients = [opt.apply_gradients(np.arange(3.0) + k, shared.copy()) for k in range(3)]
        shared = np.mean(clients, 0)
    assert shared.tolist() == [-3, -6, -9]


def test_a_replacement_that_comes_after_the_state_was_freed_is_refused():
    opt, weights = uo.Adam(0.1), uo.variables(START)
    advance(opt, weights, GRADIENTS[:1])
    for _ in range(40):
        weights = {name: 0.99 * weight for name, weight in weights.items()}
        opt.apply_gradients({"a": GRADIENTS[0]["a"]}, {"a": weights["a"]})
    with refused(ValueError, "whose state is freed"):
        advance(opt, weights, GRADIENTS[:1])


@in_place
def test_models_that_share_names_keep_their_own_state(backend):
    start = START | {"bias": np.zeros(3)}
    opt, models, gradients = uo.Adam(0.1), [uo.variables(start) for _ in range(3)], gradients_like(start, 6)
    for turn, gradient in enumerate(gradients):
        advance(opt, models[turn % 3], [gradient])
    for turn, weights in enumerate(models):
        assert_close(weights, adam_each(start, gradients[turn::3], 0.1))


def test_a_weight_whose_state_has_gone_to_its_copy_is_refused_and_reset_prevents_that():
    opt, original = uo.Adam(0.1), uo.variables(START)
    advance(opt, original, GRADIENTS[:1])
    declared, undeclared = copy.deepcopy(original), copy.deepcopy(original)
    opt.reset(declared)
    assert_close(advance(opt, declared, GRADIENTS[1:2]), adam_each(original, GRADIENTS[1:2], 0.1))
    assert_close(advance(opt, undeclared, GRADIENTS[1:2]), adam_each(START, GRADIENTS[:2], 0.1))
    with refused(ValueError, "gone to a copy", opt, original):
        advance(opt, original, GRADIENTS[:1])


def test_an_optimizer_that_was_pickled_without_its_weights_finds_them():
    opt, weights = uo.Adam(0.1), uo.variables(START)
    advance(opt, weights, GRADIENTS[:2])
    assert_close(advance(pickle.loads(pickle.dumps(opt)), weights, GRADIENTS[2:]), adam_each(START, GRADIENTS, 0.1))


def test_loaded_state_that_finds_no_weight_is_refused(backend, tmp_path):
    opt = uo.Adam(0.1)
    uo.save(tmp_path / "run", opt, advance(opt, {"params": uo.variables(START)}, [{"params": GRADIENTS[0]}]))
    opt, weights = uo.load(tmp_path / "run")
    other = uo.variables(START)
    with refused(ValueError, "belongs to none of the weights.*opt.reset", opt, other):
        advance(opt, other, GRADIENTS[:1])
    opt.reset(other)
    assert_close(advance(opt, other, GRADIENTS[:1]), adam_each(START, GRADIENTS[:1], 0.1))
    assert_close(advance(opt, weights, [{"params": GRADIENTS[1]}])["params"], adam_each(START, GRADIENTS[:2], 0.1))


@pytest.mark.backend("torch")
class TestTorchModels:
    @pytest.fixture(autouse=True)
    def _import_torch(self):
        global torch
        import torch

    @staticmethod
    def run(opt, model, steps):
        for step in steps:
            x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
            opt.apply_gradients(opt.gradient(lambda m, x: m(x).square().mean(), model, x))
        return model

    @staticmethod
    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))

    def test_parameters_that_are_assigned(self):
        results = []
        for assign in False, True:
            opt = uo.Adam(0.1)
            model = self.run(opt, self.network(), range(3))
            held = list(model.parameters())
            model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()}, assign=assign)
            results.append(uo.to_numpy(self.run(opt, model, range(3, 6))))
        assert held[0] is not model[0].weight
        assert_close(*results, 0)

    @pytest.mark.parametrize("bridged", [False, True])
    def test_a_load_that_is_copied_into_a_model(self, bridged, tmp_path):
        opt = uo.Adam(0.1)
        uo.save(tmp_path / "run", opt, model := self.run(opt, self.network(), range(3)))
        with uo.use_backend("torch"):
            loaded, weights = uo.load(tmp_path / "run")
        (twin := self.network()).load_state_dict(weights)
        loaded = loaded.as_torch(twin).unified if bridged else loaded
        assert_close(uo.to_numpy(self.run(loaded, twin, range(3, 5))), uo.to_numpy(self.run(opt, model, range(3, 5))))

    def test_a_new_model_and_a_bridge_over_a_copy_start_afresh(self):
        opt = uo.Adam(0.1)
        self.run(opt, torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Linear(1, 2)), range(2))
        model = self.run(opt, self.network(), range(2))
        assert_close(uo.to_numpy(model), uo.to_numpy(self.run(uo.Adam(0.1), self.network(), range(2))), 0)
        with pytest.warns(uo.UnifiedOptWarning, match="starts afresh"):
            assert opt.as_torch(copy.deepcopy(model)).unified.step_count == 0

    @pytest.mark.parametrize("steps_after", [0, 2])
    def test_a_discarded_layer_does_not_block_a_save(self, steps_after, tmp_path):
        opt = uo.Adam(0.1)
        model = self.run(opt, self.network(), range(2))
        old_head = weakref.ref(model[1].weight)
        model[1] = torch.nn.Linear(4, 3)
        uo.save(tmp_path / "run", opt, self.run(opt, model, range(steps_after)))
        counts = [record["count"] for record in uo.load(tmp_path / "run")[0].state_dict(None)["weights"].values()]
        assert counts == [2 + steps_after] * 2 + [steps_after] * 2 * bool(steps_after)
        gc.collect()
        assert (old_head() is None) == bool(steps_after)

    def test_contents_can_be_swapped(self):
        opt = uo.Adam(0.1)
        model = self.run(opt, self.network(), range(2))
        model.zero_grad()
        torch.utils.swap_tensors(model[0].bias, torch.nn.Parameter(model[0].bias.detach().clone()))
        expected = self.run(uo.Adam(0.1), self.network(), range(4))
        assert_close(uo.to_numpy(self.run(opt, model, range(2, 4))), uo.to_numpy(expected), 0)

    def test_a_weight_may_grow_if_it_has_no_state_or_is_reset(self):
        plain, opt, weight = uo.SGD(1.0), uo.Adam(0.1), torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))
        for one in plain, opt:
            one.apply_gradients(torch.ones_like(weight), weight)
        weight.data = torch.zeros(3, dtype=torch.float64)
        assert plain.apply_gradients(torch.ones_like(weight), weight).tolist() == [-1] * 3
        with refused(ValueError, "opt.reset", opt, weight):
            opt.apply_gradients(torch.ones_like(weight), weight)
        opt.reset(weight)
        assert_close(opt.apply_gradients(torch.ones_like(weight), weight), adam(-np.ones(3), [np.ones(3)], 0.1))

    @pytest.mark.parametrize("calls", [1, 3, 4])
    def test_the_dtype_may_change_at_any_point_of_a_window(self, calls):
        def run(engine):
            opt, weight = uo.Adam(0.1, accumulate_steps=2, engine=engine), torch.nn.Parameter(torch.ones(40))
            for dtype in torch.float32, torch.float64, torch.float32, torch.bfloat16, torch.float32:
                weight.data = weight.data.to(dtype)
                for _ in range(calls):
                    opt.apply_gradients(torch.linspace(-1, 1, 40).to(dtype), weight)
            return weight

        assert_close(run("auto"), uo.to_numpy(run("reference")), 1e-5)


@pytest.mark.parametrize("rule", [uo.ScheduleFreeSGD, uo.ScheduleFreeAdamW, uo.Prodigy])
def test_weights_that_are_loaded_after_their_state_was_made_are_where_the_run_starts(rule):
    results = []
    for early in False, True:
        weight, opt = np.zeros(3), rule(0.5)
        if early:
            opt.init(weight)
        weight[:] = 1, 2, 3
        if rule.evaluation:
            with opt.averaged(weight) as evaluated:
                assert evaluated.tolist() == [1, 2, 3]
        for _ in range(4):
            opt.apply_gradients(weight - 5, weight)
        results.append(weight.tolist())
    assert results[0] == results[1]
