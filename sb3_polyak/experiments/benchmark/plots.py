"""A benchmark's figures."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from sb3_polyak.experiments.benchmark import scores
from sb3_polyak.experiments.benchmark.suites import Task
from sb3_polyak.experiments.report import draw_band, open_panels

X_LABELS = {"step": "Environment steps", "seconds": "CPU seconds of training"}


def plot_curves(path: Path, curves: pd.DataFrame, labels: list[str], tasks: list[Task], x_column: str) -> None:
    """
    Plot returns against ``step`` or ``seconds``, with one panel per task.

    :param curves: Training curves, whose bins are averaged over seeds, or else evaluations, with a line for each seed.
    """
    y_label = "Training return (mean ± s.e.)" if "bin" in curves else "Greedy return"
    with open_panels(path, [task.name for task in tasks], X_LABELS[x_column], y_label) as axes:
        for panel, task in zip(axes, tasks, strict=True):
            _draw_curves(panel, curves[curves["task"] == task.name], labels, x_column, task.solved)
            panel.set_xlim(left=0)


def plot_comparison(path: Path, frame: pd.DataFrame, labels: list[str], tasks: list[Task]) -> None:
    """Plot the result of :func:`scores.average_over_tasks` against CPU seconds and against steps, side by side."""
    curves = scores.average_over_tasks(frame, tasks)
    policy = "Greedy" if "checkpoint" in set(frame["kind"]) else "Training"
    title, quantity, solved = f"Mean of {len(tasks)} tasks", "score", 1.0
    if len(tasks) == 1:
        title, quantity, solved = tasks[0].name, "return", tasks[0].solved or 0.0
    with open_panels(path, [title] * 2, "", f"{policy} {quantity} (mean ± s.e.)") as axes:
        for panel, x_column in zip(axes, ("seconds", "step"), strict=True):
            _draw_curves(panel, curves.assign(**{"return": curves[quantity]}), labels, x_column, solved)
            panel.set_xlabel(X_LABELS[x_column])
        axes[1].set_xlim(left=0)
        if not curves.empty:
            # The algorithms' times differ by orders of magnitude
            axes[0].set_xscale("log")
            axes[0].xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}")
            axes[0].tick_params(axis="x", which="minor", labelbottom=False)


def _draw_curves(axes: Axes, curves: pd.DataFrame, labels: list[str], x_column: str, solved: float | None) -> None:
    """Draw the column ``return`` for each label, and a dotted line at ``solved``."""
    for index, label in enumerate(labels):
        points = curves[curves["label"] == label]
        if "bin" in curves:
            bins = points.groupby("bin")
            x, y, error = bins[x_column].mean(), bins["return"].mean(), bins["return"].sem()
            draw_band(axes, x, y, y - error, y + error, label, index)
        else:
            for _, run in points.groupby("seed"):
                draw_band(axes, run[x_column], run["return"], run["return"], run["return"], label, index)
    axes.axhline(solved or 0, color="grey", linestyle=":", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if x_column == "step":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
