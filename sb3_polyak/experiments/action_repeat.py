"""EnvPool's DeepMind Control and Meta-World tasks, under the protocol of TD-MPC2's published results."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_polyak.errors import require
from sb3_polyak.vec_env import EnvPoolVecEnv
from sb3_polyak.vec_env.batches import Info

META_WORLD_PREFIX = "MetaWorld/"
# Simulator steps per episode
CONTROL_EPISODE_LENGTH, META_WORLD_EPISODE_LENGTH = 1000, 200


class ActionRepeatVecEnv(EnvPoolVecEnv):
    """
    A task with flat float32 observations and actions in [-1, 1], whose episodes end only at the time limit.

    In Meta-World, ``info["episode"]["r"]`` is 1 if the episode's last step is a success, else 0. The rewards that
    ``step`` returns are the task's own.

    :param name: EnvPool's task id without its version, such as ``CheetahRun`` or ``MetaWorld/Push``
    :param n_envs: The number of environments
    :param action_repeat: The simulator steps per action. Their rewards are summed.
    """

    def __init__(self, name: str, n_envs: int, action_repeat: int):
        require("envpool", "envpool")
        import envpool

        self._is_meta_world, self._action_repeat = name.startswith(META_WORLD_PREFIX), action_repeat
        task_id = f"{name}-v3" if self._is_meta_world else f"{name}-v1"
        spec_name = type(envpool.make_spec(task_id)).__name__ if task_id in envpool.list_all_envs() else ""
        if not spec_name.startswith(("Dmc", "MetaWorld")):
            raise ValueError(f"EnvPool has no DeepMind Control or Meta-World task {task_id!r}.")
        length = META_WORLD_EPISODE_LENGTH if self._is_meta_world else CONTROL_EPISODE_LENGTH
        if length % action_repeat:
            raise ValueError(f"action_repeat={action_repeat} must divide the episode length of {name}, {length}.")
        super().__init__(envpool.make_gymnasium(task_id, num_envs=n_envs, num_threads=1, max_episode_steps=length))
        self.observation_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(self.observation_space),))
        self.action_space = spaces.Box(-1, 1, self.action_space.shape)

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Info]:
        observations, infos = super()._reset_all(seed, options)
        return _flatten_observations(observations), infos

    def _restart(self, env_indices: np.ndarray) -> tuple[Any, list[Info]]:
        observations, infos = super()._restart(env_indices)
        return _flatten_observations(observations), infos

    def _step_all(self) -> tuple[Any, Any, Any, Any, Info]:
        reward_sums = np.zeros(self.num_envs)
        for _ in range(self._action_repeat):
            observations, rewards, terminated, truncated, infos = super()._step_all()
            reward_sums += rewards
        return _flatten_observations(observations), reward_sums, terminated, truncated, infos

    def _get_raw_rewards(self, rewards: np.ndarray, infos: Info) -> np.ndarray:
        return infos["success"] * (infos["elapsed_step"] >= self._time_limit) if self._is_meta_world else rewards


def _flatten_observations(observations: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
    """Concatenate the entries of a batch of ``Dict`` observations, sorted by key."""
    if not isinstance(observations, dict):
        return observations
    return np.column_stack([array.reshape(len(array), -1) for _, array in sorted(observations.items())])
