"""Training and replaying, with the zoo's features."""

from pathlib import Path

import numpy as np
import pytest
from moviepy.video.io.VideoFileClip import VideoFileClip
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import load_results

from sb3_polyak import TwinPolyakPG
from tests.zoo.helpers import SHORT_TRAIN, TRAIN, get_model_path, get_run_directory, load_model

pytestmark = pytest.mark.filterwarnings("ignore:No update took place")

CONSTANT = "--env ZooConstant-v0"


def test_checkpoints_evaluations_and_the_best_model(run):
    assert "train/" in run(f"{TRAIN} --save-freq 150 --eval-freq 100 --eval-episodes 1")
    assert np.load(get_run_directory() / "evaluations.npz")["timesteps"].tolist() == [100, 200, 300]
    for flag, name in [
        ("", "CartPole-v1"),
        ("--load-best", "best_model"),
        ("--load-checkpoint 150", "rl_model_150_steps"),
        ("--load-last-checkpoint", "rl_model_300_steps"),
    ]:
        assert f"Loading {get_run_directory() / name}.zip" in run(f"enjoy --no-render -n 5 {flag}")


def test_normalisation_stacking_and_wrappers_reach_the_replay(run):
    wrapper = "env_wrapper:\"{'gymnasium.wrappers.TimeLimit': dict(max_episode_steps=4)}\""
    extras = "vec_env_wrapper:stable_baselines3.common.vec_env.VecCheckNan normalize:true frame_stack:3"
    run(f"{SHORT_TRAIN} {wrapper} {extras}")
    assert load_model().observation_space.shape == (12,)
    output = run("enjoy --no-render -n 8")
    assert "Loading running average" in output
    assert "Mean episode length: 4.00" in output


def test_time_limit_in_env_wrapper_ends_monitored_episodes(run):
    wrappers = [
        {"gymnasium.wrappers.ClipReward": {"max_reward": 0.5}},
        {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 4}},
    ]
    run(f'{SHORT_TRAIN} env_wrapper:"{wrappers}" --eval-freq 100 --eval-episodes 2')
    # The returns are those of the unwrapped environment
    assert np.load(get_run_directory() / "evaluations.npz")["results"].tolist() == [[4, 4]]
    assert load_results(get_run_directory())[["r", "l"]].to_numpy().tolist() == [[4, 4]] * 24


@pytest.mark.parametrize("vec_env", ["dummy", "native"])
def test_mixed_actions_reach_training_evaluation_and_replay(run, vec_env):
    env = "--env ZooMixedActions-v0"
    run(f"{SHORT_TRAIN} {env} --gym-packages tests.zoo.tasks --vec-env {vec_env} --eval-freq 100 --eval-episodes 1")
    assert np.load(get_run_directory(env="ZooMixedActions-v0") / "evaluations.npz")["results"].mean() == 5
    assert "Mean reward: 5.00" in run(f"enjoy {env} --no-render -n 5")


def test_env_kwargs_of_the_config_reach_evaluation_and_replay(run):
    run(f"{SHORT_TRAIN} env_kwargs:dict(reward=3.0) {CONSTANT} --gym-packages tests.zoo.tasks --eval-freq 100")
    assert np.load(get_run_directory(env="ZooConstant-v0") / "evaluations.npz")["results"].mean() == 15
    assert "Mean reward: 15.00" in run(f"enjoy {CONSTANT} --no-render -n 5")


@pytest.mark.parametrize(("flag", "expected"), [("", 6), ("--eval-env-kwargs reward:4.0", 8)])
def test_env_kwargs_of_the_flags_override_those_of_the_config_key_by_key(run, flag, expected):
    config = "env_kwargs:dict(reward=1.0,max_episode_steps=2)"
    task = f"{CONSTANT} --gym-packages tests.zoo.tasks"
    run(f"{SHORT_TRAIN} {config} {task} --eval-freq 100 --env-kwargs reward:3.0 {flag}")
    assert {episode["r"] for episode in load_model(env="ZooConstant-v0").ep_info_buffer} == {6}
    assert np.load(get_run_directory(env="ZooConstant-v0") / "evaluations.npz")["results"].mean() == expected


