"""Greedy evaluation, from start states that training does not use."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_polyak.base_algorithm import PolicyGradientBase

EVAL_SEED = 1_000_000  # Episode i starts from reset(seed=EVAL_SEED + i), far from the seeds of training.
EVAL_TIME_LIMIT = 10_000  # For tasks that register no time limit, where a greedy policy may never terminate

StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class InfoAsReward(gym.Wrapper):
    """Replaces the reward by ``info[key]``."""

    def __init__(self, env: gym.Env, key: str) -> None:
        super().__init__(env)
        self._key = key

    def step(self, action: Any) -> StepResult:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, info[self._key], terminated, truncated, info


class SeededEpisodesOnly(gym.Wrapper):
    """Skips simulation after an unseeded reset, so that an environment whose episode has finished costs no time."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._initial_observation, info = self.env.reset(seed=seed, options=options)
        self._is_idle = seed is None
        return self._initial_observation, info

    def step(self, action: Any) -> StepResult:
        return (self._initial_observation, 0.0, False, False, {}) if self._is_idle else self.env.step(action)


def make_single_eval_env(env_id: str, measure: str | None = None, atari: bool = False) -> gym.Env:
    """
    Make an environment that always has a time limit.

    :param measure: The key of ``info`` that replaces the reward, if any.
    :param atari: Whether to apply SB3's Atari wrappers. An episode is still a whole game, with its own score.
    """
    env = gym.make(env_id)
    if atari:
        env = AtariWrapper(env, terminal_on_life_loss=False, clip_reward=False)
    if not (env.spec and env.spec.max_episode_steps):
        env = gym.wrappers.TimeLimit(env, EVAL_TIME_LIMIT)
    return InfoAsReward(env, measure) if measure else env


def make_eval_env(env_id: str, n_episodes: int, measure: str | None = None, atari: bool = False) -> VecEnv:
    """Make the environments for :func:`evaluate_greedy`, one per episode."""
    return DummyVecEnv([lambda: Monitor(SeededEpisodesOnly(make_single_eval_env(env_id, measure, atari)))] * n_episodes)


@contextmanager
def _restore_global_rngs() -> Iterator[None]:
    """Some tasks sample from the global generators, and evaluating them must not affect training."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with th.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@_restore_global_rngs()
def evaluate_greedy(model: BaseAlgorithm, env: VecEnv) -> float:
    """Return the mean raw return of one greedy episode per environment, always from the same start states."""
    env.seed(EVAL_SEED)
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and normalizer.norm_obs:
        env = VecNormalize(env, training=False, norm_reward=False, norm_obs_keys=normalizer.norm_obs_keys)
        env.obs_rms = normalizer.obs_rms
    uses_masks = model.uses_masks(env) if isinstance(model, PolicyGradientBase) else isinstance(model, MaskablePPO)
    evaluate: Callable = evaluate_masked if uses_masks else evaluate_policy
    returns, _ = evaluate(model, env, env.num_envs, deterministic=True, return_episode_rewards=True)
    return float(np.mean(returns))
