"""Where arrays are immutable, schedule-free's evaluation weights outlive `opt.averaged`."""

import numpy as np
import pytest

import unifiedopt as uo


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.backend(name)) for name in ("jax", "mlx")])
def test_they_are_not_taken_for_the_training_weights(name, tmp_path):
    uo.set_backend(name)
    opt, gradients = uo.ScheduleFreeSGD(0.5, engine="ops"), {"w": uo.tensor(np.ones(2, "float32"))}
    weights = {"w": uo.tensor(np.zeros(2, "float32"))}
    for _ in range(2):
        weights = opt.apply_gradients(gradients, weights)
    with opt.averaged(weights) as final, opt.averaged(final) as again:
        np.testing.assert_allclose(uo.to_numpy(again["w"]), -0.75, rtol=1e-6)  # the mean of -0.5 and -1
    with pytest.raises(uo.InvalidValueError, match=r"opt\.averaged"):
        uo.save(tmp_path / "run", opt, final)
    with pytest.raises(uo.InvalidValueError, match=r"opt\.averaged"):
        opt.apply_gradients(gradients, final)
    opt.reset(final)
    np.testing.assert_allclose(uo.to_numpy(opt.apply_gradients(gradients, final)["w"]), -1.25, rtol=1e-6)
