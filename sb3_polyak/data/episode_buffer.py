"""Paper mode's rollout buffers: whole episodes."""

import math
from typing import Any, Self

import numpy as np

from sb3_polyak.data.step_table import TransitionView
from sb3_polyak.functional.episodes import compute_episode_sums


def compute_n_episodes(n_steps: int, lengths: np.ndarray, max_growth: int) -> int:
    """How many episodes like those seen make about ``n_steps``, but at most ``max_growth`` times as many."""
    return min(math.ceil(n_steps / lengths.mean()), max_growth * len(lengths))


class Episodes(TransitionView):
    """
    Whole episodes, laid end to end.

    :param episode_rows: For each episode, or game of several lives, its rows of a ``StepTable``
    :param row_dtype: The type of those rows
    """

    def __init__(self, episode_rows: list[np.ndarray], row_dtype: np.dtype):
        self.episode_rows, self.row_dtype = episode_rows, row_dtype

    @property
    def rows(self) -> np.ndarray:  # type: ignore[override]
        if not self.episode_rows:
            return np.zeros(0, self.row_dtype)
        # Concatenating structured arrays would compare their fields for every episode
        return np.frombuffer(bytearray().join(rows.tobytes() for rows in self.episode_rows), self.episode_rows[0].dtype)

    @property
    def lengths(self) -> np.ndarray:
        return np.array(list(map(len, self.episode_rows)), np.int64)

    @property
    def n_steps(self) -> int:
        return sum(map(len, self.episode_rows))

    @property
    def returns(self) -> np.ndarray:
        """The undiscounted return of each episode."""
        return compute_episode_sums(self.rewards, self.lengths)

    @property
    def episodes(self) -> list["Episodes"]:
        return [Episodes([rows], self.row_dtype) for rows in self.episode_rows]

    def split_lives(self) -> "Episodes":
        """The same steps, with each life of a game as an episode of its own."""
        rows = self.rows
        return Episodes(np.split(rows, np.flatnonzero(rows["episode_steps"] == 0)[1:]), self.row_dtype)


class EpisodeBuffer(Episodes):
    """
    One twin's batch: the first ``quota`` episodes that start for it, however long they take to finish.

    Their number is fixed before any starts. A batch that closed on a count of steps, or on the first episodes to
    finish, would favor long episodes or short ones, and its mean return would be biased.

    :param quota: The number of episodes to score
    :param min_steps: If those have fewer steps, more episodes are collected, and not scored
    """

    def __init__(self, row_dtype: np.dtype, policy_index: int, quota: int, min_steps: int = 0):
        super().__init__([], row_dtype)
        self.policy_index, self.min_steps = policy_index, min_steps
        self.quota = self.n_scored = quota
        self.n_started = self.n_wins = 0

    @property
    def full(self) -> bool:
        return len(self.episode_rows) >= self.quota

    def get_scored_episodes(self) -> Episodes:
        """The episodes that give an unbiased score."""
        return Episodes(self.episode_rows[: self.n_scored], self.row_dtype).split_lives()

    def add(self, rows: np.ndarray, max_growth: int) -> None:
        self.episode_rows.append(rows)
        if self.full and self.n_steps < self.min_steps:
            self.quota += compute_n_episodes(self.min_steps - self.n_steps, self.lengths, max_growth)

    def state_dict(self) -> dict[str, Any]:
        counters = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        return {**counters, "episode_rows": list(self.episode_rows)}

    @classmethod
    def from_state_dict(cls, row_dtype: np.dtype, state: dict[str, Any]) -> Self:
        buffer = cls(row_dtype, state["policy_index"], state["quota"])
        vars(buffer).update(state, episode_rows=[rows.astype(row_dtype, copy=False) for rows in state["episode_rows"]])
        return buffer
