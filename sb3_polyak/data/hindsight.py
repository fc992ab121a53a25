"""Hindsight experience replay: stored steps, with a goal that their episode achieved later as the desired one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.data.step_table import Transitions

ACHIEVED_KEY, DESIRED_KEY, METHOD_NAME = "achieved_goal", "desired_goal", "compute_reward"


class RelabelingError(Exception):
    """The rewards of other goals cannot be computed. The message gives the cause."""


def has_goals(env: VecEnv) -> bool:
    """Return True if ``env`` has the observation keys and the method of a goal-conditioned environment."""
    space = env.observation_space
    has_keys = isinstance(space, spaces.Dict) and {ACHIEVED_KEY, DESIRED_KEY} <= space.spaces.keys()
    try:
        return has_keys and env.has_attr(METHOD_NAME)
    except NotImplementedError:
        return False


def compute_goal_rewards(env: VecEnv, transitions: Transitions) -> np.ndarray:
    """Call ``compute_reward`` on a batch with empty infos, as SB3's ``HerReplayBuffer`` does by default."""
    goals = transitions.next_observations[ACHIEVED_KEY].copy(), transitions.observations[DESIRED_KEY].copy()
    arguments = METHOD_NAME, *goals, np.array([{}] * len(transitions.rewards))
    try:
        try:
            results = env.env_method(*arguments, indices=[0])
        except ValueError:
            # Some of Gymnasium's vector environments can only call all their environments
            results = env.env_method(*arguments)
        # A `VecEnv` rounds the real rewards likewise
        rewards = np.asarray(results[0], np.float32).reshape(transitions.rewards.shape).astype(np.float64)
    except Exception as error:
        raise RelabelingError(f"`{METHOD_NAME}` failed on a batch of goals with empty infos ({error!r})") from error
    if not np.isfinite(rewards).all():
        raise RelabelingError(f"`{METHOD_NAME}` returned NaN or infinity")
    return rewards


@dataclass(frozen=True)
class RewardCheck:
    """The comparison of ``compute_reward`` with the rewards received, from the replay buffer's index ``start`` on."""

    start: int
    total_error: float = 0.0
    total_reward: float = 0.0

    def add_rewards(self, received: np.ndarray, computed: np.ndarray, tolerance: float) -> "RewardCheck":
        """Raise ``RelabelingError`` if the absolute errors so far exceed ``tolerance`` times the absolute rewards."""
        errors = np.abs(received - computed)
        total_error, total_reward = self.total_error + errors.sum(), self.total_reward + np.abs(received).sum()
        if total_error > tolerance * total_reward:
            raise RelabelingError(
                f"a step's reward was {received[errors.argmax()]:.6g} where `{METHOD_NAME}` gives "
                f"{computed[errors.argmax()]:.6g}, so a wrapper or a callback changes the rewards or the goals"
            )
        return RewardCheck(self.start, float(total_error), float(total_reward))


def compute_terminal_reward(rewards: th.Tensor, terminated: th.Tensor) -> float:
    """The lowest of the rewards at and above which every step has terminated, or infinity if there is none."""
    highest_continuing = rewards.masked_fill(terminated, -th.inf).max()
    return rewards.masked_fill(rewards <= highest_continuing, th.inf).min().item()


def relabel_transitions(
    transitions: Transitions, goals: np.ndarray, compute_rewards: Callable[[Transitions], np.ndarray], threshold: float
) -> Transitions:
    """
    Return the transitions with ``goals`` as their desired goals. The observations are changed in place.

    :param threshold: A step with at least this reward terminates. Any other termination holds for every goal.
    """
    transitions.observations[DESIRED_KEY] = transitions.next_observations[DESIRED_KEY] = goals
    rewards = compute_rewards(transitions)
    terminated = (rewards >= threshold) | (transitions.terminated & (transitions.rewards < threshold))
    truncated = (transitions.terminated | transitions.truncated) & ~terminated
    strides = transitions.strides * ~terminated
    return transitions._replace(rewards=rewards, terminated=terminated, truncated=truncated, strides=strides)


def sample_future_goals(
    buffer: ReplayBuffer, first_indices: th.Tensor, rng: np.random.Generator, config: LearnerConfig
) -> tuple[Transitions, np.ndarray]:
    """Return a sequence from each index on, and for each of its steps one goal that was achieved after that index."""
    strides = buffer.read("strides", first_indices)[:, None]
    indices = first_indices[:, None] + strides * th.arange(config.goal_horizon, device=buffer.device)
    has_successor = (buffer.read("strides", indices.flatten()).view_as(indices) > 0) & (indices + strides < buffer.end)
    lengths = 1 + has_successor[:, :-1].cumprod(dim=1).sum(dim=1).cpu().numpy()
    candidates, goal_times = indices.cpu().numpy(), rng.integers(lengths)
    goals = buffer.get_transitions(candidates[np.arange(len(lengths)), goal_times]).next_observations[ACHIEVED_KEY]
    lengths = np.minimum(lengths, config.hindsight_length)
    transitions = buffer.get_transitions(candidates[np.arange(config.goal_horizon) < lengths[:, None]])
    new_strides = np.ones_like(transitions.strides)
    new_strides[lengths.cumsum() - 1] = 0
    return transitions._replace(strides=new_strides), goals.repeat(lengths, axis=0)
