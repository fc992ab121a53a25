"""The built-in configs, and users' configs."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import pytest

from sb3_polyak import TwinPolyakPG
from sb3_polyak.zoo.config_files import locate_config, read_config
from tests.zoo.helpers import SHORT_TRAIN, get_model_path, load_model

pytestmark = pytest.mark.filterwarnings("ignore:No update took place")

TRAIN_WITH_CONFIG = "train --conf-file mine.yml"


def write_config(*lines, entry="CartPole-v1"):
    Path("mine.yml").write_text("\n  ".join([f"{entry}:", *lines]))


def test_entries_differ_in_budget_and_envs_alone():
    config = read_config(locate_config("twin_polyak_pg"))
    assert {"default", "CartPole-v1", "LunarLander-v3", "Hopper-v5"} <= config.keys()
    assert config.keys() - gym.registry.keys() == {"default", "atari"}
    assert [name for name, entry in config.items() if entry.keys() != {"n_timesteps", "n_envs"}] == ["atari"]


@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "LunarLander-v3"])
def test_papers_config_builds_the_papers_model(run, env, monkeypatch):
    # The config depends on the id alone, and Box2D is not a test dependency
    lander = replace(gym.spec("LunarLander-v3"), entry_point=gym.spec("CartPole-v1").entry_point)
    monkeypatch.setitem(gym.registry, "LunarLander-v3", lander)
    run(f"train --conf-file paper --env {env} -n 2 --seed 0 --verbose 0 --hyperparams n_envs:2")
    model, paper = load_model(env=env), TwinPolyakPG.paper("MlpPolicy", env, seed=0)
    assert model.settings == paper.settings
    assert model.policy_class is paper.policy_class


def test_users_file_takes_precedence_over_a_builtin_config():
    assert Path(locate_config("paper.yml")).is_absolute()
    Path("paper.yml").touch()
    assert locate_config("paper.yml") == "paper.yml"


@pytest.mark.parametrize(
    ("env", "policy"),
    [
        ("ZooDict-v0", "MultiInputPolicy"),
        ("ZooImage-v0", "CnnPolicy"),
        ("ZooGrid-v0", "MlpPolicy"),
        ("FrozenLake8x8-v1", "MlpPolicy"),
    ],
)
def test_default_entry_supports_any_task(run, env, policy):
    assert "entry default" in run(f"train --env {env} --gym-packages tests.zoo.tasks -n 8")
    assert load_model(env=env).policy_class is TwinPolyakPG.policy_aliases[policy]


def test_pong_uses_the_builtin_atari_entry(run):
    pytest.importorskip("ale_py")
    assert "entry atari" in run("train --env PongNoFrameskip-v4 -n 2 --eval-freq -1 --hyperparams n_envs:1")
    model = load_model(env="PongNoFrameskip-v4")
    assert model.observation_space.shape == (4, 84, 84)
    assert model.policy_class is TwinPolyakPG.policy_aliases["CnnPolicy"]


def test_atari_entry_takes_precedence_over_the_default(run):
    Path("mine.yml").write_text("default: {n_timesteps: 4}\natari: {n_timesteps: 6}")
    run(f"{TRAIN_WITH_CONFIG} --env ZooAtari-v0 --gym-packages tests.zoo.tasks")
    assert load_model(env="ZooAtari-v0").num_timesteps == 6


def test_number_notations_are_accepted(run):
    numbers = ["n_timesteps: 1e1", 'n_envs: "2"', "max_kl: 1e-3", "c: '2.5e-1'", "n_episodes: 2.0", "frame_stack: 2e0"]
    write_config(*numbers, "policy_kwargs: {log_std_init: -1e0}", "vec_env_wrapper:")
    run(TRAIN_WITH_CONFIG)
    model = load_model()
    assert (model.num_timesteps, model.n_envs, model.max_kl, model.c, model.n_episodes) == (10, 2, 0.001, 0.25, 2)
    assert model.observation_space.shape == (8,)
    assert model.policy_kwargs == {"log_std_init": -1.0}
    assert "Episode Reward" in run("enjoy --no-render -n 200")


def test_linear_schedules_apply_in_training_replay_and_resuming(run):
    run(f"{SHORT_TRAIN} max_kl:lin_0.05 ent_coef:lin_1e-2")
    run("enjoy --no-render -n 1")
    run(f"train -n 100 --trained-agent {get_model_path()}")
    for model in (load_model(1), load_model(2)):
        assert [model.max_kl(remaining) for remaining in (1, 0.5, 0)] == [0.05, 0.025, 0]
        assert model.ent_coef(0.5) == 0.005


def test_file_saved_on_windows(run):
    Path("Mine.YML").write_bytes("\ufeff# Größe\r\ndefault:\r\n  n_timesteps: 7\r\n".encode())
    run("train --conf-file Mine.YML")
    assert load_model().num_timesteps == 7


def test_merged_key_may_be_overridden(run):
    Path("mine.yml").write_text("_base: &base {n_timesteps: 4, c: 2}\nCartPole-v1: {<<: *base, c: 3}")
    run(TRAIN_WITH_CONFIG)
    assert load_model().c == 3


@pytest.mark.parametrize("name", ["zoo_test_config.py", "zoo_test_config"])
def test_config_in_python(run, name):
    Path("zoo_test_config.py").write_text("hyperparams = {'default': dict(n_timesteps=1e1, c=3)}")
    run(f"train --conf-file {name}")
    assert (load_model().num_timesteps, load_model().c) == (10, 3)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("max_lk: 0.1", "`max_lk`: there is no such argument"),
        ("n_env: 4", "`n_env`: there is no such argument"),
        ("learning_rate: 1e-3", "remove `learning_rate`"),
        ("max_kl: lin_fast", "`max_kl`: lin_ must be followed by a finite number > 0"),
        ("gamma: lin_0.99", "`gamma` must be a number"),
        ("max_kl: None", "In YAML, write null."),
        ("gamma: 0,99", "`gamma` must be a number in [0, 1], or None, not '0,99'"),
        ("n_envs: 0", "`n_envs` must be a whole number >= 1"),
        ("n_envs: 2.5", "`n_envs` must be a whole number >= 1"),
        ("frame_stack: true", "`frame_stack` must be a whole number"),
        ("normalize: 'false'", "`normalize` is text"),
        ("normalize: {norm_ob: true}", "norm_ob"),
        ("policy: MLPPolicy", "MLPPolicy"),
        ("policy: MlpLstmPolicy\n  learning_rate: lin_1e-3\n  policy_kwargs: dict(lstm_hidden_size=8)", "memory=True"),
        ("policy: sb3_contrib.ppo_recurrent.MultiInputLstmPolicy", "memory=True"),
        ("policy_kwargs: dict(net_arch=[8]", "`policy_kwargs` is text"),
        ("policy_kwargs: {net_arc: [8]}", "net_arc"),
        ("policy_kwargs: dict(net_arch=[2^6])", "write dict(net_arch=[2**6])"),
        ("env_wrapper: gymnasium.wrappers.TimeLimt", "TimeLimt"),
        ("env_wrapper: [{gymnasium.wrappers.TimeLimit: null, max_episode_steps: 5}]", "check the indentation"),
        ("callback: no_module.Callback", "no_module"),
        ("env_kwargs: {gravty: 1}", "gravty"),
        ("vec_env: dask", "`vec_env` must be 'dummy' or"),
        ("seed: 1", "Use --seed."),
        ("n_timesteps: 5", "`n_timesteps` is given twice, on lines 2 and 3"),
        ("\tc: 1", "not tabs"),
        ("c: 1\nmax_kl: 0.1", "`max_kl` is not an entry"),
        ("c: 1\nCartPole-v1: {}", "`CartPole-v1` is given twice"),
    ],
)
def test_invalid_line_is_named(run_invalid, line, expected):
    write_config("n_timesteps: 10", line)
    assert expected in run_invalid(TRAIN_WITH_CONFIG)


@pytest.mark.parametrize("budget", ["100,000", "100.000", "100k", "10^3", "-1", ""])
def test_invalid_budget_is_named(run_invalid, budget):
    write_config(f"n_timesteps: {budget}")
    assert "`n_timesteps" in run_invalid(TRAIN_WITH_CONFIG)


def test_ambiguous_budget_is_named_in_a_flag_too(run_invalid):
    assert "Write 100_000" in run_invalid("train --hyperparams n_timesteps:100.000")


def test_budget_may_come_from_the_flag_alone(run, run_invalid):
    write_config("c: 1")
    assert "`n_timesteps` is missing" in run_invalid(TRAIN_WITH_CONFIG)
    run(f"{TRAIN_WITH_CONFIG} -n 3")
    assert load_model().num_timesteps == 3


def test_entry_that_names_no_task_warns(run):
    Path("mine.yml").write_text("Cartpole-v1: {n_timesteps: 9}\ndefault: {n_timesteps: 4}")
    with pytest.warns(UserWarning, match="`Cartpole-v1` is no registered environment"):
        run(TRAIN_WITH_CONFIG)


def test_missing_or_empty_config_is_reported(run_invalid):
    assert "Cannot read the config mine.yml" in run_invalid(TRAIN_WITH_CONFIG)
    assert "Cannot read the config papr" in run_invalid("train --conf-file papr")
    Path("mine.yml").touch()
    assert "has no entries" in run_invalid(TRAIN_WITH_CONFIG)
    assert "no entry for Pendulum-v1" in run_invalid("train --conf-file paper --env Pendulum-v1")


def test_hyperparams_need_no_quotes_and_accumulate(run):
    run(f"{SHORT_TRAIN} n_episodes:2 estimator:gpomdp max_kl:null --hyperparams standardize:false c:1e1")
    model = load_model()
    assert (model.n_envs, model.estimator, model.max_kl, model.standardize, model.c) == (2, "gpomdp", None, False, 10)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--hyperparams c=1", "key:value"),
        ("--hyperparams c:1 c:2", "`c` twice"),
        ("--hyperparams c:1/0", "Cannot read the value of `c`"),
        ("--hyperparams n_timesteps:10^3", "^ is Python's XOR. For a power, write 10**3"),
        ("--env-kwargs max_episode_steps:2*10^3", "^ is Python's XOR"),
        ("--hyperparams cc:1", "`cc`: there is no such argument"),
        ("--hyperparams policy:CnnLstmPolicy", "memory=True"),
        ("--hyperparams policy:MlpLstmPolicy -optimize", "memory=True"),
        ("--env Cartpole-v1", "add --gym-packages MODULE"),
        ("--gym-packages no_such_module", "No module named 'no_such_module'"),
        ("--log-interval 0 --progress", "`log_interval` must be"),
    ],
)
def test_invalid_flag_is_named(run_invalid, flags, expected):
    assert expected in run_invalid(f"train -n 4 {flags}")
