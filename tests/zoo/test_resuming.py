"""`--trained-agent`, and what TensorBoard gets."""

import re
from pathlib import Path

import pytest
import torch as th
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from sb3_polyak import TwinPolyakPG
from tests.zoo.helpers import (
    SHORT_TRAIN,
    TRAIN,
    get_event_directory,
    get_model_path,
    get_run_directory,
    load_model,
    read_logged_steps,
    read_summaries,
)

LOGGED = f"{TRAIN} -tb runs"
RESUME = "train -n 100 -tb runs --trained-agent"


def test_resume_continues_the_step_count_in_a_new_directory(run):
    run(LOGGED)
    earlier = read_summaries(get_event_directory(1))
    output = run(f"{RESUME} {get_model_path(1)} --progress --save-freq 100")
    assert "100/100" in output and "train/" not in output
    assert (get_run_directory(2) / "rl_model_400_steps.zip").is_file()
    assert (
        min(read_logged_steps(get_event_directory(2), "train/gap")) > 300
        and max(read_logged_steps(get_event_directory(2))) == 400
    )
    assert read_summaries(get_event_directory(1)) == earlier


def load_observations(run_number):
    model = load_model(run_number)
    model.load_replay_buffer(get_run_directory(run_number) / "replay_buffer.pkl")
    return model.replay_buffer.get_states(th.arange(model.replay_buffer.size())).observations


@pytest.mark.parametrize("name", ["CartPole-v1.zip", "rl_model_50_steps.zip"])
def test_resume_loads_the_saved_replay_buffer(run, name):
    run(f"{SHORT_TRAIN} normalize:true --hyperparams n_steps:10 --save-freq 50 --save-replay-buffer")
    run(f"train -n 80 --trained-agent {get_run_directory(1) / name} --save-replay-buffer --hyperparams n_envs:4")
    earlier, resumed = load_observations(1), load_observations(2)
    assert (len(earlier), len(resumed)) == (100, 180)
    assert th.equal(resumed[:100], earlier)


def test_resume_without_a_saved_replay_buffer_starts_with_an_empty_one(run):
    run(SHORT_TRAIN)
    assert not (get_run_directory(1) / "replay_buffer.pkl").exists()
    run(f"train -n 50 --trained-agent {get_model_path(1)} --save-replay-buffer")
    assert (load_model(2).num_timesteps, len(load_observations(2))) == (150, 50)


def test_resume_keeps_the_config_and_takes_changes(run):
    run(f"{SHORT_TRAIN} normalize:true frame_stack:2 c:3 policy_kwargs:dict(net_arch=(8,8))")
    run(f"{RESUME} {get_model_path()} --hyperparams max_kl:1e-3")
    model = load_model(2)
    assert (model.c, model.max_kl, model.n_envs, model.num_timesteps) == (3, 0.001, 2, 200)
    assert "Loading running average" in run("enjoy --no-render -n 1")


def test_normalisation_persists_if_the_config_omits_it(run, run_invalid):
    run(f"{SHORT_TRAIN} normalize:true")
    run(f"{RESUME} {get_model_path()} --conf-file twin_polyak_pg")
    assert (get_run_directory(2) / "CartPole-v1/vecnormalize.pkl").is_file()
    assert "`normalize` cannot be turned off" in run_invalid(
        f"{RESUME} {get_model_path()} --hyperparams normalize:false"
    )


def test_model_saved_outside_the_zoo_resumes(run):
    TwinPolyakPG("MlpPolicy", "CartPole-v1", c=3, n_steps=10).learn(40).save("mine.zip")
    run(f"{RESUME} mine.zip")
    assert (load_model().c, load_model().num_timesteps) == (3, 140)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("max_lk: 0.1", "`max_lk`: there is no such argument"),
        ("c: -1", "`c` must be"),
        ("estimator: gpomdp", "`estimator` cannot change"),
        ("use_sde: true", "`use_sde` cannot change"),
        ("policy: MlpLstmPolicy", "memory=True"),
        ("policy: CnnPolicy", "`policy` cannot change"),
        ("policy_kwargs: {net_arc: [8]}", "`net_arc` in `policy_kwargs` cannot change"),
    ],
)
def test_resume_ignores_no_key(run_invalid, line, expected):
    TwinPolyakPG("MlpPolicy", "CartPole-v1", estimator="critic").save("mine.zip")
    Path("mine.yml").write_text(f"default:\n  {line}")
    assert expected in run_invalid(f"{RESUME} mine.zip --conf-file mine.yml")


def test_hyperparameters_and_the_layout_are_in_the_event_file(run):
    run(f"{TRAIN} c:0.125 -tb runs")
    values = {value.tag: value for _, value in read_summaries(get_event_directory())}
    start = HParamsPluginData.FromString(values["_hparams_/session_start_info"].metadata.plugin_data.content)
    hparams = start.session_start_info.hparams
    assert (hparams["c"].number_value, hparams["n_envs"].number_value) == (0.125, 2)

    (category,) = Layout.FromString(values["custom_scalars__config__"].tensor.string_val[0]).category
    charts = [
        [tag for tag in values if any(re.match(pattern, tag) for pattern in chart.multiline.tag)]
        for chart in category.chart
    ]
    assert all(charts)
    assert ["train/twin_0_score", "train/twin_1_score"] in charts
    assert charts.index(["train/step_size"]) == charts.index(["train/gap"]) + 1


@pytest.mark.filterwarnings("ignore:No update took place")
def test_episode_statistics_are_logged_during_a_long_rollout(run):
    run("train --conf-file paper -n 30000 -tb runs --eval-freq -1 --hyperparams n_envs:100 n_episodes:5000")
    assert read_logged_steps(get_event_directory(), "train/gap") == []
    assert len(read_logged_steps(get_event_directory(), "rollout/ep_rew_mean")) >= 3
