"""The adapter must be indistinguishable from ``DummyVecEnv`` with ``Monitor``."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_polyak.vec_env import as_vec_env
from tests.vec_env.helpers import (
    MODES,
    N_ENVS,
    Counter,
    assert_same_rollout,
    collect_rollout,
    make_async_env,
    make_dummy_env,
    make_sync_env,
)


class Opaque(VectorEnv):
    """A native implementation that the adapter has no special case for."""

    def __init__(self, mode):
        inner = make_sync_env(mode=mode)
        self.metadata, self.num_envs, self.reset, self.step = inner.metadata, N_ENVS, inner.reset, inner.step
        self.single_observation_space = inner.single_observation_space
        self.single_action_space = inner.single_action_space


class OneLifePerStep(gym.Wrapper):
    """Like an Atari environment: done many times within one episode of the inner monitor."""

    over = True

    def reset(self, **kwargs):
        if self.over:
            self.obs, _ = self.env.reset(**kwargs)
        return self.obs, {}

    def step(self, action):
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return self.obs, reward / 2, not truncated, truncated, info


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("vectorize", "kind"),
    [(make_sync_env, "box"), (make_sync_env, "dict"), (make_sync_env, "tuple"), (make_async_env, "dict")],
)
def test_same_trajectories_as_dummy_vec_env(vectorize, kind, mode):
    make = partial(Counter, kind)
    # Without `copy`, Gymnasium returns the buffer that it overwrites next
    with closing(as_vec_env(vectorize(make, mode, copy=False))) as venv:
        assert_same_rollout(venv, make_dummy_env(make))
    assert venv.env.closed


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize("make", [Opaque, lambda mode: make_async_env(mode=mode, shared_memory=False)])
def test_some_environments_work_outside_next_step_mode_only(make, mode):
    with closing(as_vec_env(make(mode))) as venv:
        assert_same_rollout(venv, make_dummy_env())
    with closing(make(AutoresetMode.NEXT_STEP)) as env, pytest.raises(ValueError, match="SAME_STEP"):
        as_vec_env(env)


def test_rejects_a_cartpole_with_its_own_step():
    class Windy(CartPoleVectorEnv):
        def step(self, action):
            return super().step(action)

    with pytest.raises(ValueError, match="Windy resets on the next step"):
        as_vec_env(Windy(2))


@pytest.mark.parametrize(
    ("vectorize", "mode"), [*((make_sync_env, mode) for mode in MODES), (make_async_env, MODES[0])]
)
def test_inner_monitor_takes_precedence(vectorize, mode):
    def make():
        return OneLifePerStep(Monitor(Counter()))

    with closing(as_vec_env(vectorize(make, mode))) as venv:
        assert_same_rollout(venv, DummyVecEnv([make] * N_ENVS))


@pytest.mark.parametrize("mode", MODES)
def test_reset_in_mid_episode_clears_the_statistics(mode):
    venv = as_vec_env(make_sync_env(mode=mode))
    collect_rollout(venv, n_steps=7, seed=5)
    assert_same_rollout(venv, make_dummy_env())


def test_seed_and_options_apply_to_one_reset():
    venv = as_vec_env(make_sync_env())
    venv.seed(np.int64(3))
    venv.set_options({"start": 2})
    first, second = venv.reset(), venv.reset()
    assert (first[:, 0] == 2).all() and (second[:, 0] == 0).all()
    assert (first[:, 1] != second[:, 1]).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("vectorize", [make_sync_env, make_async_env])
def test_env_restarts_with_no_arguments(vectorize, mode):
    class Reporter(Counter):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"arguments": str(sorted(kwargs))}

    with closing(as_vec_env(vectorize(Reporter, mode))) as venv:
        reference = DummyVecEnv([Reporter] * N_ENVS)
        for env_to_run in (venv, reference):
            env_to_run.set_options({"start": 2})
            collect_rollout(env_to_run, n_steps=4)
        assert venv.reset_infos == reference.reset_infos == [{"arguments": "[]"}] * N_ENVS


def test_rejects_different_options_per_env():
    venv = as_vec_env(make_sync_env())
    venv.set_options([{"start": env_index} for env_index in range(N_ENVS)])
    with pytest.raises(ValueError, match="same options"):
        venv.reset()
