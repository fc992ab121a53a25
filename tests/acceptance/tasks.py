"""Small environments with known optimal policies, and custom feature extractors for an id in a Box."""

import math

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.envs.classic_control import MountainCarEnv
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, MlpExtractor
from torch import nn

ID_COUNT = 40
EMBEDDING_DIM = 16


def make_unbounded_box(size):
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


def encode_one_hot(index, size):
    return [float(index == component) for component in range(size)]


class Task(gym.Env):
    """
    Base class that counts steps, applies the time limit and transforms the reward.

    `step` returns `reward_scale * (reward + reward_offset + reward_noise * N(0, 1))`, where `reward` comes from
    `apply_action`. An instance with default arguments therefore measures a policy in the task's original units.
    """

    observation_space = make_unbounded_box(1)
    action_space = spaces.Discrete(2)
    time_limit = None

    def __init__(self, reward_scale=1.0, reward_offset=0.0, reward_noise=0.0):
        self.reward_scale, self.reward_offset, self.reward_noise = reward_scale, reward_offset, reward_noise
        self.total_step_count = 0

    def reset_state(self):
        """Set the initial state of an episode."""

    def get_observation(self):
        """Return the observation as a list of floats. The default is constant."""
        return [1.0]

    def apply_action(self, action):
        """Update the state and return `(reward, terminated)`. `step_count` already includes this step."""
        raise NotImplementedError

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.reset_state()
        return np.array(self.get_observation(), np.float32), {}

    def step(self, action):
        self.step_count += 1
        self.total_step_count += 1
        reward, terminated = self.apply_action(np.asarray(action).tolist())
        if self.reward_noise:
            reward += self.reward_noise * self.np_random.standard_normal()
        truncated = self.step_count == self.time_limit and not terminated
        observation = np.array(self.get_observation(), np.float32)
        return observation, self.reward_scale * (reward + self.reward_offset), terminated, truncated, {}


class StayOrExit(Task):
    """Gives `step_reward`, whose sign is observed, on every step. Taking action 1 five times terminates."""

    observation_space = make_unbounded_box(2)
    time_limit = 50

    def __init__(self, step_reward, **kwargs):
        super().__init__(**kwargs)
        self.step_reward = step_reward

    def reset_state(self):
        self.position = 0

    def get_observation(self):
        return [float(self.step_reward > 0), self.position / 5]

    def apply_action(self, action):
        self.position += action
        return self.step_reward, self.position == 5


class DelayedReward(Task):
    """Action 1 on the first step gives `-cost`, then `final_reward` on step `length`. Only the time is observed."""

    def __init__(self, length=5, cost=0.2, final_reward=1.0, reward_noise=0.1, **kwargs):
        super().__init__(reward_noise=reward_noise, **kwargs)
        self.length, self.cost, self.final_reward = length, cost, final_reward

    def get_observation(self):
        return [self.step_count / self.length]

    def apply_action(self, action):
        if self.step_count == 1:
            self.first_action = action
            return -self.cost * action, False
        terminated = self.step_count == self.length
        return self.final_reward * self.first_action * terminated, terminated


class ShortCorridor(Task):
    """Sutton and Barto's example 13.1: three aliased states, with the actions reversed in the second one."""

    time_limit = 1000

    def reset_state(self):
        self.position = 0

    def apply_action(self, action):
        moves_right = (action == 1) != (self.position == 1)
        self.position = max(0, self.position + (1 if moves_right else -1))
        return -1.0, self.position == 3

    @staticmethod
    def compute_expected_return(right_probability):
        """Return the undiscounted value of the start state, without the time limit."""
        return -2 * (2 - right_probability) / max(right_probability * (1 - right_probability), 1e-12)


