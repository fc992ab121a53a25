import numpy as np
import pytest
from scipy import stats

from sb3_polyak.functional.scores import Score, compute_gap, compute_mean_score, compute_paired_scores, rank_twins


def test_mean_score_matches_scipy():
    returns = np.random.default_rng(0).normal(size=7)
    assert compute_mean_score(returns) == pytest.approx((returns.mean(), stats.sem(returns)))
    assert compute_mean_score(np.array([4.0])) == (4, 0)


@pytest.mark.parametrize("n_steps", [2, 3, 40])
def test_environment_offsets_affect_neither_the_gap_nor_its_standard_error(n_steps):
    rng = np.random.default_rng(0)
    policy_indices = (np.arange(8) + (2 * np.arange(n_steps)[:, None] >= n_steps)) % 2
    rollouts = rng.normal(size=(1000, n_steps, 8)) + 0.5 * policy_indices + 20 * np.arange(8)
    scores = np.array([compute_paired_scores(samples, policy_indices, 2) for samples in rollouts])
    gaps, standard_errors = scores[:, 1, 0] - scores[:, 0, 0], np.hypot(*scores[:, :, 1].T)
    assert gaps.mean() == pytest.approx(0.5, abs=0.1)
    assert standard_errors.mean() == pytest.approx(gaps.std(), rel=0.15)


def test_scores_of_a_single_step_are_unpaired_means():
    scores = compute_paired_scores(np.array([[1.0, 10, 3, 14]]), np.array([[0, 1, 0, 1]]), 2)
    assert np.array(scores) == pytest.approx(np.array([[2, 1], [12, 2]]))


def test_gap_adds_standard_errors_in_quadrature():
    assert compute_gap(Score(10, 3), Score(8, 4), noise_margin=0) == 2
    assert compute_gap(Score(10, 3), Score(8, 4), noise_margin=1) == 2 + 5


@pytest.mark.parametrize(("follower_value", "expected"), [(9, (0, 1)), (11, (1, 0))])
def test_leader_changes_only_beyond_the_margin(follower_value, expected):
    assert rank_twins([Score(0, 3), Score(follower_value, 4)], leader_index=0, margin=2) == expected


@pytest.mark.parametrize("scale", [1e-9, 1, -1e9])
def test_rounding_error_does_not_change_the_leader(scale):
    scores = [compute_mean_score(np.full(n_samples, 0.1 * scale)) for n_samples in (3, 7)]
    assert compute_gap(*scores, noise_margin=1) == compute_gap(*scores[::-1], noise_margin=1) == 0
    assert [rank_twins(scores, leader_index) for leader_index in (0, 1)] == [(0, 1), (1, 0)]
    assert rank_twins([Score(scale, 0), Score(scale + 1e-6 * abs(scale), 0)], leader_index=0) == (1, 0)
