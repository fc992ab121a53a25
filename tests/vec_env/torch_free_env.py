"""An environment factory whose module a worker can import without importing torch."""

import sys

import gymnasium as gym


def make_env():
    env = gym.make("CartPole-v1")
    env.has_imported_torch = lambda: "torch" in sys.modules
    return env
