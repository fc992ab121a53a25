"""`model.predict` runs SB3's MLP in NumPy, and must agree with the policy's own `predict` after any edit."""

import copy
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from torch import nn

from sb3_polyak import TwinPolyakPG
from tests.tasks import Signs

OBSERVATIONS = np.random.default_rng(0).standard_normal((600, 3), np.float32)
BOX = spaces.Box(-1, 2, (2,))


def make_model(observation_space=None, action_space=BOX, **policy_kwargs):
    policy = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    env = Signs(observation_space=observation_space, action_space=action_space)
    model = TwinPolyakPG(policy, env, policy_kwargs=policy_kwargs, seed=0)
    nn.init.normal_(model.policy.action_net.weight, std=0.3)
    return model


def assert_matches_policy(model, observation, deterministic=True):
    th.manual_seed(0)
    actual, _ = model.predict(observation, deterministic=deterministic)
    th.manual_seed(0)
    expected, _ = model.policy.predict(observation, deterministic=deterministic)
    assert type(actual) is type(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
    return actual


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 2, (2, 2))),
        (spaces.Discrete(5, start=-1), spaces.Discrete(4, start=2, dtype=np.int8)),
        (spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)),
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiBinary(2)), spaces.MultiDiscrete([2, 4], start=[1, -1])),
        (spaces.Box(0, 255, (1, 4, 4), np.uint8), spaces.Box(-3, 3, (2,), np.int16)),
    ],
    ids=str,
)
def test_actions_match_the_policy_without_running_torch_modules(observation_space, action_space):
    model, calls = make_model(observation_space, action_space, activation_fn=nn.ReLU), []
    single = observation_space.sample()
    for observation in (single, *(batch_space(observation_space, n).sample() for n in (1, 300))):
        assert_matches_policy(model, observation)
        with nn.modules.module.register_module_forward_hook(lambda *_: calls.append(True)):
            model.predict(observation)
    assert not calls


@pytest.mark.parametrize("action_space", [BOX, spaces.Discrete(4)], ids=str)
def test_samples_follow_torchs_seed(action_space):
    model = make_model(action_space=action_space)
    samples = assert_matches_policy(model, OBSERVATIONS, deterministic=False)
    assert not np.array_equal(samples, model.predict(OBSERVATIONS)[0])


@pytest.mark.parametrize(
    "action_space", [spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])], ids=["MultiBinary", "MultiDiscrete"]
)
def test_samples_of_several_components_have_the_policys_mean(action_space):
    model, observations = make_model(action_space=action_space), OBSERVATIONS[[0] * 5000]
    expected = model.policy.predict(observations)[0].mean(axis=0)
    assert model.predict(observations)[0].mean(axis=0) == pytest.approx(expected, abs=0.07)


EDITS = {
    "in place": lambda policy: policy.action_net.weight.data.neg_(),
    "new storage": lambda policy: setattr(policy.action_net.bias, "data", th.ones(2)),
    "new parameter": lambda policy: setattr(policy.action_net, "bias", nn.Parameter(th.ones(2))),
    "state dict": lambda policy: policy.load_state_dict({k: -2 * v for k, v in policy.state_dict().items()}),
    "new layer": lambda policy: setattr(policy, "action_net", nn.Linear(64, 2)),
    "new activation": lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, nn.Sigmoid()),
    "hook": lambda policy: policy.mlp_extractor.policy_net[0].register_forward_hook(lambda *args: -args[2]),
    "extractor hook": lambda policy: policy.features_extractor.register_forward_pre_hook(lambda _, x: -x[0]),
    "method": lambda policy: setattr(policy, "_predict", lambda obs, deterministic: obs[:, :2]),
    "layer method": lambda policy: setattr(policy.action_net, "forward", lambda latent: latent[:, :2]),
    "distribution": lambda policy: setattr(policy, "action_dist", SquashedDiagGaussianDistribution(2)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_predict_follows_an_edit_at_once(edit):
    model = make_model()
    before = assert_matches_policy(model, OBSERVATIONS)
    EDITS[edit](model.policy)
    assert not np.allclose(assert_matches_policy(model, OBSERVATIONS), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_of_a_model_follows_its_own_weights(duplicate):
    model = make_model()
    model.env, before = None, model.predict(OBSERVATIONS, deterministic=True)[0]
    copied = duplicate(model)
    copied.policy.action_net.weight.data.neg_()
    assert not np.allclose(assert_matches_policy(copied, OBSERVATIONS), before)


@pytest.mark.parametrize(
    ("observation", "message"),
    [(np.zeros(4), "Unexpected observation shape"), ((np.zeros(3), {}), "tuple"), (np.full(3, np.nan), "invalid")],
)
def test_invalid_observation_raises_sb3s_error(observation, message):
    with pytest.raises(ValueError, match=message):
        make_model().predict(observation)
