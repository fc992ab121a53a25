import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_polyak.config import LearnerConfig
from sb3_polyak.data.replay_buffer import ReplayBuffer
from sb3_polyak.data.step_table import StepTable
from sb3_polyak.networks.action_heads import CategoricalHead
from sb3_polyak.observations import ObservationFormat
from sb3_polyak.update.bias_correction import BiasModel, compute_credits

CONFIG = LearnerConfig()
CPU = th.device("cpu")


def make_replay_buffer(dones, log_probs):
    n_envs, observation_format = dones.shape[1], ObservationFormat(spaces.Discrete(2))
    table, observations = (
        StepTable(observation_format, CategoricalHead([2], CPU)),
        observation_format.pack_list([0] * n_envs),
    )
    table.restart(observations, has_masks=False)
    table.reserve(len(dones))
    for row in dones:
        table.record(np.zeros((n_envs, 1), int), np.zeros(n_envs), row, {}, observations)
    buffer = ReplayBuffer(observation_format, CPU, CONFIG)
    buffer.add(table.get_transitions(log_probs.ravel()))
    return buffer


@pytest.mark.parametrize(("n_new", "trace_length"), [(5, 0), (5, 4), (1, 6), (5, 100), (20, 4)])
def test_credits_equal_naive_loop(n_new, trace_length):
    rng, length, n_envs, decay = np.random.default_rng(0), 20, 3, 0.8
    dones, is_on_policy = rng.random((length, n_envs)) < 0.2, rng.random((length, n_envs)) < 0.8
    td_errors, first_new_time = rng.normal(3, 1, (n_new, n_envs)), length - n_new
    expected = {}
    for start in range(max(first_new_time - trace_length, 0), length):
        for env_index in np.flatnonzero(is_on_policy[start]).tolist():
            for time in range(start, length):
                if time >= first_new_time:
                    error, index = (
                        td_errors[time - first_new_time, env_index] - td_errors.mean(),
                        start * n_envs + env_index,
                    )
                    expected[index] = expected.get(index, 0) + decay ** (time - start) * error
                if dones[time, env_index]:
                    break

    buffer = make_replay_buffer(dones, np.where(is_on_policy, -0.7, np.inf))
    indices, credits = compute_credits(buffer, th.as_tensor(td_errors), decay, trace_length)
    assert indices.tolist() == list(expected)
    scale = len(expected) / is_on_policy[first_new_time:].sum()
    assert credits.tolist() == pytest.approx([scale * credit for credit in expected.values()])


def test_no_credits_without_on_policy_actions():
    buffer = make_replay_buffer(np.zeros((4, 2), bool), np.full((4, 2), np.inf))
    indices, credits = compute_credits(buffer, th.arange(8.0).view(4, 2), 0.9, 4)
    assert len(indices) == len(credits) == 0


def test_model_predicts_nothing_until_validated_on_later_samples():
    features, model = th.eye(3), BiasModel.make_empty(3, 3, CPU)
    assert not model.predict(features).any()
    model = model.add_samples(features, features, CONFIG.bias_rate, CONFIG.bias_ridge)
    assert model.weights.any()
    assert not model.predict(features).any()


def test_model_predicts_persistent_bias_and_suppresses_alternating_bias():
    rng, model, bias = np.random.default_rng(0), BiasModel.make_empty(3, 2, CPU), th.tensor([1.0, -2.0, 0.5])
    for iteration in range(int(10 / CONFIG.bias_rate)):
        features, noise = th.as_tensor(rng.normal(size=(256, 5))).float().split([3, 2], dim=1)
        gradients = (features @ bias).outer(th.tensor([1, (-1.0) ** iteration])) + noise
        model = model.add_samples(features, gradients, CONFIG.bias_rate, CONFIG.bias_ridge)
    predictions = model.predict(th.eye(3))
    th.testing.assert_close(predictions[:, 0], bias, rtol=0, atol=0.1)
    assert not predictions[:, 1].any()
