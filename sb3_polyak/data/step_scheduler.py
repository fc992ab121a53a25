"""The default's rollouts: a number of steps that the twins share, wherever the episodes happen to be."""

import math
from typing import Any

import numpy as np

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.rollout_buffer import RolloutBufferView
from sb3_polyak.data.scheduler import RolloutConfig, RolloutScheduler
from sb3_polyak.data.step_table import StepTable, TransitionView


class StepScheduler(RolloutScheduler):
    """
    The twins take alternate environments, and swap them halfway through a rollout.

    So both act at each time and in each environment, and neither a good time nor a good environment decides the leader.
    """

    is_off_policy = True

    def __init__(
        self,
        table: StepTable,
        n_policies: int,
        rollout_config: RolloutConfig,
        config: LearnerConfig,
        rollout_buffer: RolloutBufferView,
    ):
        super().__init__(table, n_policies, rollout_config, config)
        self.rollout_buffer, self.growth = rollout_buffer, config.rollout_growth
        self.length = self.n_episodes = 0
        """The vector steps of the open rollout, or 0 if none is open; and the episodes that have ended."""

    def restart(self) -> None:
        self.length = 0

    def discard(self) -> None:
        self.table.drop_before(self.table.time)
        self.length = 0

    def advance(self, moved_index: int, leader_index: int) -> None:
        self.n_rollouts += 1
        self.discard()

    def compute_length(self) -> int:
        """The vector steps of a rollout that starts now."""
        config, (n_envs, n_episodes, n_steps, *_) = self.config, self.rollout_config
        if n_steps:
            length = int(n_steps)
        else:
            max_size = min(config.max_rollout_size, config.max_rollout_values / self.table.format.size)
            size = max(min(self.growth * self.n_steps, max_size), config.rollout_size)
            length = max(int(size / n_envs), 1 if self.n_rollouts else config.min_first_rollout_length)
        # Two steps per twin are the fewest that give a score and its standard error
        min_steps = 2.0
        if n_episodes:
            episode_length = min(self.n_steps / max(self.n_episodes, 1), config.max_segment_length)
            min_steps = max(min_steps, n_episodes * episode_length)
        return max(length, math.ceil(self.n_policies * min_steps / n_envs))

    @property
    def is_full(self) -> bool:
        return 0 < self.length <= self.table.length

    def open(self) -> None:
        table = self.table
        self.length = self.length or self.compute_length()
        # The buffer is a view of the table, which must therefore not be reallocated during the rollout
        table.reserve(self.length - table.length)
        self.rollout_buffer.attach(table.data[: self.length], table.length)
        self.policy_indices = self._get_policy_indices(table.length)

    def _get_policy_indices(self, time: int | np.ndarray) -> np.ndarray:
        return (np.arange(self.table.n_envs) + self.n_rollouts + (2 * time >= self.length)) % self.n_policies

    def get_acting_indices(self) -> np.ndarray:
        """The twin that took each step so far, as an array of (time, environment)."""
        return self._get_policy_indices(np.arange(self.table.length)[:, None])

    def get_new_rows(self) -> np.ndarray:
        return self.table.data[: self.table.length]

    @property
    def buffers(self) -> list[TransitionView]:
        rows, acting_indices = self.get_new_rows(), self.get_acting_indices()
        return [TransitionView(rows[acting_indices == index]) for index in range(self.n_policies)]

    def assign_policies(self, leader_index: int) -> bool:
        is_halfway = self.table.length == (self.length + 1) // 2
        if is_halfway:
            self.policy_indices = self._get_policy_indices(self.table.length)
        return is_halfway

    def record_step(self, done_indices: list[int]) -> None:
        self.rollout_buffer.pos += 1
        self.n_steps += self.table.n_envs
        self.n_episodes += len(done_indices)

    def get_expected_steps(self) -> int:
        return (self.length or self.compute_length()) * self.rollout_config.n_envs

    def state_dict(self) -> dict[str, Any]:
        return {"table": self.table.state_dict(), "length": self.length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.table.load_state_dict(state["table"])
        self.length = state["length"]
