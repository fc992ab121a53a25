import numpy as np
import pytest
import torch as th

from sb3_polyak.functional.statistics import (
    compute_mixture_weights,
    compute_update_rate,
    merge_moments,
    standardize_columns,
    winsorize,
)


@pytest.mark.parametrize("n_samples", [1, 2, 7, 101])
def test_winsorize_equals_sorting_each_column(n_samples):
    rng, quantile, factor = np.random.default_rng(0), 0.75, 1.5
    samples = rng.standard_cauchy((n_samples, 4)) * (rng.random((n_samples, 4)) < [1, 0.5, 0.1, 0])
    clipped, extents = winsorize(th.as_tensor(samples), quantile, factor)
    for index, column in enumerate(samples.T):
        median = np.quantile(column, 0.5, method="lower")
        deviations = np.abs(column[column != median] - median)
        extent = np.quantile(deviations, quantile, method="inverted_cdf") if len(deviations) else 0
        assert extents[index].item() == extent
        assert clipped[:, index].numpy() == pytest.approx(
            median + (column - median).clip(-factor * extent, factor * extent)
        )


def test_winsorize_clips_outlier_and_keeps_rare_indicator():
    samples = th.stack([th.linspace(0, 1, 100), th.zeros(100)], dim=1)
    samples[-1] = th.tensor([9999.0, 1.0])
    clipped, _ = winsorize(samples, 0.9, 8)
    assert 1 < clipped[-1, 0] < 5
    assert clipped[-1, 1] == 1
    assert th.equal(clipped[:-1], samples[:-1])


def test_merged_moments_equal_moments_of_concatenated_samples():
    rng = np.random.default_rng(0)
    old, new = th.as_tensor(rng.normal(1, 2, (30, 3))), th.as_tensor(rng.normal(-5, 1, (10, 3)))
    actual = merge_moments(old.mean(0), old.var(0, correction=0), new.mean(0), new.var(0, correction=0), 10 / 40)
    samples = th.cat([old, new])
    th.testing.assert_close(actual, (samples.mean(0), samples.var(0, correction=0)))


def test_standardize_columns_treats_weights_as_repeat_counts():
    samples = th.as_tensor(np.random.default_rng(0).normal(size=(5, 3)) * [1e-9, 1, 1e9])
    counts = th.tensor([1, 3, 0, 2, 1])
    repeated = samples.repeat_interleave(counts, dim=0)
    expected = (samples - repeated.mean(0)) / repeated.std(0, correction=0) * (counts > 0)[:, None]
    th.testing.assert_close(standardize_columns(samples, counts.double()), expected, rtol=1e-6, atol=0)


def test_standardize_columns_does_not_amplify_rounding_error():
    samples = th.tensor([[1.0, 0.0], [1.0 + th.finfo(th.float32).eps, 0.0]])
    assert standardize_columns(samples, th.ones(2)).abs().max() < 1e-3
    assert not standardize_columns(samples, th.zeros(2)).any()


@pytest.mark.parametrize("recency", [1.0, 2.0, 4.0])
@pytest.mark.parametrize("n_new", [1, 300, 1000])
def test_update_rate_is_weight_of_newest_samples(n_new, recency):
    weights = (np.arange(1000) + 0.5) ** (recency - 1)
    assert compute_update_rate(n_new, 1000, recency) == pytest.approx(weights[-n_new:].sum() / weights.sum(), rel=1e-4)


@pytest.mark.parametrize("log_offset", [0, -5000])
@pytest.mark.parametrize("target_index", [0, 1])
def test_mixture_weights_map_pooled_distribution_to_target_policy(target_index, log_offset):
    probs, fractions = th.tensor([[0.7, 0.3, 0.0], [0.1, 0.4, 0.5]]).double(), th.tensor([0.25, 0.75]).double()
    weights = compute_mixture_weights(probs.log() + log_offset, fractions, target_index)
    th.testing.assert_close(weights * (fractions @ probs), probs[target_index])
