"""EnvPool as a ``VecEnv``. EnvPool is optional, so nothing here imports it."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_polyak.vec_env.base import BatchedVecEnv
from sb3_polyak.vec_env.batches import Info, split_infos
from sb3_polyak.vec_env.env_accessors import resolve_indices
from sb3_polyak.vec_env.envpool_spaces import get_action_space, get_observation_space

# Every pool reports these. Dropping them avoids a Python loop over environments on simple tasks.
_INTERNAL_INFO_KEYS = ("env_id", "players", "elapsed_step")
# `envpool.make` sets these on the pool; they are no part of its spec.
_RENDER_SETTINGS = ("_render_mode", "_render_env_id", "_render_width", "_render_height", "_render_camera_id")


def is_envpool(env: object) -> bool:
    """
    Return True if ``env`` is an EnvPool.

    :param env: Any object
    """
    # There can be no pool before its module has been imported
    module = sys.modules.get("envpool.python.envpool")
    return module is not None and isinstance(env, module.EnvPoolMixin)


def to_pool_seed(seed: int, n_envs: int) -> int:
    """
    Reduce a seed to the range where every environment's ``seed + index`` is an int32, as EnvPool requires.

    :param seed: A seed of any size
    :param n_envs: The number of environments
    """
    return int(seed) % (2**31 - n_envs)


class EnvPoolVecEnv(BatchedVecEnv):
    """
    An EnvPool as a ``VecEnv``.

    A pool takes its seed at construction only, so the first ``reset`` after ``seed`` replaces ``self.env`` with a new
    pool of the same configuration.

    :param env: A synchronous, single-player pool with the Gymnasium interface, scalar rewards and next-step autoreset
    :raises ValueError: For any other pool
    """

    env: Any

    def __init__(self, env: Any):
        if isinstance(env, VectorWrapper):
            raise ValueError(
                f"Pass the EnvPool without {type(env).__name__}, and put VecEnv wrappers around as_vec_env(pool). "
                "The adapter records episode statistics itself."
            )
        if not isinstance(env, VectorEnv):
            raise ValueError("Only EnvPool's Gymnasium interface can be adapted: use envpool.make_gymnasium.")
        self._check_config(env)
        super().__init__(env)
        self.observation_space, self.action_space = get_observation_space(env), get_action_space(env)
        self._clips_rewards = self.env.config.get("reward_clip", False)
        # BabyAI's 0 means that the level sets its own limit
        limit = self.env.config["max_episode_steps"]
        self._time_limit = limit if limit > 0 else np.inf
        self._episodic_life = self.env.config.get("episodic_life", False)
        # Each environment's `elapsed_step` at its last restart, which is 0 after a game over
        self._game_steps = np.zeros(self.num_envs, dtype=np.int64)

    @staticmethod
    def _check_config(pool: Any) -> None:
        if pool.is_async:
            raise ValueError("A VecEnv steps all its environments together: build the EnvPool without batch_size.")
        if pool.config["max_num_players"] != 1:
            raise ValueError("A VecEnv has one agent per environment, but this EnvPool has several players.")
        if pool.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            raise ValueError(
                "This EnvPool has auto_reset=True (same-step autoreset), which discards terminal observations. "
                "Pass auto_reset=False, or use the task id without '-AutoReset'."
            )
        if hasattr(pool, "reward_space"):
            raise ValueError(
                f"SB3 requires scalar rewards, but this EnvPool has reward vectors of shape {pool.reward_space.shape}. "
                "Use a single-objective task."
            )

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Info]:
        if options:
            raise ValueError("EnvPool takes no reset options.")
        if seed is not None:
            self.env = _recreate_with_seed(self.env, seed)
        return self.env.reset()

    def _step_all(self) -> tuple[Any, Any, Any, Any, Info]:
        obs, rewards, terminated, truncated, infos = self.env.step(self.actions)
        # Each task must enforce the limit itself, and some, such as CliffWalking, do not
        return obs, rewards, terminated, truncated | (infos["elapsed_step"] >= self._time_limit), infos

    def _get_raw_rewards(self, rewards: np.ndarray, infos: Info) -> np.ndarray:
        return infos["reward"] if self._clips_rewards else rewards

    def _restart(self, env_indices: np.ndarray) -> tuple[Any, list[Info]]:
        if self._episodic_life:
            # `reset` would start a new game. The autoreset continues this one, and ignores the action.
            obs, *_, infos = self.env.step(self.actions[env_indices], env_indices)
            self._game_steps[env_indices] = infos["elapsed_step"]
        else:
            obs, infos = self.env.reset(env_indices.astype(np.int32))
        return obs, self._split_infos(infos, len(env_indices))

    def _select_finished_games(self, env_indices: np.ndarray) -> np.ndarray:
        return env_indices[self._game_steps[env_indices] == 0] if self._episodic_life else env_indices

    def _split_infos(self, infos: Info, n_envs: int) -> list[Info]:
        return split_infos({key: value for key, value in infos.items() if key not in _INTERNAL_INFO_KEYS}, n_envs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is EpisodicLifeEnv:
            return [self._episodic_life] * len(resolve_indices(self, indices))
        return super().env_is_wrapped(wrapper_class, indices)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "lives" and self._episodic_life:
            # As `EpisodicLifeEnv` has them
            return [self.reset_infos[env_index]["lives"] for env_index in resolve_indices(self, indices)]
        return super().get_attr(attr_name, indices)

    def get_images(self) -> list[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            return super().get_images()
        return list(self.env.render(env_ids=self.env.all_env_ids))


def _recreate_with_seed(pool: Any, seed: int) -> Any:
    """Build a pool like ``pool`` with another seed."""
    # Per-environment seeds in `env_seed` would override `seed`
    config = pool.spec.config._replace(seed=to_pool_seed(seed, pool.num_envs), env_seed=[])
    new_pool = type(pool)(type(pool.spec)(config))
    for name in _RENDER_SETTINGS:
        if hasattr(pool, name):
            setattr(new_pool, name, getattr(pool, name))
    return new_pool