@pytest.mark.filterwarnings("ignore:No learning signal")
def test_masks_apply_in_evaluation_tuning_and_replay(run):
    task = "--env ZooMasked-v0 --gym-packages tests.zoo.tasks"
    run(f"{SHORT_TRAIN} {task} --eval-freq 100")
    assert np.load(get_run_directory(env="ZooMasked-v0") / "evaluations.npz")["results"].mean() == 5
    assert "Mean reward: 5.00" in run(f"enjoy {task} --no-render -n 20")
    run(f"record-video {task} -n 20")
    assert "Value:  5.0" in run(f"{SHORT_TRAIN} {task} -optimize --n-trials 1 --no-optim-plots")


@pytest.mark.filterwarnings("ignore:No learning signal")
@pytest.mark.parametrize("env", ["ZooConstant-v0", "ZooMasked-v0"])
def test_memory_is_carried_in_evaluation_tuning_and_replay(run, monkeypatch, env):
    def predict(model, observation, state, episode_start, predict=TwinPolyakPG.predict, **kwargs):
        action, new_state = predict(model, observation, state, episode_start, **kwargs)
        calls.append((state, new_state))
        return action, new_state

    monkeypatch.setattr(TwinPolyakPG, "predict", predict)
    task = f"--env {env} --gym-packages tests.zoo.tasks"
    train = f"{SHORT_TRAIN} memory:true {task} --eval-episodes 1"
    for line in [
        f"{train} --eval-freq 100",
        f"enjoy {task} --no-render -n 5",
        f"{train} -optimize --n-trials 1 --no-optim-plots",
    ]:
        calls = []
        run(line)
        given, returned = zip(*calls, strict=True)
        assert len(calls) == 5 and None not in returned
        assert all(now is before for now, before in zip(given[1:], returned, strict=False))


def test_video_of_the_last_run(run):
    run(SHORT_TRAIN)
    run("record-video -n 4")
    (path,) = get_run_directory().glob("videos/*.mp4")
    with VideoFileClip(str(path)) as clip:
        assert len(list(clip.iter_frames())) >= 4


def test_replay_skips_a_run_that_saved_no_model(run, run_invalid):
    run(SHORT_TRAIN)
    run_invalid(f"{SHORT_TRAIN} policy:CnnPolicy")
    assert get_run_directory(2).is_dir()
    assert f"Loading {get_model_path(1)}" in run("enjoy --no-render -n 1")
    assert "No model found" in run_invalid("enjoy --exp-id 2")


def test_replay_loads_the_newest_run_with_or_without_uuid(run):
    for flag in ("", "--uuid", "--uuid", ""):
        run_directory = run(f"{SHORT_TRAIN} -n 2 {flag}").rpartition("Saving to ")[2].strip()
        assert f"Loading {Path(run_directory, 'CartPole-v1.zip')}" in run("enjoy --no-render -n 1")
    assert f"Loading {get_model_path(1)}" in run("enjoy --no-render -n 1 --exp-id 1")


@pytest.mark.parametrize("env", ["ZooNoRenderMode-v0", "ZooNoRenderMethod-v0", "ZooTextRenderer-v0"])
def test_environment_without_renderer_is_replayed_but_not_recorded(run, run_invalid, env):
    run(f"{SHORT_TRAIN} -n 2 --env {env} --gym-packages tests.zoo.tasks")
    output = run(f"enjoy --env {env} -n 5")
    assert "Running without rendering" in output and "Mean reward: 5.00" in output
    assert "cannot be recorded" in run_invalid(f"record-video --env {env}")


