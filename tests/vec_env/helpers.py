"""A counting environment, and a comparison with SB3's own ``DummyVecEnv``."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

N_ENVS = 3
MODES = list(AutoresetMode)


class Counter(gym.Env):
    """
    Observes its step count and a random episode tag. The reward is the action plus the count.
    Episodes terminate after 1 to 6 steps and are truncated at 4, so some do both at once.
    """

    def __init__(self, kind="box"):
        self.kind = kind
        box = spaces.Box(0, 100, (2,), np.float32)
        parity = spaces.Discrete(2)
        by_kind = {"box": box, "dict": spaces.Dict(state=box, parity=parity), "tuple": spaces.Tuple((box, parity))}
        self.observation_space = by_kind[kind]
        self.action_space = spaces.Discrete(3)
        self.bonus = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = (options or {}).get("start", 0)
        self.tag, self.end = self.np_random.random(), self.np_random.integers(1, 7)
        return self._observe(), {"end": self.end}

    def step(self, action):
        self.count += 1
        info = {"count": self.count, "nested": {"vector": np.full(2, self.count)}}
        if action == 0:
            info["note"] = "idle"
        reward = float(action + self.count + self.bonus)
        return self._observe(), reward, bool(self.count >= self.end), self.count >= 4, info

    def _observe(self):
        state, parity = np.array([self.count, self.tag], np.float32), self.count % 2
        return {"box": state, "dict": {"state": state, "parity": parity}, "tuple": (state, parity)}[self.kind]

    def action_masks(self):
        return np.arange(3) != self.count % 3

    def add_bonus(self, amount, times=1):
        self.bonus += amount * times
        return self.bonus


def make_sync_env(make=Counter, mode=AutoresetMode.NEXT_STEP, **kwargs):
    return SyncVectorEnv([make] * N_ENVS, autoreset_mode=mode, **kwargs)


def make_async_env(make=Counter, mode=AutoresetMode.NEXT_STEP, **kwargs):
    return AsyncVectorEnv([make] * N_ENVS, autoreset_mode=mode, **kwargs)


def make_dummy_env(make=Counter):
    return DummyVecEnv([lambda: Monitor(make())] * N_ENVS)


def collect_rollout(venv, n_steps=24, seed=0):
    """Take fixed random actions. Return the first observations, the actions, and each step's result."""
    if seed is not None:
        venv.seed(seed)
    space = deepcopy(venv.action_space)
    space.seed(0)
    actions = np.array([[space.sample() for _ in range(venv.num_envs)] for _ in range(n_steps)])
    # Nothing is copied, so an array that is overwritten later fails the comparison.
    return venv.reset(), actions, [venv.step(action) for action in actions]


def _normalize_info(info):
    info = {"TimeLimit.truncated": False, **info}
    if "episode" in info:
        assert info["episode"]["t"] >= 0
        info["episode"] = {"r": info["episode"]["r"], "l": info["episode"]["l"]}
    return info


def assert_same_rollout(venv, reference):
    first_obs, _, steps = collect_rollout(venv)
    expected_first_obs, _, expected_steps = collect_rollout(reference)
    np.testing.assert_equal(first_obs, expected_first_obs)
    for (*arrays, infos), (*expected_arrays, expected_infos) in zip(steps, expected_steps, strict=True):
        np.testing.assert_equal(arrays, expected_arrays)
        assert [array.dtype for array in arrays[1:]] == [np.float32, np.bool_]
        np.testing.assert_equal(list(map(_normalize_info, infos)), list(map(_normalize_info, expected_infos)))
    np.testing.assert_equal(venv.reset_infos, reference.reset_infos)
    assert {info["TimeLimit.truncated"] for step in steps for info in step[3] if "episode" in info} == {False, True}
