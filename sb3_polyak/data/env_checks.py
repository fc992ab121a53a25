"""Copies and validates the environment's outputs, so that an invalid value cannot reach the weights."""

import math
from typing import Any, NoReturn

import numpy as np
from sb3_contrib.common.maskable.utils import EXPECTED_METHOD_NAME, get_action_masks, is_masking_supported
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_polyak.observations import ObservationFormat


def _raise_invalid_value(env_index: int, step: int, description: str) -> NoReturn:
    raise ValueError(f"Invalid value from environment {env_index} at step {step}: the {description}.")


def read_observations(
    observation_format: ObservationFormat, observations: Any, step: int, normalizer: VecNormalize | None = None
) -> np.ndarray:
    """Return a packed copy of ``observations``, or raise ``ValueError`` naming the environment and ``step``."""
    packed = observation_format.pack(observations)
    if invalid_value := observation_format.find_invalid_value(packed):
        if normalizer is not None:
            # One invalid value corrupts the running statistics, and so every environment: check the raw values first
            read_observations(ObservationFormat(normalizer.venv.observation_space), normalizer.get_original_obs(), step)
        env_index, description = invalid_value
        _raise_invalid_value(env_index, step, description)
    return packed


def read_rewards(rewards: np.ndarray, step: int, normalizer: VecNormalize | None = None) -> np.ndarray:
    """Return unnormalized float64 rewards: normalized ones drift, which would appear as a gap between the twins."""
    if normalizer is not None:
        original = normalizer.get_original_reward()
        # Preserve what outer wrappers and callbacks added after the normalization
        added = normalizer.unnormalize_reward(rewards - normalizer.normalize_reward(original))
        rewards = read_rewards(original, step) + added
    rewards = np.array(rewards, dtype=np.float64)
    if not math.isfinite(rewards.dot(rewards)) and not np.isfinite(rewards).all():
        env_index = int(np.isfinite(rewards).argmin())
        _raise_invalid_value(env_index, step, f"reward is {rewards[env_index]}, which is not finite")
    return rewards


def read_terminal_observations(
    observation_format: ObservationFormat,
    done_indices: list[int],
    infos: list[dict],
    step: int,
    normalizer: VecNormalize | None = None,
) -> dict[int, np.ndarray]:
    """
    Return the terminal observation of each truncated episode, as a packed batch of one, by environment index.

    The terminal observation of a terminated episode is never used.

    :param done_indices: The indices of the environments whose episodes ended at this step
    :param normalizer: If given, the observations are unnormalized
    """
    # As in SB3, a truncation without a terminal observation counts as a termination
    truncated_indices = [index for index in done_indices if infos[index].get("TimeLimit.truncated", False)]
    env_indices = [index for index in truncated_indices if infos[index].get("terminal_observation") is not None]
    if not env_indices:
        return {}
    packed = observation_format.pack_list([infos[index]["terminal_observation"] for index in env_indices])
    if invalid_value := observation_format.find_invalid_value(packed):
        batch_index, description = invalid_value
        _raise_invalid_value(env_indices[batch_index], step, f"terminal {description}")
    if normalizer is not None:
        packed = observation_format.pack(normalizer.unnormalize_obs(observation_format.unpack(packed)))
    return {env_index: packed[index : index + 1].copy() for index, env_index in enumerate(env_indices)}


def has_masks(env: VecEnv) -> bool:
    """Return True if ``env`` has sb3-contrib's ``action_masks``. Like PPO, accept a ``VecEnv`` without ``get_attr``."""
    try:
        if not is_masking_supported(env):
            return False
        # `VecEnv.has_attr` is True whenever `get_attr` returns, and a custom `get_attr` may return None
        overrides_has_attr = type(env.unwrapped).has_attr is not VecEnv.has_attr
        return overrides_has_attr or any(method is not None for method in env.get_attr(EXPECTED_METHOD_NAME) or ())
    except (AttributeError, NotImplementedError):
        return False


def read_masks(env: VecEnv, choice_sizes: np.ndarray, step: int) -> np.ndarray:
    """
    Return the boolean action masks, of shape (n_envs, ``choice_sizes.sum()``).

    :param choice_sizes: The number of options in each action dimension, of which at least one must be legal
    """
    masks = get_action_masks(env).astype(bool).reshape(env.num_envs, -1)
    if masks.shape[1] != choice_sizes.sum():
        description = f"action mask has {masks.shape[1]} entries, but {env.action_space} requires {choice_sizes.sum()}"
        _raise_invalid_value(0, step, description)
    has_legal_action = np.logical_or.reduceat(masks, np.cumsum(choice_sizes) - choice_sizes, axis=1).all(axis=1)
    if not has_legal_action.all():
        _raise_invalid_value(int(has_legal_action.argmin()), step, "action mask allows no legal action")
    return masks
