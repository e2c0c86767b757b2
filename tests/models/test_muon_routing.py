"""Which of a model's weights Muon orthogonalises, and as which matrices."""

import functools

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.optimizer import stepper_of


def routes(model, opt=None):
    """The axes of each weight that has a momentum, after the optimizer has met the model."""
    opt = (opt or uo.Muon()).init(model)
    origins = stepper_of(opt).recipes.origins
    return {name: origins[name].matrix.axes for name, slots in opt.state().items() if "b" in slots}


def step(opt, model, seed=0):
    import torch

    torch.manual_seed(seed)
    opt.apply_gradients([torch.randn_like(p) for p in model.parameters()], model)


def language_model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    experts = nn.ParameterDict({"experts": torch.randn(4, 6, 8), "expert_bias": torch.randn(4, 6)})
    layers = {"embed": nn.Embedding(50, 8), "conv": nn.Conv2d(8, 80, 3), "lm_head": nn.Linear(8, 50), "moe": experts}
    return nn.ModuleDict(layers).double()


@pytest.mark.backend("torch")
class TestTorch:
    def test_a_model_follows_the_authors_recipe_made_of_torchs_own_parts(self):
        import torch

        model, twin = language_model(), language_model()
        opt = uo.Muon(0.02, weight_decay=0.1)
        matrices = {"conv.weight": lambda x: x.reshape(1, 80, -1), "moe.experts": lambda x: x}
        others = [p for name, p in twin.named_parameters() if name not in matrices]
        adam = torch.optim.AdamW(others, 0.02, weight_decay=0.1)
        momenta = dict.fromkeys(matrices, 0.0)
        for seed in range(3):
            step(opt, model, seed)
            torch.manual_seed(seed)
            for name, p in twin.named_parameters():
                p.grad = torch.randn_like(p)
                if name in matrices:
                    momenta[name] = 0.95 * momenta[name] + 0.05 * p.grad
                    u, s, v = torch.linalg.svd(matrices[name](0.95 * momenta[name] + 0.05 * p.grad), False)
                    s = s / s.norm(dim=-1, keepdim=True)
                    for _ in range(5):
                        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
                    scale = max(1, u.shape[1] / v.shape[2]) ** 0.5
                    p.data = p.data * (1 - 0.002) - 0.02 * scale * (u * s[:, None] @ v).reshape(p.shape)
            adam.step()
        for ours, theirs in zip(model.parameters(), twin.parameters()):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)

    @pytest.mark.parametrize("options", [{"routing": "rank"}, {"like": "torch"}])
    def test_the_rank_can_decide(self, options):
        state = uo.Muon(**options).init(language_model()).state()
        assert {name for name in state if "b" in state[name]} == {"embed.weight", "lm_head.weight", "moe.expert_bias"}

    def test_a_config_from_before_the_option_goes_by_rank(self):
        config = uo.Muon().to_config()
        assert uo.from_config(config).routing == "model"
        del config["options"]["routing"]
        assert uo.from_config(config).routing == "rank"

    @pytest.mark.parametrize(
        ("options", "rate"), [({}, 0.01), ({"adam_rate_multiplier": 0.1}, 0.002), ({"step_scale": "match_adamw"}, 0.02)]
    )
    def test_a_wide_model_gives_adamw_a_lower_rate(self, options, rate):
        from torch import nn

        model = nn.Sequential(nn.Linear(256, 300), nn.Linear(300, 2))
        before = model[1].bias.detach().clone()
        step(uo.Muon(0.02, weight_decay=0.0, **options), model)
        np.testing.assert_allclose((model[1].bias.detach() - before).abs(), rate, rtol=1e-4)

    @pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
    def test_a_wrapped_convolution_is_no_stack(self):
        import torch
        from torch import nn

        wraps = nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm, torch.jit.script
        layers = [wrap(nn.Conv1d(4, 6, 3)) for wrap in wraps]
        model = nn.Sequential(*layers, nn.utils.weight_norm(nn.ConvTranspose1d(6, 4, 3)), nn.Linear(4, 2))
        assert list(routes(model).values()) == ["oii"] * 4 + ["ioi"]

    def test_what_lies_around_the_output_layer_is_not_taken_for_it(self):
        import torch
        from torch import nn

        crf = nn.ParameterDict({"transitions": torch.ones(5, 5)})
        assert routes(nn.ModuleDict({"a": nn.Linear(8, 8), "tags": nn.Linear(8, 5), "crf": crf})) == {"a.weight": "oi"}
        model = nn.ModuleDict({"pre_classifier": nn.Linear(8, 8), "classifier": nn.Linear(8, 2)})
        assert list(routes(model)) == ["pre_classifier.weight"]

    def test_a_filtered_generator_leads_to_its_model(self):
        model = language_model()
        model.conv.bias.requires_grad_(False)
        for params in (
            filter(lambda p: p.requires_grad, model.parameters()),
            (p for _, p in model.named_parameters() if p.requires_grad),
        ):
            bridge = uo.Muon().as_torch(params)
            bridge.make_state()
            chosen = [name for name, p in model.named_parameters() if "b" in bridge.state.get(p, ())]
            assert chosen == ["conv.weight", "moe.experts"]

    def test_patterns_override_the_model(self):
        opt = uo.Muon(adam_weights="conv", matrix_weights="embed")
        assert routes(language_model(), opt) == {"embed.weight": "io", "moe.experts": "soi"}

    def test_output_layers_are_found_without_a_telling_name(self):
        import torch
        from torch import nn

        def block():
            return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))

        def hidden(**layers):
            return [name.removesuffix(".weight") for name in routes(nn.ModuleDict(layers))]

        assert hidden(a=nn.Conv1d(1, 2, 3), b=nn.Linear(2, 8), c=nn.Linear(8, 8)) == ["a", "b"]
        assert hidden(e=nn.Embedding(9, 8), first=nn.Linear(8, 9), body=block()) == ["body.0", "body.1"]
        assert hidden(classifier=block(), features=nn.Conv1d(1, 2, 3)) == ["classifier.0", "features"]
        assert hidden(value_head=nn.Linear(8, 1), policy_head=nn.Linear(8, 3), x=nn.Linear(8, 8)) == ["x"]
        assert len(hidden(blocks=nn.ModuleList([block(), block()]))) == 4
        tied = {"wte": nn.Embedding(9, 8), "h": nn.ModuleList([block()]), "lm_head": nn.Linear(8, 9, False)}
        tied["lm_head"].weight = tied["wte"].weight
        assert hidden(**tied) == ["h.0.0", "h.0.1"]
        tied["lm_head"] = nn.Sequential(nn.Linear(8, 8), tied["lm_head"])
        assert hidden(**tied) == ["h.0.0", "h.0.1", "lm_head.0"]
        bare = {"pos_embed": torch.zeros(5, 8), "x": torch.zeros(1, 5, 8), "w": torch.zeros(8, 8)}
        assert hidden(p=nn.ParameterDict(bare), head=nn.Linear(8, 2)) == ["p.w"]

    def test_a_bias_shows_the_outputs_of_a_layer_that_is_not_known(self):
        import transformers

        config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        found = routes(transformers.GPT2LMHeadModel(config))
        assert {name.removeprefix("transformer.h.0."): axes for name, axes in found.items()} == {
            "attn.c_attn.weight": "io",
            "attn.c_proj.weight": "io",  # square, so it lies as the others do
            "mlp.c_fc.weight": "io",
            "mlp.c_proj.weight": "io",
        }

    def test_two_models_with_the_same_names_keep_their_own_routes(self):
        from torch import nn

        first = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 3))
        second = nn.Sequential(nn.Conv1d(3, 3, 2), nn.Linear(3, 3))
        opt = uo.Muon()
        for _ in range(2):
            step(opt, first)
            step(opt, second)
        assert [name for name, slots in opt.state().items() if "b" in slots] == ["0.weight#2"]

    def test_plain_weights_go_on_as_their_model_did(self, tmp_path):
        import torch

        model, opt = language_model(), uo.Muon(0.02, normuon=True)
        step(opt, model)
        uo.save(tmp_path / "run.safetensors", opt, model)
        with uo.use_backend("numpy"):
            loaded, weights = uo.load(tmp_path / "run.safetensors")
            torch.manual_seed(1)
            gradients = {name: torch.randn_like(p).numpy() for name, p in model.named_parameters()}
            loaded.apply_gradients(gradients, weights)
        step(opt, model, 1)
        for name, p in model.named_parameters():
            np.testing.assert_allclose(weights[name], p.detach(), rtol=0, atol=1e-12)


