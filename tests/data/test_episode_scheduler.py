from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv, FireResetEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_polyak import TwinPolyakPG
from tests.tasks import (
    FunctionCallback,
    LogRecorder,
    Scripted,
    Signs,
    make_envs,
    make_signs_model,
)

SMALL = {"policy_kwargs": {"net_arch": []}, "seed": 0}


def sample_1_or_100(rng):
    return rng.choice([1, 100])


@pytest.mark.parametrize("n_envs", [3, 32])
def test_returns_are_unbiased_when_episodes_last_1_or_100_steps(n_envs):
    env = make_envs(Scripted, n_envs, sample_length=sample_1_or_100)
    model = TwinPolyakPG.paper("MlpPolicy", env, n_episodes=16, n_steps=0, renew_after=1, **SMALL)
    log = LogRecorder(model)
    model.learn(40_000 if n_envs == 3 else 80_000)
    returns = np.concatenate([log["train/twin_0_return"], log["train/twin_1_return"]])
    # In 32 environments, the first 16 episodes to finish would nearly all last one step
    assert returns.mean() == pytest.approx(50.5, abs=3 * 49.5 / np.sqrt(16 * len(returns)))
    assert len(returns) >= 30


@pytest.mark.parametrize(("renew_after", "n_envs"), [(1, 1), (1, 8), (3, 3)])
def test_only_whole_episodes_of_unchanged_weights_are_scored(renew_after, n_envs):
    env = make_envs(Scripted, n_envs, sample_length=lambda rng: rng.integers(1, 40))
    model = TwinPolyakPG.paper("MlpPolicy", env, renew_after=renew_after, n_episodes=4, n_steps=0, **SMALL)
    versions, lengths, checked = {}, {}, []

    def get_versions():
        return [twin.parameters_to_vector().tobytes() for twin in model.twins]

    def record_step(callback):
        for env_index, (episode_id, time) in enumerate(callback.locals["obs_tensor"].tolist()):
            versions.setdefault(episode_id, []).append(get_versions())
            if callback.locals["dones"][env_index]:
                lengths[episode_id] = time + 1

    def check_batches(_):
        for index, buffer in enumerate(model.rollout_buffers):
            assert len(buffer.episodes) == 4
            for episode in buffer.episodes:
                episode_id = episode.observations[0, 0]
                assert episode.observations.tolist() == [[episode_id, time] for time in range(int(lengths[episode_id]))]
                assert {version[index] for version in versions[episode_id]} == {get_versions()[index]}
                checked.append(episode_id)

    model.learn(1000)
    recorder = FunctionCallback(record_step, lambda _: model._n_updates > first + 4 and check_batches(_))
    first = model._n_updates
    model.learn(5000, callback=recorder)
    assert len(set(checked)) > 50


def test_episode_is_collected_by_the_twin_whose_buffer_stores_it():
    model = make_signs_model(n_envs=5, n_steps=0, max_kl=1e-9, estimator="gpomdp", catch_up=False)
    for index, twin in enumerate(model.twins):
        twin.action_net.bias.data[index] = 50
    batch_actions = []
    model.learn(
        2000,
        callback=FunctionCallback(
            on_rollout_end=lambda _: batch_actions.append([set(b.actions.flat) for b in model.rollout_buffers])
        ),
    )
    assert len(batch_actions) > 10
    assert all(actions == [{0}, {1}] for actions in batch_actions)


def test_unused_share_is_the_fraction_of_steps_in_no_batch():
    env = make_envs(Scripted, 8, sample_length=lambda rng: rng.integers(1, 60))
    model = TwinPolyakPG.paper("MlpPolicy", env, n_episodes=3, **SMALL)
    log = LogRecorder(model)
    used = []
    model.learn(
        15_000,
        callback=FunctionCallback(on_rollout_end=lambda _: used.extend(b.n_steps for b in model.rollout_buffers)),
    )
    fraction = 1 - sum(used) / log["step"][-2]
    assert log["train/unused_share"][-1] == pytest.approx(fraction, abs=0.02)
    assert fraction > 0.3


class LivesEnv(Scripted):
    """A life lasts five steps, and the reward is the number of remaining lives."""

    action_space = spaces.Discrete(3)

    def __init__(self, n_lives):
        super().__init__(lambda rng: 5 * n_lives, lambda time: n_lives - (time - 1) // 5)
        self.ale = SimpleNamespace(lives=lambda: n_lives - self.time // 5)

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP"]


@pytest.mark.parametrize(("n_envs", "n_lives"), [(1, 2), (3, 4)])
@pytest.mark.parametrize("outer", [FireResetEnv, Monitor])
def test_both_twins_are_scored_on_every_life_of_whole_games(outer, n_envs, n_lives):
    env = DummyVecEnv([lambda: outer(EpisodicLifeEnv(LivesEnv(n_lives)))] * n_envs)
    model = TwinPolyakPG.paper("MlpPolicy", env, n_episodes=1, gamma=0.0, ent_coef=0.0, **SMALL)
    log = LogRecorder(model)
    model.learn(250)
    assert model._n_updates > 2
    # With gamma=0, a life's score is its first reward
    assert {*log["train/twin_0_score"], *log["train/twin_1_score"]} == {(n_lives + 1) / 2}


@pytest.mark.parametrize("n_envs", [1, 7])
def test_n_episodes_and_n_steps_set_the_batch_size(n_envs):
    def get_sizes(**kwargs):
        env = make_envs(Scripted, n_envs, sample_length=lambda rng: rng.integers(5, 16))
        model, seen = TwinPolyakPG("MlpPolicy", env, estimator="gpomdp", **kwargs, **SMALL), []
        record_sizes = FunctionCallback(
            on_rollout_end=lambda _: seen.extend((len(b.episodes), b.n_steps) for b in model.rollout_buffers)
        )
        model.learn(5000, callback=record_sizes)
        return np.transpose(seen)

    assert get_sizes()[1] == pytest.approx(1000, rel=0.15)
    assert get_sizes(n_episodes=150)[0].min() == 150
    assert 60 * n_envs <= get_sizes(n_steps=60)[1].min() < 70 * n_envs


def test_leader_keeps_its_batch_for_three_wins_and_the_follower_never():
    model = make_signs_model(n_envs=1, n_steps=0, max_kl=1e-9, estimator="gpomdp")
    model.twins[1].action_net.bias.data[0] = 1
    model.twins[0].action_net.bias.data[0] = 50
    model.env.envs[0].unwrapped.get_reward = lambda action, sign: action == 0
    batches = []
    model.learn(450, callback=FunctionCallback(on_rollout_end=lambda _: batches.append(model.rollout_buffers)))
    leader, follower = zip(*batches[:9], strict=True)
    assert [leader.index(batch) for batch in leader] == [0, 0, 0, 3, 3, 3, 6, 6, 6]
    assert len(set(follower)) == 9


@pytest.mark.parametrize("n_envs", [1, 3, 8])
def test_learn_stops_within_one_vector_step_with_one_callback_call_per_step(n_envs):
    model, callback = TwinPolyakPG("MlpPolicy", make_envs(Signs, n_envs)), FunctionCallback()
    model.learn(301, callback=callback)
    assert 301 <= model.num_timesteps < 301 + n_envs
    assert callback.n_calls * n_envs == model.num_timesteps
