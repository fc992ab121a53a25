import json
import sys
from pathlib import Path

import gymnasium as gym
import pandas as pd
import pytest
import yaml
from matplotlib.image import imread
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_polyak import cli
from sb3_polyak.experiments.benchmark import command
from sb3_polyak.experiments.benchmark.plan import Entry, Plan, parse_entries, parse_tasks
from sb3_polyak.experiments.benchmark.report import read_stored
from sb3_polyak.experiments.benchmark.suites import ENV_IDS, SPEED_TARGETS, SUITES, Task
from tests.experiments.conftest import disable_plots

pytestmark = pytest.mark.usefixtures("toy_directory")

DOCS = Path(__file__).parents[2] / "docs"
SMALL = "--algos a2c --steps 60 --eval-episodes 2"


def main(arguments):
    cli.main(["benchmark", *arguments])


def get_modified_times():
    return {path.name: path.stat().st_mtime_ns for path in Path("benchmark/runs").iterdir()}


def test_failed_run_is_omitted_and_the_command_resumes_in_a_worker(capsys, monkeypatch):
    arguments = f"{SMALL} --tasks toy_tasks:Fragile-v0 random=1 solved=9"
    with monkeypatch.context() as patches, pytest.raises(SystemExit, match="Fragile-v0, lanes 4, seed 200"):
        disable_plots(patches)
        main(f"{arguments} --seeds 100 200 --jobs 1".split())
    assert "the simulator broke" in capsys.readouterr().err
    assert pd.read_csv("benchmark/runs.csv")["seed"].tolist() == [100]

    before = get_modified_times()
    main(f"{arguments} --seeds 100 300 --jobs 2".split())
    assert before.items() < get_modified_times().items()
    # Every episode returns 5, halfway from 1 to 9.
    assert "| a2c | 2 |" + " 0.50 [0.50, 0.50] |" * 4 + " 5 |" in Path("benchmark/table.md").read_text()
    measurements = pd.read_csv("benchmark/measurements.csv")
    assert measurements["kind"].value_counts().to_dict() == {"training": 100, "final": 2}
    for picture in ("steps", "seconds", "comparison"):
        pixels = (imread(f"benchmark/{picture}.png")[..., :3] * 255).round()
        assert (pixels == (0x00, 0x72, 0xB2)).all(axis=-1).sum() > 200  # More of the line than the legend shows.

    with pytest.raises(SystemExit, match="no finished run of these settings"):
        main(f"{arguments} --lanes 2 --report-only".split())


@pytest.mark.usefixtures("in_process_jobs", "skip_plots")
def test_edited_task_is_rerun_and_stored_results_keep_their_labels():
    task = "--steps 60 --eval-episodes 1 --seeds 0 --jobs 1 --tasks toy_tasks:Constant-v0 random=0 solved=10"
    main(f"{task} --algos a2c label==1+1 a2c label=a|b a2c label=NA".split())
    assert len(get_modified_times()) == 1
    assert [line.split(",")[0] for line in Path("benchmark/runs.csv").read_text().split()[1:]] == ["'=1+1", "a|b", "NA"]

    module = Path("toy_tasks.py")
    module.write_text(module.read_text().replace('"one": 1,', '"one": 2.0,'))
    del sys.modules["toy_tasks"]
    with pytest.warns(UserWarning, match="Overriding environment"):
        main(f"{task} --algos a2c --beside benchmark/measurements.csv".split())
    table = Path("benchmark/table.md").read_text()
    assert "| a2c | 1 | 1.00 |" in table
    assert all(f"| {label} | 1 | 0.50 |" in table for label in ("=1+1", r"a\|b", "NA"))


