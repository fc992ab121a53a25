import math

import pytest
import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.update.adaptive_damping import AdaptiveDamping
from sb3_polyak.update.policy_optimizer import Direction

CONFIG = LearnerConfig()
GRADIENT = th.tensor([3.0, -4.0], dtype=th.float64)


def record_step(damping, gradient=GRADIENT, is_bounded=False):
    direction = Direction(th.zeros(2), gradient, (gradient @ gradient).item(), lambda: 1.0, [])
    damping.record_step(0, direction, is_bounded, CONFIG)
    return damping


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize(("ratio", "overshoot"), [(0.5, -0.5), (0, 0), (-0.5, 0.5), (-100, 1), (math.nan, 0)])
def test_log_multiplier_changes_by_clipped_derivative_ratio(ratio, overshoot, scale):
    damping = record_step(AdaptiveDamping(), scale * GRADIENT)
    damping.record_gradient(0, ratio * scale * GRADIENT, CONFIG)
    assert damping.multiplier == pytest.approx(math.exp(CONFIG.c_adaptation_rate * overshoot))


def test_bounded_step_increases_multiplier():
    multiplier = record_step(AdaptiveDamping(), is_bounded=True).multiplier
    assert multiplier == pytest.approx(math.exp(CONFIG.c_adaptation_rate))


@pytest.mark.parametrize(
    ("old_gradient", "policy_index", "new_gradient"),
    [(GRADIENT, 1, -GRADIENT), (GRADIENT, 0, -GRADIENT[:1]), (0 * GRADIENT, 0, -GRADIENT)],
    ids=["other twin", "other shape", "zero derivative"],
)
def test_unrelated_gradient_is_ignored(old_gradient, policy_index, new_gradient):
    damping = record_step(AdaptiveDamping(), old_gradient)
    damping.record_gradient(policy_index, new_gradient, CONFIG)
    assert damping.multiplier == 1


@pytest.mark.parametrize("curvature", [1e-3, math.sqrt(CONFIG.c_multiplier_range[1]), 1e6])
def test_multiplier_converges_to_curvature_of_quadratic_within_its_range(curvature):
    damping, (low, high) = AdaptiveDamping(), CONFIG.c_multiplier_range
    for _ in range(int(30 / CONFIG.c_adaptation_rate)):
        # The gradient after a step of size `1 / multiplier`
        record_step(damping).record_gradient(0, (1 - curvature / damping.multiplier) * GRADIENT, CONFIG)
    assert damping.multiplier == pytest.approx(min(max(curvature, low), high))
