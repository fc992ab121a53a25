"""The registry of algorithms for the experiments."""

import copy
import os
import pkgutil
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_polyak.spaces import get_policy_alias

# Import paths, so that a run's settings can be written to JSON and sent to another process
ALGORITHMS = {
    "twin_polyak_pg": "sb3_polyak:TwinPolyakPG",
    "twin_polyak_pg_paper": "sb3_polyak:TwinPolyakPG.paper",
    "policy_gradient": "sb3_polyak:PolicyGradient",
    **{name.lower(): f"stable_baselines3:{name}" for name in ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3")},
    **{name.lower(): f"sb3_contrib:{name}" for name in ("ARS", "CrossQ", "QRDQN", "TQC", "TRPO")},
    "maskable_ppo": "sb3_contrib:MaskablePPO",
    "recurrent_ppo": "sb3_contrib:RecurrentPPO",
    **{f"sbx_{name.lower()}": f"sbx:{name}" for name in ("DQN", "PPO", "SAC")},
}
NORMALIZED = "_normalized"  # Suffix for any algorithm name, which adds VecNormalize
# One thread and synchronous dispatch, so that timings include all work. JAX reads these on import.
JAX_SETTINGS = {"JAX_PLATFORMS": "cpu", "NPROC": "1", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false"}


def get_import_path(algorithm: str) -> str:
    if (name := algorithm.removesuffix(NORMALIZED)) not in ALGORITHMS:
        raise ValueError(f"Unknown algorithm {algorithm!r}. Choose from {', '.join(ALGORITHMS)}.")
    return ALGORITHMS[name]


def is_package_algorithm(algorithm: str) -> bool:
    return get_import_path(algorithm).startswith("sb3_polyak:")


def get_single_env_arguments(algorithm: str, n_envs: int) -> dict[str, Any]:
    """Return the arguments that give a baseline the batch size or update-to-data ratio that it has at ``n_envs=1``."""
    name = algorithm.removesuffix(NORMALIZED).removeprefix("sbx_")
    if name in ("maskable_ppo", "ppo", "trpo"):
        return {"n_steps": max(2048 // n_envs, 1)}
    return {"gradient_steps": n_envs} if name in ("crossq", "ddpg", "dqn", "qrdqn", "sac", "td3", "tqc") else {}


def build_model(algorithm: str, env: VecEnv, seed: int, arguments: dict[str, Any]) -> BaseAlgorithm:
    """Build a model on the CPU, with the policy that suits the observations."""
    policy = get_policy_alias(env.observation_space)
    if algorithm.startswith("recurrent_"):
        policy = policy.replace("Policy", "LstmPolicy")
    if algorithm.startswith("sbx_"):
        os.environ.update(JAX_SETTINGS)
    if algorithm.endswith(NORMALIZED):
        env = _normalize(env, arguments.get("gamma", 0.99))
    # SB3 mutates `policy_kwargs`, which would change the run's cache key
    arguments = {"policy": policy, "device": "cpu"} | copy.deepcopy(arguments)
    return pkgutil.resolve_name(get_import_path(algorithm))(env=env, seed=seed, **arguments)


def _normalize(env: VecEnv, gamma: float) -> VecNormalize:
    # VecNormalize rejects discrete observations, and SB3's policies scale images themselves
    def is_vector(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and not is_image_space(space)

    space = env.observation_space
    if isinstance(space, spaces.Dict):
        return VecNormalize(env, gamma=gamma, norm_obs_keys=[key for key in space.spaces if is_vector(space[key])])
    return VecNormalize(env, gamma=gamma, norm_obs=is_vector(space))