@pytest.mark.usefixtures("in_process_jobs", "skip_plots")
def test_stored_runs_with_the_same_time_budget_are_included(capsys):
    task = "--steps 1e7 --eval-episodes 1 --seeds 0 --jobs 1 --tasks toy_tasks:Constant-v0 random=0 solved=10"
    main(f"{task} --seconds 0.1 --algos a2c label=earlier --out old".split())
    main(f"{task} --seconds 0.1 --algos a2c --beside old/measurements.csv".split())
    assert "| earlier | 1 |" in Path("benchmark/table.md").read_text()
    with pytest.raises(SystemExit) as end:
        main(f"{task} --seconds 0.05 --algos a2c --beside old/measurements.csv".split())
    assert "contains no run" in str(end.value) + capsys.readouterr().err


def test_stored_baselines_cover_the_small_suite():
    stored = read_stored(DOCS / "peer_results.csv", create_plan("--algos twin_polyak_pg"))
    assert stored[stored["kind"] == "final"].groupby(["label", "task"]).size().tolist() == [5] * 18


STORED_RUN = """label,task,lanes,seed,kind,step,seconds,return
old,CartPole-v1,4,1,training,50000,0.5,
old,CartPole-v1,4,1,final,100000,1.5,20.5
"""


@pytest.mark.parametrize(
    "content",
    [
        STORED_RUN.replace("0.5,", "0.5,n/a").encode(),
        STORED_RUN.replace(",", ";").encode(),
        (STORED_RUN + ",,,,,,,\n").replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("utf-8-sig"),
        STORED_RUN.replace(",", "\t").encode("utf-16"),
    ],
    ids=["n/a", "semicolons", "decimal commas", "tabs in UTF-16"],
)
def test_csv_saved_by_a_spreadsheet_is_read(content):
    Path("expected.csv").write_text(STORED_RUN)
    Path("actual.csv").write_bytes(content)
    actual, expected = (read_stored(Path(name), create_plan("")) for name in ("actual.csv", "expected.csv"))
    pd.testing.assert_frame_equal(actual, expected)
    assert actual["return"].fillna(0).tolist() == [0, 20.5]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (STORED_RUN.replace("20.5", "high"), "old.csv, row 3: `return` must be a number, not 'high'"),
        (STORED_RUN.replace("4,1,final", "4,n/a,final"), "old.csv, row 3: `seed` is missing"),
        (STORED_RUN[:-12], "old.csv, row 3: `seconds` is missing"),
        (STORED_RUN.replace("20.5", "20,5"), "Cannot read old.csv .* in line 3"),
        (STORED_RUN.replace("old", "größe"), "Cannot read old.csv as a CSV file in UTF-8"),
        ("", "Cannot read old.csv"),
    ],
    ids=["text", "missing key", "truncated", "extra cell", "Latin-1", "empty"],
)
def test_invalid_csv_is_reported_with_its_path_and_cause(content, expected):
    Path("old.csv").write_text(content, encoding="latin-1")
    with pytest.raises(ValueError, match=expected):
        read_stored(Path("old.csv"), create_plan(""))


@pytest.mark.usefixtures("in_process_jobs", "skip_plots")
def test_truncated_result_file_is_reported_and_its_run_is_repeated():
    arguments = f"{SMALL} --seeds 100 --tasks toy_tasks:Constant-v0 random=0 solved=10".split()
    main(arguments)
    [path] = Path("benchmark/runs").iterdir()
    for content in (path.read_bytes()[:100], b"", b"{}"):
        path.write_bytes(content)
        with pytest.warns(UserWarning, match=f"{path.name} is truncated or corrupt"):
            main(arguments)
        assert json.loads(path.read_bytes())["rows"][-1]["return"] == 5


def test_entries_are_parsed():
    words = "ppo trpo gamma=0.9 use_sde=false trpo label=big reward_scale=1e6 frame_stack=3 policy=Mlp x={'a':[8]}"
    assert parse_entries(words.split()) == [
        Entry("ppo", "ppo"),
        Entry("trpo gamma=0.9 use_sde=false", "trpo", {"gamma": 0.9, "use_sde": False}),
        Entry("big", "trpo", {"policy": "Mlp", "x": {"a": [8]}}, 1e6, 3),
    ]


