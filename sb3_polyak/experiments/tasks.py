"""
Tasks that Gymnasium lacks, registered as ``sb3_polyak/NAME-v0``.

The rewards of ``Battery`` and ``Trading`` are mostly noise, as those of users' tasks often are. Each reports in
``info["edge"]`` the part of the reward that depends on the policy, which is what the benchmark scores.
"""

import math
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ResetResult = tuple[np.ndarray, dict[str, Any]]
StepResult = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Battery(gym.Env):
    """
    A month of hourly dispatch. The reward is minus the site's total cost, and the edge is the battery's part of it.

    An idle policy has an edge of 0. Charging below a price of 0.14 and discharging above 0.26 has 80.
    """

    HOURS = 720
    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)  # Times 5 kW. Positive charges the 20 kWh.

    def _observe(self) -> np.ndarray:
        angle = 2 * math.pi * self.hour / 24
        price, load = self.prices[self.hour], self.loads[self.hour]
        return np.array([self.charge, price, load, math.sin(angle), math.cos(angle)], np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        super().reset(seed=seed)
        rng, hours = self.np_random, np.arange(self.HOURS + 1)
        daily = np.sin(2 * np.pi * (hours - 12) / 24)
        self.prices = (0.20 + 0.08 * daily + 0.03 * rng.normal(size=len(hours))).tolist()
        self.loads = (rng.uniform(10, 30) * rng.lognormal(0, 0.4, len(hours))).tolist()
        self.hour, self.charge = 0, 10.0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> StepResult:
        flow = min(max(5 * float(action[0]), -self.charge), 20 - self.charge)
        self.charge += flow
        price = self.prices[self.hour]
        edge = -price * (flow / 0.95 if flow > 0 else flow * 0.95) - 0.005 * abs(flow)
        reward = edge - price * self.loads[self.hour]
        self.hour += 1
        return self._observe(), reward, False, self.hour == self.HOURS, {"edge": edge}


class Trading(gym.Env):
    """
    Short, flat or long, over a random window of one fixed series. One of four indicators predicts the next return.

    Rewards are in percent, minus 0.02 per unit traded, and the edge is their expectation. A random policy has an edge
    of -4.1. Following the indicator whenever it is beyond 0.2 has 19.3.
    """

    BARS, WINDOW = 20_000, 250
    observation_space = spaces.Box(-np.inf, np.inf, (10,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self) -> None:
        self.features, self.returns, self.drifts = _generate_series(self.BARS)

    def _observe(self) -> np.ndarray:
        observation = self.features[self.bar].copy()
        observation[-1] = self.position
        return observation

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        super().reset(seed=seed)
        self.bar = int(self.np_random.integers(self.BARS - self.WINDOW + 1))
        self.end, self.position = self.bar + self.WINDOW, 0
        return self._observe(), {}

    def step(self, action: int) -> StepResult:
        position = int(action) - 1
        fee, self.position = 0.02 * abs(position - self.position), position
        reward, edge = position * self.returns[self.bar] - fee, position * self.drifts[self.bar] - fee
        self.bar += 1
        return self._observe(), reward, False, self.bar == self.end, {"edge": edge}


@cache
def _generate_series(bars: int) -> tuple[np.ndarray, list[float], list[float]]:
    """Return each bar's features (indicators, five past returns, the position's slot), return and expected return."""
    rng = np.random.default_rng(0)
    indicators = rng.normal(size=(bars + 6, 4))
    for t in range(1, len(indicators)):
        indicators[t] = 0.9 * indicators[t - 1] + math.sqrt(0.19) * indicators[t]
    drifts = 0.1 * indicators[:, 0]
    returns = drifts + rng.standard_t(5, len(drifts)) * math.sqrt(0.6)
    past = np.stack([returns[5 - lag : -lag] for lag in range(1, 6)], 1)
    features = np.hstack([indicators[5:], past, np.zeros((bars + 1, 1))]).astype(np.float32)
    return features, returns[5:].tolist(), drifts[5:].tolist()


class TMaze(gym.Env):
    """
    Bakker's T-maze. A cue at the start says which way to turn at the end, for 4. A wrong turn or a wall costs 0.1.

    The actions are forward, up and down. The observation is the cue, being in the corridor, and being at its end.
    """

    observation_space = spaces.Box(-1, 1, (3,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length: int = 20) -> None:
        self.length = length

    def _observe(self) -> np.ndarray:
        return np.array([self.cue * (self.x == 0), 0 < self.x < self.length, self.x == self.length], np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        super().reset(seed=seed)
        self.x, self.n_steps, self.cue = 0, 0, int(self.np_random.choice([-1, 1]))
        return self._observe(), {}

    def step(self, action: int) -> StepResult:
        turn, at_end = (0, 1, -1)[action], self.x == self.length
        advances, ends = turn == 0 and not at_end, turn != 0 and at_end
        self.x, self.n_steps = self.x + advances, self.n_steps + 1
        reward = 0.0 if advances else 4.0 if ends and turn == self.cue else -0.1
        return self._observe(), reward, ends, self.n_steps >= 10 * self.length and not ends, {}


class Catch(gym.Env):
    """A ball falls down a 10x10 grid, seen as a grey image. A paddle of 3 cells catches it for 1, or misses for -1."""

    action_space = spaces.Discrete(3)

    def __init__(self, side: int = 40) -> None:
        self.observation_space = spaces.Box(0, 255, (side, side, 1), np.uint8)
        self._pixels = np.bincount(np.arange(side) * 10 // side)  # Pixels per row or column of cells

    def _observe(self) -> np.ndarray:
        grid = np.zeros((10, 10, 1), np.uint8)
        grid[self.y, self.x] = grid[9, self.paddle - 1 : self.paddle + 2] = 255
        return grid.repeat(self._pixels, axis=1).repeat(self._pixels, axis=0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        super().reset(seed=seed)
        self.x, self.y, self.paddle = int(self.np_random.integers(10)), 0, int(self.np_random.integers(1, 9))
        return self._observe(), {}

    def step(self, action: int) -> StepResult:
        self.paddle, self.y = min(max(self.paddle + int(action) - 1, 1), 8), self.y + 1
        reward = 0.0 if self.y < 9 else 1.0 if abs(self.x - self.paddle) <= 1 else -1.0
        return self._observe(), reward, self.y == 9, False, {}


def make_partially_observed(task: str, indices: list[int]) -> gym.Env:
    """Make a Gymnasium task whose observation has only the components ``indices``."""
    env: Any = gym.make(task).unwrapped
    space = spaces.Box(env.observation_space.low[indices], env.observation_space.high[indices])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[indices], space)


# Each task's entry point, arguments and time limit. MinAtar registers nothing on import; these are its v1 games.
TASKS: dict[str, tuple[Any, dict[str, Any], int | None]] = {
    "Battery": (Battery, {}, Battery.HOURS),
    "Trading": (Trading, {}, Trading.WINDOW),
    "BlindCartPole": (make_partially_observed, {"task": "CartPole-v1", "indices": [0, 2]}, 500),
    "BlindPendulum": (make_partially_observed, {"task": "Pendulum-v1", "indices": [0, 1]}, 200),
    "TMaze": (TMaze, {}, None),
    "Catch": (Catch, {}, None),
    # At a side of 40, the baselines' CNN does not cover the last 4 rows, which contain the paddle.
    "Catch44": (Catch, {"side": 44}, None),
    "MinBreakout": ("minatar.gym:BaseEnv", {"game": "breakout", "use_minimal_action_set": True}, None),
    "MinSpaceInvaders": ("minatar.gym:BaseEnv", {"game": "space_invaders", "use_minimal_action_set": True}, None),
}
for name, (entry_point, kwargs, time_limit) in TASKS.items():
    gym.register(f"sb3_polyak/{name}-v0", entry_point, max_episode_steps=time_limit, kwargs=kwargs)
