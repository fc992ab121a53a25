"""Which twin acts in which environment, and when enough has been collected for an update."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.step_table import StepTable, TransitionView


class RolloutConfig(NamedTuple):
    """The model's arguments that size a rollout, and the training on it."""

    n_envs: int
    n_episodes: int | None
    n_steps: int | None
    renew_after: int
    replay_ratio: float | None = None


class RolloutScheduler(ABC):
    """
    Bookkeeping only: it is told of each vector step, and knows neither the environment nor the policies.

    :param n_policies: 2 for twins, or 1
    """

    policy_indices: np.ndarray
    """The twin that acts in each environment."""
    rollout_buffer: Any
    """The persistent object that callbacks get."""
    is_off_policy: bool
    """Whether steps outlive the weights that collected them, and the statistics of a ``VecNormalize``."""

    def __init__(self, table: StepTable, n_policies: int, rollout_config: RolloutConfig, config: LearnerConfig):
        self.table, self.n_policies, self.rollout_config, self.config = table, n_policies, rollout_config, config
        self.n_steps = self.n_rollouts = 0
        """The steps over all environments, and the rollouts, since the model was built."""

    @property
    def forgetting_weight(self) -> float:
        """
        From 0 to 1, how far recent steps should be preferred to older ones.

        Many environments run through their first episodes in step, so their recent steps cover only one part of those.
        """
        n_envs = self.rollout_config.n_envs
        return min(self.n_steps / n_envs / min(n_envs**2 / 2, 2 * self.config.max_segment_length), 1.0)

    def scale_recency(self, recency: float) -> float:
        """A recency exponent, moved toward the 1 of uniform weights."""
        return 1 + (recency - 1) * self.forgetting_weight

    @property
    @abstractmethod
    def is_full(self) -> bool:
        """Whether an update is due."""

    @property
    @abstractmethod
    def buffers(self) -> Sequence[TransitionView]:
        """Each twin's steps for the coming update."""

    @abstractmethod
    def restart(self) -> None:
        """Record that every environment has been reset."""

    @abstractmethod
    def discard(self) -> None:
        """Leave the steps so far out of the coming update."""

    @abstractmethod
    def open(self) -> None:
        """Prepare to start a rollout, or to continue one."""

    @abstractmethod
    def assign_policies(self, leader_index: int) -> bool:
        """Set ``policy_indices`` for the next vector step, and reserve space. Return whether they may have changed."""

    @abstractmethod
    def record_step(self, done_indices: list[int]) -> None:
        """Record that the table has one more vector step, which ended these environments' episodes or games."""

    @abstractmethod
    def get_new_rows(self) -> np.ndarray:
        """The rollout's steps that no earlier update has used, as an array of (time, sequence)."""

    @abstractmethod
    def advance(self, moved_index: int, leader_index: int) -> None:
        """Go on to the next rollout, after an update that moved this twin."""

    @abstractmethod
    def get_expected_steps(self) -> int:
        """About how many steps will be held by the time of the next update, at the least."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The unfinished rollout. Later changes leave it alone."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""
