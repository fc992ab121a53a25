"""The zoo places ``Monitor`` inside ``env_wrapper``, where it misses the episodes that a wrapper ends."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor


def apply_env_wrapper(env_wrapper: Callable[[gym.Env], gym.Env], monitor: Monitor) -> gym.Env:
    """
    Apply ``env_wrapper``, and report the episodes that it ends, as ``TimeLimit`` does, with their unwrapped returns.

    Otherwise ``evaluate_policy`` would wait indefinitely for ``info["episode"]``. An Atari life is not an episode.
    """
    env = env_wrapper(monitor)
    if not is_wrapped(env, EpisodicLifeEnv):
        # Not another wrapper, because `VecEnv.set_attr` targets the outermost one
        vars(env)["step"] = partial(_step_and_report, env.step, monitor)
    return env


def _step_and_report(step: Callable, monitor: Monitor, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    observation, reward, terminated, truncated, info = step(action)
    if (terminated or truncated) and not monitor.needs_reset:
        elapsed = round(time.time() - monitor.t_start, 6)
        episode = {"r": round(sum(monitor.rewards), 6), "l": len(monitor.rewards), "t": elapsed}
        episode |= {key: info[key] for key in monitor.info_keywords} | monitor.current_reset_info
        if monitor.results_writer:
            monitor.results_writer.write_row(episode)
        info, monitor.rewards = info | {"episode": episode}, []
    return observation, reward, terminated, truncated, info
