"""Correct the spaces that EnvPool declares, so that a model trained on a pool loads on Gymnasium's environment."""

from math import pi
from typing import Any

import numpy as np
from gymnasium import spaces

_LANDER_BOUNDS = ([-2.5, -2.5, -10, -10, -2 * pi, -10, 0, 0], [2.5, 2.5, 10, 10, 2 * pi, 10, 1, 1])
_WALKER_BOUNDS = (
    [-pi, -5, -5, -5, *[-pi, -5, -pi, -5, 0] * 2, *[-1] * 10],
    [pi, 5, 5, 5, *[pi, 5, pi, 5, 5] * 2, *[1] * 10],
)
# Gymnasium's observation bounds, by EnvPool's spec class. Reading them from Gymnasium would require Box2D.
_OBSERVATION_BOUNDS = {
    "LunarLanderDiscreteEnvSpec": _LANDER_BOUNDS,
    "LunarLanderContinuousEnvSpec": _LANDER_BOUNDS,
    "BipedalWalkerEnvSpec": _WALKER_BOUNDS,
}


def get_observation_space(pool: Any) -> spaces.Space:
    """Return the observation space of one environment. EnvPool's bounds for these tasks exclude negative values."""
    if bounds := _OBSERVATION_BOUNDS.get(type(pool.spec).__name__):
        low, high = np.array(bounds, dtype=np.float32)
        return spaces.Box(low, high)
    return pool.single_observation_space


def get_action_space(pool: Any) -> spaces.Space:
    """Return the action space of one environment. EnvPool declares float64 for Gymnasium's float32 MuJoCo actions."""
    space = pool.single_action_space
    if type(pool.spec).__name__.startswith("Gym") and isinstance(space, spaces.Box) and space.dtype == np.float64:
        return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return space
