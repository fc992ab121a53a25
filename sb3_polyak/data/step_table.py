"""The steps that have been collected and not yet trained on, on the host."""

from typing import Any, NamedTuple

import numpy as np

from sb3_polyak.networks.action_heads import ActionHead
from sb3_polyak.observations import ObservationFormat


class Transitions(NamedTuple):
    """Arrays with one row per step. Observations are packed by an ``ObservationFormat``."""

    observations: np.ndarray
    masks: np.ndarray
    """The legal actions. It has no columns if the environment has no masks."""
    context: np.ndarray
    """The environment's index, and the step within the episode."""
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    log_probs: np.ndarray
    """Of the action under the twin that took it. Infinite if it was no independent sample of that, or is unknown."""
    next_observations: np.ndarray
    next_masks: np.ndarray
    """After the end of an episode, those of the next episode's first state."""
    strides: np.ndarray
    """The distance to the row that continues the episode, or 0 if none does."""


def concatenate_transitions(parts: list[Transitions]) -> Transitions:
    return Transitions(*map(np.concatenate, zip(*parts, strict=True)))


class StepTable:
    """
    A structured array of shape (time, environment), whose last row holds only the present states.

    Times are absolute: a row keeps its time when earlier rows are dropped.
    """

    def __init__(self, observation_format: ObservationFormat, head: ActionHead):
        self.format, self._head = observation_format, head
        self.first_time = self.time = 0
        self.terminal_observations: dict[tuple[int, int], np.ndarray] = {}
        """Of truncated episodes, and with relabeled goals of terminated ones too, by time and environment."""
        self.data = np.zeros((1, 0), self.get_row_dtype(has_masks=False))

    def get_row_dtype(self, has_masks: bool) -> np.dtype:
        fields: list[Any] = [
            ("rewards", np.float64),
            ("episode_steps", np.int64),
            ("actions", self._head.action_dtype, (self._head.n_components,)),
            ("observations", self.format.dtype, self.format.shape),
            ("masks", bool, (self._head.n_params if has_masks else 0,)),
            *((name, bool) for name in ("terminated", "truncated", "is_exploratory")),
        ]
        return np.dtype(fields, align=True)

    @property
    def n_envs(self) -> int:
        return self.data.shape[1]

    @property
    def has_masks(self) -> bool:
        return self.data["masks"].shape[-1] > 0

    @property
    def length(self) -> int:
        """The number of vector steps that the table holds."""
        return self.time - self.first_time

    @property
    def present(self) -> np.ndarray:
        """A view of the row of the present states."""
        return self.data[self.length]

    def restart(self, observations: np.ndarray, has_masks: bool) -> None:
        """Drop all steps, and start an episode in each environment."""
        data = np.zeros((1, len(observations)), self.get_row_dtype(has_masks))
        data["observations"][0] = observations
        # One statement, so that Ctrl-C cannot separate them
        self.data, self.first_time, self.terminal_observations = data, self.time, {}

    def drop_before(self, time: int) -> None:
        kept = {key: value for key, value in self.terminal_observations.items() if key[0] >= time}
        self.data, self.first_time, self.terminal_observations = self.data[time - self.first_time :], time, kept

    def get_spare_length(self) -> int:
        return len(self.data) - self.length - 1

    def reserve(self, n_steps: int) -> None:
        """Make sure of space for that many more vector steps. Earlier views may become stale."""
        if self.get_spare_length() < n_steps:
            data = np.zeros((self.length + 1 + n_steps, self.n_envs), self.data.dtype)
            data[: self.length + 1] = self.data[: self.length + 1]
            self.data = data

    def record(
        self,
        actions: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        terminal_observations: dict[int, np.ndarray],
        observations: np.ndarray,
    ) -> None:
        """
        Append one vector step, for which there must be space.

        :param terminal_observations: By the index of each environment whose episode was truncated
        :param observations: The new present states
        """
        row, next_row = self.present, self.data[self.length + 1]
        row["actions"], row["rewards"], row["terminated"] = actions, rewards, dones
        for env_index, observation in terminal_observations.items():
            row["terminated"][env_index], row["truncated"][env_index] = False, True
            self.terminal_observations[self.time, env_index] = observation
        next_row["observations"] = observations
        next_row["episode_steps"] = np.where(dones, 0, row["episode_steps"] + 1)
        self.time += 1

    def get_transitions(self, log_probs: np.ndarray | float = np.inf) -> Transitions:
        """A copy of all steps, in time-major order."""
        rows, next_rows = self.data[: self.length].ravel(), self.data[1 : self.length + 1].ravel()
        next_observations = next_rows["observations"].copy()
        for (time, env_index), observation in self.terminal_observations.items():
            next_observations[(time - self.first_time) * self.n_envs + env_index] = observation[0]
        return Transitions(
            **{name: rows[name].copy() for name in Transitions._fields if name in (rows.dtype.names or ())},
            context=np.column_stack([np.arange(len(rows)) % self.n_envs, rows["episode_steps"]]),
            log_probs=np.where(rows["is_exploratory"], np.inf, log_probs).astype(np.float32),
            next_observations=next_observations,
            next_masks=next_rows["masks"].copy(),
            strides=np.where(rows["terminated"] | rows["truncated"], 0, self.n_envs),
        )

    def state_dict(self) -> dict[str, Any]:
        """The arrays are views. Recorded steps do not change."""
        return {
            "data": self.data[: self.length + 1],
            "first_time": self.first_time,
            "terminal_observations": [[*key, value] for key, value in self.terminal_observations.items()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.data = state["data"].astype(self.get_row_dtype(has_masks=state["data"]["masks"].shape[-1] > 0))
        self.first_time, self.time = state["first_time"], state["first_time"] + len(self.data) - 1
        self.terminal_observations = {(time, index): value for time, index, value in state["terminal_observations"]}


class TransitionView:
    """
    Read-only copies of some steps' fields.

    :param rows: Rows of a ``StepTable``, as a flat array
    """

    def __init__(self, rows: np.ndarray):
        self.rows = rows

    def _get_field(self, name: str) -> np.ndarray:
        values = self.rows[name].copy()
        values.flags.writeable = False
        return values

    @property
    def n_steps(self) -> int:
        return len(self.rows)

    @property
    def observations(self) -> np.ndarray:
        return self._get_field("observations")

    @property
    def actions(self) -> np.ndarray:
        """The raw samples, before clipping."""
        return self._get_field("actions")

    @property
    def rewards(self) -> np.ndarray:
        return self._get_field("rewards")
