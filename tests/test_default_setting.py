"""Training runs that check the step-size rule, the invariance to units, and the stability of the default settings."""

import itertools
import warnings
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_polyak import NoSignalWarning, TwinPolyakPG
from sb3_polyak.config import LearnerConfig
from tests.tasks import (
    ONE_HOT,
    SIGNS_TIMESTEPS,
    FunctionCallback,
    LogRecorder,
    Scripted,
    Signs,
    compute_accuracy,
    compute_probabilities,
    get_acting_weights,
    get_weights,
    learn_signs,
    learn_until,
    make_envs,
    make_pointing_task,
    make_signs_model,
    override_config,
    save_and_resume,
)

UNIT_TIMESTEPS = 1500


@pytest.mark.slow
def test_learn_without_total_timesteps_solves_cartpole_and_a_later_total_runs_in_full():
    model = TwinPolyakPG("MlpPolicy", "CartPole-v1", seed=0)
    model.learn(callback=FunctionCallback(lambda _: model.num_timesteps < 400_000))
    assert model.converged
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=99))[0] >= 475
    expected_timesteps = model.num_timesteps + 600
    assert model.learn(600, reset_num_timesteps=False).num_timesteps == expected_timesteps


@pytest.mark.parametrize("catch_up", [True, False])
def test_update_freezes_leader_and_moves_follower_within_max_kl(catch_up):
    model = TwinPolyakPG("MlpPolicy", make_vec_env("CartPole-v1", 3), max_kl=0.01, catch_up=catch_up, seed=0)
    log, train, divergences, leader_indices = LogRecorder(model), model.train, [], []

    def train_and_check():
        observations = th.tensor(model.rollout_buffer.observations.reshape(-1, 4))
        old_weights = [twin.parameters_to_vector() for twin in model.twins]
        old_distributions = [twin.get_distribution(observations).distribution for twin in model.twins]
        is_trained = np.concatenate(
            [np.full(p.numel(), "value_net" not in name) for name, p in model.policy.named_parameters()]
        )
        train()
        leader_index = model.twins.index(model.policy)
        assert np.array_equal(model.policy.parameters_to_vector()[is_trained], old_weights[leader_index][is_trained])
        leader_probs = model.policy.get_distribution(observations).distribution.probs
        assert th.equal(leader_probs, old_distributions[leader_index].probs)
        n_earlier_wins = len(list(itertools.takewhile(lambda index: index == leader_index, reversed(leader_indices))))
        leader_indices.append(leader_index)
        has_gap = model.logger.name_to_value["train/gap"] > 0
        is_catching_up = catch_up and has_gap and n_earlier_wins % (model.renew_after + 1) == 0
        start = old_distributions[leader_index if is_catching_up else 1 - leader_index]
        end = model.follower.get_distribution(observations).distribution
        divergences.append(th.distributions.kl_divergence(start, end).mean().item())

    model.train = train_and_check
    model.learn(3000)
    # `train/kl` is the maximum of the divergences on the rollout and on a replay sample
    assert np.all(divergences <= log["train/kl"] + 1e-6)
    assert np.sum(divergences) > 0.8 * log["train/kl"].sum()
    assert 0.005 < log["train/kl"].max() <= 0.01
    scores = np.array([log["train/twin_0_score"], log["train/twin_1_score"]])
    assert leader_indices == scores.argmax(axis=0).tolist()
    assert set(leader_indices) == {0, 1}


def test_step_improves_expected_reward_by_gap_over_c():
    task = {"length": 1, "get_reward": lambda action, sign: action == 0}
    settings = {"noise_margin": 0.0, "catch_up": False, "adapt_c": False}
    initial_model = make_signs_model(50, task=task, n_steps=60, max_kl=1e-12, **settings).learn(3000)
    for c in (1.0, 4.0):
        model = save_and_resume(initial_model)
        model.follower.action_net.bias.data[0] -= 0.2
        model.c, model.max_kl, log = c, None, LogRecorder(model)
        old_reward = compute_probabilities(model.follower, ONE_HOT)[:, 0].mean()
        model.learn(3000, reset_num_timesteps=False)
        improvement = compute_probabilities(model.follower, ONE_HOT)[:, 0].mean() - old_reward
        assert improvement == pytest.approx(log["train/gap"][0] / c, rel=0.1)


