"""SB3's callbacks, wrappers and model methods work as they do with PPO."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_polyak import TwinPolyakPG
from tests.tasks import (
    ONE_HOT,
    FunctionCallback,
    LogRecorder,
    Scripted,
    Signs,
    compute_accuracy,
    compute_probabilities,
    get_weights,
    make_envs,
    make_pointing_task,
    make_signs_model,
    save_and_resume,
)


def test_model_is_an_on_policy_algorithm_with_two_policies_and_two_buffers():
    model = make_signs_model()
    assert isinstance(model, OnPolicyAlgorithm)
    assert {model.policy, model.follower} == set(model.twins)
    assert len(set(model.twins)) == len(set(model.rollout_buffers)) == 2


def test_callback_cadence_matches_ppo_on_8_envs(tmp_path):
    def get_cadence(model, directory):
        evaluation = callbacks.EvalCallback(make_envs(Signs, 2), eval_freq=50, log_path=directory, verbose=0)
        checkpoints = callbacks.CheckpointCallback(70, directory)
        model.learn(10**6, [evaluation, checkpoints, callbacks.StopTrainingOnMaxEpisodes(40)])
        return model.num_timesteps, evaluation.evaluations_timesteps, sorted(path.name for path in directory.iterdir())

    actual = get_cadence(make_signs_model(8), tmp_path / "twins")
    assert actual == get_cadence(PPO("MlpPolicy", make_envs(Signs, 8)), tmp_path / "ppo")
    assert actual[0] == 3200


def test_checkpoints_hold_the_current_leader(tmp_path):
    model, leaders = make_signs_model(8), {}
    record_leader = FunctionCallback(lambda _: leaders.update({model.num_timesteps: model.twins.index(model.policy)}))
    save_weights = FunctionCallback(
        lambda callback: (
            np.save(tmp_path / f"{model.num_timesteps}", model.policy.parameters_to_vector())
            if callback.n_calls % 40 == 0
            else None
        )
    )
    model.learn(2560, [record_leader, save_weights, callbacks.CheckpointCallback(40, tmp_path)])
    for step in range(320, 2561, 320):
        loaded = TwinPolyakPG.load(tmp_path / f"rl_model_{step}_steps")
        assert loaded.twins.index(loaded.policy) == leaders[step]
        assert np.array_equal(loaded.policy.parameters_to_vector(), np.load(tmp_path / f"{step}.npy"))
    assert set(leaders.values()) == {0, 1}


@pytest.mark.parametrize(
    "stop_callback",
    [
        {"callback_on_new_best": callbacks.StopTrainingOnRewardThreshold(10)},
        {"callback_after_eval": callbacks.StopTrainingOnNoModelImprovement(4)},
    ],
)
def test_eval_callback_can_stop_training(stop_callback, tmp_path):
    evaluation = callbacks.EvalCallback(
        make_envs(Signs, 2), eval_freq=250, best_model_save_path=tmp_path, **stop_callback
    )
    assert make_signs_model().learn(50_000, evaluation).num_timesteps < 20_000
    assert compute_accuracy(TwinPolyakPG.load(tmp_path / "best_model"), Signs()) == 1


def test_event_callbacks_and_the_progress_bar_count_timesteps(capsys):
    model, inner = make_signs_model(), FunctionCallback()
    log = LogRecorder(model)
    event_callbacks = [callbacks.EveryNTimesteps(400, inner), callbacks.LogEveryNTimesteps(1000)]
    model.learn(4000, event_callbacks, log_interval=None, progress_bar=True)
    assert inner.n_calls == 10
    assert log["step"].tolist() == [1000, 2000, 3000, 4000]
    assert "4,000/4,000" in capsys.readouterr().out


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["plain", "VecNormalize"])
def test_callbacks_get_ppo_locals_and_can_shape_rewards(wrap):
    def shape(callback):
        local = callback.locals
        assert local["obs_tensor"].shape == local["new_obs"].shape == (4, 3)
        assert local["actions"].shape == local["clipped_actions"].shape == local["dones"].shape == (4,)
        assert (local["env"], len(local["infos"])) == (model.env, 4)
        assert local["rollout_buffer"] is model.rollout_buffer
        local["rewards"][:] = local["actions"] == 2

    model = TwinPolyakPG("MlpPolicy", wrap(make_envs(Signs, 4)), seed=0)
    assert model.learn(2000, FunctionCallback(shape)).predict(ONE_HOT, deterministic=True)[0].tolist() == [2, 2, 2]


def test_vec_normalize_does_not_create_a_gap():
    model = TwinPolyakPG.paper(
        "MlpPolicy", VecNormalize(make_envs(Scripted, 4, get_reward=lambda time: 7.0)), n_episodes=9, ent_coef=0
    )
    log = LogRecorder(model)
    model.learn(5000)
    assert set(log["train/twin_0_return"]) == set(log["train/twin_1_return"]) == {70}
    assert set(log["train/gap"]) == {0}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: VecNormalize(make_envs(Signs, 4)),
        lambda: VecFrameStack(VecNormalize(make_envs(Signs, 4)), 2),
        lambda: make_vec_env(Signs, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}),
        lambda: Monitor(Signs(), allow_early_resets=False),
        lambda: gym.vector.SyncVectorEnv([Signs] * 3),
    ],
    ids=["VecNormalize", "VecFrameStack", "SubprocVecEnv", "Monitor", "Gymnasium vector"],
)
def test_model_learns_through_wrappers(wrap):
    model = TwinPolyakPG("MlpPolicy", wrap(), seed=0).learn(2500)
    env = make_envs(Signs, 1) if model.n_envs == 1 else model.get_env()
    assert evaluate_policy(model, env)[0] == 10
    model.env.close()


def test_stacked_frames_are_copied():
    model = TwinPolyakPG("MlpPolicy", VecFrameStack(make_envs(Scripted, 2, truncates=True), 2), n_steps=10).learn(20)
    assert model.rollout_buffer.observations[:, 0, 3].tolist() == list(range(10))
    assert model.replay_buffer.get_next_states(th.tensor([18])).observations[0, [1, 3]].tolist() == [9, 10]


def test_set_env_learns_the_new_task():
    model = make_signs_model().learn(2420)
    shifted = {"get_reward": lambda action, sign: action == (sign + 1) % 3}
    model.set_env(make_envs(Signs, 4, **shifted))
    model.learn(4000, reset_num_timesteps=False)
    assert compute_accuracy(model, Signs(**shifted)) == 1


def test_parameters_round_trip_across_a_change_of_leader(tmp_path):
    model = make_signs_model().learn(1000)
    parameters, vector = model.get_parameters(), model.policy.parameters_to_vector()
    leader = model.twins.index(model.policy)
    model.save(tmp_path / "model")
    model.learn(50_000, FunctionCallback(lambda _: model.twins[leader] is model.policy), reset_num_timesteps=False)
    assert model.twins[leader] is not model.policy
    for target, source in [(model, parameters), (make_signs_model(seed=5), str(tmp_path / "model"))]:
        target.set_parameters(source)
        assert np.array_equal(target.policy.parameters_to_vector(), vector)
        assert th.equal(target.follower.action_net.weight, parameters["follower"]["action_net.weight"])


@pytest.mark.parametrize("make_model", [TwinPolyakPG, TwinPolyakPG.paper], ids=["default", "paper"])
@pytest.mark.parametrize("steps_before", [0, 1000])
def test_both_twins_start_from_weights_loaded_into_the_policy(make_model, steps_before):
    network = {"policy_kwargs": {"net_arch": [16], "activation_fn": th.nn.Tanh}}
    source = PPO("MlpPolicy", Signs(), seed=0, **network).policy
    source.action_net.weight.data.normal_()
    model = make_model("MlpPolicy", make_envs(Signs, 4), n_episodes=10, seed=0, **network).learn(steps_before)
    model.policy.load_state_dict(source.state_dict())

    def check(callback):
        for twin in model.twins:
            assert compute_probabilities(twin, ONE_HOT) == pytest.approx(
                compute_probabilities(source, ONE_HOT), abs=0.02
            )
        checked.append(True)

    checked = []
    model.learn(5000, FunctionCallback(lambda _: not checked, check))
    assert checked


def test_callback_can_anneal_log_std_before_each_rollout():
    model = make_signs_model(task=make_pointing_task(), n_steps=50)
    anneal = FunctionCallback(
        on_rollout_start=lambda _: model.policy.log_std.data.fill_(-0.5 - model.num_timesteps / 8000)
    )
    untrained = compute_accuracy(model, Signs(**make_pointing_task()))
    assert compute_accuracy(model.learn(4000, anneal), Signs(**make_pointing_task())) > untrained + 0.05


def test_batches_of_replaced_weights_are_not_scored():
    model = make_signs_model(estimator="gpomdp", n_episodes=100).learn(8000)
    model.set_parameters(make_signs_model(seed=1).get_parameters())
    log = LogRecorder(model)
    model.learn(2400, reset_num_timesteps=False)
    assert [log[f"train/twin_{index}_return"][0] for index in (0, 1)] == pytest.approx([10 / 3] * 2, abs=0.6)


def test_learn_shorter_than_a_rollout_warns_and_changes_no_weights():
    model = make_signs_model(8)
    before = get_weights(model)
    with pytest.warns(UserWarning, match="No update took place"):
        model.learn(100)
    assert model.num_timesteps == 104
    assert np.array_equal(get_weights(model), before)


def test_model_is_built_trained_and_used_under_autocast():
    def train_and_predict():
        model = make_signs_model(task=make_pointing_task()).learn(600, FunctionCallback())
        model = save_and_resume(model).learn(200, reset_num_timesteps=False)
        return get_weights(model), model.predict(ONE_HOT, deterministic=True)[0]

    expected_weights, expected_actions = train_and_predict()
    with th.autocast("cpu", th.bfloat16):
        weights, actions = train_and_predict()
        assert th.is_autocast_enabled("cpu")
    assert np.array_equal(weights, expected_weights)
    assert np.array_equal(actions, expected_actions)
