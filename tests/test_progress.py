import numpy as np
import pytest

from sb3_polyak.config import LearnerConfig
from sb3_polyak.progress import LearningCurve, Progress

CONFIG = LearnerConfig()
N_BLOCKS = 3 * CONFIG.min_blocks
BLOCK_INDICES = np.arange(N_BLOCKS)
ROW_DTYPE = [("rewards", float), ("episode_steps", int), ("terminated", bool), ("truncated", bool)]


def make_rows(rewards, episode_length=None):
    """Return the steps of one environment whose episodes terminate after `episode_length` steps, or never."""
    rows, times = np.zeros((len(rewards), 1), ROW_DTYPE), np.arange(len(rewards))
    rows["rewards"][:, 0], rows["episode_steps"][:, 0] = rewards, times % episode_length if episode_length else times
    if episode_length:
        rows["terminated"] = rows["episode_steps"] == episode_length - 1
    return rows


def count_blocks_until_converged(curve, noise_std=0.0):
    """Record one block per mean reward in `curve`. Return None if `converged` is never true."""
    progress, rng = Progress(stops_on_small_steps=False, config=CONFIG), np.random.default_rng(0)
    for count, reward in enumerate(curve + noise_std * rng.normal(size=len(curve)), 1):
        progress.record_rollout(make_rows(np.full(CONFIG.block_size, reward)), CONFIG.gamma)
        if progress.converged:
            return count
    return None


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e6, -1e9)])
def test_curve_that_rises_and_plateaus_converges_in_any_units(scale, offset):
    curve = scale * np.minimum(BLOCK_INDICES / 5, 1) + offset
    assert count_blocks_until_converged(curve) <= CONFIG.min_blocks
    assert count_blocks_until_converged(curve, noise_std=0.02 * scale) is not None


def test_convergence_requires_min_blocks():
    assert count_blocks_until_converged(np.minimum(BLOCK_INDICES, 1)) == CONFIG.min_blocks


def test_curve_does_not_converge_during_a_drop():
    curve = np.minimum(BLOCK_INDICES / 5, 1) - 0.01 * (BLOCK_INDICES % 2)
    # A short drop hardly changes the mean of the curve's last quarter, but `learn()` returns the latest policy
    drop = slice(CONFIG.min_blocks - 2, CONFIG.min_blocks + 1)
    curve[drop] = 0.7
    assert count_blocks_until_converged(curve) not in range(drop.start + 1, drop.stop + 1)


@pytest.mark.parametrize("initial_cost", [0, 1e3, 1e9])
@pytest.mark.parametrize("noise_std", [0, 0.02])
def test_rising_curve_does_not_converge_for_any_initial_cost(initial_cost, noise_std):
    assert count_blocks_until_converged(0.01 * BLOCK_INDICES - initial_cost * (BLOCK_INDICES < 3), noise_std) is None


@pytest.mark.parametrize("noise_std", [0, 1])
@pytest.mark.parametrize("reward", [0, -0.1, 100])
def test_flat_curve_without_gain_does_not_converge(reward, noise_std):
    assert count_blocks_until_converged(np.full(N_BLOCKS, reward), noise_std) is None


def test_curve_that_falls_and_plateaus_does_not_converge():
    assert count_blocks_until_converged(-np.minimum(BLOCK_INDICES / 5, 1), noise_std=0.02) is None


def test_constant_reward_converges_once_episodes_have_become_longer():
    progress = Progress(stops_on_small_steps=False, config=CONFIG)
    for index in range(CONFIG.min_blocks):
        progress.record_rollout(make_rows(np.ones(CONFIG.block_size), 20 if index < 3 else None), CONFIG.gamma)
    assert progress.converged


def test_block_sums_are_independent_of_rollout_boundaries():
    rows, curve = make_rows(np.random.default_rng(0).normal(size=105), 7).reshape(-1, 3), LearningCurve()
    assert [curve.record_steps(part, block_size=10) for part in np.split(rows, [1, 10, 11])] == [0, 3, 0, 7]
    expected = [
        np.add.reduceat(rows[name].ravel().astype(float), range(0, 105, 10)) for name in ("rewards", "terminated")
    ]
    assert curve.sums == pytest.approx(np.array(expected))


@pytest.mark.parametrize("has_varied", [True, False])
def test_small_steps_converge_only_if_consecutive_and_returns_have_varied(has_varied):
    progress = Progress(stops_on_small_steps=True, config=CONFIG)
    progress.record_rollout(make_rows([1.0, 1.0 + has_varied], 1), CONFIG.gamma)
    small_kls = [CONFIG.small_step_fraction / 2] * CONFIG.n_confirmations
    for kl in [1.0, *small_kls[1:], 2 * CONFIG.small_step_fraction, *small_kls]:
        assert not progress.converged
        progress.record_update(gap=1.0, step_size=1.0, kl=kl)
    assert progress.converged == has_varied


def test_zero_steps_with_positive_gap_warn_once():
    progress = Progress(stops_on_small_steps=False, config=CONFIG)
    for _ in range(CONFIG.n_confirmations):
        assert progress.pop_warning() is None
        progress.record_update(gap=1.0, step_size=0.0, kl=0.0)
    assert "the gradient was 0" in progress.pop_warning()
    assert progress.pop_warning() is None
