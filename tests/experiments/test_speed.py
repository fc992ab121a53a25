"""The command's tables and caching. No test asserts a speed."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from sb3_polyak import cli
from sb3_polyak.experiments.benchmark import plan
from sb3_polyak.experiments.speed import cases, tables
from sb3_polyak.experiments.speed.cases import Case
from sb3_polyak.experiments.speed.use_cases import ROWS

pytestmark = pytest.mark.usefixtures("toy_directory", "in_process_jobs")


def table(name, arguments):
    cli.main(["speed", "--tables", name, *arguments.split()])
    header, _, *rows = (line[2:-2].split(" | ") for line in Path(f"speed/{name}.md").read_text().splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_throughput_has_a_row_for_each_case_and_resumes():
    arguments = "--lanes 8 --peers trpo n_steps=16 --seconds 0.01"
    bare, actual, baseline = rows = table("throughput", arguments)
    assert [row["Algorithm"] for row in rows] == ["Bare environment", "TwinPolyakPG", "trpo n_steps=16"]
    rates = [float(row["Steps per second"].replace(",", "")) for row in (actual, baseline)]
    assert float(baseline["Speedup"].rstrip("x")) == pytest.approx(rates[0] / rates[1], rel=0.02, abs=0.06)
    assert [bool(row["Critic"]) for row in (bare, actual, baseline)] == [False, True, False]
    assert table("throughput", f"{arguments} --report-only") == rows


def test_rate_is_over_whole_updates_without_the_first(monkeypatch):
    clock, env = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now), make_vec_env("CartPole-v1", 2)

    def add_duration(seconds, function):
        def slow(*args):
            clock.now += next(seconds)
            return function(*args)

        return slow

    monkeypatch.setattr(cases, "time", clock)
    monkeypatch.setitem(cases.CLOCKS, "wall", clock.perf_counter)
    monkeypatch.setattr(A2C, "train", add_duration(iter([1000, 5, 25]), id))
    env.step = add_duration(iter([1] * 15), env.step)
    figures = cases.measure_training(Case(algorithm="a2c", seconds=11), env)
    assert [figures[key] for key in ("rate", "environment", "update", "sampling")] == [20 / 40, 0.25, 0.75, 0]


def fake_train(run):
    """TwinPolyakPG solves the task after seed / 100 seconds, TRPO after 6, and the others never."""
    seconds = {"twin_polyak_pg": run.seed / 100, "trpo": 6.0}.get(run.algorithm)
    return [{"kind": "final", "step": 9, "seconds": seconds or run.seconds, "return": run.goal if seconds else 0}]


def test_baselines_use_their_defaults_and_time_out_at_the_ratio(monkeypatch):
    monkeypatch.setattr(plan, "train", fake_train)
    monkeypatch.setattr(tables, "find_spec", lambda _: None)
    rows = table("solve", "--tasks CartPole-v1 --seeds 100 200 900 --peer-seeds 100")
    assert [(row["Algorithm"], row["Time to solve"], row["Speedup"]) for row in rows] == [
        ("TwinPolyakPG", "2 s", "-"),
        ("PPO", "over 8 s", "over 4.0x"),
        ("DQN", "over 8 s", "over 4.0x"),
        ("TRPO", "6 s", "3.0x"),
    ]
    runs = [json.loads(path.read_text())["settings"] for path in Path("speed/runs").iterdir()]
    assert [(run["n_envs"], run["arguments"]) for run in runs] == [(4, {})] * 6
    assert Path("speed/CartPole-v1.png").exists()


def test_more_steps_and_fewer_seconds_both_count_as_better(monkeypatch):
    monkeypatch.setattr(cases, "MEASURES", dict.fromkeys(cases.MEASURES, lambda case, _: figures[case.algorithm]))
    figures = {"twin_polyak_pg": {"rate": 6, "save": 6}, "ppo": {"rate": 3, "save": 3}}
    assert [row["Improvement"] for row in table("width", "--rows gsde save")] == ["2.00x", "0.50x"]


@pytest.mark.parametrize("name", ["extractor", "masks", "dict", "memory", "atari", "paper"])
def test_both_cases_of_a_row_can_be_built(name):
    for case in ROWS[name][2:]:
        with closing(cases.VEC_ENVS[case.vec_env](cases.ENVS.get(case.env, case.env), 1)) as env:
            model = case.create_model(env)
            assert (name == "masks") == env.has_attr("action_masks")
            assert (name == "atari") == (model.observation_space.shape == (4, 84, 84))


def test_predict_save_and_load_are_timed():
    [figures] = cases.measure_case(replace(ROWS["save"][3], algorithm="a2c"))
    assert figures["size"] > 9000 * 4 / 1e3  # Its weights alone
    assert min(figures[key] for key in ("predict", "save", "load")) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--lanes 0", "--lanes"), ("--peers pop", "Unknown algorithm 'pop'"), ("--env Nothing-v0", "Nothing")],
)
def test_invalid_arguments_are_named(arguments, cause, capsys):
    with pytest.raises(SystemExit) as end:
        cli.main(["speed", *arguments.split()])
    assert cause in str(end.value) + capsys.readouterr().err
