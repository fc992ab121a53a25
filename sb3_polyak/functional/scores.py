"""Estimates of a policy's performance, and the gap between the twins."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A relative difference below this is rounding error
TIE_TOLERANCE = 1e-12


class Score(NamedTuple):
    """An estimate and its standard error."""

    value: float
    standard_error: float


def compute_mean_score(samples: np.ndarray) -> Score:
    """Return the mean of ``samples``. The standard error of a single sample is undefined, and is reported as 0."""
    n_samples = len(samples)
    return Score(float(samples.mean()), float(samples.std(ddof=1)) / math.sqrt(n_samples) if n_samples > 1 else 0.0)


def compute_paired_scores(samples: np.ndarray, policy_indices: np.ndarray, n_policies: int) -> list[Score]:
    """
    Return each policy's mean of ``samples``, which has the shape (n_steps, n_envs).

    With more than one step the policies share each environment, so each environment's mean is subtracted first: it
    does not depend on the policy.

    :param policy_indices: The index of the policy that collected each sample
    """
    if len(samples) <= 1:
        return [compute_mean_score(samples[policy_indices == index]) for index in range(n_policies)]
    residuals, overall_mean = samples - samples.mean(axis=0), float(samples.mean())
    bessel_correction = math.sqrt(len(samples) / (len(samples) - 1))
    scores = [compute_mean_score(residuals[policy_indices == index]) for index in range(n_policies)]
    return [Score(value + overall_mean, bessel_correction * standard_error) for value, standard_error in scores]


def rank_twins(scores: Sequence[Score], leader_index: int, margin: float = 0.0) -> tuple[int, int]:
    """Return the new leader and follower indices. They swap if the follower leads by ``margin`` standard errors."""
    follower_index = 1 - leader_index
    if compute_gap(scores[follower_index], scores[leader_index], noise_margin=-margin) > 0:
        return follower_index, leader_index
    return leader_index, follower_index


def compute_gap(leader: Score, follower: Score, noise_margin: float) -> float:
    """Return ``leader - follower`` plus ``noise_margin`` standard errors of that difference, or 0 if not positive."""
    gap = leader.value - follower.value + noise_margin * math.hypot(leader.standard_error, follower.standard_error)
    return gap if gap > TIE_TOLERANCE * abs(leader.value) else 0.0
