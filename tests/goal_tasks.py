"""Tasks that are too hard to explore without relabeled goals or demonstrations."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv


class RandomGoalBits(BitFlippingEnv):
    """SB3's task, with a new goal in each episode."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.desired_goal = self._obs_space.sample()
        return self._get_obs(), {}


class Lock(gym.Env):
    """Pays 1 for `length` correct choices of four in a row. A wrong choice terminates the episode."""

    action_space = spaces.Discrete(4)

    def __init__(self, length=20):
        self.observation_space, self.code = (
            spaces.Discrete(length + 1),
            np.random.default_rng(0).integers(4, size=length),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        is_correct = bool(action == self.code[self.position])
        self.position += is_correct
        is_open = self.position == len(self.code)
        return self.position, float(is_open), is_open or not is_correct, False, {"is_success": is_open}


def record_episode(env, get_action, seed=None):
    """Return one episode as a dict of lists."""
    episode = {
        "observations": [env.reset(seed=seed)[0]],
        "actions": [],
        "rewards": [],
        "terminations": [],
        "truncations": [],
    }
    while not any(episode["terminations"][-1:] + episode["truncations"][-1:]):
        action = get_action(episode["observations"][-1])
        observation, *results, _ = env.step(action)
        for values, value in zip(episode.values(), [observation, action, *results], strict=True):
            values.append(value)
    return episode


def compute_success_rate(model, env, n_episodes):
    """Of the greedy policy."""
    n_successes = 0
    for seed in range(n_episodes):
        observation, is_done = env.reset(seed=1000 + seed)[0], False
        while not is_done:
            observation, _, terminated, truncated, info = env.step(model.predict(observation, deterministic=True)[0])
            is_done = terminated or truncated
        n_successes += bool(info["is_success"])
    return n_successes / n_episodes


def get_extra_transitions(model):
    """Return the relabeled and demonstrated transitions of the last iteration."""
    return model.replay_buffer.get_transitions(np.arange(-int(model.replay_buffer._extra_size), 0))
