"""Paper mode's rollouts: a batch of whole episodes for each twin."""

from typing import Any

import numpy as np

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.episode_buffer import EpisodeBuffer, Episodes, compute_n_episodes
from sb3_polyak.data.scheduler import RolloutConfig, RolloutScheduler
from sb3_polyak.data.step_table import StepTable


class EpisodeScheduler(RolloutScheduler):
    """
    An episode is assigned to a twin when it starts, before anything is known of it.

    An environment cannot pause. A spare one runs the leader: first for its next batch, the reserve, then unscored.
    """

    is_off_policy = False

    def __init__(self, table: StepTable, n_policies: int, rollout_config: RolloutConfig, config: LearnerConfig):
        super().__init__(table, n_policies, rollout_config, config)
        self.rollout_buffer = Episodes([], table.data.dtype)
        self.n_used_steps = 0
        """The steps that have been in the batch of an update."""
        self._moved_index = n_policies - 1
        self._destinations: list[EpisodeBuffer | None] = []
        self.discard()
        self.restart()

    @property
    def buffers(self) -> list[EpisodeBuffer]:
        return self._buffers

    @property
    def is_full(self) -> bool:
        return all(buffer.full for buffer in self._buffers)

    @property
    def _min_episodes(self) -> int:
        return int(self.rollout_config.n_episodes or self.config.default_n_episodes)

    @property
    def _min_steps(self) -> int:
        return int(self.rollout_config.n_steps or 0) * self.rollout_config.n_envs

    @property
    def _target_steps(self) -> int:
        return self.config.default_batch_steps if self.rollout_config.n_steps is None else self._min_steps

    def _make_buffer(self, policy_index: int, quota: int, min_steps: int) -> EpisodeBuffer:
        return EpisodeBuffer(self.table.data.dtype, policy_index, quota, min_steps)

    def discard(self) -> None:
        # No episode length is known yet, so the first batches grow to their size
        self._buffers = [self._make_buffer(i, self._min_episodes, self._target_steps) for i in range(self.n_policies)]
        self._reserve = self._make_buffer(0, 0, 0)
        self._destinations = [None] * len(self._destinations)

    def restart(self) -> None:
        for buffer in (*self._buffers, self._reserve):
            buffer.n_started = len(buffer.episode_rows)
        n_envs = self.table.n_envs
        self.policy_indices = np.zeros(n_envs, np.int64)
        self._start_times = np.full(n_envs, self.table.time)
        self._destinations, self._unassigned = [None] * n_envs, list(range(n_envs))

    def open(self) -> None:
        self.rollout_buffer.episode_rows = self._buffers[self._moved_index].episode_rows

    def _claim_buffer(self) -> EpisodeBuffer | None:
        """The buffer for the episode that starts now, if any needs one."""
        neediest = max(self._buffers, key=lambda buffer: buffer.quota - buffer.n_started)
        for buffer in (neediest, self._reserve):
            if buffer.n_started < buffer.quota:
                buffer.n_started += 1
                return buffer
        return None

    def assign_policies(self, leader_index: int) -> bool:
        table = self.table
        if not table.get_spare_length():
            table.drop_before(int(self._start_times.min()))
            self._check_episode_length()
            table.reserve(max(table.length // 2, self.config.min_first_rollout_length))
        env_indices, self._unassigned = self._unassigned, []
        for env_index in env_indices:
            buffer = self._destinations[env_index] = self._claim_buffer()
            self.policy_indices[env_index] = leader_index if buffer is None else buffer.policy_index
        return bool(env_indices)

    def _check_episode_length(self) -> None:
        if self.table.length >= self.config.max_episode_length:
            raise ValueError(
                f"The episode in environment {self._start_times.argmin()} has lasted over "
                f'{self.config.max_episode_length:,} steps, and estimator="gpomdp" can only use whole episodes. Wrap '
                "the environment in gymnasium.wrappers.TimeLimit, whose limit is the paper's horizon H, or use the "
                "default setting, which learns endless tasks."
            )

    def record_step(self, done_indices: list[int]) -> None:
        table = self.table
        self.n_steps += table.n_envs
        for env_index in done_indices:
            if (buffer := self._destinations[env_index]) is not None:
                rows = table.data[self._start_times[env_index] - table.first_time : table.length, env_index]
                buffer.add(rows.copy(), self.config.max_batch_growth)
            self._start_times[env_index], self._destinations[env_index] = table.time, None
        self._unassigned += done_indices

    def get_new_rows(self) -> np.ndarray:
        episode_rows = [rows for buffer in self._buffers if not buffer.n_wins for rows in buffer.episode_rows]
        return Episodes(episode_rows, self.table.data.dtype).rows[:, None]

    def count_used_steps(self) -> int:
        """The steps that have been in a batch, including the present batches."""
        return self.n_used_steps + sum(buffer.n_steps for buffer in self._buffers if not buffer.n_wins)

    def advance(self, moved_index: int, leader_index: int) -> None:
        """The leader keeps its batch until that has won ``renew_after`` times."""
        lengths = np.concatenate([buffer.lengths for buffer in self._buffers])
        quota = max(self._min_episodes, compute_n_episodes(self._target_steps, lengths, self.config.max_batch_growth))
        self.n_used_steps, self._moved_index = self.count_used_steps(), moved_index
        self.n_rollouts += 1
        self._buffers[moved_index] = self._make_buffer(moved_index, quota, self._min_steps)
        if self._reserve.policy_index == moved_index or self._reserve.n_started == 0:
            self._reserve = self._make_buffer(leader_index, quota, self._min_steps)
        self._buffers[leader_index].n_wins += leader_index != moved_index
        if self._buffers[leader_index].n_wins >= self.rollout_config.renew_after:
            self._buffers[leader_index] = self._reserve
            self._reserve = self._make_buffer(leader_index, quota, self._min_steps)
        # An episode that the moved twin began runs to its end, unscored
        for env_index in np.flatnonzero(self.policy_indices == moved_index):
            self._destinations[env_index] = None

    def get_expected_steps(self) -> int:
        n_unfinished = int(np.sum(self.table.time - self._start_times))
        lengths = np.concatenate([buffer.lengths for buffer in self._buffers])
        length = max(lengths.sum() / max(len(lengths), 1), n_unfinished / max(self.table.n_envs, 1), 1)
        return int(sum(max(buffer.quota * length, buffer.min_steps) for buffer in self._buffers)) + n_unfinished

    def state_dict(self) -> dict[str, Any]:
        buffers = [*self._buffers, self._reserve]
        return {
            "table": self.table.state_dict(),
            "buffers": [buffer.state_dict() for buffer in buffers],
            "moved_index": self._moved_index,
            "policy_indices": self.policy_indices.copy(),
            "start_times": self._start_times.copy(),
            "destinations": [[*buffers, None].index(buffer) for buffer in self._destinations],
            "unassigned": list(self._unassigned),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.table.load_state_dict(state["table"])
        buffers = [EpisodeBuffer.from_state_dict(self.table.data.dtype, buffer) for buffer in state["buffers"]]
        *self._buffers, self._reserve = buffers
        self._moved_index, self._unassigned = state["moved_index"], list(state["unassigned"])
        self.policy_indices, self._start_times = state["policy_indices"].copy(), state["start_times"].copy()
        self._destinations = [[*buffers, None][index] for index in state["destinations"]]
