"""A benchmark's CSV files and Markdown report."""

import math
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from sb3_polyak.experiments.action_repeat import META_WORLD_PREFIX
from sb3_polyak.experiments.benchmark import scores
from sb3_polyak.experiments.benchmark.plan import Plan
from sb3_polyak.experiments.benchmark.plots import plot_comparison, plot_curves
from sb3_polyak.experiments.benchmark.suites import PUBLISHED_ALGORITHMS, PUBLISHED_SOURCE, Task
from sb3_polyak.experiments.jobs import Rows
from sb3_polyak.experiments.report import BLANK, escape_markdown, format_number, format_table, read_csv, write_csv

TEXT_COLUMNS = ["label", "task", "kind"]
KEY_COLUMNS = ["lanes", "seed", "step", "seconds"]
OPTIONAL_COLUMNS = ["bound_share", "megabytes", "max_seconds"]
LEGEND = f"""Scores are normalised returns: 0 is random, 1 is solved. Curve is the mean of the training curve, Final the
greedy policy after training, and IQM the interquartile mean. Brackets contain 95% bootstrap intervals over seeds,
stratified by task. Seconds are CPU seconds of training.

Optional columns: Worst dip is a run's maximum drawdown over its checkpoints, after one has scored
{scores.DRAWDOWN_MIN_SCORE}, averaged over the runs that did so before the end (counted in parentheses). Steps and
seconds to solve are medians, to the first evaluation that scored 1. A checkpoint's mean score is followed by the greedy
returns by seed. Bound share is the fraction of updates whose step was set by its bound."""


def read_stored(path: Path, plan: Plan) -> pd.DataFrame:
    """Read the runs of an earlier ``measurements.csv`` that match the plan's tasks, budgets and ``n_envs``."""
    frame = read_csv(path, TEXT_COLUMNS, [*KEY_COLUMNS, "return", *OPTIONAL_COLUMNS])
    if missing := [name for name in (*TEXT_COLUMNS, *KEY_COLUMNS, "return") if name not in frame]:
        raise ValueError(f"{path} has no column {missing[0]}. It must be like a report's measurements.csv.")
    frame = frame[frame[KEY_COLUMNS].notna().any(axis=1) | (frame["label"] != "")]  # Spreadsheets append empty rows
    for name in KEY_COLUMNS:
        for index in frame.index[frame[name].isna()]:
            raise ValueError(f"{path}, row {index + 2}: `{name}` is missing.")
    frame = frame.astype(dict.fromkeys(["lanes", "seed", "step"], int))
    totals = frame.groupby(scores.RUN)[["step", "seconds"]].transform("max")
    steps = frame["task"].map({task.name: task.steps for task in plan.tasks})
    seconds = frame["task"].map({task.name: task.seconds or math.nan for task in plan.tasks})
    timed_out = (seconds == frame.get("max_seconds")) & (totals["seconds"] >= seconds) & (totals["step"] < steps)
    frame = frame[((totals["step"] == steps) | timed_out) & (frame["lanes"] == plan.n_envs)]
    if frame.empty:
        raise ValueError(f"{path} contains no run on these tasks with their budgets and {plan.n_envs} environments.")
    if duplicates := set(frame["label"]) & {entry.label for entry in plan.entries}:
        raise ValueError(f"{path} has the label {min(duplicates)} too. Remove it from --algos, or set another label=.")
    return frame