class Line(Task):
    """A position in [-1, 1] that moves by `0.1 * action`. The goal is on the side given by `direction`, 1 or -1."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)
    time_limit = 40

    def __init__(self, direction=1, **kwargs):
        super().__init__(**kwargs)
        self.direction = direction

    def reset_state(self):
        self.position = 0.0

    def get_observation(self):
        return [self.position]

    def update_position(self, action):
        """Return the new position, signed so that the goal is on the positive side."""
        self.position = min(1.0, max(-1.0, self.position + 0.1 * action[0]))
        return self.direction * self.position


class DistractorLine(Line):
    """Reaching 1 gives 10 and terminates. Passing -0.2 gives 0.1, once per episode."""

    def reset_state(self):
        super().reset_state()
        self.has_distractor = True

    def apply_action(self, action):
        position = self.update_position(action)
        if position >= 1:
            return 10.0, True
        if position < -0.2 and self.has_distractor:
            self.has_distractor = False
            return 0.1, False
        return 0.0, False


class GoalRegionLine(Line):
    """Gives 1 on every step beyond 0.5."""

    def apply_action(self, action):
        return float(self.update_position(action) > 0.5), False


class CostlyWalk(Task):
    """Moving left, staying and moving right cost `costs[0]`, `costs[1]` and `costs[2]`. There is no goal."""

    action_space = spaces.Discrete(3)
    time_limit = 100

    def __init__(self, costs=(3.0, 2.0, 1.0), **kwargs):
        super().__init__(**kwargs)
        self.costs = costs

    def reset_state(self):
        self.position = 0

    def get_observation(self):
        return [self.position / 100]

    def apply_action(self, action):
        self.position += action - 1
        return -self.costs[action], False


class PenalizedRegression(Task):
    """One step with reward `1 - |action[1] - 0.8 x|`, minus `penalty` if `action[0] > 0`."""

    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, penalty=1000.0, **kwargs):
        super().__init__(**kwargs)
        self.penalty = penalty

    def reset_state(self):
        self.x = self.np_random.uniform(-1, 1)

    def get_observation(self):
        return [self.x]

    def compute_reward(self, x, action):
        return 1 - abs(action[1] - 0.8 * x) - self.penalty * (action[0] > 0)

    def apply_action(self, action):
        return self.compute_reward(self.x, action), True


class RareReward(Task):
    """
    One step. Action 1 gives `common_reward`, or `rare_reward` once per `period` draws; action 0 gives 0.

    The rare draw has a random index in each block of `period` draws, so the sample mean is close to `mean_reward`.
    With `has_safe_action=False`, action 0 is equivalent to action 1.
    """

    def __init__(self, period=200, common_reward=1.0, rare_reward=-2000.0, has_safe_action=True, **kwargs):
        super().__init__(**kwargs)
        self.period, self.common_reward, self.rare_reward = period, common_reward, rare_reward
        self.has_safe_action = has_safe_action
        self.mean_reward = common_reward + (rare_reward - common_reward) / period
        self.draw_count = 0

    def apply_action(self, action):
        if self.has_safe_action and action == 0:
            return 0.0, True
        index = self.draw_count % self.period
        if index == 0:
            self.rare_index = self.np_random.integers(self.period)
        self.draw_count += 1
        return (self.rare_reward if index == self.rare_index else self.common_reward), True


class DecayingRegulator(Task):
    """A stable scalar system whose quadratic cost falls by a factor of about 1,000 within each episode."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, time_limit=500, **kwargs):
        super().__init__(**kwargs)
        self.time_limit = time_limit
        self.decay = 1000 ** (-0.5 / time_limit)

    def reset_state(self):
        self.x = 10 * self.np_random.uniform(0.9, 1.1)

    def get_observation(self):
        return [self.x]

    def apply_action(self, action):
        self.x = self.decay * self.x + 0.002 * action[0]
        return -(self.x**2), False