def test_tasks_are_parsed():
    assert parse_tasks(["CartPole-v1"], SUITES["hard"], steps=None) == [Task("CartPole-v1", 100_000, 22, 500)]
    assert parse_tasks(
        ["CartPole-v1", "solved=475", "a:B-v0", "steps=1e3", "random=-2", "seconds=9"], SUITES["small"], steps=500
    ) == [
        Task("CartPole-v1", 500, 22, 475),
        Task("a:B-v0", 1000, -2, None, seconds=9),
    ]


def create_plan(arguments):
    return command._plan(command._parser().parse_args(arguments.split()))


def test_flags_narrow_and_override_a_suite():
    plan = create_plan("--suite staying --tasks Pendulum-v1 Hopper-v5")
    assert ([task.steps for task in plan.tasks], plan.checkpoints) == ([100_000, 1_000_000], 20)
    plan = create_plan("--suite staying --steps 500 --checkpoints 0 --eval-episodes 3")
    assert ([(task.steps, task.eval_episodes) for task in plan.tasks], plan.checkpoints) == ([(500, 3)] * 3, 0)


def test_baselines_keep_their_single_env_batch_size_unless_overridden():
    def arguments(words):
        return [job.arguments for job in create_plan(words).entries]

    assert arguments("--algos ppo sac ppo n_steps=5") == [{"n_steps": 512}, {"gradient_steps": 4}, {"n_steps": 5}]
    assert arguments("--suite minatar --algos ppo") == [{"n_steps": 256}]
    assert arguments("--suite memory")[0] == {"memory": True}


def test_pong_settings_match_the_zoos():
    zoo = pytest.importorskip("rl_zoo3.exp_manager")
    config = yaml.safe_load((Path(zoo.__file__).parent / "hyperparams/ppo.yml").read_text())["atari"]
    config = zoo.ExperimentManager._preprocess_schedules(config)
    plan = create_plan("--suite atari --algos ppo")
    run = plan.create_run(plan.entries[0], plan.tasks[0], 0)
    assert (run.n_envs, run.frame_stack, run.steps) == (config["n_envs"], config["frame_stack"], config["n_timesteps"])
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", run.n_envs), **run.arguments)
    for name in config.keys() - {"env_wrapper", "frame_stack", "policy", "n_envs", "n_timesteps"}:
        actual, expected = getattr(model, name), config[name]
        assert actual(0.3) == pytest.approx(expected(0.3)) if callable(expected) else actual == expected


def test_every_suite_names_real_tasks_and_algorithms():
    plans = [create_plan(f"--suite {name}") for name in SUITES]
    names = {task.name for plan in plans for task in plan.tasks if not task.action_repeat} | {
        task.name for task, *_ in SPEED_TARGETS
    }
    assert names - gym.registry.keys() == ENV_IDS.keys()


@pytest.mark.usefixtures("in_process_jobs")
def test_until_solved_ends_the_run():
    task = "--tasks toy_tasks:Constant-v0 steps=1e5 random=0 solved=5"
    main(f"{SMALL} {task} --algos a2c frame_stack=2 --until-solved --seeds 100".split())
    # Any policy solves it, and the first check follows the first step of the four environments.
    assert pd.read_csv("benchmark/runs.csv")[["step", "solved_step"]].to_numpy().tolist() == [[4, 4]] * 2
    assert "| a2c | 1 | - | - | 1.00 | 1.00 | 5 | 5 | 4 |" in Path("benchmark/table.md").read_text()
    assert Path("benchmark/greedy.png").exists()


@pytest.mark.usefixtures("in_process_jobs", "skip_plots")
def test_report_has_checkpoints_and_excludes_tasks_from_the_mean():
    main(f"{SMALL} --suite hard --tasks Trading Battery FrozenLake-v1 --checkpoints 2 --seeds 100 --jobs 1".split())
    overall, _, battery, lake = Path("benchmark/table.md").read_text().split("## ")[1:]
    runs = pd.read_csv("benchmark/runs.csv", index_col="task")
    assert f"| 60 | {runs.loc[['Trading', 'Battery'], 'final_score'].mean():.2f} |" in overall
    assert "| 30 |" in battery and "Not in the overall mean" in lake
    assert runs.loc["Battery", "final_return"] > -100  # The whole bill is thousands.


