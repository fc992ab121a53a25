"""How much the default explores, as functions of the steps so far, the action space and measured noise."""

import math

import numpy as np

from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.action_heads import EntropyWeights
from sb3_polyak.update.td_error_stats import TdErrorStats


def compute_size_factor(n_params: int, config: LearnerConfig) -> float:
    """From 1 to 0 as the action distribution's parameters grow in number. Random search only helps among few."""
    return 1 / (1 + (n_params / config.small_task_size) ** 2)


def compute_remaining_fraction(n_steps: int, config: LearnerConfig) -> float:
    """From 1 to 0, how much of ``exploration_horizon`` is left."""
    return max(1 - n_steps / config.exploration_horizon, 0)


def compute_exploration_decay(n_steps: int, n_params: int, config: LearnerConfig) -> float:
    """The factor on the initial exploration."""
    remaining = compute_remaining_fraction(n_steps, config)
    return compute_size_factor(n_params, config) * max(remaining**2, config.min_exploration)


def compute_entropy_weights(
    rewards: np.ndarray, td_errors: TdErrorStats, n_steps: int, n_params: int, config: LearnerConfig
) -> EntropyWeights:
    """
    The weights with ``ent_coef=0``, in the reward's units. Width costs precision, so a Gaussian's addition fades first.

    :param rewards: Of the latest rollout
    """
    decay = compute_exploration_decay(n_steps, n_params, config)
    median_deviation = float(np.median(np.abs(rewards - np.median(rewards))))
    return EntropyWeights(
        relative=max(compute_remaining_fraction(n_steps, config) * config.entropy_coef, config.min_entropy_coef),
        barrier=compute_size_factor(n_params, config) * config.barrier_coef + decay * config.initial_barrier_coef,
        categorical=config.uncertainty_coef * td_errors.std / math.sqrt(n_steps),
        gaussian=config.gaussian_noise_coef * td_errors.mean_absolute,
        narrow_gaussian=config.initial_entropy_coef * decay**2 * median_deviation,
        narrow_std=config.initial_std,
    )
