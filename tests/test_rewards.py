"""Training runs on rewards that have a large offset or are non-stationary."""

import numpy as np
import pytest
import torch as th

from sb3_polyak import TwinPolyakPG
from tests.tasks import FunctionCallback, Scripted, Signs, compute_accuracy, learn_signs, make_envs, make_signs_model


@pytest.mark.parametrize(("offset", "length", "n_envs"), [(-1e5, None, 4), (20, 10, 16)])
def test_learns_with_large_reward_offset(offset, length, n_envs):
    task = {"length": length, "get_reward": lambda action, sign: offset + (action == sign)}
    assert compute_accuracy(learn_signs(make_signs_model(n_envs, task=task), 12_000), Signs()) == 1


def test_learns_after_rewards_are_reversed():
    model = make_signs_model(task={"get_reward": lambda action, sign: action != sign}).learn(2000)
    assert compute_accuracy(model, Signs()) == 0
    for env in model.env.envs:
        env.unwrapped.get_reward = lambda action, sign: action == sign
    assert compute_accuracy(learn_signs(model, 6000), Signs()) == 1


@pytest.mark.filterwarnings("ignore::sb3_polyak.NoSignalWarning")
def test_reported_values_include_reward_offset():
    env = make_envs(Scripted, 4, get_reward=lambda time: 100.0 + time % 2)
    model, values = TwinPolyakPG("MlpPolicy", env, n_steps=60, gamma=0.9, seed=0), []
    model.learn(4080, FunctionCallback(on_rollout_end=lambda _: values.append(model.rollout_buffer.values.copy())))
    expected = np.array([sum(0.9**k * (100 + (t + k + 1) % 2) for k in range(10 - t)) for t in range(10)])
    assert values[-1] == pytest.approx(np.tile(expected[:, None], (6, 4)), abs=0.02 * expected.max())
    with th.no_grad():
        predicted = model.policy.predict_values(th.tensor([[2.0**23, time] for time in range(1, 9)]))
    assert predicted.numpy().ravel() == pytest.approx(expected[1:9], abs=0.05 * expected.max())
