"""Small tasks whose optimal policy is known, and helpers that build and inspect models."""

import dataclasses
import io

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_polyak import TwinPolyakPG
from sb3_polyak.base_algorithm import PolicyGradientBase

SIGNS_TIMESTEPS = 4000
ONE_HOT = np.eye(3, dtype=np.float32)


class Signs(gym.Env):
    """A contextual bandit. By default it emits one of three signs, one-hot, and rewards the equal action with 1."""

    def __init__(
        self,
        length=10,
        observation_space=None,
        get_observation=lambda sign: ONE_HOT[sign].copy(),
        action_space=None,
        get_reward=lambda action, sign: action == sign,
        reward_scale=1.0,
        reward_noise=0.0,
    ):
        self.observation_space = observation_space or spaces.Box(0, 1, (3,))
        self.action_space = action_space or spaces.Discrete(3)
        self.length, self.get_observation, self.get_reward = length, get_observation, get_reward
        self.reward_scale, self.reward_noise = reward_scale, reward_noise

    def _sample_observation(self):
        self.sign = int(self.np_random.integers(3))
        return self.get_observation(self.sign)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._sample_observation(), {}

    def step(self, action):
        reward = float(self.get_reward(action, self.sign))
        if self.reward_noise:
            reward += self.reward_noise * self.np_random.standard_normal()
        self.time += 1
        return self._sample_observation(), self.reward_scale * reward, self.time == self.length, False, {}


class Game(Signs):
    """`Signs` with masks: only actions `sign` and `(sign + 1) % 3` are legal, and action 3 never is."""

    def __init__(self, length=10):
        super().__init__(length, action_space=spaces.Discrete(4))

    def action_masks(self):
        return [action in (self.sign, (self.sign + 1) % 3) for action in range(4)]

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


def compute_accuracy(model, task):
    """Return the greedy policy's mean reward over the three signs."""
    actions = [model.predict(task.get_observation(sign), deterministic=True)[0] for sign in range(3)]
    return np.mean([task.get_reward(action, sign) for sign, action in enumerate(actions)])


def make_pointing_task(low=-1.0, high=1.0, dtype=np.float32):
    """Return arguments for `Signs` with a Box action, whose optimum is at `(sign + 1) / 4` of its range."""

    def get_reward(action, sign):
        assert low <= action[0] <= high
        return 1 - abs((action[0] - low) / (high - low) - (sign + 1) / 4)

    return {"action_space": spaces.Box(low, high, (1,), dtype), "get_reward": get_reward}


