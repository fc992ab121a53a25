"""With default settings, the learner solves tasks on which a task-specific heuristic gives the wrong answer."""

import pytest

from .cases import CASES, VARIANTS

SEEDS = [100, 101, 102]
# The default run has time for the first seed of the other cases
SLOW_CASES = {"long_episode_convergence", "high_initial_cost", "large_penalty", "lost_sales", "perturbed_mountain_car"}
BASE_RUNS = [
    pytest.param(name, seed, marks=[pytest.mark.slow] if name in SLOW_CASES or seed != SEEDS[0] else [])
    for name in CASES
    for seed in SEEDS
]
TESTED_VARIANTS = [
    "stay_or_exit/swapped",
    "costly_walk/stationary_optimum",
    "rare_reward_value/eight_events",
    "sensor_outlier/negative",
    "long_episode_convergence/1_env",
    "long_episode_convergence/256_envs",
    "masked_truncation/short_limit",
    "noisy_advantage/learnable",
    "wide_range/symmetric",
    "discounted_route/negative_reward",
    "policy_subclass/mlp_extractor",
    "reward_logging/negative_scale",
]


@pytest.mark.parametrize(("name", "seed"), BASE_RUNS)
def test_base_case_meets_threshold(name, seed):
    result = CASES[name].run(seed)
    assert CASES[name].is_correct(result), result


@pytest.mark.parametrize("name", TESTED_VARIANTS)
@pytest.mark.slow
def test_variant_meets_threshold(name):
    result = VARIANTS[name].run(SEEDS[0])
    assert VARIANTS[name].is_correct(result), result
