"""Gymnasium vector environments, EnvPool and Ray workers as Stable-Baselines3 ``VecEnv``s."""

from sb3_polyak.vec_env.envpool_adapter import EnvPoolVecEnv
from sb3_polyak.vec_env.gymnasium_adapter import GymnasiumVecEnv
from sb3_polyak.vec_env.make import as_vec_env, make_envpool_vec_env, make_native_vec_env
from sb3_polyak.vec_env.ray_vec_env import RayVecEnv

__all__ = ["EnvPoolVecEnv", "GymnasiumVecEnv", "RayVecEnv", "as_vec_env", "make_envpool_vec_env", "make_native_vec_env"]
