import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.correlated_noise import CorrelatedNoise
from sb3_polyak.networks.action_heads import CategoricalHead, GaussianHead

CONFIG = LearnerConfig()
SEGMENT_LENGTH = CONFIG.max_noise_duration
N_ENVS = 4000
GAUSSIAN_HEAD = GaussianHead(spaces.Box(-1, 1, (2,)), False, th.device("cpu"))


def make_noise(fraction, n_envs=N_ENVS, rng=None):
    noise = CorrelatedNoise(CONFIG, rng or np.random.default_rng(0))
    noise.restart(n_envs)
    noise.fraction = fraction
    return noise


def sample_steps(noise, head=GAUSSIAN_HEAD, n_steps=SEGMENT_LENGTH):
    return np.array([noise.sample(head) for _ in range(n_steps)])


@pytest.mark.parametrize(
    ("head", "cdf"),
    [(GAUSSIAN_HEAD, th.special.ndtr), (CategoricalHead([2, 3], th.device("cpu")), th.clone)],
    ids=["normal", "uniform"],
)
def test_correlation_preserves_marginal_distribution(head, cdf):
    samples = sample_steps(make_noise(1.0), head)
    for time in (0, 1, -1):
        # The Kolmogorov-Smirnov statistic, at a significance level of 0.001
        quantiles = np.sort(cdf(th.as_tensor(samples[time])).numpy().ravel())
        assert np.abs(quantiles - np.linspace(0, 1, len(quantiles))).max() < 1.95 / np.sqrt(len(quantiles))


@pytest.mark.parametrize("fraction", [0.0, 0.3, 1.0])
def test_only_exploratory_environments_repeat_or_scale_noise(fraction):
    noise = make_noise(fraction)
    samples = sample_steps(noise)
    assert noise.is_exploratory.mean() == pytest.approx(fraction, abs=0.03)
    assert np.array_equal((samples[1:] == samples[:-1]).all(axis=2).any(axis=0), noise.is_exploratory)
    assert (noise.scales[~noise.is_exploratory] == 1).all()


def test_mean_durations_are_log_uniform_and_scales_are_squared_uniform():
    noise = make_noise(1.0)
    samples = sample_steps(noise)
    durations = np.geomspace(2, SEGMENT_LENGTH, 1000)
    for lag in (1, SEGMENT_LENGTH // 8, SEGMENT_LENGTH // 2):
        expected = np.mean((1 - 1 / durations) ** lag)
        assert (samples[lag:] == samples[:-lag]).mean() == pytest.approx(expected, abs=0.02)
    levels = np.linspace(0, 1, 11)
    assert np.quantile(np.sqrt(noise.scales), levels) == pytest.approx(np.minimum(2 * np.array(levels), 1), abs=0.06)


def test_segments_are_independent():
    noise = make_noise(0.5)
    last_sample, was_exploratory = sample_steps(noise)[-1], noise.is_exploratory
    assert not (noise.sample(GAUSSIAN_HEAD) == last_sample).all(axis=1).any()
    assert np.mean(noise.is_exploratory == was_exploratory) == pytest.approx(0.5, abs=0.03)


def test_loaded_state_continues_segment():
    rng, loaded_rng = np.random.default_rng(0), np.random.default_rng(1)
    noise, loaded = make_noise(0.5, 8, rng), make_noise(0.5, 8, loaded_rng)
    sample_steps(noise, n_steps=3)
    loaded.load_state_dict(noise.state_dict())
    loaded_rng.bit_generator.state = rng.bit_generator.state
    assert np.array_equal(sample_steps(loaded), sample_steps(noise))
