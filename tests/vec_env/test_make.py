"""The entry points, and their results under SB3's algorithms and wrappers."""

import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_polyak.vec_env import as_vec_env, make_envpool_vec_env, make_native_vec_env
from tests.vec_env.helpers import (
    Counter,
    assert_same_rollout,
    collect_rollout,
    make_async_env,
    make_dummy_env,
    make_sync_env,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}, "device": "cpu"}


@pytest.fixture(params=["native", "envpool"])
def make_cartpole(request):
    if request.param == "native":
        return partial(make_native_vec_env, "CartPole-v1", 4)
    pytest.importorskip("envpool")
    return partial(make_envpool_vec_env, "CartPole-v1", 4, num_threads=1)


def test_other_objects_are_returned_unchanged():
    for env in (Counter(), make_dummy_env(), as_vec_env(make_sync_env()), "CartPole-v1", None):
        assert as_vec_env(env) is env


def test_only_the_envpool_factory_needs_envpool(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    assert as_vec_env(make_sync_env()).num_envs == 3
    with pytest.raises(ImportError, match=r'pip install "\.\[envpool\]"'):
        make_envpool_vec_env("CartPole-v1", 2)


def test_rejects_zero_envs(make_cartpole):
    with pytest.raises(ValueError, match="n_envs"):
        make_cartpole.func("CartPole-v1", 0)


def test_seed_of_the_factory(make_cartpole):
    def observations(factory_seed, later_seed=None):
        return np.array([step[0] for step in collect_rollout(make_cartpole(factory_seed), seed=later_seed)[2]])

    np.testing.assert_equal(observations(1), observations(1))
    np.testing.assert_equal(observations(1), observations(2, later_seed=1))
    assert not np.array_equal(observations(1), observations(2))
    assert not np.array_equal(observations(None), observations(None))


def test_seed_of_the_algorithm(make_cartpole):
    def observations(seed):
        return PPO("MlpPolicy", make_cartpole(), seed=seed, **SMALL).learn(1).rollout_buffer.observations

    first = observations(1)
    np.testing.assert_equal(first, observations(1))
    assert (first[0] != observations(2)[0]).all()


@pytest.mark.filterwarnings("error:Evaluation environment is not wrapped")
def test_ppo_sees_raw_episodes_through_sb3_wrappers(make_cartpole):
    venv = VecNormalize(VecFrameStack(make_cartpole(), 2))
    model = PPO("MlpPolicy", venv, seed=0, **SMALL).learn(1)
    assert model.ep_info_buffer and all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)
    returns, lengths = evaluate_policy(model, venv, n_eval_episodes=4, return_episode_rewards=True)
    assert returns == lengths


@pytest.mark.parametrize("wrap", [VecNormalize, partial(VecFrameStack, n_stack=3)])
def test_sb3_wrappers_behave_as_on_dummy_vec_env(wrap):
    assert_same_rollout(wrap(as_vec_env(make_sync_env())), wrap(make_dummy_env()))


@pytest.mark.parametrize("vectorize", [make_sync_env, make_async_env])
def test_maskable_ppo_gets_the_masks_of_the_current_observations(vectorize):
    with closing(as_vec_env(vectorize())) as venv:
        buffer = MaskablePPO("MlpPolicy", venv, seed=0, **SMALL).learn(1).rollout_buffer
    forbidden = buffer.observations[:, 0] % 3
    np.testing.assert_equal(buffer.action_masks.argmin(axis=1), forbidden)
    assert (buffer.actions[:, 0] != forbidden).all()
