"""The command ``sb3-polyak speed``."""

import argparse

import gymnasium as gym

from sb3_polyak.experiments.benchmark.suites import SPEED_TARGETS
from sb3_polyak.experiments.runner import Runner, make_integer_type, make_parser, parse_seconds, run_command
from sb3_polyak.experiments.speed.cases import CLOCKS
from sb3_polyak.experiments.speed.use_cases import ROWS

TABLES = {
    "solve": "CPU seconds of training until the greedy policy reaches a score, with a plot of each task",
    "throughput": "steps per second, and the fraction of the time in each part",
    "width": "each use case, compared with PPO",
    "scale": "throughput against the rollout size",
    "paper": "throughput in paper mode",
}


def main(argv: list[str]) -> None:
    """Run the measurements that have no cached result, then print the tables."""
    run_command(_parser(), argv, _write_tables)


def _write_tables(runner: Runner) -> None:
    from sb3_polyak.experiments.report import format_table
    from sb3_polyak.experiments.speed import tables

    for name in runner.args.tables:
        table = format_table(getattr(tables, f"measure_{name}")(runner.args, runner))
        (runner.args.out / f"{name}.md").write_text(f"{table}\n", encoding="utf-8")
        print(table, end="\n\n", flush=True)


def _check_env_id(env_id: str) -> str:
    try:
        gym.make(env_id).close()
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise argparse.ArgumentTypeError(error) from error
    return env_id


def _parser() -> argparse.ArgumentParser:
    tables = "".join(f"\n  {name:<12}{summary}" for name, summary in TABLES.items())
    parser = make_parser("speed", "Time training on one thread of the CPU.", f"tables:{tables}", "speed", jobs=1)
    add, tasks = parser.add_argument, [task.name for task, *_ in SPEED_TARGETS]
    add("--tables", nargs="+", choices=TABLES, default=["throughput"], help="(default: throughput)")
    add("--peers", nargs="*", metavar="NAME", help="as benchmark --algos (default: SB3's, and SBX's if installed)")
    add("--seconds", type=parse_seconds, default=2.0, help="the minimum training time per measurement (default: 2)")
    add("--clock", choices=CLOCKS, default="wall", help="for all but solve; cpu suits a busy machine (default: wall)")
    add = parser.add_argument_group("solve").add_argument
    add("--tasks", nargs="+", choices=tasks, default=tasks, help="(default: all)")
    add("--seeds", nargs="+", type=make_integer_type(0), default=[100, 200, 300], help="(default: %(default)s)")
    add("--peer-seeds", nargs="+", type=make_integer_type(0), help="(default: the same)")
    add("--limit", type=parse_seconds, help="a baseline's timeout (default: a multiple of TwinPolyakPG's time)")
    add = parser.add_argument_group("throughput and scale").add_argument
    add("--env", type=_check_env_id, default="Pendulum-v1", help="(default: %(default)s)")
    add("--vec-env", choices=["dummy", "subproc", "native", "envpool"], default="dummy", help="(default: dummy)")
    count = make_integer_type(1)
    add("--lanes", dest="n_envs", metavar="N", nargs="+", type=count, default=[1, 8], help="(throughput; default: 1 8)")
    add = parser.add_argument_group("width").add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS, help="(default: all)")
    return parser
