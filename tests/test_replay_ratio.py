import numpy as np
import pytest
import torch as th

from sb3_polyak import TwinPolyakPG
from sb3_polyak.config import LearnerConfig
from sb3_polyak.networks.critic import compute_critic_config
from sb3_polyak.update import critic_trainer
from tests.tasks import Signs, make_envs, make_signs_model, save_and_load


def count_samples(model, n_steps, monkeypatch):
    """Return the critic's training samples per step, counted at its backward pass."""
    sizes, backpropagate = [], critic_trainer.backpropagate
    with monkeypatch.context() as patch:
        patch.setattr(critic_trainer, "backpropagate", lambda *a: sizes.append(len(a[-1])) or backpropagate(*a))
        model.learn(n_steps)
    return sum(sizes) / n_steps


def get_critic_weights(model):
    return model._learner.estimator.trainer.critic.online_weights


@pytest.mark.parametrize("replay_ratio", [8, 100.5])
def test_replay_ratio_is_the_critics_samples_per_step(replay_ratio, monkeypatch):
    model = make_signs_model(replay_ratio=replay_ratio)
    assert count_samples(model, 1024, monkeypatch) == pytest.approx(replay_ratio, abs=2)


def test_trained_critic_is_kept_when_replay_ratio_changes(monkeypatch):
    model = make_signs_model(replay_ratio=60).learn(512)
    assert save_and_load(model).replay_ratio == 60
    loaded = save_and_load(model, env=make_envs(Signs, 4), replay_ratio=4)
    assert th.equal(get_critic_weights(loaded), get_critic_weights(model))
    assert count_samples(loaded, 1024, monkeypatch) == pytest.approx(4, abs=2)
    loaded.replay_ratio = 20
    assert count_samples(loaded, 1024, monkeypatch) == pytest.approx(20, abs=2)
    assert get_critic_weights(loaded).shape == get_critic_weights(model).shape


@pytest.mark.parametrize("value", [0, 0.5, 2049, float("nan"), "128", True])
def test_invalid_replay_ratio_is_refused_with_its_range(value):
    with pytest.raises(ValueError, match=r"`replay_ratio`.*from 1 to 2,048"):
        make_signs_model(replay_ratio=value)


def test_paper_mode_refuses_replay_ratio():
    with pytest.raises(ValueError, match="trains no critic"):
        TwinPolyakPG.paper("MlpPolicy", Signs(), replay_ratio=8)


@pytest.mark.parametrize("task_size", [2, 30, 30_000])
def test_critic_grows_smoothly_with_replay_ratio(task_size):
    configs = [compute_critic_config(task_size, ratio, LearnerConfig()) for ratio in np.geomspace(1, 2048, 200)]
    for sizes in ([config.width for config in configs], [config.batch_size for config in configs]):
        assert 0 < sizes[0] < sizes[-1]
        assert set(np.diff(sizes)) <= {0, 8, 16}