def write_report(plan: Plan, rows: Rows, stored: pd.DataFrame | None, out: Path) -> str:
    """Write the report on a validated plan's ``rows`` and the ``stored`` ones, and return its Markdown."""
    frame = pd.DataFrame(rows).astype(dict.fromkeys(["return", *OPTIONAL_COLUMNS], float))
    frame = pd.concat([frame, stored], ignore_index=True)
    tasks = [scores.resolve_solved(task, frame) for task in plan.tasks if task.name in set(frame["task"])]
    stored_labels = [] if stored is None else list(stored["label"].unique())
    labels = [entry.label for entry in plan.entries] + stored_labels

    frame = scores.add_scores(frame, tasks)
    runs = scores.compute_run_scores(frame, tasks)
    table = format_report(runs, frame, labels, tasks, stored_labels)
    write_csv(frame, out / "measurements.csv")
    write_csv(runs, out / "runs.csv")
    (out / "table.md").write_text(table, encoding="utf-8")
    curves = scores.get_training_curves(frame)
    plot_curves(out / "steps.png", curves, labels, tasks, x_column="step")
    plot_curves(out / "seconds.png", curves, labels, tasks, x_column="seconds")
    if plan.checkpoints or plan.timeout_factor:
        plot_curves(out / "greedy.png", frame[frame["kind"] != "training"], labels, tasks, x_column="seconds")
    plot_comparison(out / "comparison.png", frame, labels, [task for task in tasks if task.in_mean] or tasks)
    return table


def format_report(
    runs: pd.DataFrame, frame: pd.DataFrame, labels: list[str], tasks: list[Task], stored: list[str]
) -> str:
    """
    Format one section per task, preceded by their mean if several have ``in_mean``.

    :param stored: The labels whose runs come from an earlier benchmark.
    """

    def format_tables(tasks: list[Task]) -> Iterator[str]:
        names = [task.name for task in tasks]
        task_runs, rows = runs[runs["task"].isin(names)], frame[frame["task"].isin(names)]
        measured = [_format_row(label, task_runs, len(names), set(rows["kind"])) for label in labels]
        yield format_table([*measured, *_format_published_rows(tasks)])
        checkpoints = rows[rows["kind"] == "checkpoint"]
        if not checkpoints.empty and len({task.steps for task in tasks}) == 1:
            by_step = checkpoints.groupby("step")
            yield format_table(_format_checkpoint_row(points, labels, len(names)) for _, points in by_step)

    parts = ["# Benchmark", LEGEND]
    if stored:
        parts.append(f"Stored results, not run or timed with the others: {escape_markdown(', '.join(stored))}.")
    if any(task.published for task in tasks):
        parts.append(f"Published results are {PUBLISHED_SOURCE}. By default a score of 1 is TD-MPC2's result.")
    averaged = [task for task in tasks if task.in_mean]
    if len(averaged) > 1:
        task_names = escape_markdown(", ".join(task.name for task in averaged))
        parts += ["## Overall", f"The mean of {task_names}.", *format_tables(averaged)]
    for task in tasks:
        seeds = ", ".join(map(str, sorted(set(runs.loc[runs["task"] == task.name, "seed"]))))
        budget = f"{task.steps:,} steps" + (f" or {task.seconds:g} seconds" if task.seconds else "")
        notes = [f"{budget}. Random {task.random:g}, solved {task.solved:g}. Seeds {seeds}."]
        notes += [f'A return is the sum of `info["{task.measure}"]`.'] * bool(task.measure)
        notes += [f"A step repeats its action {task.action_repeat} times."] * ((task.action_repeat or 1) > 1)
        notes += ["A return is the success rate at an episode's last step."] * task.name.startswith(META_WORLD_PREFIX)
        notes += ["Not in the overall mean."] * (len(averaged) > 1 and not task.in_mean)
        parts += [f"## {escape_markdown(task.name)}", " ".join(notes), *format_tables([task])]
    return "\n\n".join(parts) + "\n"


def format_time_to_solve(runs: pd.DataFrame) -> dict[str, str]:
    """Format the steps and seconds that one algorithm's runs took to solve one task."""

    def format_cell(runs: pd.DataFrame, column: str) -> str:
        median, is_bound = scores.compute_median_to_solve(runs, column)
        return "over " * is_bound + format_number(median) + " s" * (column == "seconds")

    by_seed = ", ".join(format_cell(run, "seconds") for _, run in runs.groupby("seed"))
    steps, seconds = format_cell(runs, "step"), format_cell(runs, "seconds")
    return {"Steps to solve": steps, "Time to solve": seconds, "Time by seed": by_seed}


