"""The entry points: adapt an environment that exists, or build one from its id."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_polyak.errors import require
from sb3_polyak.validation import require_integer
from sb3_polyak.vec_env.envpool_adapter import EnvPoolVecEnv, is_envpool, to_pool_seed
from sb3_polyak.vec_env.gymnasium_adapter import GymnasiumVecEnv


def as_vec_env[Env](env: Env) -> Env | VecEnv:
    """
    Adapt a Gymnasium vector environment or an EnvPool to SB3.

    :param env: Any environment
    :return: The adapter, or ``env`` itself if it is of neither kind
    :raises ValueError: If ``env`` is of either kind but cannot be given SB3's semantics
    """
    # A pool is a `VectorEnv` too, so look for it first.
    if is_envpool(env) or (isinstance(env, VectorEnv) and is_envpool(env.unwrapped)):
        return EnvPoolVecEnv(env)
    if isinstance(env, VectorEnv):
        return GymnasiumVecEnv(env)
    return env


def make_native_vec_env(env_id: str, n_envs: int, seed: int | None = None, **kwargs: Any) -> GymnasiumVecEnv:
    """
    Build a task's natively vectorized implementation, or a ``SyncVectorEnv`` if it has none.

    :param env_id: The Gymnasium id
    :param n_envs: The number of environments
    :param seed: The seed of the first reset
    :param kwargs: Passed to ``gymnasium.make_vec``
    :return: The adapted environment
    """
    require_integer(1).check("n_envs", n_envs)
    venv = GymnasiumVecEnv(gym.make_vec(env_id, n_envs, **kwargs))
    if seed is not None:
        venv.seed(seed)
    return venv


def make_envpool_vec_env(env_id: str, n_envs: int, seed: int | None = None, **kwargs: Any) -> EnvPoolVecEnv:
    """
    Build an EnvPool.

    :param env_id: The EnvPool id
    :param n_envs: The number of environments
    :param seed: The seed of the pool; None draws one, where EnvPool would always use the same
    :param kwargs: Passed to ``envpool.make_gymnasium``
    :return: The adapted environment
    """
    require("envpool", "envpool")
    import envpool

    require_integer(1).check("n_envs", n_envs)
    if env_id not in envpool.list_all_envs():
        raise ValueError(f"EnvPool has no task {env_id!r}; envpool.list_all_envs() names those it has.")
    if seed is None:
        seed = int(np.random.randint(np.iinfo(np.int32).max))
    return EnvPoolVecEnv(envpool.make_gymnasium(env_id, num_envs=n_envs, seed=to_pool_seed(seed, n_envs), **kwargs))
