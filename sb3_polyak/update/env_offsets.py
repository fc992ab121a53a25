"""Differences between the environments' mean rewards that persist across episodes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sb3_polyak.config import LearnerConfig


@dataclass(frozen=True)
class EnvOffsets:
    """
    An analysis of variance of the mean reward per block. A block is the rollouts up to one in which an episode ends.

    The critic reads each environment's offset. One that is only chance would identify the environment to it, and it
    would learn a separate, spurious value for each. Every array has one entry per environment.
    """

    block_total: np.ndarray
    block_length: np.ndarray
    n_blocks: np.ndarray
    mean: np.ndarray
    squared_deviations: np.ndarray

    @classmethod
    def make_empty(cls, n_envs: int) -> Self:
        return cls(*np.zeros((5, n_envs)))

    def add_rollout(self, rewards: np.ndarray, dones: np.ndarray, config: LearnerConfig) -> Self:
        """:param rewards: An array of (time, environment), as is ``dones``"""
        if len(self.mean) != rewards.shape[1]:
            return self.make_empty(rewards.shape[1]).add_rollout(rewards, dones, config)
        total, length = self.block_total + rewards.sum(axis=0), self.block_length + len(rewards)
        has_ended = dones.any(axis=0) | (length >= config.max_segment_length)
        # Welford's update
        n_blocks, deviation = self.n_blocks + has_ended, has_ended * (total / length - self.mean)
        mean = self.mean + deviation / np.maximum(n_blocks, 1)
        squared_deviations = self.squared_deviations + deviation * (total / length - mean)
        return type(self)(total * ~has_ended, length * ~has_ended, n_blocks, mean, squared_deviations)

    def compute_offsets(self, margin: float) -> np.ndarray:
        """Each environment's mean minus that of all, shrunk to 0 within ``margin`` standard errors (James-Stein)."""
        offsets, n_blocks = self.mean - self.mean.mean(), self.n_blocks
        if n_blocks.min() < 2 or not offsets.any():
            return np.zeros_like(offsets)
        error_variance = np.mean(self.squared_deviations / n_blocks / (n_blocks - 1))
        return offsets * max(1 - margin**2 * error_variance / offsets.var(ddof=1), 0)