def _format_row(label: str, all_runs: pd.DataFrame, n_tasks: int, kinds: set[str]) -> dict[str, str]:
    runs = all_runs[all_runs["label"] == label]
    row = {"Algorithm": escape_markdown(label), "Runs": str(len(runs))}
    if runs["task"].nunique() < n_tasks:
        return row  # A mean over fewer tasks is not comparable with the other rows
    for name, column in {"Curve": "curve_score", "Final": "final_score"}.items():
        row[f"{name} mean"] = _format_estimate(scores.compute_mean, runs, column)
        row[f"{name} IQM"] = _format_estimate(scores.compute_interquartile_mean, runs, column)
    if n_tasks == 1:
        row["Final return"] = format_number(runs["final_return"].mean())
        row["By seed"] = _format_by_seed(runs, "final_return")
        row |= format_time_to_solve(runs) if kinds & {"check", "checkpoint"} else {}
        row["Steps per second"] = format_number(runs["step"].sum() / runs["seconds"].sum())
        row["Peak MB"] = format_number(runs["megabytes"].max())
    else:
        row["Final, lowest task"] = _format_score(runs.groupby("task")["final_score"].mean().min())
    if "checkpoint" in kinds:
        row["Worst dip"] = f"{_format_score(runs['worst_dip'].mean())} ({runs['worst_dip'].count()})"
    if all_runs["bound_share"].notna().any():
        row["Bound share"] = _format_score(runs.groupby("task")["bound_share"].mean().mean())
    return row | {"CPU seconds per seed": f"{runs.groupby('task')['seconds'].mean().sum():.0f}"}


def _format_published_rows(tasks: list[Task]) -> Iterator[dict[str, str]]:
    """Yield a row for each algorithm that has a published return on all of ``tasks``."""
    for algorithm in PUBLISHED_ALGORITHMS:
        if all(algorithm in task.published for task in tasks):
            returns = pd.DataFrame([{"task": task.name, "return": task.published[algorithm]} for task in tasks])
            task_scores = scores.add_scores(returns, tasks)["score"]
            row = {"Algorithm": f"{algorithm}, published", "Final mean": _format_score(task_scores.mean())}
            if len(tasks) == 1:
                yield row | {"Final return": format_number(returns["return"].item())}
            else:
                yield row | {"Final, lowest task": _format_score(task_scores.min())}


def _format_checkpoint_row(points: pd.DataFrame, labels: list[str], n_tasks: int) -> dict[str, str]:
    row = {"Greedy score at step": f"{points['step'].max():,}"} | dict.fromkeys(map(escape_markdown, labels), BLANK)
    for label, group in points.groupby("label"):
        if group["task"].nunique() == n_tasks:
            score = _format_score(group.groupby("task")["score"].mean().mean())
            row[escape_markdown(label)] = score if n_tasks > 1 else f"{score} ({_format_by_seed(group, 'return')})"
    return row


def _format_by_seed(rows: pd.DataFrame, column: str) -> str:
    return ", ".join(map(format_number, rows.sort_values("seed")[column]))


def _format_estimate(statistic: scores.Statistic, runs: pd.DataFrame, column: str) -> str:
    if runs[column].isna().any():
        return BLANK
    tasks = [group.to_numpy() for _, group in runs.groupby("task")[column]]
    text = _format_score(float(statistic(*tasks)))
    if min(map(len, tasks)) < 2:
        return text
    low, high = scores.compute_interval(statistic, tasks)
    return f"{text} [{_format_score(low)}, {_format_score(high)}]"


def _format_score(value: float) -> str:
    return BLANK if pd.isna(value) else f"{value:.2f}".replace("-0.00", "0.00")
