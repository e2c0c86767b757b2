"""Rules with running numbers, totals or branches, counting on the device as in test_cuda_graphs.py."""

import math

import pytest
from test_cuda_graphs import Twins, card, torch  # noqa: F401  (fixtures)

import unifiedopt as uo
from unifiedopt.schedules import Cosine

pytestmark = [pytest.mark.backend("torch"), pytest.mark.filterwarnings("ignore::RuntimeWarning", "error::UserWarning")]

RECIPE = {"weight_decay": 0.1, "global_clip_norm": 2.0, "skip_nonfinite": True, "accumulate_steps": 2}


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (uo.Prodigy, {"d0": 1.0, "d_coef": 50.0, "bias_correction": True}),
        (uo.Prodigy, {"d0": 1.0, "d_coef": 50.0, "engine": "ops", "step_counting": "shared"}),
        (uo.ScheduleFreeAdamW, {"warmup_steps": 2, "r": 0.5, "cautious": True}),
        (uo.AdEMAMix, {"warmup_steps": 3, "engine": "ops"}),
        (uo.SOAP, {"precondition_frequency": 5}),
        (uo.Muon, {"normuon": True, "ns_coefficients": "polar_express"}),
    ],
)
def test_replays_follow_the_reference(torch, card, rule, options):  # noqa: F811
    twins = Twins(torch, card, rule, Cosine(0.1, 9), groups=[uo.Group("1", learning_rate=0.05)], **RECIPE, **options)
    twins.run(1, 1)
    twins.capture()
    twins.run(1, math.inf, *[1] * (8 if rule is uo.SOAP else 6))
    twins.assert_agree()


def test_two_graphs_share_prodigys_estimate(torch, card):  # noqa: F811
    twins = Twins(torch, card, uo.Prodigy, d0=1.0, d_coef=50.0, engine="ops")
    graphs, turns = {}, [0, 1, 0, 1, 0, 1, 0, 1, 0]
    for call, turn in enumerate(turns):
        gradients = [g if place == turn else None for place, g in enumerate(twins.gradients)]
        if call < 4:
            twins.ours.apply_gradients(gradients, twins.weights)
        else:
            if turn not in graphs:
                with card.capture() as graphs[turn]:
                    twins.ours.apply_gradients(gradients, twins.weights)
            graphs[turn].replay()
        twins.follow([g if g is None else g.cpu().numpy() for g in gradients])
    twins.assert_agree()