@pytest.mark.parametrize(
    ("name", "commands"),
    [
        ("CartPole-v1.zip", ["enjoy", "train"]),
        ("CartPole-v1/config.yml", ["enjoy", "train"]),
        ("replay_buffer.pkl", ["train"]),
    ],
)
def test_truncated_file_is_reported_with_its_path(run, run_invalid, name, commands):
    run(f"{SHORT_TRAIN} -n 2 --save-replay-buffer")
    path = get_run_directory() / name
    path.write_bytes(path.read_bytes()[:30])
    for command in commands:
        flags = "--no-render" if command == "enjoy" else f"--trained-agent {get_model_path()}"
        assert str(path) in run_invalid(f"{command} -n 2 {flags}")


@pytest.mark.parametrize("command", ["enjoy", "enjoy --folder rl-trained-agents", "record-video"])
def test_missing_model_is_not_downloaded(run_invalid, command):
    assert "first run: sb3-polyak train" in run_invalid(command)


@pytest.mark.parametrize("vec_env", ["dummy", "native"])
def test_ppo_keeps_the_zoos_config(run, vec_env):
    output = run(f"train --algo ppo -n 16 --hyperparams n_epochs:1 --vec-env {vec_env}")
    assert str(Path("rl_zoo3/hyperparams/ppo.yml")) in output
    assert PPO.load("logs/ppo/CartPole-v1_1/CartPole-v1.zip").n_epochs == 1
    assert "Loading logs/ppo/CartPole-v1_1" in run("enjoy --algo ppo --no-render -n 1")


@pytest.mark.parametrize("vec_env", ["native", "envpool"])
def test_adapter_trains_evaluates_and_writes_a_monitor_file(run, vec_env):
    if vec_env == "envpool":
        pytest.importorskip("envpool")
    run(f"{TRAIN} normalize:true frame_stack:2 --vec-env {vec_env} --eval-freq 300 --eval-episodes 1")
    assert [path.name for path in get_run_directory().glob("*.csv")] == ["0.monitor.csv"]
    episodes = load_results(get_run_directory())
    assert episodes.l.tolist() == [episode["l"] for episode in load_model().ep_info_buffer]
    assert (episodes.r == episodes.l).all()
    assert "Episode Reward" in run("enjoy --no-render -n 500 --load-best")


@pytest.mark.parametrize("env", ["Acrobot-v1", "InvertedPendulum-v5"])
def test_model_from_envpool_resumes_in_gymnasium(run, env):
    pytest.importorskip("envpool")
    run(f"train --env {env} -n 8 --vec-env envpool")
    run(f"train --env {env} -n 8 --vec-env dummy --trained-agent {get_model_path(env=env)}")
    assert load_model(2, env).num_timesteps == 16


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("env_wrapper:gymnasium.wrappers.FlattenObservation --vec-env native", "`env_wrapper` acts on single"),
        ("monitor_kwargs:dict(allow_early_resets=False) --vec-env envpool", "`monitor_kwargs.allow_early_resets`"),
        (f"--vec-env envpool {CONSTANT} --gym-packages tests.zoo.tasks", "--vec-env envpool: EnvPool"),
    ],
)
def test_options_that_an_adapter_lacks_are_rejected(run_invalid, flags, expected):
    if "EnvPool" in expected:
        pytest.importorskip("envpool")
    assert expected in run_invalid(f"{SHORT_TRAIN} {flags}")


def test_flag_overrides_the_configs_vec_env(run):
    run(f"{SHORT_TRAIN} vec_env:native")
    run(f"{SHORT_TRAIN} vec_env:native --vec-env dummy")
    assert [len(list(get_run_directory(number).glob("*.monitor.csv"))) for number in (1, 2)] == [1, 2]


def test_plots_report_missing_or_insufficient_runs(run, run_invalid):
    assert "logs/twin_polyak_pg" in run_invalid("plot-train")
    run(f"{SHORT_TRAIN} --eval-freq 50 --eval-episodes 2")
    run("all_plots --output results")
    assert "at least two runs" in run_invalid("plot-from-file --input results")
