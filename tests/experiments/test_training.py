from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from sb3_polyak import TwinPolyakPG
from sb3_polyak.experiments import algorithms, evaluation
from sb3_polyak.experiments.algorithms import build_model
from sb3_polyak.experiments.benchmark import training
from sb3_polyak.experiments.benchmark.training import Run
from sb3_polyak.experiments.evaluation import EVAL_SEED, evaluate_greedy, make_eval_env
from tests.tasks import Game

pytestmark = pytest.mark.usefixtures("toy_tasks")


def create_toy_run(task, **changes):
    return replace(Run("a2c", f"toy_tasks:{task}-v0", steps=60, seed=0, n_envs=2, eval_episodes=2), **changes)


def returns(points):
    return [raw for _, _, raw in points]


def train(run):
    rows = training.train(run)
    curve, checkpoints, checks, [final] = (
        [(row["step"], row["seconds"], row["return"]) for row in rows if row["kind"] == kind]
        for kind in ("training", "checkpoint", "check", "final")
    )
    fraction = rows[-1]["bound_share"]
    return SimpleNamespace(curve=curve, checkpoints=checkpoints, checks=checks, final=final, bound_share=fraction)


class Spy(A2C):
    """Stores its rewards, and logs that every third update met the bound."""

    def train(self):
        Spy.rewards = self.rollout_buffer.rewards.copy()
        self._n_updates += 1
        self.logger.record("train/bound_met", self._n_updates % 3 == 0)


@pytest.fixture
def spy(monkeypatch):
    monkeypatch.setitem(algorithms.ALGORITHMS, "spy", f"{__name__}:Spy")


@pytest.mark.usefixtures("spy")
@pytest.mark.parametrize("algorithm, scale", [("spy", 1e-9), ("spy_normalized", 1e6)])
def test_curve_contains_raw_returns(algorithm, scale):
    result = train(create_toy_run("Counting", algorithm=algorithm, steps=500, reward_scale=scale))
    # Bin n, of 10 steps, contains episode n of both environments, which returns 5n
    assert returns(result.curve) == [5 * n for n in range(1, 51)]
    assert [step for step, _, _ in result.curve] == list(range(10, 501, 10))
    assert result.final[2] == 5


def test_bin_averages_the_episodes_that_end_in_it():
    # Episode n of the one environment ends at step 5n and returns 5n.
    assert returns(train(create_toy_run("Counting", n_envs=1, steps=500)).curve)[:2] == [7.5, 17.5]
    assert returns(train(create_toy_run("Counting", n_envs=1, steps=100)).curve)[:5] == [None, None, 5, None, 10]


@pytest.mark.usefixtures("spy")
def test_algorithm_sees_scaled_rewards_and_every_update_counts_in_the_bound_share():
    result = train(create_toy_run("Constant", algorithm="spy", reward_scale=1e3))
    assert (Spy.rewards == 1e3).all()
    assert result.bound_share == 2 / 6


@pytest.mark.usefixtures("spy")
def test_batch_beyond_the_budget_is_not_learnt_from():
    result = train(create_toy_run("Constant", algorithm="spy", steps=55))
    assert result.bound_share == 1 / 5


@pytest.mark.parametrize("algorithm, seed", [("a2c", 1), ("dqn_normalized", 2), ("recurrent_ppo", 3)])
def test_every_evaluation_starts_from_the_same_states(algorithm, seed):
    result = train(create_toy_run("Lottery", algorithm=algorithm, seed=seed, checkpoints=3))
    expected = 5 * np.mean([np.random.default_rng(EVAL_SEED + i).random() for i in range(2)])
    assert returns(result.checkpoints) == pytest.approx([expected] * 3, abs=1e-5)
    assert [step for step, _, _ in result.checkpoints] == [20, 40, 60]
    assert result.bound_share is None


@pytest.mark.parametrize("algorithm", ["a2c_normalized", "twin_polyak_pg"])
def test_checkpoints_do_not_affect_training(algorithm, monkeypatch):
    models = []
    monkeypatch.setattr(training, "build_model", lambda *args: models.append(build_model(*args)) or models[-1])
    run = create_toy_run("Global", algorithm=algorithm, steps=200, arguments={"n_steps": 20})
    monkeypatch.setattr(training, "FIRST_CHECK", 1)
    plain, watched = train(run), train(replace(run, checkpoints=3, goal=np.inf))
    assert watched.checks
    assert returns(watched.curve) == returns(plain.curve)
    assert models[0]._n_updates > 1
    assert np.array_equal(*(model.policy.parameters_to_vector() for model in models))


def test_evaluation_env_takes_no_steps_after_its_episode():
    env = make_eval_env("CartPole-v1", 8)
    model = A2C("MlpPolicy", "CartPole-v1", seed=0)
    assert evaluate_greedy(model, env) == evaluate_greedy(model, make_vec_env("CartPole-v1", 8))
    assert len({monitor.get_episode_lengths()[0] for monitor in env.envs}) > 1
    assert env.get_attr("_elapsed_steps") == [0] * 8