class DriftingRegulator(Task):
    """`x += 0.5 * action + 0.1 + 0.1 * N(0, 1)` with cost `|x|`. A random policy costs over 100 times the optimum."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)
    time_limit = 200
    optimal_cost = 0.1 * math.sqrt(2 / math.pi)

    def reset_state(self):
        self.x = 0.0

    def get_observation(self):
        return [self.x]

    def apply_action(self, action):
        self.x += 0.5 * action[0] + 0.1 + 0.1 * self.np_random.standard_normal()
        return -abs(self.x), False


class LostSales(Task):
    """
    Inventory control with lost sales: Poisson(5) demand, lead time 4, holding cost 1, shortage cost 9.

    The action is the order quantity. The observation is the inventory on hand, then three outstanding orders.
    """

    observation_space = spaces.Box(0, np.inf, (4,), np.float32)
    action_space = spaces.Discrete(21)
    time_limit = 365
    # The daily cost of a capped base-stock policy, which is close to optimal
    optimal_cost = 6.75

    def reset_state(self):
        self.inventory, self.orders = 10, [5, 5, 5]

    def get_observation(self):
        return [self.inventory, *self.orders]

    def apply_action(self, action):
        demand = int(self.np_random.poisson(5))
        sales = min(demand, self.inventory)
        self.inventory -= sales
        cost = self.inventory + 9 * (demand - sales)
        self.orders.append(action)
        self.inventory += self.orders.pop(0)
        return -float(cost), False


class MaskedRooms(Task):
    """
    The first action selects room 0 or 1. Room 0 gives 1 per step.

    Room 1 gives 0, except for action 2, which gives `bonus` and is legal with probability `legal_probability`.
    Its legality is in `action_masks()` only, not in the observation.
    """

    observation_space = make_unbounded_box(3)
    action_space = spaces.Discrete(3)

    def __init__(self, bonus=10.0, legal_probability=0.05, time_limit=5, **kwargs):
        super().__init__(**kwargs)
        self.bonus, self.legal_probability, self.time_limit = bonus, legal_probability, time_limit

    def reset_state(self):
        self.room, self.is_bonus_legal = None, False

    def get_observation(self):
        return encode_one_hot(2 if self.room is None else self.room, 3)

    def action_masks(self):
        return np.array([True, True, self.is_bonus_legal])

    def apply_action(self, action):
        assert action != 2 or self.is_bonus_legal, "action 2 was sent while action_masks()[2] was False"
        if self.room is None:
            self.room, reward = action, 0.0
        else:
            reward = 1.0 if self.room == 0 else self.bonus * (action == 2)
        self.is_bonus_legal = self.room == 1 and self.np_random.random() < self.legal_probability
        return reward, False


class Classification(Task):
    """
    Shows one of `class_count` classes, one-hot encoded, and gives 1 if the action is the class index modulo 3.

    An episode terminates after `length` steps, or on each step with probability `termination_probability`.
    """

    observation_space = make_unbounded_box(3)
    action_space = spaces.Discrete(3)
    class_count = 3

    def __init__(self, length=10, termination_probability=0.0, **kwargs):
        super().__init__(**kwargs)
        self.length, self.termination_probability = length, termination_probability

    def reset_state(self):
        self.class_index = int(self.class_count * self.np_random.random())

    def encode_class(self, class_index):
        return encode_one_hot(class_index, 3)

    def get_observation(self):
        return self.encode_class(self.class_index)

    def compute_reward(self, class_index, action):
        return float(action == class_index % 3)

    def apply_action(self, action):
        reward = self.compute_reward(self.class_index, action)
        self.reset_state()
        return reward, self.step_count == self.length or self.np_random.random() < self.termination_probability


class IdClassification(Classification):
    """The observation is the class index, as a float in a Box."""

    observation_space = spaces.Box(0, ID_COUNT - 1, (1,), np.float32)
    class_count = ID_COUNT

    def encode_class(self, class_index):
        return [class_index]


class SensorOutlier(Classification):
    """The observation is one reading in [0, 1] that identifies the class. Reading `outlier_index` is `outlier`."""

    observation_space = make_unbounded_box(1)

    def __init__(self, outlier=9999.0, outlier_index=40, **kwargs):
        super().__init__(**kwargs)
        self.outlier, self.outlier_index = outlier, outlier_index
        self.reading_count = 0

    def encode_class(self, class_index):
        return [(class_index + self.np_random.uniform(0.2, 0.8)) / 3]

    def get_observation(self):
        self.reading_count += 1
        return [self.outlier] if self.reading_count == self.outlier_index else super().get_observation()


class GrowingFeature(Classification):
    """Appends a noise feature whose std is `initial_std` for `growth_step` steps, then `final_std`."""

    observation_space = make_unbounded_box(4)

    def __init__(self, growth_step, initial_std=1e-6, final_std=1.0, **kwargs):
        super().__init__(**kwargs)
        self.growth_step, self.initial_std, self.final_std = growth_step, initial_std, final_std

    def encode_class(self, class_index):
        std = self.initial_std if self.total_step_count < self.growth_step else self.final_std
        return [*super().encode_class(class_index), std * self.np_random.standard_normal()]


class NominalBounds(Classification):
    """Actions lie in `Box(-bound, bound)`. The reward is `exp(-distance ** 2)` to a target within 1 of 0."""

    def __init__(self, bound=100.0, action_dim=1, **kwargs):
        super().__init__(**kwargs)
        self.action_space = spaces.Box(-bound, bound, (action_dim,), np.float32)

    def compute_reward(self, class_index, action):
        return math.exp(-sum((component - 0.8 * (class_index - 1)) ** 2 for component in action))


class WideRange(Classification):
    """The targets are at 1/4, 1/2 and 3/4 of `Box(low, high)`. The reward is 1 minus the relative distance."""

    def __init__(self, low=0.0, high=2000.0, **kwargs):
        super().__init__(**kwargs)
        self.low, self.high = low, high
        self.action_space = spaces.Box(low, high, (1,), np.float32)

    def compute_reward(self, class_index, action):
        return 1 - abs((action[0] - self.low) / (self.high - self.low) - (class_index + 1) / 4)


class TwoRoutes(Task):
    """The first action selects a route of `lengths[action]` steps. Both give 1 on the last step."""

    observation_space = make_unbounded_box(3)

    def __init__(self, lengths=(10, 3), **kwargs):
        super().__init__(**kwargs)
        self.lengths = lengths

    def reset_state(self):
        self.route = None

    def get_observation(self):
        return [*encode_one_hot(self.route, 2), self.step_count / max(self.lengths)]

    def apply_action(self, action):
        if self.route is None:
            self.route = action
        terminated = self.step_count == self.lengths[self.route]
        return float(terminated), terminated


class PerturbedMountainCar(Task):
    """MountainCar-v0 with `extra_reward` added on step `extra_step`. `goal_count` counts successful episodes."""

    observation_space = MountainCarEnv().observation_space
    action_space = spaces.Discrete(3)
    time_limit = 200

    def __init__(self, extra_reward=-1.0, extra_step=50, **kwargs):
        super().__init__(**kwargs)
        self.extra_reward, self.extra_step = extra_reward, extra_step
        self.goal_count = 0

    def reset_state(self):
        self.position, self.velocity = self.np_random.uniform(-0.6, -0.4), 0.0

    def get_observation(self):
        return [self.position, self.velocity]

    def apply_action(self, action):
        acceleration = 0.001 * (action - 1) - 0.0025 * math.cos(3 * self.position)
        self.velocity = min(0.07, max(-0.07, self.velocity + acceleration))
        self.position += self.velocity
        if self.position <= -1.2:
            self.position, self.velocity = -1.2, 0.0
        terminated = self.position >= 0.5
        self.goal_count += terminated
        return -1.0 + self.extra_reward * (self.step_count == self.extra_step), terminated


class AlternatingReward(Task):
    """Never ends. The reward alternates between -0.5 and 0.5, whatever the action."""

    def apply_action(self, action):
        return self.step_count % 2 - 0.5, False


class EmbeddingExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, EMBEDDING_DIM)
        self.embedding = nn.Embedding(ID_COUNT, EMBEDDING_DIM)

    def forward(self, observations):
        return self.embedding(observations[:, 0].long())


class EmbeddingBagExtractor(BaseFeaturesExtractor):
    """`nn.EmbeddingBag` has neither a second derivative nor a forward-mode derivative."""

    def __init__(self, observation_space, mode="mean"):
        super().__init__(observation_space, EMBEDDING_DIM)
        self.embedding = nn.EmbeddingBag(ID_COUNT, EMBEDDING_DIM, mode=mode)

    def forward(self, observations):
        return self.embedding(observations.long())


class OneHotExtractor(BaseFeaturesExtractor):
    """Has no parameters."""

    def __init__(self, observation_space):
        super().__init__(observation_space, ID_COUNT)

    def forward(self, observations):
        return nn.functional.one_hot(observations[:, 0].long(), ID_COUNT).float()


class EmbeddingExtractorPolicy(ActorCriticPolicy):
    """Builds its own features extractor, so `features_extractor_class` keeps the default value."""

    def make_features_extractor(self):
        return EmbeddingExtractor(self.observation_space)


class EmbeddingMlpExtractor(MlpExtractor):
    def __init__(self):
        super().__init__(EMBEDDING_DIM, [64, 64], nn.Tanh, "cpu")
        self.embedding = nn.Embedding(ID_COUNT, EMBEDDING_DIM)

    def forward_actor(self, features: th.Tensor):
        return super().forward_actor(self.embedding(features[:, 0].long()))

    def forward_critic(self, features: th.Tensor):
        return super().forward_critic(self.embedding(features[:, 0].long()))


class EmbeddingMlpPolicy(ActorCriticPolicy):
    """Embeds the id inside `mlp_extractor`, the extension point of SB3's guide to custom policies."""

    def _build_mlp_extractor(self):
        self.mlp_extractor = EmbeddingMlpExtractor()
