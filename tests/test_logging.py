import numpy as np
import pytest
from stable_baselines3 import PPO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_polyak import TwinPolyakPG
from tests.tasks import (
    LogRecorder,
    Scripted,
    Signs,
    make_envs,
    make_signs_model,
)


def read_scalars(directory):
    events = EventAccumulator(str(directory), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def test_tensorboard_gets_ppo_tags_and_every_update_at_increasing_steps(tmp_path):
    PPO("MlpPolicy", Signs(), n_steps=64, n_epochs=1, tensorboard_log=tmp_path).learn(64)
    make_signs_model(tensorboard_log=tmp_path).learn(1500).save(tmp_path / "model")
    model = TwinPolyakPG.load(tmp_path / "model", make_envs(Signs, 4)).learn(1000, reset_num_timesteps=False)

    events = read_scalars(tmp_path / "TwinPolyakPG_1")
    assert {*read_scalars(tmp_path / "PPO_1"), "rollout/reward_per_step"} == {
        tag for tag in events if not tag.startswith("train/")
    }
    assert "train/learning_rate" not in events
    for name in [
        "twin_0_score",
        "value_loss",
        "explained_variance",
        "gap",
        "step_size",
        "grad_norm",
        "kl",
        "entropy",
        "bound_met",
    ]:
        assert len(events[f"train/{name}"]) == model._n_updates > 4
    steps = [event.step for event in events["rollout/ep_rew_mean"]]
    assert np.all(np.diff(steps) > 0)
    assert steps[-1] == 2500


@pytest.mark.parametrize("log_interval", [1, 100])
def test_last_update_is_logged(log_interval):
    model = make_signs_model(n_envs=1, n_steps=50)
    log = LogRecorder(model)
    model.learn(60, log_interval=log_interval)
    assert log["train/n_updates"].tolist() == [1]


def test_logs_are_written_during_a_long_rollout():
    model = TwinPolyakPG.paper("MlpPolicy", make_envs(Scripted, 50, sample_length=lambda rng: 100))
    log = LogRecorder(model)
    with pytest.warns(UserWarning, match="No update"):
        model.learn(30_000)
    assert log["step"].tolist() == [10_000, 20_000, 30_000]
    assert log["rollout/ep_rew_mean"].tolist() == [100] * 3
    assert log["rollout/reward_per_step"].tolist() == [1] * 3
