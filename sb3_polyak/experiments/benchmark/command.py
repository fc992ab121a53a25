"""The command ``sb3-polyak benchmark``."""

import argparse
import warnings
from itertools import pairwise
from pathlib import Path

from sb3_polyak.experiments.algorithms import ALGORITHMS, NORMALIZED
from sb3_polyak.experiments.benchmark.plan import Plan, add_suite_arguments, parse_entries, parse_tasks
from sb3_polyak.experiments.benchmark.suites import SUITES
from sb3_polyak.experiments.runner import Runner, make_integer_type, make_parser, parse_seconds, run_command

ALGOS_HELP = f"""any of {", ".join(ALGORITHMS)}; append {NORMALIZED} for VecNormalize. After a name, KEY=VALUE sets a
constructor argument, label=TEXT its name in the report, frame_stack=N how many observations it sees, and reward_scale=X
the factor on its rewards"""
TASKS_HELP = """Gymnasium ids, or module:Env-v0 for your own. After an id, steps=N and seconds=S set its budgets, and
random=R and solved=R the returns that score 0 and 1. Outside the suites, random defaults to the return of random
actions, and solved to the registered reward_threshold, or else to the best return of any run. The suite wide also
takes EnvPool's other DeepMind Control and Meta-World tasks, such as WalkerWalk, and action_repeat=N"""
EXAMPLES = """A suite sets --algos, --tasks, --steps, --lanes, --checkpoints and --eval-episodes. Examples:
  sb3-polyak benchmark --suite memory --until-solved --seconds 300 --seeds 100 200
  sb3-polyak benchmark --suite wide --tasks WalkerRun --steps 5e4 --seeds 100 --checkpoints 10 --algos ppo sac
  sb3-polyak benchmark --tasks my_module:Maze-v0 steps=2e5 solved=10 --algos twin_polyak_pg c=2 label=cautious ppo"""


def main(argv: list[str]) -> None:
    """Train the runs that are still missing, then write the report."""
    run_command(_parser(), argv, _run_benchmark)


def _run_benchmark(runner: Runner) -> None:
    from sb3_polyak.experiments.benchmark import report

    args, plan = runner.args, _plan(runner.args).validate()
    stored = report.read_stored(args.beside, plan) if args.beside else None
    print(report.write_report(plan, runner.run(plan.create_jobs(), _find_local_modules(plan)), stored, args.out))


def _parser() -> argparse.ArgumentParser:
    suites = "".join(f"  {name:<17}{' '.join(task.name for task in suite.tasks)}\n" for name, suite in SUITES.items())
    parser = make_parser("benchmark", "Compare algorithms on tasks.", f"suites:\n{suites}\n{EXAMPLES}", "benchmark")
    add = parser.add_argument
    add("--suite", choices=SUITES, default="small", help="tasks with their budgets and scales (default: %(default)s)")
    add("--algos", nargs="+", action="extend", metavar="NAME", help=ALGOS_HELP)
    add("--tasks", nargs="+", action="extend", metavar="ID", help=TASKS_HELP)
    add("--steps", type=make_integer_type(1), help="the budget of every task that has no steps=")
    add("--seconds", type=parse_seconds, help="also end a run after so many CPU seconds of training")
    add("--until-solved", action="store_true", help="check the greedy return often, and end a run once it is solved")
    add(
        "--seeds",
        nargs="+",
        type=make_integer_type(0),
        default=[100, 200, 300, 400, 500],
        help="(default: %(default)s)",
    )
    add("--lanes", dest="n_envs", metavar="N", type=make_integer_type(1), help="environments in each run")
    add("--checkpoints", type=make_integer_type(0), help="greedy evaluations at even steps along each run")
    add("--eval-episodes", type=make_integer_type(1), help="episodes in an evaluation")
    add("--beside", type=Path, metavar="CSV", help="an earlier measurements.csv, whose runs join the report")
    return parser


def _plan(args: argparse.Namespace) -> Plan:
    suite = SUITES[args.suite]
    n_envs = args.n_envs or suite.n_envs
    entries = [add_suite_arguments(entry, suite, n_envs) for entry in parse_entries(args.algos or suite.algos.split())]
    names = args.tasks or [task.name for task in suite.tasks]
    tasks = parse_tasks(names, suite, steps=args.steps, seconds=args.seconds, eval_episodes=args.eval_episodes)
    checkpoints = suite.checkpoints * (not args.until_solved) if args.checkpoints is None else args.checkpoints
    if any(0 < later - seed < n_envs for seed, later in pairwise(sorted(args.seeds))):
        warnings.warn(
            f"Environment i is seeded with seed + i, so seeds under {n_envs} apart share start states.", stacklevel=1
        )
    return Plan(entries, tasks, args.seeds, n_envs, checkpoints, timeout_factor=1.0 if args.until_solved else None)


def _find_local_modules(plan: Plan) -> list[Path]:
    """Find the tasks' modules in the working directory, which must be sent to a cluster's nodes."""
    names = {task.name.split(":")[0].split(".")[0] for task in plan.tasks if ":" in task.name}
    return [path for name in sorted(names) for path in (Path(name), Path(f"{name}.py")) if path.exists()]
