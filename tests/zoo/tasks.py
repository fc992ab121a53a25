"""A user's module for `--gym-packages`."""

import os
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Constant(gym.Env):
    """Five steps with the same reward."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, space=None, reward=1.0, render_mode=None):
        self.observation_space = space or spaces.Box(-1, 1, (2,))
        self.action_space = spaces.Discrete(2)
        self.reward, self.render_mode = reward, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.reward, False, False, {"level": 3}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class AtariEnv(Constant):
    """The zoo knows an Atari game by this name."""


class SelfTruncating(Constant):
    """Truncates after five steps by itself, as an emulator does."""

    def reset(self, **kwargs):
        self.count = 0
        return super().reset(**kwargs)

    def step(self, action):
        self.count += 1
        return self.observation_space.sample(), self.reward, False, self.count == 5, {}


class SelfTruncatingAtariEnv(SelfTruncating):
    pass


class Masked(Constant):
    """Only one action is legal at each step, and nothing but the mask tells which."""

    legal = 0

    def action_masks(self):
        return np.arange(2) == self.legal

    def step(self, action):
        assert action == self.legal
        self.legal = int(self.np_random.integers(2))
        return super().step(action)


class Failing(Constant):
    """Raises or exits at the 21st step, but only in the environment whose seed is 1."""

    def __init__(self, failure):
        super().__init__()
        self.failure, self.step_count = failure, 0

    def step(self, action):
        self.step_count += 1
        if self.step_count > 20 and self.np_random_seed == 1:
            if self.failure == "exit":
                os._exit(1)
            raise RuntimeError("simulator failure")
        return super().step(action)


class NoRenderMode(Constant):
    def __init__(self):
        super().__init__()


class NoRenderMethod(Constant):
    metadata: ClassVar = {}
    render = gym.Env.render


class TextRenderer(Constant):
    metadata: ClassVar = {"render_modes": ["ansi"]}


class MixedActions(Constant):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.action_space = spaces.Dict(tool=spaces.Discrete(3, start=1), force=spaces.Box(0, 100, (1,)))

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(action)


for name in ("Failing", "MixedActions", "NoRenderMode", "NoRenderMethod", "TextRenderer"):
    gym.register(f"Zoo{name}-v0", f"{__name__}:{name}", max_episode_steps=5)
for name, kwargs in {
    "ZooConstant-v0": {},
    "ZooDict-v0": {"space": spaces.Dict(position=spaces.Box(-1, 1, (2,)))},
    "ZooImage-v0": {"space": spaces.Box(0, 255, (36, 36, 1), np.uint8)},
    "ZooGrid-v0": {"space": spaces.Box(0, 255, (7, 7, 3), np.uint8)},
}.items():
    gym.register(name, f"{__name__}:Constant", max_episode_steps=5, kwargs=kwargs)
gym.register("ZooAtari-v0", f"{__name__}:AtariEnv", max_episode_steps=5)
gym.register("ZooMasked-v0", f"{__name__}:Masked", max_episode_steps=5)
gym.register("ZooSelfTruncating-v0", f"{__name__}:SelfTruncating")
gym.register("ZooSelfTruncatingAtari-v0", f"{__name__}:SelfTruncatingAtariEnv")