@cache
def compute_reference_probabilities(ent_coef):
    return compute_probabilities(make_signs_model(ent_coef=ent_coef).learn(UNIT_TIMESTEPS).policy, ONE_HOT)


@pytest.mark.parametrize("scale", [1e-6, 1e6, 1e30])
def test_policy_is_invariant_to_reward_units(scale):
    model = make_signs_model(task={"reward_scale": scale}, ent_coef=0.01).learn(UNIT_TIMESTEPS)
    expected = compute_reference_probabilities(0.01)
    assert compute_probabilities(model.policy, ONE_HOT) == pytest.approx(expected, abs=0.01)
    assert compute_accuracy(model, Signs()) == 1


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), ([1e-4, 1, 1e4], [1e-2, -300, 1e5])])
def test_policy_is_invariant_to_observation_units(scale, offset):
    observations = (ONE_HOT * scale + offset).astype(np.float32)
    task = {"observation_space": spaces.Box(-np.inf, np.inf, (3,)), "get_observation": lambda sign: observations[sign]}
    model = make_signs_model(task=task, ent_coef=0.01).learn(UNIT_TIMESTEPS)
    expected = compute_reference_probabilities(0.01)
    assert compute_probabilities(model.policy, observations) == pytest.approx(expected, abs=0.01)


@cache
def compute_relative_actions(low, high):
    model = make_signs_model(task=make_pointing_task(low, high)).learn(1000)
    return (model.predict(ONE_HOT, deterministic=True)[0] - low) / (high - low)


@pytest.mark.parametrize(("low", "high"), [(0, 1000), (-1e-3, 1e-3), (50, 51)])
def test_policy_is_invariant_to_action_units(low, high):
    expected = compute_relative_actions(-1, 1)
    assert np.ptp(expected) > 0.1
    assert compute_relative_actions(low, high) == pytest.approx(expected, abs=0.01)


def test_rollout_buffer_holds_unclipped_actions():
    model, actions = make_signs_model(task=make_pointing_task(), n_steps=150), []
    model.learn(600, FunctionCallback(on_rollout_end=lambda _: actions.append(model.rollout_buffer.actions.copy())))
    assert np.mean(np.abs(actions[0]) > 1) > 0.01


def test_ent_coef_increases_entropy():
    def compute_entropy(ent_coef):
        return th.distributions.Categorical(th.as_tensor(compute_reference_probabilities(ent_coef))).entropy().mean()

    assert compute_entropy(1.0) > compute_entropy(0.01) + 0.1


@pytest.mark.parametrize(
    ("task", "settings", "max_timesteps"),
    [
        pytest.param({"length": 1}, {}, SIGNS_TIMESTEPS, id="length=1"),
        pytest.param({}, {"n_steps": 1}, 1200, id="n_steps=1"),
        pytest.param({}, {"gamma": 1.0}, SIGNS_TIMESTEPS, id="gamma=1"),
        pytest.param({}, {"gamma": 0.0}, SIGNS_TIMESTEPS, id="gamma=0"),
    ],
)
def test_learns_with_boundary_values(task, settings, max_timesteps):
    assert compute_accuracy(learn_signs(make_signs_model(task=task, **settings), max_timesteps), Signs()) == 1


@pytest.mark.slow
def test_accuracy_stays_optimal_with_noisy_rewards_for_five_times_the_training_time():
    model, accuracies = learn_signs(make_signs_model(task={"reward_noise": 1.0})), []
    callback = FunctionCallback(on_rollout_end=lambda _: accuracies.append(compute_accuracy(model, Signs())))
    model.learn(5 * model.num_timesteps, callback, reset_num_timesteps=False)
    assert min(accuracies) == 1


