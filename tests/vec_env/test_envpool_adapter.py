import sys
from unittest.mock import MagicMock, patch

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from sb3_polyak import TwinPolyakPG
from sb3_polyak.data.lives import GameTracker, find_envs_with_lives
from sb3_polyak.vec_env import as_vec_env, make_envpool_vec_env
from tests.vec_env.helpers import collect_rollout

envpool = pytest.importorskip("envpool")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def make_pool(**kwargs):
    return envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1, **kwargs)


@pytest.mark.parametrize("old_seed", [0, [11, 12]])
def test_seed_gives_the_pool_that_envpool_would_build(old_seed):
    venv = as_vec_env(make_pool(seed=old_seed))
    venv.seed(7)
    np.testing.assert_equal(venv.reset(), make_pool(seed=7).reset()[0])


def test_seed_beyond_int32():
    venv = as_vec_env(make_pool())
    venv.seed(2**32 - 1)
    assert len(np.unique(venv.reset())) == 8


def test_rendering_survives_a_new_seed():
    venv = as_vec_env(make_pool(render_mode="rgb_array", render_width=32, render_height=24))
    venv.seed(1)
    venv.reset()
    assert venv.get_attr("render_mode") == ["rgb_array"] * 2
    assert [image.shape for image in venv.get_images()] == [(24, 32, 3)] * 2


def test_dict_observations_and_task_infos():
    venv = make_envpool_vec_env("MiniGrid-Empty-5x5-v0", 2, max_episode_steps=3, num_threads=1)
    first_obs, _, steps = collect_rollout(venv, n_steps=3)
    obs, _, dones, infos = steps[-1]
    assert dones.all()
    np.testing.assert_equal(obs, first_obs)  # this task always starts alike
    assert venv.observation_space.contains(infos[1]["terminal_observation"])
    assert infos[1]["agent_pos"].shape == (2,)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_pool(batch_size=1), "batch_size"),
        (lambda: make_pool(max_num_players=2), "players"),
        (lambda: RecordEpisodeStatistics(make_pool()), "without RecordEpisodeStatistics"),
        (lambda: envpool.make_dm("CartPole-v1"), "make_gymnasium"),
        (lambda: make_envpool_vec_env("Nothing-v0", 1), "no task 'Nothing-v0'"),
    ],
)
def test_unsupported_pools_are_rejected(make, message):
    with pytest.raises(ValueError, match=message):
        as_vec_env(make())


def test_rejects_reset_options():
    venv = as_vec_env(make_pool())
    venv.set_options({"low": 0})
    with pytest.raises(ValueError, match="no reset options"):
        venv.reset()


@pytest.mark.parametrize("limit", [60, 1000], ids=["time limit", "game over"])
def test_lost_life_ends_the_episode_but_not_the_game(limit):
    settings = {"seed": 0, "num_threads": 1, "episodic_life": True, "max_episode_steps": limit}
    venv = make_envpool_vec_env("Breakout-v5", 2, **settings)
    reference = envpool.make_gymnasium("Breakout-v5", num_envs=1, **settings)
    venv.reset(), reference.reset()
    lives, score, games, games_over = [], 0.0, GameTracker(venv, find_envs_with_lives(venv)), []
    for length in range(1, limit + 1):
        # The other environment takes other actions, so its episodes end at other steps
        obs, rewards, dones, infos = venv.step(np.array([1, 1 + length % 3]))
        score += rewards[0]
        expected_obs = reference.step(np.array([1]))[0]
        if dones[0]:
            np.testing.assert_equal(infos[0]["terminal_observation"], expected_obs[0])
            expected_obs = reference.step(np.array([1]))[0]  # the pool's own autoreset
            lives.append(venv.reset_infos[0]["lives"])
            games_over.append(games.get_finished_games(venv, [0]) == [0])
        np.testing.assert_equal(obs[0], expected_obs[0])
        if "episode" in infos[0]:
            break
    assert lives == ([4, 3, 5] if limit == 60 else [4, 3, 2, 1, 5])
    assert games_over == [False] * (len(lives) - 1) + [True]
    assert (infos[0]["episode"]["r"], infos[0]["episode"]["l"]) == (score, length)
    assert infos[0]["TimeLimit.truncated"] == (limit == 60)


def test_time_limit_is_enforced_on_a_task_that_ignores_it():
    venv = make_envpool_vec_env("CliffWalking-v1", 2, max_episode_steps=3, num_threads=1)
    first_obs, _, steps = collect_rollout(venv, n_steps=6)
    assert [dones.all() for _, _, dones, _ in steps] == [False, False, True] * 2
    obs, _, _, infos = steps[-1]
    np.testing.assert_equal(obs, first_obs)
    assert infos[0]["TimeLimit.truncated"] and infos[0]["episode"]["l"] == 3


def test_time_limit_of_zero_is_left_to_the_task():
    venv = make_envpool_vec_env("BabyAI-GoToObj-v0", 1, seed=0, num_threads=1)
    assert venv.env.config["max_episode_steps"] == 0
    venv.reset()
    assert not venv.step(np.zeros(1, int))[2].any()


def make_gymnasium_env(env_id):
    """Create an environment only to read its spaces, with a mock in place of Box2D."""
    box2d = MagicMock(contactListener=object)
    with patch.dict(sys.modules, {"Box2D": box2d, "Box2D.b2": box2d}):
        return gym.make(env_id)


@pytest.mark.parametrize(
    "env_id", ["LunarLander-v3", "LunarLanderContinuous-v3", "BipedalWalker-v3", "InvertedPendulum-v5", "Pendulum-v1"]
)
def test_model_trained_on_a_pool_loads_on_the_gymnasium_environment(env_id, tmp_path):
    venv, env = as_vec_env(envpool.make_gymnasium(env_id, num_envs=2, num_threads=1)), make_gymnasium_env(env_id)
    TwinPolyakPG("MlpPolicy", venv, n_steps=8, seed=0).learn(32).save(tmp_path / "model")
    model = TwinPolyakPG.load(tmp_path / "model", env=env)
    assert (model.observation_space, model.action_space) == (env.observation_space, env.action_space)
    assert venv.observation_space.contains(venv.reset()[0])


def test_episode_return_is_not_clipped_by_reward_clip():
    def run_episode(reward_clip):
        settings = {"seed": 0, "num_threads": 1, "max_episode_steps": 200, "reward_clip": reward_clip}
        venv = make_envpool_vec_env("MsPacman-v5", 1, **settings)
        steps = collect_rollout(venv, n_steps=200, seed=None)[2]
        return sum(rewards[0] for _, rewards, _, _ in steps), steps[-1][3][0]["episode"]["r"]

    (clipped_sum, episode_return), (raw_sum, _) = run_episode(True), run_episode(False)
    assert 0 < clipped_sum < raw_sum == episode_return


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("metadata", {"autoreset_mode": AutoresetMode.SAME_STEP}, "auto_reset=False"),
        ("reward_space", gym.spaces.Box(0, 1, (3,)), r"scalar rewards.*\(3,\)"),
    ],
)
def test_same_step_autoreset_and_vector_rewards_are_rejected(attribute, value, message):
    # The attributes by which EnvPool 1.4 declares these features
    env = make_pool()
    setattr(env, attribute, value)
    with pytest.raises(ValueError, match=message):
        as_vec_env(env)
