"""SB3's step semantics on top of a vector environment."""

import time
from abc import abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_polyak.vec_env.batches import Info, assign_envs, copy_obs, select_envs, split_batch, split_infos
from sb3_polyak.vec_env.env_accessors import EnvAccessor, create_accessor, resolve_indices


class BatchedVecEnv(VecEnv):
    """
    Base class of the adapters. An environment whose episode ends is reset within the same step, and its info gets
    ``terminal_observation``, ``TimeLimit.truncated`` and the ``episode`` statistics of ``Monitor``.

    :param env: The environment to adapt
    """

    actions: Any

    def __init__(self, env: VectorEnv):
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.metadata = {**env.metadata, **self.metadata}
        self._returns = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, dtype=np.int64)
        self._start_time = time.time()
        # An environment's own monitor takes precedence, because an Atari environment is done after every life
        monitors = (Monitor, gym.wrappers.RecordEpisodeStatistics)
        self._monitored = self._accessor.is_wrapped(monitors, resolve_indices(self, None))

    @abstractmethod
    def _restart(self, env_indices: np.ndarray) -> tuple[Any, list[Info]]:
        """
        Start a new episode in some environments, and leave the others unchanged.

        :param env_indices: The environments, in ascending order
        :return: The first observations and the reset infos of those environments alone
        """

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Info]:
        return self.env.reset(seed=seed, options=options)

    def _step_all(self) -> tuple[Any, Any, Any, Any, Info]:
        return self.env.step(self.actions)

    def _split_infos(self, infos: Info, n_envs: int) -> list[Info]:
        return split_infos(infos, n_envs)

    def _get_raw_rewards(self, rewards: np.ndarray, infos: Info) -> np.ndarray:
        """Return the rewards that ``info["episode"]["r"]`` sums."""
        return rewards

    def _select_finished_games(self, env_indices: np.ndarray) -> np.ndarray:
        """Select the environments whose statistics are complete, among those that have just restarted."""
        return env_indices

    def reset(self) -> VecEnvObs:
        seed, options = self._seeds[0], self._options[0]
        if not all(other is options or data_equivalence(other, options) for other in self._options):
            raise ValueError("A vector environment resets all environments with the same options; pass a single dict.")
        # One seed suffices: Sync, Async and EnvPool add the environment's index to it, as SB3 does
        obs, infos = self._reset_all(None if seed is None else int(seed), options or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._split_infos(infos, self.num_envs)
        self._returns[:] = 0
        self._lengths[:] = 0
        return copy_obs(self.observation_space, obs)

    def step_async(self, actions: np.ndarray) -> None:
        space = self.action_space
        if isinstance(space, (gym.spaces.Dict, gym.spaces.Tuple)):
            # A `VecEnv` gets one dict or tuple per environment, and Gymnasium one array per leaf
            batch: Any = create_empty_array(space, self.num_envs)
            self.actions = concatenate(space, actions, batch)
        else:
            self.actions = np.asarray(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, batched_infos = self._step_all()
        obs = copy_obs(self.observation_space, obs)
        infos = self._split_infos(batched_infos, self.num_envs)
        dones = np.logical_or(terminated, truncated)
        self._returns += self._get_raw_rewards(rewards, batched_infos)
        self._lengths += 1
        rewards = np.array(rewards, dtype=np.float32)

        env_indices = dones.nonzero()[0]
        if env_indices.size:
            timeouts = np.logical_not(terminated[env_indices]).tolist()
            self._begin_next_episodes(env_indices, obs, infos)
            self._report_episodes(env_indices, timeouts, infos)
        return obs, rewards, dones, infos

    def _begin_next_episodes(self, env_indices: np.ndarray, obs: Any, infos: list[Info]) -> None:
        """Move the terminal observations into ``infos``, and replace them in ``obs`` by the reset observations."""
        first_obs, reset_infos = self._restart(env_indices)
        last_obs = split_batch(select_envs(obs, env_indices))
        for env_index, last, reset_info in zip(env_indices.tolist(), last_obs, reset_infos, strict=True):
            infos[env_index]["terminal_observation"] = last
            self.reset_infos[env_index] = reset_info
        assign_envs(obs, env_indices, first_obs)

    def _report_episodes(self, env_indices: np.ndarray, timeouts: list[bool], infos: list[Info]) -> None:
        """Write ``TimeLimit.truncated`` and the episode statistics into ``infos``."""
        elapsed = round(time.time() - self._start_time, 6)
        for env_index, timeout in zip(env_indices.tolist(), timeouts, strict=True):
            infos[env_index]["TimeLimit.truncated"] = timeout
        env_indices = self._select_finished_games(env_indices)
        returns, lengths = self._returns[env_indices].round(6).tolist(), self._lengths[env_indices].tolist()
        for env_index, episode_return, length in zip(env_indices.tolist(), returns, lengths, strict=True):
            if not self._monitored[env_index]:
                # Statistics from an inner wrapper take precedence, because they may precede reward scaling
                infos[env_index].setdefault("episode", {"r": episode_return, "l": length, "t": elapsed})
        self._returns[env_indices] = 0
        self._lengths[env_indices] = 0

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> list[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            return [None] * self.num_envs
        return list(self.env.render())  # type: ignore[arg-type]

    @property
    def _accessor(self) -> EnvAccessor:
        return create_accessor(self.env)

    def has_attr(self, attr_name: str) -> bool:
        return self._accessor.has(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._accessor.get(attr_name, resolve_indices(self, indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._accessor.set(attr_name, value, resolve_indices(self, indices))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._accessor.call(method_name, method_args, method_kwargs, resolve_indices(self, indices))

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        env_indices = resolve_indices(self, indices)
        if wrapper_class is Monitor:
            # SB3 uses this to check that `info["episode"]` is reliable
            return [True] * len(env_indices)
        return self._accessor.is_wrapped((wrapper_class,), env_indices)
