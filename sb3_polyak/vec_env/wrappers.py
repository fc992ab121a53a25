"""
Gymnasium's vector wrappers around environments that the adapter restarts.

The adapter resets environments below the wrappers, because they do not support a masked reset:
``NormalizeObservation`` raises, while ``RecordEpisodeStatistics`` and ``NormalizeReward`` clear all their state.
This is correct only for wrappers whose state is known.
"""

import time
from typing import Any

import numpy as np
from gymnasium import vector
from gymnasium.vector import VectorEnv, VectorObservationWrapper, VectorWrapper
from gymnasium.wrappers.vector import (
    DictInfoToList,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    VectorizeTransformObservation,
)

_SUPPORTED_WRAPPERS = (
    VectorWrapper,
    VectorObservationWrapper,
    vector.VectorActionWrapper,
    vector.VectorRewardWrapper,
    VectorizeTransformObservation,
    DictInfoToList,
    RecordEpisodeStatistics,
)


def list_wrappers(env: VectorEnv) -> list[VectorWrapper]:
    """
    List the vector wrappers of an environment, outermost first.

    :param env: A vector environment, wrapped or not
    """
    return [env, *list_wrappers(env.env)] if isinstance(env, VectorWrapper) else []


def inherits_step_and_reset(env: VectorEnv, cls: type[VectorEnv]) -> bool:
    """
    Return True if an environment or a wrapper inherits ``step`` and ``reset`` unchanged from ``cls``.

    :param env: The environment or the wrapper
    :param cls: The class whose behaviour is known
    """
    return type(env).step is cls.step and type(env).reset is cls.reset


def check_wrappers(wrappers: list[VectorWrapper]) -> None:
    """
    Raise ``ValueError`` for a wrapper whose state would be wrong after a reset below it.

    :param wrappers: The wrappers of an environment that does not reset in the same step
    """
    for wrapper in wrappers:
        name = type(wrapper).__name__
        if isinstance(wrapper, NormalizeObservation | NormalizeReward):
            raise ValueError(
                f"The vector wrapper {name} does not support resetting individual environments. "
                "Remove it, and use VecNormalize(as_vec_env(env)) instead."
            )
        if not any(inherits_step_and_reset(wrapper, cls) for cls in _SUPPORTED_WRAPPERS):
            raise ValueError(
                f"The vector wrapper {name} overrides step() or reset(), so it may not support resetting individual "
                "environments. Use autoreset_mode=AutoresetMode.SAME_STEP, wrap each environment instead, "
                "or put a VecEnvWrapper around as_vec_env(env)."
            )


def restart_wrappers(wrappers: list[VectorWrapper], env_indices: np.ndarray, obs: Any) -> Any:
    """
    Update the wrappers' state after a reset below them.

    :param wrappers: Wrappers that passed ``check_wrappers``, outermost first
    :param env_indices: The environments that were reset
    :param obs: The unwrapped environment's observations, for all environments
    :return: The observations as the outermost wrapper returns them
    """
    for wrapper in reversed(wrappers):
        if isinstance(wrapper, VectorObservationWrapper):
            obs = wrapper.observations(obs)
        if isinstance(wrapper, RecordEpisodeStatistics):
            # Otherwise it treats the next step as the autoreset and does not count it.
            wrapper.prev_dones = np.zeros_like(wrapper.prev_dones)
            wrapper.episode_returns[env_indices] = 0
            wrapper.episode_lengths[env_indices] = 0
            wrapper.episode_start_times[env_indices] = time.perf_counter()
    return obs
