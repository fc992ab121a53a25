"""Hindsight experience replay, against the known dynamics and rewards of small tasks."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_polyak import TwinPolyakPG
from sb3_polyak.data.hindsight import compute_terminal_reward
from tests.goal_tasks import RandomGoalBits, compute_success_rate, get_extra_transitions
from tests.tasks import get_weights, make_envs, save_and_resume

pytestmark = pytest.mark.filterwarnings("error:Goals are not relabeled")


class Counter(gym.Env):
    """The achieved goal is (episode id, time). The reward is 0 within 0.5 of the desired goal, and otherwise -1."""

    observation_space = spaces.Dict({key: spaces.Box(0, 1000, (2,)) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Discrete(2)

    def _get_observation(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": np.full(2, 999, np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.integers(900), 0], np.float32)
        return self._get_observation(), {}

    def step(self, action):
        self.state[1] += 1
        return self._get_observation(), -1.0, bool(self.state[1] == 7), False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.5).astype(float)

    def action_masks(self):
        return [True, self.state[1] % 2 == 0]


def make_model(env=None, **kwargs):
    env = env or make_envs(RandomGoalBits, 4, n_bits=4)
    return TwinPolyakPG("MultiInputPolicy", env, **{"seed": 0, "replay_ratio": 4} | kwargs)


@pytest.mark.parametrize("is_normalized", [False, True])
def test_goals_come_from_the_same_episode_and_other_terminations_remain(is_normalized):
    env = make_envs(Counter, 4)
    steps = get_extra_transitions(make_model(VecNormalize(env) if is_normalized else env).learn(512))
    achieved, goals = steps.next_observations["achieved_goal"].round(), steps.observations["desired_goal"].round()
    assert np.array_equal(achieved, steps.observations["achieved_goal"] + [0, 1])
    assert np.array_equal(goals[:, 0], achieved[:, 0]) and set(goals[:, 1]) == set(range(1, 8))
    is_first = np.roll(steps.strides == 0, 1)
    assert (goals[is_first, 1] >= achieved[is_first, 1]).all()
    assert np.array_equal(steps.rewards == 0, goals[:, 1] == achieved[:, 1])
    assert np.array_equal(steps.terminated, achieved[:, 1] == 7)
    assert np.array_equal(steps.masks[:, 1], achieved[:, 1] % 2 == 1)


@pytest.mark.parametrize("kind", ["vector", "image", "gymnasium"])
def test_relabeled_steps_terminate_exactly_at_their_goal(kind):
    if kind == "gymnasium":
        env = gym.vector.SyncVectorEnv([lambda: RandomGoalBits(3)] * 2)
    else:
        env = make_envs(RandomGoalBits, 2, n_bits=3, image_obs_space=kind == "image")
    steps = get_extra_transitions(make_model(env, n_steps=32, replay_ratio=2).learn(64))
    is_equal = steps.next_observations["achieved_goal"] == steps.observations["desired_goal"]
    is_achieved = is_equal.reshape(len(is_equal), -1).all(axis=1)
    assert is_achieved.any() and not is_achieved.all()
    assert np.array_equal(steps.terminated, is_achieved) and np.array_equal(steps.rewards, is_achieved - 1.0)


@pytest.mark.parametrize(
    ("terminated", "expected"), [([0, 0, 1, 1], -1), ([1, 0, 0, 1], 0), ([1, 1, 1, 0], np.inf), ([0, 0, 0, 0], np.inf)]
)
def test_terminal_reward_is_above_that_of_every_continuing_step(terminated, expected):
    assert compute_terminal_reward(th.tensor([-3.0, -2, -1, 0]), th.tensor(terminated).bool()) == expected


class NeedsInfo(RandomGoalBits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, None) if info is None else info["distance"]


@pytest.mark.parametrize(
    ("make_env", "kwargs", "cause"),
    [
        (lambda: gym.wrappers.TransformReward(RandomGoalBits(4), lambda r: r or 5.0), {}, "was 5 where"),
        (lambda: NeedsInfo(4), {}, "failed on a batch"),
        (lambda: RandomGoalBits(4), {"memory": True}, "memory=True"),
    ],
)
def test_unusable_goals_warn_once_and_train_on_real_steps_only(make_env, kwargs, cause):
    model = make_model(make_envs(make_env, 4), **kwargs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(256).learn(256)
    [message] = [str(warning.message) for warning in caught]
    assert cause in message
    expected = make_model(make_envs(make_env, 4), relabel_goals=False, **kwargs).learn(256).learn(256)
    assert np.array_equal(get_weights(model), get_weights(expected))


def test_paper_mode_ignores_goals():
    settings = {"policy": "MultiInputPolicy", "n_episodes": 4, "seed": 0}
    models = [
        TwinPolyakPG.paper(env=BitFlippingEnv(3), relabel_goals=flag, **settings).learn(60) for flag in (True, False)
    ]
    assert np.array_equal(*map(get_weights, models))


def test_run_resumes_exactly_after_saving_and_after_an_interrupted_update(monkeypatch):
    expected = get_weights(make_model().learn(1024))
    model = save_and_resume(make_model().learn(400))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model._learner.optimizer, "apply_step", lambda *_: 1 / 0)
        model.learn(624, reset_num_timesteps=False)
    assert np.array_equal(get_weights(model.learn(512, reset_num_timesteps=False)), expected)


@pytest.mark.slow
def test_twelve_bits_with_random_goals_are_learned():
    model = make_model(make_envs(RandomGoalBits, 4, n_bits=12), replay_ratio=None).learn(30_000)
    assert compute_success_rate(model, RandomGoalBits(12), 100) >= 0.9


@pytest.mark.slow
def test_fetch_reach_is_learned():
    pytest.importorskip("gymnasium_robotics")
    model = make_model(make_envs("FetchReach-v4", 4), replay_ratio=None).learn(20_000)
    assert compute_success_rate(model, gym.make("FetchReach-v4"), 50) >= 0.9