def make_image(sign, size=36):
    image = np.full((size, size, 1), 60, np.uint8)
    image[size // 3 : 2 * size // 3, sign * size // 3 : (sign + 1) * size // 3] = 220
    return image


IMAGE_SPACE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


def make_edge_image(sign):
    """Return an image that encodes `sign` only in rows that SB3's CNN does not read."""
    image = np.full((40, 40, 1), 60, np.uint8)
    image[36:, 12 * sign : 12 * sign + 12] = 220
    return image


EDGE_IMAGE_TASK = {"observation_space": spaces.Box(0, 255, (40, 40, 1), np.uint8), "get_observation": make_edge_image}


class TwoStepTree(gym.Env):
    """The paper's section 4.1: two binary choices. The states are the root, its left child and its right child."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)
    REWARDS = np.array([[0.3, -0.2], [1.0, 2.0], [0.5, 4.0]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, terminated = self.REWARDS[self.state, action], self.state > 0
        self.state = 1 + int(action)
        return self.state, reward, terminated, False, {}


class Scripted(gym.Env):
    """Ignores the actions. Its observation is a random episode id and the step within the episode."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, sample_length=lambda rng: 10, get_reward=lambda time: 1.0, truncates=False):
        self.sample_length, self.get_reward, self.truncates = sample_length, get_reward, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_id, self.time, self.length = self.np_random.integers(2**24), 0, self.sample_length(self.np_random)
        return np.array([self.episode_id, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        done = self.time == self.length
        observation = np.array([self.episode_id, self.time], np.float32)
        return observation, self.get_reward(self.time), done and not self.truncates, done and self.truncates, {}


def make_envs(task, n_envs, **kwargs):
    return make_vec_env(task, n_envs, env_kwargs=kwargs)


def make_signs_model(n_envs=4, policy="MlpPolicy", seed=0, task=None, **kwargs):
    return TwinPolyakPG(policy, make_envs(Signs, n_envs, **task or {}), seed=seed, **kwargs)


def save_and_load(model, **kwargs):
    file = io.BytesIO()
    model.save(file)
    return type(model).load(file, **kwargs)


def save_and_resume(model):
    """Return a loaded model with the replay buffer of `model`, which continues the episodes of `model.env`."""
    file = io.BytesIO()
    model.save_replay_buffer(file)
    loaded = save_and_load(model, env=model.env, force_reset=False)
    loaded.load_replay_buffer(file)
    return loaded


def override_config(monkeypatch, **fields):
    """Replace fields of `LearnerConfig`, for the models that the test builds afterwards."""
    config = dataclasses.replace(PolicyGradientBase.learner_config, **fields)
    monkeypatch.setattr(PolicyGradientBase, "learner_config", config)


def get_weights(model):
    """Return the parameters of all policies, as one vector."""
    return np.concatenate([policy.parameters_to_vector() for policy in getattr(model, "twins", [model.policy])])


def get_acting_weights(model):
    """Return the weights that the actions depend on, sorted across the twins so that the leader has no effect."""
    twins = model._learner.twins
    return np.sort([twins.get_weights(index).cpu().numpy() for index in range(twins.n_policies)], axis=0)


def compute_probabilities(policy, observations):
    with th.no_grad():
        return policy.get_distribution(th.as_tensor(np.array(observations))).distribution.probs.numpy()


class LogRecorder(KVWriter):
    """Replaces a model's logger, and stores one dict per dump in `records`."""

    def __init__(self, model):
        self.records = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.records.append({"step": step, **key_values})

    def __getitem__(self, key):
        return np.array([record[key] for record in self.records if key in record])


class FunctionCallback(BaseCallback):
    """Passes itself to the given functions. Training stops if `on_step` returns False."""

    def __init__(self, on_step=None, on_rollout_end=None, on_rollout_start=None):
        super().__init__()
        self._step_function, self._end_function, self._start_function = on_step, on_rollout_end, on_rollout_start

    def _on_step(self):
        return self._step_function is None or self._step_function(self) is not False

    def _on_rollout_end(self):
        if self._end_function is not None:
            self._end_function(self)

    def _on_rollout_start(self):
        if self._start_function is not None:
            self._start_function(self)


def learn_until(model, is_solved, max_timesteps):
    """Train for `max_timesteps` more steps, or until `is_solved()` holds after three consecutive updates."""
    results = [False]
    callback = FunctionCallback(
        on_step=lambda _: not all(results[-3:]), on_rollout_start=lambda _: results.append(is_solved())
    )
    return model.learn(max_timesteps, callback, reset_num_timesteps=model.num_timesteps == 0)


def compute_correct_probabilities(model):
    """Return the probability of the rewarded action for each observation of the default `Signs`."""
    return np.diag(compute_probabilities(model.policy, ONE_HOT))


def learn_signs(model, max_timesteps=SIGNS_TIMESTEPS):
    """Train on `Signs`, and stop early once every rewarded action has a probability above 0.8."""
    return learn_until(model, lambda: compute_correct_probabilities(model).min() > 0.8, max_timesteps)


def learn_until_accurate(model, task, max_timesteps=SIGNS_TIMESTEPS):
    """Train until the greedy policy is right on every sign of `Signs(**task)`. Return its final accuracy."""
    learn_until(model, lambda: compute_accuracy(model, Signs(**task)) == 1, max_timesteps)
    return compute_accuracy(model, Signs(**task))
