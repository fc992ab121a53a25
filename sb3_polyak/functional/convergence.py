"""Tests on a learning curve."""

import math

import numpy as np


def estimate_noise(curve: np.ndarray) -> float:
    """The std of a curve's points about its linear trend. It includes the slow wandering of a policy."""
    times = np.arange(len(curve)) - (len(curve) - 1) / 2
    return float((curve - times * (times @ curve) / (times @ times)).std(ddof=2))


def is_flat(curve: np.ndarray) -> bool:
    """Whether the means of a curve's two halves differ by at most two standard errors."""
    first, second = np.array_split(curve, 2)
    standard_error = estimate_noise(curve) * math.sqrt(1 / len(first) + 1 / len(second))
    return math.isclose(first.mean(), second.mean(), abs_tol=2 * standard_error)


def has_no_trend(curve: np.ndarray, n_groups: int) -> bool:
    """Whether a curve and its ranks are both flat, once averaged over ``n_groups`` consecutive parts."""
    # Rare, huge rewards inflate the noise, and would hide a trend that the ranks still show
    ranks = np.searchsorted(np.sort(curve), curve)
    groups = (np.array_split(series, min(len(curve), n_groups)) for series in (curve, ranks))
    return all(is_flat(np.array([group.mean() for group in parts])) for parts in groups)


def has_improved(early: np.ndarray, late: np.ndarray, margin: float) -> bool:
    """Whether the mean of ``late`` exceeds that of some prefix of ``early`` by ``margin`` standard errors."""
    counts = np.arange(1, len(early) + 1)
    prefix_means = np.cumsum(early) / counts
    standard_errors = late.std() * np.sqrt(1 / counts + 1 / len(late))
    rounding = np.finfo(np.float32).eps * abs(late.mean())
    return bool((late.mean() - prefix_means > margin * standard_errors + rounding).any())
