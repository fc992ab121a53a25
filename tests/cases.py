"""`Signs` in each kind of space and with each kind of policy. A case is the task's arguments and the model's."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from tests.tasks import IMAGE_SPACE, ONE_HOT, make_image


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 16)
        self.layers = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


class SequenceExtractor(BaseFeaturesExtractor):
    """Reads its observation as token ids, which must therefore reach it unchanged."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.embedding = nn.Embedding(3, 8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, observations):
        return self.lstm(self.attention(self.embedding(observations.long())))[0][:, -1]


class BagExtractor(BaseFeaturesExtractor):
    """`EmbeddingBag` has no second derivative."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.bag = nn.EmbeddingBag(3, 8)

    def forward(self, observations):
        return self.bag(observations.long())


class Subclass(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(-2 * latent_pi)


def make_action_task(space, get_reward):
    """Return arguments for `Signs` that assert that `space` contains each action."""

    def check_and_get_reward(action, sign):
        assert space.contains(np.asarray(action)[()])
        return get_reward(action, sign)

    return {"action_space": space, "get_reward": check_and_get_reward}


NEGATIVE_START_TASK = {
    "observation_space": spaces.Discrete(3, start=-1),
    "get_observation": lambda sign: sign - 1,
    **make_action_task(spaces.Discrete(3, start=-1), lambda action, sign: action == sign - 1),
}
OFFSET_OBSERVATIONS_TASK = {
    "observation_space": spaces.Box(0, 1e5, (3,)),
    "get_observation": lambda sign: 1e4 + 100 * ONE_HOT[sign],
}

SOFTMAX_CASES = {
    "start -1": (NEGATIVE_START_TASK, {}),
    "float64 observations": (
        {"observation_space": spaces.Box(0, 1, (3,), np.float64), "get_observation": np.eye(3).__getitem__},
        {},
    ),
    "MultiDiscrete": (
        {
            "observation_space": spaces.MultiDiscrete([3, 2], start=[5, 0]),
            "get_observation": lambda sign: np.array([5 + sign, 1]),
            **make_action_task(
                spaces.MultiDiscrete([3, 2], start=[1, 0]), lambda a, sign: np.mean(a == [sign + 1, sign % 2])
            ),
        },
        {},
    ),
    "MultiBinary": (make_action_task(spaces.MultiBinary(2), lambda a, sign: np.mean(a == [sign // 2, sign % 2])), {}),
    "Dict": (
        {
            # The saved fixtures have these keys
            "observation_space": spaces.Dict(sign=spaces.Discrete(3, start=1), still=spaces.Box(0, 1, (2,))),
            "get_observation": lambda sign: {"sign": sign + 1, "still": np.ones(2, np.float32)},
        },
        {"policy": "MultiInputPolicy"},
    ),
    "extractor": ({}, {"policy_kwargs": {"features_extractor_class": Extractor, "share_features_extractor": False}}),
    "subclass": (NEGATIVE_START_TASK, {"policy": Subclass}),
    "image": (
        {"observation_space": IMAGE_SPACE, "get_observation": make_image},
        {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 32}}},
    ),
}
CASES = SOFTMAX_CASES | {
    "extractor with offset observations": (
        OFFSET_OBSERVATIONS_TASK,
        {"policy_kwargs": {"features_extractor_class": Extractor}},
    ),
    "ELU with torch's initialization": (
        OFFSET_OBSERVATIONS_TASK,
        {"policy_kwargs": {"activation_fn": nn.ELU, "ortho_init": False}},
    ),
    "attention and LSTM": (
        {"observation_space": spaces.Box(0, 2, (2,)), "get_observation": lambda sign: np.array([sign, 0], np.float32)},
        {"policy_kwargs": {"features_extractor_class": SequenceExtractor}},
    ),
    "image and small-scale vector": (
        {
            "observation_space": spaces.Dict(image=IMAGE_SPACE, vector=spaces.Box(0, 1, (3,))),
            "get_observation": lambda sign: {"image": make_image(sign == 0), "vector": 1e-5 * ONE_HOT[sign // 2]},
        },
        {
            "policy": "MultiInputPolicy",
            "policy_kwargs": {"features_extractor_kwargs": {"cnn_output_dim": 16}},
        },
    ),
}
