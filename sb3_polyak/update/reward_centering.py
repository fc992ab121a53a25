"""Keeps a large constant in the rewards out of the critic's network, without changing the objective."""

from dataclasses import dataclass

import numpy as np

from sb3_polyak.functional.returns import compute_typical_value
from sb3_polyak.functional.statistics import compute_update_rate


@dataclass
class RewardStats:
    """Recency-weighted statistics of all rewards. None is clipped."""

    count: int = 0
    mean: float = 0.0
    mean_absolute_deviation: float = 0.0
    termination_rate: float = 0.0

    def update(self, rewards: np.ndarray, terminated: np.ndarray, recency: float) -> None:
        """:param rewards: An array of (time, environment), as is ``terminated``"""
        self.count += rewards.size
        rate = compute_update_rate(rewards.size, self.count, recency)
        self.mean += rate * (float(rewards.mean()) - self.mean)
        self.termination_rate += rate * (float(terminated.mean()) - self.termination_rate)
        deviation = float(np.abs(rewards - self.mean).mean())
        self.mean_absolute_deviation += rate * (deviation - self.mean_absolute_deviation)

    def compute_centering(self, gamma: float) -> tuple[float, float]:
        """
        What to subtract from every reward, and what to subtract in addition at a termination.

        That is shaping with a constant potential, the typical value, so it lowers all values by that constant. With
        ``gamma=1`` and no termination so far there is no typical value, and values become differential.
        """
        potential = self.compute_potential(gamma)
        return self.mean - gamma * self.termination_rate * potential, gamma * potential

    def compute_potential(self, gamma: float) -> float:
        """The constant that the critic's values lack."""
        return compute_typical_value(self.mean, self.termination_rate, gamma)
