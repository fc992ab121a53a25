import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_polyak import TwinPolyakPG
from tests.tasks import (
    FunctionCallback,
    LogRecorder,
    Scripted,
    Signs,
    compute_accuracy,
    make_envs,
    make_signs_model,
    override_config,
)


def learn_and_get_rollout_sizes(model, total_timesteps):
    log = LogRecorder(model)
    model.learn(total_timesteps)
    return log["train/batch_steps"].tolist()


@pytest.mark.parametrize(
    ("n_envs", "sizes"), [(1, [256] * 3), (3, [255] * 3), (64, [1024, 256, 256]), (300, [4800, 300])]
)
def test_rollout_does_not_wait_for_an_episode_to_end(n_envs, sizes):
    assert learn_and_get_rollout_sizes(make_signs_model(n_envs, task={"length": None}), sum(sizes)) == sizes


def test_rollouts_grow_with_the_step_count(monkeypatch):
    override_config(monkeypatch, rollout_growth=0.5, small_task_growth=0.0)
    assert learn_and_get_rollout_sizes(make_signs_model(), 2000) == [256, 256, 256, 384, 576]


def test_n_steps_is_the_length_per_env_and_n_episodes_a_minimum():
    assert learn_and_get_rollout_sizes(make_signs_model(3, n_steps=20), 180) == [60] * 3
    assert learn_and_get_rollout_sizes(make_signs_model(2, n_steps=20, n_episodes=5), 240) == [40, 100, 100]


@pytest.mark.parametrize("n_envs", [1, 2, 5])
def test_each_twin_collects_half_of_the_steps_of_each_env(n_envs):
    model = make_signs_model(n_envs, n_steps=8, max_kl=1e-12, catch_up=False)
    for index, twin in enumerate(model.twins):
        twin.action_net.bias.data[index] = 50
    twin_actions = []

    def check(_):
        assert (model.rollout_buffer.actions.sum(axis=0) == 4).all()
        twin_actions.append([buffer.actions.ravel().tolist() for buffer in model.rollout_buffers])

    model.learn(40 * n_envs, callback=FunctionCallback(on_rollout_end=check))
    assert twin_actions == [[[0] * 4 * n_envs, [1] * 4 * n_envs]] * 5


def test_replay_buffer_and_its_file_stay_within_buffer_bytes(monkeypatch, tmp_path):
    override_config(monkeypatch, buffer_bytes=800_000)
    task = {
        "observation_space": spaces.Box(0, 1, (150,)),
        "get_observation": lambda sign: np.float32(np.arange(150) % 3 == sign),
    }
    model = make_signs_model(task={**task, "length": None}).learn(2048)
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    assert sum(column.nbytes for column in model.replay_buffer._columns.values()) == pytest.approx(800_000, rel=0.01)
    assert (tmp_path / "buffer.pkl").stat().st_size == pytest.approx(800_000, rel=0.05)
    assert compute_accuracy(model, Signs(**task)) == 1


def test_replay_buffer_is_raw_and_rollout_buffer_is_normalized_under_vec_normalize():
    env = VecNormalize(make_envs(Scripted, 2, get_reward=lambda time: 7.0, truncates=True))
    model = TwinPolyakPG("MlpPolicy", env, n_steps=20).learn(40)
    buffer, indices = model.replay_buffer, th.arange(0, 40, 2)
    assert buffer.read("observations/", indices)[:, 1].tolist() == [*range(10)] * 2
    assert set(buffer.read("rewards", indices).tolist()) == {7}
    next_observations = env.unnormalize_obs(buffer.get_next_states(indices).observations.numpy())
    assert next_observations[:, 1] == pytest.approx([*range(1, 11)] * 2, abs=1e-3)
    assert np.abs(model.rollout_buffer.observations).max() < 3
