"""A rollout as PPO's callbacks know it."""

from collections.abc import Callable, Generator
from copy import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

COMPUTED_FIELDS = "values", "log_probs", "advantages", "returns"


class _EvaluatedField:
    """A field of :class:`RolloutBufferView` whose missing rows are computed when it is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: "RolloutBufferView", owner: type | None = None) -> np.ndarray:
        buffer.evaluate_new_steps()
        return vars(buffer)[self._name]

    def __set__(self, buffer: "RolloutBufferView", values: np.ndarray) -> None:
        vars(buffer)[self._name] = values


class RolloutBufferView(RolloutBuffer):
    """
    SB3's rollout buffer, whose observations, actions and rewards are views of a ``StepTable``.

    ``values``, ``log_probs``, ``advantages`` and ``returns`` are computed when the rollout is full. Before that, the
    first two are computed for the steps so far whenever they are read.
    """

    values: Any = _EvaluatedField()
    log_probs: Any = _EvaluatedField()
    evaluate_rows: Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]
    """Maps rows, and the position of the first, to their values and log-probabilities."""
    update_returns: Callable[[], None]
    """Sets ``advantages`` and ``returns`` from the present rewards."""
    _n_evaluated = 0

    def attach(self, rows: np.ndarray, pos: int) -> None:
        """
        :param rows: The rollout's rows, as an array of (time, environment)
        :param pos: How many of its vector steps have been collected
        """
        self.buffer_size, self.n_envs = rows.shape
        self.pos, self.full, self._rows, self._n_evaluated = pos, False, rows, 0
        self.set_observations(rows["observations"])
        self.actions, self.rewards = rows["actions"], rows["rewards"]
        for name in COMPUTED_FIELDS:
            setattr(self, name, np.zeros(rows.shape))

    def evaluate_new_steps(self) -> None:
        """Fill ``values`` and ``log_probs`` up to ``pos``. Those of the whole rollout are the estimator's to set."""
        start, fields = self._n_evaluated, vars(self)
        if start < self.pos < self.buffer_size:
            steps = slice(start, self.pos)
            fields["values"][steps], fields["log_probs"][steps] = self.evaluate_rows(self._rows[steps], start)
            self._n_evaluated = self.pos

    @property
    def episode_starts(self) -> np.ndarray:
        return (self._rows["episode_steps"] == 0).astype(np.float32)

    @episode_starts.setter
    def episode_starts(self, values: np.ndarray) -> None:
        """SB3 assigns this field when it resets or flattens the buffer. It always follows the table."""

    def set_observations(self, observations: np.ndarray) -> None:
        """:param observations: Packed by an ``ObservationFormat``"""
        self.observations = observations.reshape(self.buffer_size, self.n_envs, *self.obs_shape)

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        # The arguments would miss the time limits, whose bootstrap PPO adds to its rewards
        self.update_returns()

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        # SB3 flattens the fields in place, and training still needs their shapes
        flat = copy(self)
        flat.observations = copy(self.observations)
        for name in COMPUTED_FIELDS:
            setattr(flat, name, getattr(self, name).astype(np.float32))
        return super(RolloutBufferView, flat).get(batch_size)


class DictRolloutBufferView(RolloutBufferView, DictRolloutBuffer):  # type: ignore[misc]
    """The same for ``Dict`` observations."""

    def set_observations(self, observations: np.ndarray) -> None:
        shape = (self.buffer_size, self.n_envs)
        self.observations = {key: observations[key].reshape(*shape, *part) for key, part in self.obs_shape.items()}


def make_rollout_buffer(observation_space: spaces.Space, action_space: spaces.Space) -> RolloutBufferView:
    if isinstance(observation_space, spaces.Dict):
        return DictRolloutBufferView(0, observation_space, action_space, device="cpu")
    return RolloutBufferView(0, observation_space, action_space, device="cpu")
