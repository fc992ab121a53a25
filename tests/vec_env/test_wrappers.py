"""A vector wrapper must match its single-environment counterpart in every environment, or be rejected."""

import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers import vector
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_polyak.vec_env import as_vec_env
from tests.vec_env.helpers import MODES, N_ENVS, Counter, assert_same_rollout, make_dummy_env, make_sync_env

RESTARTED_MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED]


class CountSteps(VectorWrapper):
    steps = 0

    def step(self, actions):
        self.steps += 1
        return super().step(actions)


@pytest.mark.parametrize("mode", RESTARTED_MODES)
@pytest.mark.parametrize("copy", [False, True])
def test_observation_action_and_reward_wrappers(mode, copy):
    def wrap(env, module):
        env = module.RescaleObservation(env, np.float32(-1), np.float32(1))  # the vector version works in place
        env = module.ReshapeObservation(env, (2, 1))
        env = module.TransformAction(env, lambda action: 2 - action, None)
        return module.ClipReward(env, 0, 3)

    venv = as_vec_env(wrap(make_sync_env(mode=mode, copy=copy), vector))
    assert_same_rollout(venv, make_dummy_env(lambda: wrap(Counter(), wrappers)))


@pytest.mark.parametrize("mode", MODES)
def test_recorded_statistics_are_correct_and_unclipped(mode):
    venv = as_vec_env(vector.ClipReward(vector.RecordEpisodeStatistics(make_sync_env(mode=mode)), 0, 1))
    assert_same_rollout(venv, DummyVecEnv([lambda: wrappers.ClipReward(Monitor(Counter()), 0, 1)] * N_ENVS))


@pytest.mark.parametrize("mode", MODES)
def test_infos_that_are_a_list_already(mode):
    assert_same_rollout(as_vec_env(vector.DictInfoToList(make_sync_env(mode=mode))), make_dummy_env())


@pytest.mark.parametrize("wrapper", [vector.NormalizeObservation, vector.NormalizeReward])
def test_rejects_normalization(wrapper):
    with pytest.raises(ValueError, match=f"{wrapper.__name__}.*VecNormalize"):
        as_vec_env(vector.ClipReward(wrapper(make_sync_env()), 0, 1))


@pytest.mark.parametrize("mode", RESTARTED_MODES)
def test_rejects_an_unknown_wrapper(mode):
    with pytest.raises(ValueError, match=r"CountSteps.*SAME_STEP"):
        as_vec_env(CountSteps(make_sync_env(mode=mode)))


def test_same_step_mode_takes_any_wrapper():
    env = CountSteps(make_sync_env(mode=AutoresetMode.SAME_STEP))
    assert_same_rollout(as_vec_env(env), make_dummy_env())
    assert env.steps == 24
