from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, TimeLimit, vector

from sb3_polyak import TwinPolyakPG
from sb3_polyak.vec_env import as_vec_env, make_native_vec_env
from tests.vec_env import torch_free_env
from tests.vec_env.helpers import Counter, make_async_env, make_sync_env


@pytest.mark.parametrize("vectorize", [make_sync_env, make_async_env])
def test_attributes_and_methods_of_separate_envs(vectorize):
    with closing(as_vec_env(vectorize(lambda: TimeLimit(Counter(), 9)))) as venv:
        assert venv.has_attr("action_masks") and not venv.has_attr("missing")
        for method in (venv.get_attr, venv.env_method):
            with pytest.raises(AttributeError, match="missing"):
                method("missing")
        # The workers are still alive after that.
        assert venv.get_attr("render_mode") == [None] * 3
        assert callable(venv.get_attr("add_bonus", 0)[0])
        venv.set_attr("bonus", 1)
        assert venv.env_method("add_bonus", 2, times=3) == [7] * 3
        assert venv.get_attr("bonus", [0, -1]) == [7] * 2
        assert venv.env_is_wrapped(TimeLimit) == [True] * 3
        assert venv.env_is_wrapped(ClipReward, 1) == [False]


class Limit(TimeLimit):
    pass


class QuietLimit(Limit):
    def __str__(self):
        return "<ClipReward<Counter>>"


@pytest.mark.parametrize("vectorize", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_wrapper_is_identified_by_class_and_not_by_str(vectorize, monkeypatch):
    # Importing the zoo replaces a wrapper class in its module in the same way
    original_class = Limit
    monkeypatch.setattr(f"{__name__}.Limit", QuietLimit)
    with closing(as_vec_env(vectorize([lambda: gym.Wrapper(QuietLimit(Counter(), 9)), Counter]))) as venv:
        assert venv.env_is_wrapped(original_class) == [True, False]
        assert venv.env_is_wrapped(ClipReward) == [False, False]


def test_sync_changes_only_the_chosen_envs():
    venv = as_vec_env(make_sync_env())
    venv.set_attr("bonus", 5, 0)
    assert venv.env_method("add_bonus", 1, indices=[2]) == [1]
    assert venv.get_attr("bonus") == [5, 0, 1]


def test_async_rejects_unsupported_calls():
    with closing(as_vec_env(make_async_env())) as venv:
        with pytest.raises(ValueError, match="some environments only"):
            venv.env_method("add_bonus", 1, indices=0)
        with pytest.raises(ValueError, match="some environments only"):
            venv.set_attr("bonus", 1, 0)
        with pytest.raises(ValueError, match=r"call reset\(\) instead"):
            venv.env_method("reset")
        assert venv.get_attr("bonus") == [0] * 3


def test_native_envs_share_their_attributes():
    env = gym.make_vec("CartPole-v1", 2)
    env.action_masks = lambda: np.eye(2, dtype=bool)
    venv = as_vec_env(vector.ClipReward(env, 0, 1))
    assert venv.has_attr("gravity") and not venv.has_attr("missing")
    venv.set_attr("gravity", 1.6)
    assert env.gravity == 1.6 and venv.get_attr("gravity") == [1.6] * 2
    np.testing.assert_equal(np.stack(venv.env_method("action_masks")), np.eye(2))
    with pytest.raises(ValueError, match="some environments only"):
        venv.set_attr("gravity", 0, 1)


def test_render_tiles_the_envs():
    class Painted(Counter):
        render_mode = "rgb_array"

        def render(self):
            return np.ones((4, 5, 3), np.uint8)

    assert as_vec_env(make_sync_env(Painted)).render().shape == (8, 10, 3)
    assert make_native_vec_env("CartPole-v1", 2).get_images() == [None] * 2


def test_async_workers_do_not_import_torch():
    # The tests' fork server has imported torch
    with closing(gym.vector.AsyncVectorEnv([torch_free_env.make_env], context="spawn")) as vector_env:
        TwinPolyakPG("MlpPolicy", vector_env, n_steps=20).learn(40)
        assert vector_env.call("has_imported_torch") == (False,)