@pytest.mark.usefixtures("toy_tasks")
def test_missing_scales_come_from_the_environment():
    tasks = [Task("toy_tasks:Threshold-v0", 60), Task("toy_tasks:Choice-v0", 60)]
    threshold, choice = Plan([], tasks, [0]).validate().tasks
    assert (threshold.random, threshold.solved) == (5, 9)
    assert choice.random == pytest.approx(2.5, abs=0.75)  # Five coin flips an episode, to three standard errors.
    assert choice.solved is None


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--algos pop", "Unknown algorithm 'pop'"),
        ("--algos ppo gama=0.9 --tasks CartPole-v1", "unexpected keyword argument 'gama'"),
        ("--algos sac --tasks CartPole-v1", "Cannot build sac on CartPole-v1"),
        ("--algos ppo ppo", "label ppo is given more than once"),
        ("--algos gamma=0.9", "must follow the name"),
        ("--algos ppo gamma=0.9 gamma=0.8", "`gamma` twice"),
        ("--algos ppo policy_kwargs={'a':[1}", "Cannot read the value of `policy_kwargs`"),
        ("--algos ppo policy_kwargs={1,2}", "policy_kwargs must be a word, a number"),
        ("--algos ppo reward_scale=0", "reward_scale must be positive"),
        ("--algos ppo --tasks Nope-v0 steps=100", "Cannot run the task Nope-v0"),
        ("--algos ppo --tasks nope:Env-v0 steps=100", "No module named 'nope'"),
        ("--algos ppo --tasks CartPole-v1 solved=3", "solved=3 must be above random=22"),
        ("--tasks Blackjack-v1", "needs a budget"),
        ("--tasks CartPole-v1 steps=10", "at least 50 steps"),
        ("--tasks CartPole-v1 steps=10^3", "^ is Python's XOR"),
        ("--tasks CartPole-v1 steps=many", "steps must be a number"),
        ("--tasks CartPole-v1 budget=10", "was given budget="),
        ("--algos ppo label=", "ppo takes tokens of the form key=value"),
        ("--algos a2c --tasks CartPole-v1 --beside nothing.csv", "nothing.csv"),
        ("--algos a2c --tasks CartPole-v1 --beside {docs}/paper_summary.csv", "has no column label"),
        ("--algos a2c --tasks CartPole-v1 steps=999 --beside {docs}/peer_results.csv", "contains no run"),
        ("--algos a2c --tasks CartPole-v1 --lanes 2 --beside {docs}/peer_results.csv", "contains no run"),
        ("--algos ppo --tasks CartPole-v1 --beside {docs}/peer_results.csv", "has the label ppo too"),
        ("--seeds 1 1", "seed 1 is given more than once"),
        ("--algos ppo frame_stack=0.5", "frame_stack must be positive"),
        ("--seconds 0", "must be above 0"),
        ("--algos a2c --tasks toy_tasks:Choice-v0 steps=99 --until-solved", "solved=RETURN"),
        ("--lanes 0", "at least 1"),
        ("--tasks CartPole-v1 action_repeat=2", "was given action_repeat="),
    ],
)
def test_invalid_input_is_rejected_before_any_run(arguments, cause, capsys):
    with pytest.raises(SystemExit) as end:
        main([word.replace("{docs}", str(DOCS)) for word in arguments.split()])
    assert cause in str(end.value) + capsys.readouterr().err
    assert not Path("benchmark").exists()


def test_close_seeds_warn():
    with pytest.warns(UserWarning, match="share start states"), pytest.raises(SystemExit):
        main(f"{SMALL} --tasks CartPole-v1 --seeds 0 1 --report-only".split())


@pytest.mark.parametrize("module, arguments, extra", [("joblib", [], "benchmark"), ("ray", ["--ray"], "ray")])
def test_missing_extra_is_named(module, arguments, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=rf'pip install ".\[{extra}\]"'):
        main(arguments)
