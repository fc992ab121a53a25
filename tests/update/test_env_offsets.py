import numpy as np
import pytest
from scipy.stats import f_oneway

from sb3_polyak.config import LearnerConfig
from sb3_polyak.update.env_offsets import EnvOffsets

CONFIG = LearnerConfig()


def add_episodes(episodes):
    """`episodes` has the shape (episode, time, environment). Each is added as two rollouts."""
    offsets = EnvOffsets.make_empty(1)
    for episode in episodes:
        dones = np.zeros(episode.shape, bool)
        dones[-1] = True
        for rewards, part_dones in zip(np.split(episode, 2), np.split(dones, 2), strict=True):
            offsets = offsets.add_rollout(rewards, part_dones, CONFIG)
    return offsets


def test_shrinkage_follows_the_f_statistic_of_episode_means():
    episodes = np.random.default_rng(0).normal([0, 1, 3], 2, (7, 6, 3))
    means = episodes.mean(axis=1)
    factor = 1 - 2**2 / f_oneway(*means.T).statistic
    assert 0 < factor < 1
    assert add_episodes(episodes).compute_offsets(2) == pytest.approx(factor * (means.mean(axis=0) - means.mean()))


@pytest.mark.parametrize("n_episodes", [1, 10])
def test_levels_that_change_with_each_episode_give_no_offset(n_episodes):
    levels = np.random.default_rng(0).normal(0, 20, (n_episodes, 1, 4))
    assert not add_episodes(levels.repeat(6, axis=1)).compute_offsets(CONFIG.significance_margin).any()


def test_endless_episodes_are_counted_in_segments_and_restart_when_n_envs_changes():
    offsets, rewards = EnvOffsets.make_empty(2), np.tile([1.0, 5.0], (CONFIG.max_segment_length, 1))
    for _ in range(2):
        offsets = offsets.add_rollout(rewards, np.zeros(rewards.shape, bool), CONFIG)
    assert offsets.compute_offsets(3).tolist() == [-2, 2]
    assert offsets.add_rollout(np.ones((1, 3)), np.ones((1, 3), bool), CONFIG).compute_offsets(3).tolist() == [0, 0, 0]
