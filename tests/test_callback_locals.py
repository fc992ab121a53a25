"""Callbacks get PPO's locals, and pay only for those that they read."""

import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CallbackList, EveryNTimesteps

from sb3_polyak import TwinPolyakPG
from tests.tasks import FunctionCallback, Game, Signs, get_weights, make_envs, make_pointing_task, make_signs_model

pytestmark = pytest.mark.filterwarnings("ignore:No update")


def test_locals_have_all_of_ppos_names():
    def get_names(model):
        names = set()
        model.learn(32, FunctionCallback(lambda callback: names.update(callback.locals)))
        return names

    expected = get_names(PPO("MlpPolicy", make_envs(Signs, 2), n_steps=8, batch_size=16, n_epochs=1))
    assert {"n_rollout_steps", "iteration", "values"} <= expected <= get_names(make_signs_model(2, n_steps=8))


def test_locals_count_steps_and_iterations():
    def record(local, _):
        seen.append((local["iteration"], local["n_steps"], local["n_rollout_steps"]))
        return True

    seen = []
    make_signs_model(2, n_steps=8).learn(32, record)
    assert seen == [(iteration, step, 8) for iteration in range(2) for step in range(8)]


def test_values_are_computed_only_when_read_and_then_once():
    model, calls = make_signs_model(2), []
    model.policy.value_net.register_forward_hook(lambda *_: calls.append(model.num_timesteps))

    def read_at_step_6(callback):
        if model.num_timesteps == 6:
            assert callback.locals["values"] is callback.locals.get("values")

    nested = CallbackList([FunctionCallback(read_at_step_6), EveryNTimesteps(2, FunctionCallback(read_at_step_6))])
    model.learn(20, [FunctionCallback(), nested])
    assert [step for step in calls if step] == [6]


@pytest.mark.parametrize("task", [Game, lambda: Signs(**make_pointing_task())], ids=["masks", "Box"])
def test_rollout_buffer_holds_the_values_and_log_probs_of_the_steps_so_far(task):
    def check(callback):
        local, buffer = dict(callback.locals), model.rollout_buffer
        with th.no_grad():
            assert th.equal(local["values"], model.policy.predict_values(local["obs_tensor"]))
        steps[buffer.pos] = [local["values"].numpy().ravel(), local["log_probs"].numpy()]
        if buffer.pos % 3 == 1:
            actual = np.stack([buffer.values, buffer.log_probs], axis=1)[: buffer.pos]
            assert actual == pytest.approx(np.array([steps[pos] for pos in range(buffer.pos)]), abs=1e-4)

    model, reference = (TwinPolyakPG("MlpPolicy", make_envs(task, 3), n_steps=8, seed=0) for _ in range(2))
    steps = {}
    model.learn(96, FunctionCallback(check))
    assert len(steps) == 8
    assert np.array_equal(get_weights(model), get_weights(reference.learn(96)))


def test_values_at_the_end_of_a_rollout_are_those_of_the_last_observations():
    def compare(callback):
        with th.no_grad():
            expected = model.policy.predict_values(th.as_tensor(callback.locals["new_obs"]))
        matches.append(th.equal(callback.locals["values"], expected))

    model, matches = make_signs_model(n_steps=8), []
    model.learn(64, FunctionCallback(on_rollout_end=compare))
    assert matches == [True, True]


def test_callback_that_was_started_with_a_plain_dict_gets_tensors():
    model, callback = make_signs_model(n_steps=8), FunctionCallback()
    model._setup_learn(100, callback)
    callback.on_training_start({}, {})
    assert model.collect_rollouts(model.env, callback)
    assert (callback.locals["values"].shape, callback.locals["log_probs"].shape) == ((4, 1), (4,))
