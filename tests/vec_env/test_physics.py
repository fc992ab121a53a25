"""The fast implementations draw their own initial states, so replay each transition in Gymnasium's plain one."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector

from sb3_polyak.vec_env import as_vec_env, make_envpool_vec_env, make_native_vec_env
from tests.vec_env.helpers import collect_rollout

LIMIT = 18  # near the length of a random CartPole episode, so that both endings occur


def replay(env, obs, action):
    """Return the observation, reward and termination that follow from an observation and an action."""
    env.reset()
    env.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]] if len(obs) == 3 else obs, dtype=np.float64)
    return env.step(action)[:3]


def check_physics(venv, env_id, scale=1):
    """Check every transition, and return the set of values that ``TimeLimit.truncated`` took at an ending."""
    plain = gym.make(env_id).unwrapped
    first_obs, actions, steps = collect_rollout(venv, n_steps=max(80, 240 // venv.num_envs))
    endings = set()
    for env_index in range(venv.num_envs):
        obs, episode_rewards = first_obs[env_index], []
        for action, (next_obs, rewards, dones, infos) in zip(actions[:, env_index], steps, strict=True):
            if not episode_rewards:
                assert np.abs(obs / scale).max() <= (0.05 if env_id == "CartPole-v1" else 1)
            expected_obs, reward, terminated = replay(plain, obs / scale, action)
            episode_rewards.append(reward)
            obs, info = next_obs[env_index], infos[env_index]
            # At the speed limit, EnvPool's pendulum turns by the unclipped speed and Gymnasium's by the clipped one.
            tolerance = 0.06 if abs(expected_obs[-1]) == 8 else 1e-5
            np.testing.assert_allclose(info.get("terminal_observation", obs) / scale, expected_obs, atol=tolerance)
            assert rewards[env_index] == pytest.approx(reward, abs=1e-4)
            assert dones[env_index] == (terminated or len(episode_rewards) == LIMIT)
            if dones[env_index]:
                # EnvPool calls the last allowed step a truncation even if the pole falls in it.
                if not (terminated and len(episode_rewards) == LIMIT):
                    assert info["TimeLimit.truncated"] == (not terminated)
                assert info["episode"]["l"] == len(episode_rewards)
                assert info["episode"]["r"] == pytest.approx(sum(episode_rewards), abs=1e-3)
                endings.add(info["TimeLimit.truncated"])
                episode_rewards = []
            else:
                assert info == {}
    return endings


@pytest.mark.parametrize("n_envs", [1, 8])
def test_native_cartpole(n_envs):
    venv = make_native_vec_env("CartPole-v1", n_envs, max_episode_steps=LIMIT)
    assert type(venv.env).__name__ == "CartPoleVectorEnv"
    assert check_physics(venv, "CartPole-v1") == {False, True}


def test_wrapped_native_cartpole():
    env = gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point", max_episode_steps=LIMIT)
    env = vector.RecordEpisodeStatistics(vector.TransformObservation(env, lambda obs: 100 * obs))
    assert check_physics(as_vec_env(env), "CartPole-v1", scale=100) == {False, True}


def test_task_without_a_native_implementation():
    venv = make_native_vec_env("Pendulum-v1", 2, max_episode_steps=LIMIT)
    assert check_physics(venv, "Pendulum-v1") == {True}


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(("env_id", "endings"), [("CartPole-v1", {False, True}), ("Pendulum-v1", {True})])
def test_envpool(env_id, endings):
    pytest.importorskip("envpool")
    # With two threads, environments finish out of order.
    venv = make_envpool_vec_env(env_id, 8, max_episode_steps=LIMIT, num_threads=2)
    assert check_physics(venv, env_id) == endings
