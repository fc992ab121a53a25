"""Tasks whose returns are known without running them. Use as ``toy_tasks:Name-v0``."""

import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-1, 1, (2,))
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


class Toy(gym.Env):
    """Episodes of five steps, whose reward is selected by ``reward``."""

    def __init__(self, reward="one", observation_space=VECTOR, length=5, bad_seed=None):
        self.observation_space = copy.deepcopy(observation_space)  # Each environment draws from its own.
        self.action_space = spaces.Discrete(2)
        self.reward, self.length, self.bad_seed = reward, length, bad_seed
        self.episode = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None and seed == self.bad_seed:
            raise RuntimeError("the simulator broke")
        self.observation_space.seed(0)
        self.episode += 1
        self.steps = 0
        self.start = self.np_random.random()
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        reward = {"one": 1, "episode": self.episode, "start": self.start, "action": action}.get(self.reward)
        if self.reward == "global":
            reward = action + np.random.random()
        return self.observation_space.sample(), float(reward), self.steps == self.length, False, {"edge": -2.0}


class Arcade(Toy):
    """The interface that SB3's Atari wrappers require. Each of its 50 frames has a reward of 3."""

    def __init__(self):
        super().__init__(length=50)
        self.ale = SimpleNamespace(lives=lambda: 0)

    def get_action_meanings(self):
        return ["NOOP", "UP"]

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 3.0, *rest


for name, kwargs in {
    "Constant": {},
    "Counting": {"reward": "episode"},
    "Lottery": {"reward": "start"},
    "Choice": {"reward": "action"},
    "Global": {"reward": "global"},
    "Endless": {"length": None},
    "Fragile": {"bad_seed": 200},
    "Image": {"observation_space": IMAGE},
    "Discrete": {"observation_space": spaces.Discrete(3)},
    "Dict": {"observation_space": spaces.Dict(vector=VECTOR, image=IMAGE, index=spaces.Discrete(3))},
}.items():
    gym.register(f"{name}-v0", Toy, kwargs=kwargs)
gym.register("Arcade-v0", Arcade)
gym.register("Threshold-v0", Toy, reward_threshold=9.0)
