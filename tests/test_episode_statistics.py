import numpy as np
import pytest

from sb3_polyak.config import LearnerConfig
from sb3_polyak.progress import EpisodeStatistics


@pytest.mark.parametrize("rollout_length", [1, 7, 130])
def test_segments_match_a_naive_loop(rollout_length, monkeypatch):
    rng, config = np.random.default_rng(0), LearnerConfig(max_segment_length=100)
    rows = np.zeros((910, 2), [("rewards", float), ("episode_steps", int), ("terminated", bool), ("truncated", bool)])
    rows["rewards"], rows["terminated"] = rng.normal(size=rows.shape), rng.random(rows.shape) < [0.1, 0.005]
    expected, segments, episode_steps = [], [[], []], [0, 0]
    for time, index in np.ndindex(rows.shape):
        rows["episode_steps"][time, index], terminated = episode_steps[index], rows["terminated"][time, index]
        segments[index].append(rows["rewards"][time, index])
        episode_steps[index] += 1
        if terminated or len(segments[index]) == config.max_segment_length:
            is_whole = terminated and episode_steps[index] == len(segments[index])
            expected.append((sum(segments[index]), len(segments[index]), terminated, is_whole))
            segments[index], episode_steps[index] = [], 0 if terminated else episode_steps[index]

    statistics, actual = EpisodeStatistics(), []
    monkeypatch.setattr(statistics, "_record_segment", lambda *segment: actual.append(segment))
    for rollout in rows.reshape(-1, rollout_length, 2):
        statistics.record_steps(rollout, config)
    assert np.array(actual, float) == pytest.approx(np.array(expected, float))
