"""Estimators of location, scale and agreement."""

import numpy as np
import torch as th


def sort_columns(samples: th.Tensor) -> th.Tensor:
    """A copy with each column in ascending order. On the CPU, NumPy sorts several times as fast as torch."""
    return th.from_numpy(np.sort(samples.numpy(force=True), axis=0)) if samples.is_cpu else samples.sort(dim=0).values


def winsorize(samples: th.Tensor, quantile: float, factor: float) -> tuple[th.Tensor, th.Tensor]:
    """
    Clip each column to within ``factor`` extents of its median.

    A column's extent is the ``quantile`` of its nonzero absolute deviations from the median. A few wrong readings
    cannot move it, while a rare indicator, whose other deviations are 0, keeps its full size.

    :return: The clipped samples, and each column's extent, which is 0 for a constant column
    """
    ordered = sort_columns(samples)
    median = ordered[(len(samples) - 1) // 2].clone()
    deviations = ordered.sub_(median).abs_()
    # The largest deviations are at the two ends of a sorted column
    n_largest = int((1 - quantile) * len(samples)) + 2
    largest = sort_columns(th.cat([deviations[:n_largest], deviations[n_largest:][-n_largest:]]))
    ranks = ((1 - quantile) * deviations.sign_().sum(dim=0)).long()
    extent = largest.gather(0, len(largest) - 1 - ranks[None])[0]
    return samples.clamp(median - factor * extent, median + factor * extent), extent


def merge_moments(
    mean: th.Tensor, variance: th.Tensor, new_mean: th.Tensor, new_variance: th.Tensor, rate: th.Tensor | float
) -> tuple[th.Tensor, th.Tensor]:
    """The mean and variance of a mixture in which the new distribution has the weight ``rate``."""
    shift = new_mean - mean
    return mean + rate * shift, (1 - rate) * (variance + rate * shift.square()) + rate * new_variance


def standardize_columns(samples: th.Tensor, weights: th.Tensor) -> th.Tensor:
    """Columns of weighted mean 0 and variance 1. One that varies only by rounding stays near 0."""
    limits = th.finfo(samples.dtype)
    probs = weights / weights.sum().clamp(min=limits.tiny)
    mean = probs @ samples
    centered = samples - mean
    return (
        centered
        / ((probs @ centered.square()).sqrt() + limits.eps**0.5 * mean.abs() + limits.tiny**0.5)
        * (weights > 0)[:, None]
    )


def compute_update_rate(n_new: int, n_total: int, recency: float) -> float:
    """The weight of the newest ``n_new`` of ``n_total`` samples, if sample ``t`` has weight ``t ** (recency - 1)``."""
    return 1 - (1 - n_new / n_total) ** recency


def compute_mixture_weights(log_probs: th.Tensor, fractions: th.Tensor, target_index: int) -> th.Tensor:
    """
    Importance weights ``pi_target / sum_k fractions[k] * pi_k``, for actions pooled from several policies.

    :param log_probs: Each policy's log-probability of every action, one row per policy
    :param fractions: The fraction of the actions that each policy chose
    :param target_index: The policy to reweight for. No weight exceeds ``1 / fractions[target_index]``.
    """
    relative = (log_probs - log_probs.amax(dim=0)).exp()
    return relative[target_index] / (fractions @ relative)
