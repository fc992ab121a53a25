"""Training runs on tasks whose episodes are longer than a rollout, or never end."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_polyak import PolicyGradient, TwinPolyakPG
from sb3_polyak.config import LearnerConfig
from tests.tasks import (
    SIGNS_TIMESTEPS,
    FunctionCallback,
    LogRecorder,
    Scripted,
    Signs,
    compute_accuracy,
    compute_correct_probabilities,
    learn_signs,
    learn_until,
    make_envs,
    make_signs_model,
)


@pytest.mark.parametrize(("length", "n_envs"), [(None, 1), (None, 4), (2500, 3)])
def test_learns_long_and_endless_tasks(length, n_envs):
    assert compute_accuracy(learn_signs(make_signs_model(n_envs, task={"length": length})), Signs()) == 1


class EndlessDelayedReward(gym.Env):
    """Every reward has an offset of 100. Action 0 adds 1 to this step's reward, and action 1 adds 3 to the next."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.previous_action = 0
        return 0, {}

    def step(self, action):
        reward, self.previous_action = 100.0 + 1 - action + 3 * self.previous_action, int(action)
        return self.previous_action, reward, False, False, {}


@pytest.mark.parametrize(("gamma", "optimal_action"), [(1.0, 1), (0.99, 1), (0.1, 0)])
def test_endless_task_optimizes_discounted_return_or_average_reward(gamma, optimal_action):
    model = TwinPolyakPG("MlpPolicy", make_envs(EndlessDelayedReward, 4), gamma=gamma, seed=0)
    log = LogRecorder(model)
    model.learn(SIGNS_TIMESTEPS)
    # The optimal policy stays in state `optimal_action`, so its action in the other state is unconstrained
    assert model.predict(optimal_action, deterministic=True)[0] == optimal_action
    assert log["rollout/reward_per_step"][-2:].mean() == pytest.approx(101 + 2 * optimal_action, abs=0.3)
    if gamma == 1:
        assert np.abs(model.rollout_buffer.values).max() < 100


def test_score_of_endless_task_is_reward_per_step():
    env = make_envs(Scripted, 2, sample_length=lambda rng: None, get_reward=lambda time: time % 2 * 3.0)
    model = PolicyGradient("MlpPolicy", env, step_rule="sps", optimal_score=1.5, seed=0)
    log = LogRecorder(model)
    model.learn(2 * LearnerConfig().max_segment_length + 600)
    assert log["train/score"][-1] == 1.5
    assert not log["train/step_size"].any()


class RandomTermination(Signs):
    """
    Has a constant reward. If `reward` is positive a wrong action terminates with probability 0.02, and otherwise
    the correct action does.
    """

    def __init__(self, reward):
        super().__init__(length=None)
        self.reward = reward

    def step(self, action):
        observation, is_correct, *_ = super().step(action)
        terminated = is_correct == (self.reward < 0) and self.np_random.random() < 0.02
        return observation, self.reward, bool(terminated), False, {}


@pytest.mark.parametrize("reward", [1.0, -1.0])
def test_learns_from_episode_length_when_reward_is_constant(reward):
    model = TwinPolyakPG("MlpPolicy", make_envs(RandomTermination, 8, reward=reward), seed=0)
    learn_until(model, lambda: compute_correct_probabilities(model).mean() > 0.7, 15_000)
    assert compute_correct_probabilities(model).mean() > 0.5


@pytest.mark.slow
def test_cartpole_without_time_limit_is_solved_and_converges():
    model = TwinPolyakPG("MlpPolicy", gym.make("CartPole-v1", max_episode_steps=-1), seed=0)
    model.learn(callback=FunctionCallback(lambda _: model.num_timesteps < 400_000))
    assert model.converged
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 3, seed=0), 3)[0] == 500
