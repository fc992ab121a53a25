"""Normalise the measured returns, sum up each run, and average over tasks and seeds."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from sb3_polyak.experiments.benchmark.suites import Task

DRAWDOWN_MIN_SCORE = 0.9  # Drawdowns count only after a checkpoint has reached this score
RUN = ["label", "task", "seed"]

Statistic = Callable[..., np.ndarray]


def resolve_solved(task: Task, frame: pd.DataFrame) -> Task:
    """Set ``task.solved``, if it is None, to the best return that was measured on the task."""
    if task.solved is not None:
        return task
    best = frame.loc[frame["task"] == task.name, "return"].max()
    if task.random is None or best <= task.random:
        raise ValueError(
            f"No run exceeded the random return on {task.name}, so its scores have no scale. "
            "Repeat the command with solved=RETURN after the task: the runs are kept."
        )
    return replace(task, solved=best)


def add_scores(frame: pd.DataFrame, tasks: list[Task]) -> pd.DataFrame:
    """Add the column ``score``, the normalised ``return``, to the rows of runs on these tasks."""
    random = frame["task"].map({task.name: task.random for task in tasks})
    solved = frame["task"].map({task.name: task.solved for task in tasks})
    return frame.assign(score=(frame["return"] - random) / (solved - random))


def get_training_curves(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the training rows. A bin with no finished episode is filled forward, or backward at the start."""
    curves = frame[frame["kind"] == "training"].copy()
    by_run = curves.groupby(RUN)[["return", "score"]]
    curves[["return", "score"]] = by_run.ffill().fillna(by_run.bfill())
    return curves.assign(bin=by_run.cumcount())


def average_over_tasks(frame: pd.DataFrame, tasks: list[Task]) -> pd.DataFrame:
    """
    Return one curve per label and seed: the mean over ``tasks`` at each checkpoint, or else at each training bin.

    A point that lacks a task is omitted, because its mean is not comparable with the others.
    """
    checkpoints = frame[frame["kind"] == "checkpoint"]
    curves = (
        get_training_curves(frame) if checkpoints.empty else checkpoints.assign(bin=checkpoints.groupby(RUN).cumcount())
    )
    points = curves[curves["task"].isin([task.name for task in tasks])].groupby(["label", "seed", "bin"])
    return points[["step", "seconds", "return", "score"]].mean()[points["score"].count() == len(tasks)].reset_index()


def compute_run_scores(frame: pd.DataFrame, tasks: list[Task]) -> pd.DataFrame:
    """Return one row per run, from the result of :func:`add_scores`."""
    final = frame[frame["kind"] == "final"].set_index(RUN)
    budgets = final.index.get_level_values("task").map({task.name: task.steps for task in tasks})
    solved_rows = frame[(frame["kind"] != "training") & (frame["score"] >= 1)].groupby(RUN)
    runs = final.reindex(columns=["bound_share", "megabytes", "step", "seconds"]).assign(
        # The curve of a run that ended early is not comparable with a complete one
        curve_score=get_training_curves(frame)
        .groupby(RUN)["score"]
        .mean()
        .reindex(final.index)
        .where(final["step"] == budgets),
        final_score=final["score"],
        final_return=final["return"],
        worst_dip=frame[frame["kind"] == "checkpoint"].groupby(RUN)["score"].agg(compute_max_drawdown),
        solved_step=solved_rows["step"].min(),
        solved_seconds=solved_rows["seconds"].min(),
    )
    return runs.reset_index()


def compute_max_drawdown(scores: pd.Series) -> float:
    """Return the largest drop from the running maximum, capped at 1, once that reaches ``DRAWDOWN_MIN_SCORE``."""
    capped = np.minimum(scores.to_numpy(), 1.0)
    best_before = np.maximum.accumulate(capped)[:-1]
    drops = (best_before - capped[1:])[best_before >= DRAWDOWN_MIN_SCORE]
    return float(drops.max(initial=0.0)) if drops.size else np.nan


def compute_median_to_solve(runs: pd.DataFrame, column: str) -> tuple[float, bool]:
    """
    Return the median ``step`` or ``seconds`` at which runs solved their task, and whether it is only a lower bound.

    An unsolved run is censored at its final value, because omitting it would bias the median downward.
    """
    solved = runs[f"solved_{column}"].astype(float)
    lower_bound = float(solved.fillna(runs[column]).median())
    return lower_bound, bool(lower_bound < np.median(solved.fillna(np.inf)))


def compute_mean(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """Average the tasks' means over seeds, so that tasks have equal weight whatever their run counts."""
    return np.mean([scores.mean(axis) for scores in tasks], axis=0)


def compute_interquartile_mean(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """Average the middle half of all runs."""
    return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis=axis)


def compute_interval(statistic: Statistic, tasks: list[np.ndarray]) -> tuple[float, float]:
    """Return a 95% percentile bootstrap interval, which resamples the seeds within each task but not the tasks."""
    low, high = stats.bootstrap(tasks, statistic, method="percentile", rng=0).confidence_interval
    return float(low), float(high)