@pytest.mark.backend("jax")
def test_flax_models():
    import jax
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.z = nnx.Conv(1, 2, (3, 3), rngs=rngs)
            self.y = nnx.vmap(lambda key: nnx.Linear(2, 4, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
            self.a = nnx.Linear(4, 2, rngs=rngs)

    assert sorted(routes(Net(nnx.Rngs(0))).values()) == ["iiio", "sio"]
    shapes = {"Dense_0": {"kernel": (4, 9)}, "Embed_0": {"embedding": (9, 4)}, "Conv_0": {"kernel": (3, 4, 4)}}
    variables = {"params": {name: {k: jax.numpy.zeros(v) for k, v in shapes[name].items()} for name in shapes}}
    assert routes(variables) == {"params/Conv_0/kernel": "iio"}


def linen_routes(shapes):
    """For the variables of a Linen model."""
    params = {}
    for name, shape in shapes.items():
        *scopes, own = name.split("/")
        functools.reduce(lambda scope, key: scope.setdefault(key, {}), scopes, params)[own] = np.zeros(shape)
    found = routes({"params": params})
    return {name.removeprefix("params/").removesuffix("/kernel"): axes for name, axes in found.items()}


def test_a_dict_is_a_model_only_by_linens_own_names():
    def orthogonalised(*names):
        state = uo.Muon().init({name: np.zeros((4, 4)) for name in names}).state()
        return [name for name in names if "b" in state[name]]

    assert orthogonalised("dense/kernel", "head/kernel") == ["dense/kernel", "head/kernel"]
    assert orthogonalised("Dense_0/kernel", "Dense_1/kernel") == ["Dense_0/kernel"]
    assert orthogonalised("tokens/embedding", "dense/kernel", "head/kernel") == ["dense/kernel"]


@pytest.mark.parametrize("stack", [(), (3,)])
def test_scanned_layers_are_the_same_matrices_one_by_one(stack):
    block = {f"attention/{name}/kernel": (8, 2, 4) for name in ("query", "key", "value")}
    block |= {"attention/out/kernel": (2, 4, 8), "up/kernel": (8, 24), "mix/kernel": (5, 24, 8), "norm/scale": (8,)}
    shapes = {"embed/embedding": (30, 8), "head/kernel": (8, 30)}
    shapes |= {f"block_0/{name}": stack + shape for name, shape in block.items()}
    expected = {f"attention/{name}": "ioo" for name in ("query", "key", "value")}
    expected |= {"attention/out": "iio", "up": "io", "mix": "iio"}
    assert linen_routes(shapes) == {f"block_0/{name}": "s" * len(stack) + axes for name, axes in expected.items()}


@pytest.mark.parametrize(
    ("kernels", "outputs"),
    [
        ({"hidden": (8, 8), "out": (8, 8), "trunk": (8, 8)}, {"out"}),
        ({"decode": (16, 2), "encode": (3, 8), "middle": (8, 16)}, {"decode"}),
        ({"Conv_0": (3, 3, 3, 4), "Dense_0": (16, 10), "Dense_1": (64, 16)}, {"Dense_0"}),  # Dense(10)(Dense(16)(x))
        ({"Dense_0": (4, 16), "Dense_1": (16, 3), "Dense_2": (16, 1)}, {"Dense_1", "Dense_2"}),  # actor and critic
        (
            {"Dense_0": (20, 12), "Dense_1": (15, 2), "Dense_2": (5, 12), "Dense_3": (12, 20)},
            {"Dense_3"},
        ),  # labels join
        ({"Dense_0": (2, 4, 16), "Dense_1": (2, 16, 16), "Dense_2": (2, 16, 3)}, {"Dense_2"}),  # an ensemble
        ({"Dense_0": (2, 8, 16), "Dense_1": (2, 16, 8)}, set()),  # scanned blocks
    ],
)
def test_the_output_layers_need_not_be_listed_last(kernels, outputs):
    assert set(kernels) - set(linen_routes({f"{name}/kernel": shape for name, shape in kernels.items()})) == outputs


@pytest.mark.backend("jax")
def test_a_stack_of_convolutions_is_no_convolution_with_one_more_axis():
    import equinox as eqx
    import jax

    shapes = jax.eval_shape(lambda: eqx.nn.Conv1d(4, 6, 3, key=jax.random.key(0)))
    stack = jax.tree.map(lambda one: jax.device_put(np.zeros((2, *one.shape), "float32")), shapes)
    assert routes(stack, uo.Muon(matrix_weights="weight")) == {"weight": "soii"}


def one_step(weight, gradient, **options):
    opt = uo.Muon(0.1, weight_decay=0.0, **options)
    return opt.apply_gradients({"w": gradient}, {"w": np.zeros_like(weight)})["w"]


@pytest.mark.parametrize("normuon", [False, True])
def test_a_layout_a_stack_and_a_split_only_rearrange_the_same_matrices(normuon):
    g = np.random.default_rng(0).normal(size=(3, 8, 6))
    each = np.stack([one_step(one, one, normuon=normuon) for one in g])
    for arrange, options in [
        (lambda x: x, {"matrix_axes": {"w": "soi"}}),
        (lambda x: x.reshape(24, 6), {"split": {"w": 3}}),
        (lambda x: x.reshape(24, 6).T, {"split": {"w": 3}, "matrix_axes": {"w": "io"}}),
        (lambda x: x.reshape(3, 2, 4, 2, 3).transpose(3, 1, 0, 4, 2), {"matrix_axes": {"w": "iosio"}}),
    ]:
        np.testing.assert_allclose(one_step(arrange(g), arrange(g), normuon=normuon, **options), arrange(each), 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": {"w": 4}}, "cannot cut the 6 outputs"),
        ({"matrix_axes": {"w": "soi"}}, r"'soi' to a weight of shape \(6, 2\)"),
        ({"matrix_axes": {"w": "oo"}}, "a letter for each axis"),
        ({"split": "w"}, "dict from patterns"),
    ],
)
def test_a_pattern_that_does_not_fit_is_refused(options, message):
    with pytest.raises(uo.UnifiedOptError, match=message):
        one_step(np.ones((6, 2)), np.ones((6, 2)), **options)