@pytest.mark.slow
def test_reaches_optimum_with_nearly_noiseless_returns():
    task = {**make_pointing_task(), "length": 1, "get_reward": lambda action, sign: -((action[0] - 0.7) ** 2)}
    model = make_signs_model(task=task, policy_kwargs={"log_std_init": -2.0})

    def compute_error():
        return np.abs(model.predict(ONE_HOT, deterministic=True)[0] - 0.7).max()

    learn_until(model, lambda: compute_error() < 0.02, 30_000)
    assert compute_error() < 0.02


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("task", "max_entropy"),
    [
        pytest.param({"reward_noise": 0.1}, 0.05, id="softmax"),
        pytest.param({**make_pointing_task(), "get_reward": lambda action, sign: -abs(action[0])}, -3, id="Gaussian"),
    ],
)
def test_nearly_deterministic_policy_stays_finite(monkeypatch, task, max_entropy):
    # The default regularizers would delay the collapse of the entropy beyond this run
    names = "entropy_coef", "uncertainty_coef", "gaussian_noise_coef", "barrier_coef", "initial_barrier_coef"
    names += "initial_entropy_coef", "min_entropy_coef"
    override_config(monkeypatch, log_std_scale=1.0, **dict.fromkeys(names, 0.0))
    model = make_signs_model(task=task, n_steps=16, max_kl=2.0, policy_kwargs={"net_arch": [8]})
    log = LogRecorder(model)
    model.learn(5000)
    assert log["train/entropy"].min() < max_entropy
    assert np.isfinite(get_weights(model)).all()
    for key in ("kl", "gap", "step_size", "grad_norm", "entropy"):
        assert np.isfinite(log[f"train/{key}"]).all(), key


def test_non_finite_update_is_never_applied(monkeypatch):
    model = make_signs_model(catch_up=False, n_steps=50).learn(400)
    expected = get_acting_weights(model)
    monkeypatch.setattr("sb3_polyak.twin_polyak_pg.compute_polyak_step_size", lambda *_: 1e300)
    model.max_kl = None
    model.learn(400, reset_num_timesteps=False)
    assert model._n_updates == 4
    assert np.array_equal(get_acting_weights(model), expected)


@pytest.mark.parametrize("reward", [0.0, -1.0])
def test_constant_returns_keep_exploration_prevent_convergence_and_warn_once(monkeypatch, reward):
    # The run has twice as many blocks as the stopping criterion requires
    block_size = 3000 // (2 * LearnerConfig().min_blocks)
    override_config(monkeypatch, max_timesteps=3000, no_signal_steps=1000, block_size=block_size)
    model = TwinPolyakPG("MlpPolicy", make_envs(Scripted, 4, get_reward=lambda time: reward, truncates=True), seed=0)
    log = LogRecorder(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn()
    assert [warning.category for warning in caught] == [NoSignalWarning, UserWarning]
    assert "same return" in str(caught[0].message)
    assert "maximum of 3,000 steps" in str(caught[1].message)
    assert (model.num_timesteps, model.converged) == (3000, False)
    assert log["train/kl"][1:].min() > 0
    assert log["train/entropy"][-1] > 0.3


class ContinueOrTerminate(gym.Env):
    """Action 1 gives 1.2 and terminates. Action 0 gives 1, and truncates if `truncates`, or else terminates."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def __init__(self, truncates):
        self.truncates = truncates

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        truncated = bool(self.truncates and action == 0)
        return 0, 1.0 + 0.2 * action, not truncated, truncated, {}


@pytest.mark.parametrize(("truncates", "optimal_action"), [(True, 0), (False, 1)])
def test_critic_bootstraps_after_truncation_but_not_after_termination(truncates, optimal_action):
    model = TwinPolyakPG("MlpPolicy", make_envs(ContinueOrTerminate, 4, truncates=truncates), n_steps=50, seed=0)
    assert compute_probabilities(model.learn(3000).policy, [0])[0, optimal_action] > 0.8


def test_initially_constant_observations_are_learned_once_they_vary():
    model = make_signs_model(task={"get_observation": lambda sign: ONE_HOT[0]}).learn(1000)
    model.set_env(make_envs(Signs, 4))
    assert compute_accuracy(learn_signs(model, 2 * SIGNS_TIMESTEPS), Signs()) == 1


@pytest.mark.slow
def test_pendulum_is_learned_in_256_environments_that_run_in_step():
    model = TwinPolyakPG("MlpPolicy", make_vec_env("Pendulum-v1", 256), seed=0).learn(60_000)
    assert evaluate_policy(model, make_vec_env("Pendulum-v1", 20, seed=0), 20)[0] > -300