@pytest.mark.usefixtures("spy")
def test_measure_is_reported_and_the_reward_is_learnt_from():
    result = train(create_toy_run("Constant", algorithm="spy", measure="edge"))
    assert set(returns([*result.curve, result.final])) - {None} == {-10}
    assert (Spy.rewards == 1).all()


@pytest.fixture
def clock(monkeypatch, spy):
    """An update of Spy's takes a second and raises the greedy return by 1. An evaluation takes 1,000 seconds."""
    clock = SimpleNamespace(now=50.0, process_time=lambda: clock.now)

    def update(model):
        clock.now += 1
        model._n_updates += 1

    def evaluate(model, _):
        clock.now += 1000
        return model._n_updates

    monkeypatch.setattr(Spy, "train", update)
    monkeypatch.setattr(training, "time", clock)
    monkeypatch.setattr(training, "evaluate_greedy", evaluate)
    return clock


def test_evaluation_time_is_excluded(clock):
    result = train(create_toy_run("Constant", algorithm="spy", checkpoints=3))
    assert clock.now == 3056
    assert result.checkpoints == [(20, 1, 1), (40, 3, 3), (60, 6, 6)]


@pytest.mark.parametrize("timeout_factor, final", [(1, (902, 9, 9)), (2, (1802, 18, 18))])
def test_checks_follow_updates_at_growing_intervals_until_the_goal_is_reached(timeout_factor, final, clock):
    run = create_toy_run(
        "Constant", algorithm="spy", steps=9999, arguments={"n_steps": 50}, goal=9, timeout_factor=timeout_factor
    )
    result = train(run)
    # An update follows every 100 steps. After the check at 500, each waits for a tenth more and for an update.
    expected = [(2, 0), (500, 4), (550, 5), (606, 6), (702, 7), (802, 8), (902, 9)]
    assert [(step, seconds) for step, seconds, _ in result.checks[:7]] == expected
    assert len(result.checks) < 16
    assert result.final == final


def test_budget_of_seconds_ends_a_run_and_spreads_its_bins(clock):
    result = train(create_toy_run("Constant", algorithm="spy", steps=10**6, seconds=100, checkpoints=2))
    assert result.final == (1002, 100, 100) and not result.checkpoints
    assert [seconds for _, seconds, _ in result.curve] == list(range(2, 101, 2))


def test_atari_game_is_learnt_with_clipped_rewards_and_reported_with_its_score(spy, monkeypatch):
    # Resizing the frames needs OpenCV.
    monkeypatch.setattr("stable_baselines3.common.atari_wrappers.WarpFrame", lambda env, **_: env)
    result = train(create_toy_run("Arcade", algorithm="spy", steps=100, atari=True, frame_stack=4))
    assert (Spy.rewards == 1).all()
    assert set(returns(result.curve)) - {None} == {3 * 50}
    assert 3 * 20 <= result.final[2] < 3 * 50  # A game starts with up to 30 idle frames.


def test_evaluation_uses_the_observation_statistics_of_training():
    model = build_model("a2c_normalized", make_vec_env("Pendulum-v1"), 0, {})
    statistics = model.get_vec_normalize_env().obs_rms
    statistics.mean[:], statistics.var[:] = 3.0, 0.25
    env = gym.make("Pendulum-v1")
    observation, expected = env.reset(seed=EVAL_SEED)[0], 0.0
    for _ in range(200):
        action, _ = model.predict(np.clip((observation - 3) / 0.5, -10, 10), deterministic=True)
        observation, reward, *_ = env.step(action)
        expected += reward
    assert evaluate_greedy(model, make_vec_env("Pendulum-v1")) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    "task, extractor",
    [("Discrete", "FlattenExtractor"), ("Image", "NatureCNN"), ("Dict", "CombinedExtractor")],
)
def test_observation_space_selects_the_policy(task, extractor):
    run = create_toy_run(task, algorithm="ppo_normalized")
    model = training.Recorder(run).model
    assert type(model.policy.features_extractor).__name__ == extractor
    assert train(run).final[2] == 5


def test_evaluation_of_an_endless_task_ends(monkeypatch):
    monkeypatch.setattr(evaluation, "EVAL_TIME_LIMIT", 30)
    result = train(create_toy_run("Endless"))
    assert result.final[2] == 30
    assert set(returns(result.curve)) == {None}


def test_run_keeps_its_definition_though_sb3_edits_its_arguments():
    run = create_toy_run("Constant", arguments={"policy_kwargs": {"net_arch": [4]}})
    train(run)
    assert run.arguments == {"policy_kwargs": {"net_arch": [4]}}


def test_greedy_evaluation_applies_action_masks(monkeypatch):
    monkeypatch.setitem(gym.registry, "Game-v0", gym.envs.registration.EnvSpec("Game-v0", Game))
    model = TwinPolyakPG("MlpPolicy", Game())
    model.policy.action_net.bias.data = th.tensor([0.0, 0.0, 0.0, 9.0])  # The action that is never legal
    assert 0 < evaluate_greedy(model, make_eval_env("Game-v0", 2)) < 10
