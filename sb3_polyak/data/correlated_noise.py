"""Exploration noise that is correlated in time."""

from typing import Any

import numpy as np

from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.action_heads import ActionHead


class CorrelatedNoise:
    """
    Action noise that is white, except in some segments of each environment's time.

    In such a segment a sample is repeated for a duration, and has a scale, that are drawn from wide ranges. The policy
    still shapes every action, so a confident policy is hardly disturbed, and an undecided one travels far.
    """

    def __init__(self, config: LearnerConfig, rng: np.random.Generator):
        self._config, self._rng = config, rng
        self.fraction = 0.0
        """The probability that a new segment is exploratory."""
        self.restart(0)

    def restart(self, n_envs: int) -> None:
        self._time, self._noise = 0, np.zeros((n_envs, 1), np.float32)
        self._repeat_probs, self.scales = np.zeros((n_envs, 1)), np.ones((n_envs, 1), np.float32)

    @property
    def is_exploratory(self) -> np.ndarray:
        return self._repeat_probs[:, 0] > 0

    def sample(self, head: ActionHead) -> np.ndarray:
        config, rng = self._config, self._rng
        noise = head.sample_noise(len(self.scales), rng)
        if not self.fraction:
            return noise
        if self._time % config.max_noise_duration == 0:
            is_exploratory = rng.random(self.scales.shape) < self.fraction
            durations = 2 * (config.max_noise_duration / 2) ** rng.random(self.scales.shape)
            # Half are narrower, to find a narrow peak. None is wider: the policy has set its std by what that risks.
            scales = np.minimum(2 * rng.random(self.scales.shape, np.float32), 1) ** 2
            self._repeat_probs, self.scales = is_exploratory * (1 - 1 / durations), np.where(is_exploratory, scales, 1)
        else:
            np.copyto(noise, self._noise, where=rng.random(self.scales.shape) < self._repeat_probs)
        self._time, self._noise = self._time + 1, noise
        return noise

    def state_dict(self) -> dict[str, Any]:
        return {"time": self._time, "noise": self._noise, "repeat_probs": self._repeat_probs, "scales": self.scales}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._time, self._noise = state["time"], state["noise"]
        self._repeat_probs, self.scales = state["repeat_probs"], state["scales"]
