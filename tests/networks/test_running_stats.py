import numpy as np
import pytest
import torch as th

from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.running_stats import RunningStats

CONFIG = LearnerConfig()


def make_stats(batches, is_learned=False):
    stats = RunningStats(th.full((batches[0].shape[1],), is_learned), CONFIG)
    for batch in batches:
        stats.update(th.as_tensor(batch, dtype=th.float32), len(batch))
    return stats


def test_moments_equal_recency_weighted_moments_in_any_units():
    rng, sizes = np.random.default_rng(0), [50, 20, 100, 30]
    batches = [rng.uniform(index, index + 3, (size, 3)) * [1e-12, 1, 1e12] for index, size in enumerate(sizes)]
    weights = np.repeat(np.diff(np.cumsum([0, *sizes]) ** CONFIG.stats_recency) / sizes, sizes)
    stats, samples = make_stats(batches), np.concatenate(batches)
    mean = np.average(samples, axis=0, weights=weights)
    std = np.sqrt(np.average((samples - mean) ** 2, axis=0, weights=weights))
    np.testing.assert_allclose(stats.center, mean, rtol=1e-5)
    np.testing.assert_allclose(stats.inverse_scale, 1 / std, rtol=1e-5)


def test_constant_column_is_standardized_to_zero():
    stats = make_stats([np.tile([0.0, 0.1, 1e9], (30, 1))] * 3)
    assert not stats.standardize_(th.ones(1, 3)).any()


def test_outlier_has_bounded_effect():
    samples = np.random.default_rng(0).random((256, 1))
    reference = make_stats([samples])
    samples[40] = 1e9
    stats = make_stats([samples])
    assert stats.center.item() == pytest.approx(reference.center.item(), abs=0.1)
    assert stats.inverse_scale.item() > 0.5 * reference.inverse_scale.item()
    assert stats.standardize_(th.tensor([[1e9], [-1e9]])).tolist() == [[CONFIG.max_input], [-CONFIG.max_input]]


def test_scale_of_absent_indicator_does_not_decay_to_zero():
    stats = make_stats([np.eye(100, 1), *[np.zeros((100, 1))] * 50])
    assert stats.inverse_scale.item() == pytest.approx(CONFIG.max_input)


def test_learned_columns_have_at_least_median_scale():
    samples = np.array([[-1.0], [1.0]]) * [0, 1e-6, 2, 4]
    assert make_stats([samples], is_learned=True).inverse_scale.tolist() == [0.5, 0.5, 0.5, 0.25]


def test_loaded_state_continues_identically_and_other_shape_is_ignored():
    first, second = np.random.default_rng(0).normal(size=(2, 20, 3))
    loaded, other_shape, state = make_stats([second]), make_stats([second[:5, :2]]), make_stats([first]).state_dict()
    loaded.load_state_dict(state)
    loaded.update(th.as_tensor(second).float(), 20)
    assert th.equal(loaded.standardize_(th.ones(3)), make_stats([first, second]).standardize_(th.ones(3)))
    other_shape.load_state_dict(state)
    assert other_shape.count == 5
