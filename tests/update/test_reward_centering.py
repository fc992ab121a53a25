import numpy as np
import pytest

from sb3_polyak.update.reward_centering import RewardStats


@pytest.mark.parametrize(("gamma", "can_terminate"), [(0, True), (0.9, True), (1, True), (0.99, False)])
def test_centering_lowers_every_value_by_potential(gamma, can_terminate):
    rng, stats = np.random.default_rng(0), RewardStats()
    stats.update(rng.normal(50, 5, (40, 3)), can_terminate & (rng.random((40, 3)) < 0.2), recency=2)
    # The identity holds for any Markov chain, including one that differs from the recorded data
    rewards, termination_probs = rng.normal(size=6), can_terminate * rng.random(6)
    transition_matrix = (1 - termination_probs[:, None]) * rng.dirichlet(np.ones(6), 6)
    reward_offset, termination_offset = stats.compute_centering(gamma)
    centered_rewards = rewards - reward_offset - termination_offset * termination_probs
    difference = np.linalg.solve(np.eye(6) - gamma * transition_matrix, rewards - centered_rewards)
    assert difference == pytest.approx(stats.compute_potential(gamma))
    assert stats.compute_potential(gamma) > 45


@pytest.mark.parametrize(("gamma", "termination_probability"), [(0.9, 0.2), (1, 0.2), (1, 0)])
def test_centered_rewards_have_zero_mean(gamma, termination_probability):
    rng, stats = np.random.default_rng(0), RewardStats()
    rewards, terminated = rng.normal(50, 5, (40, 3)), rng.random((40, 3)) < termination_probability
    stats.update(rewards, terminated, recency=2)
    reward_offset, termination_offset = stats.compute_centering(gamma)
    assert np.mean(rewards - reward_offset - termination_offset * terminated) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("recency", [1, 4])
def test_statistics_are_recency_weighted_and_unclipped(recency):
    rng, stats = np.random.default_rng(0), RewardStats()
    rewards, terminated = rng.normal([0, 20, 40], 1, (5, 8, 3)), rng.random((5, 8, 3)) < 0.3
    rewards[3, 0, 0] = -1e5
    for batch in zip(rewards, terminated, strict=True):
        stats.update(*batch, recency)
    weights = np.diff(np.linspace(0, 1, 6) ** recency)
    env_means = weights @ rewards.mean(axis=1)
    assert stats.mean == pytest.approx(env_means.mean())
    assert stats.termination_rate == pytest.approx(weights @ terminated.mean(axis=(1, 2)))
