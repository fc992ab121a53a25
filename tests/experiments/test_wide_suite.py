"""The DeepMind Control and Meta-World suite."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sb3_polyak import cli
from sb3_polyak.experiments.action_repeat import ActionRepeatVecEnv
from sb3_polyak.experiments.benchmark import report
from sb3_polyak.experiments.benchmark.suites import SUITES

pytestmark = pytest.mark.usefixtures("toy_directory", "in_process_jobs")
requires_envpool = pytest.mark.skipif(find_spec("envpool") is None, reason="requires EnvPool")


def run_wide_suite(arguments):
    cli.main(["benchmark", "--suite", "wide", *arguments.split()])


@requires_envpool
@pytest.mark.parametrize(
    ("name", "task_id", "n_decisions"),
    [("PendulumSwingup", "PendulumSwingup-v1", 500), ("MetaWorld/Push", "MetaWorld/Push-v3", 100)],
)
def test_each_step_equals_two_steps_of_the_pool(name, task_id, n_decisions):
    import envpool

    env, pool = ActionRepeatVecEnv(name, 1, 2), envpool.make_gymnasium(task_id, num_envs=1, seed=3)
    env.seed(3)
    env.reset(), pool.reset()
    all_actions = np.random.default_rng(0).uniform(-1, 1, (n_decisions, 1, *env.action_space.shape)).astype(np.float32)
    for index, actions in enumerate(all_actions, start=1):
        observations, rewards, dones, [info] = env.step(actions)
        first_rewards, (expected, second_rewards, *_) = pool.step(actions)[1], pool.step(actions)
        if isinstance(expected, dict):
            expected = np.concatenate([expected[key].ravel() for key in sorted(expected)])
        assert np.array_equal(info.get("terminal_observation", observations[0]), expected.ravel().astype(np.float32))
        assert rewards == pytest.approx(first_rewards + second_rewards)
        assert dones.tolist() == [index == n_decisions]
    assert info["TimeLimit.truncated"] and observations[0] in env.observation_space


@requires_envpool
@pytest.mark.parametrize("final_success", [0, 1])
def test_meta_world_return_is_the_success_at_the_last_step(final_success, monkeypatch):
    env = ActionRepeatVecEnv("MetaWorld/Push", 1, 2)
    env.reset()

    original_step = env.env.step

    def step(actions):
        *result, infos = original_step(actions)
        return *result, infos | {"success": np.where(infos["elapsed_step"] == 200, final_success, 1)}

    monkeypatch.setattr(env.env, "step", step)
    for _ in range(100):
        *_, [info] = env.step(np.zeros((1, 4), np.float32))
    assert info["episode"]["r"] == final_success


def test_published_scores_are_fractions_of_td_mpc2():
    rows = report._format_published_rows(SUITES["wide"].tasks)
    assert [row["Final mean"] for row in rows] == ["1.00", "0.59", "0.40"]


@requires_envpool
@pytest.mark.filterwarnings("ignore:No update took place")
def test_subset_is_reported_with_the_published_results(monkeypatch):
    monkeypatch.setattr(report, "plot_curves", lambda *_, **__: None)
    tasks = "--tasks PendulumSwingup MetaWorld/Push --steps 100 --lanes 1 --eval-episodes 1 --seeds 100"
    run_wide_suite(f"{tasks} --algos twin_polyak_pg c=2")
    legend, overall, pendulum, _ = Path("benchmark/table.md").read_text().split("## ")
    assert "TD-MPC2's repository" in legend
    assert f"| SAC, published | - | - | - | {(298 / 801 + 0.23 / 0.73) / 2:.2f} |" in overall
    assert "| DreamerV3, published | - | - | - | 0.89 | - | 709 |" in pendulum
    assert Path("benchmark/comparison.png").exists()
    runs = pd.read_csv("benchmark/runs.csv")
    assert runs["final_score"].tolist() == pytest.approx(runs["final_return"] / [801, 0.73])
    assert runs["final_return"][1] in (0, 1)


@requires_envpool
@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("WalkerWalk action_repeat=3", "action_repeat=3 must divide the episode length of WalkerWalk, 1000"),
        ("WalkerFly", "no DeepMind Control or Meta-World task 'WalkerFly-v1'"),
        ("CartPole", "no DeepMind Control or Meta-World task 'CartPole-v1'"),
    ],
)
def test_invalid_task_is_rejected(task, expected):
    with pytest.raises(SystemExit, match=expected):
        run_wide_suite(f"--tasks {task}")


def test_missing_envpool_is_reported_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(SystemExit, match=r'pip install "\.\[envpool\]"'):
        run_wide_suite("")
