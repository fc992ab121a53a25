"""The tables of ``sb3-polyak speed``. Each function runs its jobs and yields its rows."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

import pandas as pd

from sb3_polyak.experiments.algorithms import ALGORITHMS
from sb3_polyak.experiments.benchmark import scores
from sb3_polyak.experiments.benchmark.plan import Entry, Plan, parse_entries
from sb3_polyak.experiments.benchmark.plots import plot_curves
from sb3_polyak.experiments.benchmark.report import format_time_to_solve
from sb3_polyak.experiments.benchmark.suites import SPEED_TARGETS
from sb3_polyak.experiments.jobs import Job
from sb3_polyak.experiments.provenance import describe_code, describe_package_code
from sb3_polyak.experiments.report import escape_markdown, format_number, write_csv
from sb3_polyak.experiments.runner import Runner
from sb3_polyak.experiments.speed import cases
from sb3_polyak.experiments.speed.cases import PARTS, Case
from sb3_polyak.experiments.speed.use_cases import ROWS, UNITS

TWIN_POLYAK = Entry("TwinPolyakPG", "twin_polyak_pg")
TIMEOUT_FACTOR = 2.0  # TwinPolyakPG trains past the target, so that the plot shows whether it stays solved

Table = Iterator[dict[str, str]]


def _get_baselines(args: Namespace, off_policy: bool) -> list[Entry]:
    names = ["ppo", *["sac", "dqn"] * off_policy]
    default = [*names, "trpo", *(f"sbx_{name}" for name in names if find_spec("sbx"))]
    titles = {name: "SBX " * name.startswith("sbx_") + path.split(":")[1] for name, path in ALGORITHMS.items()}
    entries = parse_entries(default if args.peers is None else args.peers)
    return [replace(entry, label=titles.get(entry.label, entry.label)) for entry in entries]


def measure_solve(args: Namespace, runner: Runner) -> Table:
    """Benchmark TwinPolyakPG, then the baselines at their defaults, until they solve the task or time out."""
    for task, ratio, unsupported in (target for target in SPEED_TARGETS if target[0].name in args.tasks):
        baselines = [entry for entry in _get_baselines(args, off_policy=True) if unsupported not in entry.algorithm]
        Plan([TWIN_POLYAK, *baselines], [task], args.seeds).validate()
        jobs = Plan([TWIN_POLYAK], [task], args.seeds, timeout_factor=TIMEOUT_FACTOR).create_jobs()
        own_runs = scores.compute_run_scores(scores.add_scores(pd.DataFrame(runner.run(jobs)), [task]), [task])
        own_value, unsolved = scores.compute_median_to_solve(own_runs, "seconds")
        limit = args.limit or math.ceil(10 * own_value * (1 if unsolved else ratio)) / 10
        baseline_plan = Plan(baselines, [replace(task, seconds=limit)], args.peer_seeds or args.seeds, timeout_factor=1)
        jobs += baseline_plan.create_jobs()
        frame = scores.add_scores(pd.DataFrame(runner.run(jobs)).astype({"return": float}), [task])
        greedy, labels = frame[frame["kind"] != "training"], [entry.label for entry in (TWIN_POLYAK, *baselines)]
        write_csv(greedy, args.out / f"{task.name}.csv")
        # One unsolved seed of TwinPolyakPG would otherwise compress the time axis
        within_limit = greedy[greedy["seconds"] <= limit]
        plot_curves(args.out / f"{task.name}.png", within_limit, labels, [task], x_column="seconds")
        for label, runs in scores.compute_run_scores(frame, [task]).groupby("label", sort=False):
            row = {"Task": f"{task.name} to {task.solved:,}", "Algorithm": escape_markdown(label)}
            row |= format_time_to_solve(runs)
            if label != TWIN_POLYAK.label and not unsolved:
                seconds, is_bound = scores.compute_median_to_solve(runs, "seconds")
                row["Speedup"] = "over " * is_bound + f"{seconds / own_value:.1f}x"
            yield row


def _measure_cases(args: Namespace, runner: Runner, labelled: list[tuple[str, Case]]) -> dict[str, dict]:
    """Return the metrics of the finished cases, by label."""
    jobs = []
    for label, case in labelled:
        case = replace(case, seconds=args.seconds, clock=args.clock)
        # A baseline is timed again whenever this package is, because a machine's speed drifts
        code = describe_code(cases.measure_case, algorithm=case.algorithm) | describe_package_code()
        jobs.append(Job(f"{case.measure}-{case.algorithm}", cases.measure_case, case, code, {"label": label}))
    return {row["label"]: row for row in runner.run(jobs)}


def _format_cells(metrics: dict) -> dict[str, str]:
    fractions = {part.capitalize(): f"{metrics[part]:.0%}" if part in metrics else "" for part in PARTS}
    rate, megabytes = format_number(metrics["rate"]), format_number(metrics["megabytes"])
    return {"Steps per second": rate, **fractions, "Peak MB": megabytes}


def measure_throughput(args: Namespace, runner: Runner) -> Table:
    baselines = _get_baselines(args, off_policy=False)
    for n_envs in args.n_envs:
        case = Case(env=args.env, n_envs=n_envs, vec_env=args.vec_env)
        trained = [
            (entry.label, replace(case, algorithm=entry.algorithm, arguments=entry.arguments))
            for entry in (TWIN_POLYAK, *baselines)
        ]
        measured = _measure_cases(args, runner, [("Bare environment", replace(case, measure="stepping")), *trained])
        for label, metrics in measured.items():
            row = {"Environments": str(n_envs), "Algorithm": escape_markdown(label)} | _format_cells(metrics)
            if label in (baseline.label for baseline in baselines) and TWIN_POLYAK.label in measured:
                row["Speedup"] = f"{measured[TWIN_POLYAK.label]['rate'] / metrics['rate']:.1f}x"
            yield row


def measure_scale(args: Namespace, runner: Runner) -> Table:
    case = Case(env=args.env, n_envs=8, vec_env=args.vec_env)
    rollouts = [(f"{n:,}", replace(case, arguments={"n_steps": n // 8})) for n in (1000, 10_000, 100_000)]
    for label, metrics in _measure_cases(args, runner, rollouts).items():
        yield {"Rollout size": label} | _format_cells(metrics)


def measure_paper(args: Namespace, runner: Runner) -> Table:
    case = Case("training", "twin_polyak_pg_paper", "CartPole-v1", 500, "native")
    stages = [("From the start", case), ("Balancing the pole", replace(case, measure="balancing"))]
    for label, metrics in _measure_cases(args, runner, stages).items():
        row = {"Paper mode, 500 environments": label, "Steps per episode": f"{metrics['length']:.0f}"}
        yield row | _format_cells(metrics)


def measure_width(args: Namespace, runner: Runner) -> Table:
    labelled_cases = [
        (f"{name}, {side}", case)
        for name in args.rows
        for side, case in zip(("own", "baseline"), ROWS[name][2:], strict=True)
    ]
    measured = _measure_cases(args, runner, labelled_cases)
    for name in args.rows:
        label, metric, *_ = ROWS[name]
        own_value, baseline = (
            measured.get(f"{name}, {side}", {}).get(metric, math.nan) for side in ("own", "baseline")
        )
        row = {"Use case": label, "Unit": UNITS[metric]}
        row |= {"TwinPolyakPG": format_number(own_value), "PPO": format_number(baseline)}
        ratio = own_value / baseline if metric == "rate" else baseline / own_value
        yield row if math.isnan(ratio) else row | {"Improvement": f"{ratio:.2f}x"}
