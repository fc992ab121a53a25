"""Every kind of space and policy learns, or raises an error with the reason."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_polyak import TwinPolyakPG
from tests.cases import (
    CASES,
    SOFTMAX_CASES,
    BagExtractor,
    Extractor,
    make_action_task,
)
from tests.tasks import (
    ONE_HOT,
    SIGNS_TIMESTEPS,
    FunctionCallback,
    Signs,
    compute_accuracy,
    learn_until_accurate,
    make_envs,
    make_image,
    make_pointing_task,
    make_signs_model,
)


@pytest.mark.parametrize("case", CASES)
def test_default_setting_learns(case):
    task, settings = CASES[case]
    assert learn_until_accurate(make_signs_model(task=task, **settings), task) == 1


@pytest.mark.parametrize("case", SOFTMAX_CASES)
def test_paper_mode_learns(case):
    task, settings = SOFTMAX_CASES[case]
    settings = {
        "policy": "MlpPolicy",
        "c": 1.0,
        "max_step_size": 0.3,
        "n_episodes": 20,
        "seed": 0,
        **settings,
    }
    model = TwinPolyakPG.paper(env=make_envs(Signs, 10, length=1, **task), **settings)
    solved = FunctionCallback(
        lambda callback: callback.n_calls % 20 or bool(compute_accuracy(model, Signs(**task)) < 1)
    )
    assert compute_accuracy(model, Signs(**task)) < 1
    assert compute_accuracy(model.learn(3 * SIGNS_TIMESTEPS, callback=solved), Signs(**task)) == 1


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (make_pointing_task(dtype=np.float64), {}),
        (make_pointing_task(0, 1000), {}),
        (make_pointing_task(), {"use_sde": True}),
        (make_pointing_task(0, 10), {"use_sde": True, "sde_sample_freq": 4, "policy_kwargs": {"squash_output": True}}),
    ],
    ids=["float64", "far from 1", "gSDE", "squashed gSDE"],
)
def test_box_actions_are_learned(task, settings):
    model = make_signs_model(task=task, **settings).learn(2 * SIGNS_TIMESTEPS)
    assert compute_accuracy(model, Signs(**task)) > 0.93


def test_gsde_noise_lasts_an_episode_and_has_the_policy_std():
    task = {**make_pointing_task(), "get_observation": lambda sign: ONE_HOT[0], "length": 4}
    model, batches = make_signs_model(task=task, use_sde=True, standardize=False, n_steps=200), []
    std = model.policy.get_distribution(th.tensor(ONE_HOT[:1])).distribution.stddev.item()
    model.learn(800, callback=FunctionCallback(on_rollout_end=lambda _: batches.append(model.rollout_buffer.actions)))
    episodes = batches[0].swapaxes(0, 1).reshape(-1, 4)
    assert episodes.std(axis=1).max() < 1e-5
    assert episodes.std() == pytest.approx(std, rel=0.15)


def test_gsde_predicts_with_the_learned_std():
    model = make_signs_model(task=make_pointing_task(), use_sde=True, n_steps=25).learn(800)
    standardized = model.policy.action_dist.exploration_mat / model.policy.log_std.exp()
    assert standardized.std().item() == pytest.approx(1, abs=0.35)


def test_images_are_stored_as_bytes():
    task, settings = SOFTMAX_CASES["image"]
    model = make_signs_model(task=task, **settings)
    model.learn(100, callback=lambda *_: model.num_timesteps < 100)
    assert model.rollout_buffers[0].observations.dtype == np.uint8


def test_frozen_pretrained_layer_is_unchanged():
    model = make_signs_model(policy_kwargs={"features_extractor_class": Extractor})
    layer = model.policy.features_extractor.layers[0].requires_grad_(False)
    layer.weight.normal_()
    pretrained = layer.weight.clone()
    assert compute_accuracy(model.learn(SIGNS_TIMESTEPS), Signs()) == 1
    assert all(th.equal(twin.features_extractor.layers[0].weight, pretrained) for twin in model.twins)


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        (gym.make("Blackjack-v1"), "FlattenObservation"),
        (Signs(observation_space=spaces.MultiDiscrete([[2, 2], [2, 2]])), "FlattenObservation"),
        (Signs(observation_space=spaces.Dict(a=spaces.Dict(b=spaces.Discrete(2)))), "FlattenObservation"),
        (Signs(observation_space=spaces.Dict(a=spaces.Discrete(2))), "MultiInputPolicy"),
        (Signs(action_space=spaces.MultiDiscrete([[2, 2], [2, 2]])), "TransformAction"),
        (Signs(action_space=spaces.MultiBinary([2, 2])), "flatten it"),
        (Signs(action_space=spaces.Dict(a=spaces.Text(2))), "actions of Text"),
        (Signs(action_space=spaces.Box(-np.inf, np.inf, (1,))), "finite lower and upper bound"),
    ],
)
def test_unsupported_space_raises_with_the_fix(env, advice):
    with pytest.raises((ValueError, AssertionError), match=advice):
        TwinPolyakPG("MlpPolicy", env)


def test_recommended_wrapper_works_on_blackjack():
    env = gym.wrappers.FlattenObservation(gym.make("Blackjack-v1"))
    model = TwinPolyakPG("MlpPolicy", env, seed=0).learn(2 * SIGNS_TIMESTEPS)
    hands = [env.observation(hand) for hand in [(20, 10, 0), (11, 10, 0)]]
    assert model.predict(np.array(hands), deterministic=True)[0].tolist() == [0, 1]


class BypassesDistribution(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return (super()._predict(observation, deterministic) + 1) % 3


class ChangesForward(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        actions, values, log_prob = super().forward(obs, deterministic)
        return actions % 2, values, log_prob + np.log(1.5)


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (RecurrentActorCriticPolicy, "memory=True"),
        (ChangesForward, "forward"),
        (BypassesDistribution, "get_distribution"),
        (dict, "subclass"),
    ],
)
def test_inconsistent_or_recurrent_policy_raises(policy, reason):
    with pytest.raises(ValueError, match=reason):
        TwinPolyakPG(policy, Signs())


@pytest.mark.parametrize("network", [{"activation_fn": nn.Hardsigmoid}, {"features_extractor_class": BagExtractor}])
def test_layer_without_a_second_derivative_trains(network):
    task, _ = CASES["attention and LSTM"]
    assert (
        compute_accuracy(make_signs_model(task=task, policy_kwargs=network).learn(SIGNS_TIMESTEPS), Signs(**task)) == 1
    )


def test_observation_can_be_a_python_scalar():
    model = make_signs_model(task={"observation_space": spaces.Box(0, 2, (1,)), "get_observation": float}).learn(
        SIGNS_TIMESTEPS
    )
    assert model.predict(np.arange(3.0)[:, None], deterministic=True)[0].tolist() == [0, 1, 2]


INT8_SPACE = spaces.Discrete(3, start=125, dtype=np.int8)
SMALL_IMAGE_SPACE = spaces.Box(0, 255, (7, 7, 3), np.uint8)
DTYPE_TASKS = {
    "int8 Discrete": {
        "observation_space": INT8_SPACE,
        "get_observation": lambda sign: np.int8(125 + sign),
        **make_action_task(INT8_SPACE, lambda action, sign: action == 125 + sign),
    },
    "uint64 observations": {
        "observation_space": spaces.Box(0, 2**63, (3,), np.uint64),
        "get_observation": lambda sign: ONE_HOT[sign].astype(np.uint64) * 2**63,
    },
    "integer Box actions": make_action_task(
        spaces.Box(0, 2, (1,), np.int32), lambda action, sign: 1 - abs(action[0] - sign)
    ),
    "7x7 image in a Dict": {
        "observation_space": spaces.Dict(image=SMALL_IMAGE_SPACE, direction=spaces.Discrete(4)),
        "get_observation": lambda sign: {"image": make_image(sign, size=7).repeat(3, axis=2), "direction": 1},
    },
    "Discrete(10_000) observations": {
        "observation_space": spaces.Discrete(10_000),
        "get_observation": lambda sign: 4999 * sign,
    },
}


@pytest.mark.parametrize("name", DTYPE_TASKS)
def test_unusual_dtypes_and_sizes_are_learned(name):
    task = DTYPE_TASKS[name]
    policy = "MultiInputPolicy" if isinstance(task.get("observation_space"), spaces.Dict) else "MlpPolicy"
    assert learn_until_accurate(make_signs_model(policy=policy, task=task), task) == 1
