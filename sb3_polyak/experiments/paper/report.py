"""Draw the paper's figures and write their CSV files, from the trials that have finished."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from sb3_polyak.experiments.jobs import Rows
from sb3_polyak.experiments.paper.figures import Figure, Panel
from sb3_polyak.experiments.report import draw_band, open_panels, write_csv

AXIS_LABELS = {
    "update": "Updates",
    "steps": "Environment steps",
    "return": "Greedy return",
    "step_size": "Step size",
    "gap": "Gap between the twins",
    "loss": "Training loss",
    "exploded": "Fraction of runs",
    "tree_return": "Mean over runs",
}
# Logarithmic down to these values, and linear from there to 0
LOG_THRESHOLDS = {"step_size": 1e-5, "gap": 1e-2, "loss": 1e-8}
LARGEST_LOSS_SHOWN = 10
# A greedy LunarLander episode can return minus thousands, which would compress the rest of its panel
LOWEST_RETURN_SHOWN = -1000
LAST_FRACTION = 0.1
SETTING = ["problem", "setting", "batch"]


def write_report(figures: dict[str, Figure], rows: Rows, out: Path) -> list[str]:
    """Write ``summary.csv``, and ``NAME.png`` and ``NAME.csv`` for each figure with a finished trial. Return those."""
    frame, drawn = pd.DataFrame(rows), []
    finished = dict(iter(frame.groupby(SETTING, sort=False)))
    for name, figure in figures.items():
        settings = dict.fromkeys(trial.key for trial in figure.trials(0))
        if shown := [finished[setting] for setting in settings if setting in finished]:
            write_csv(pd.concat(shown).dropna(axis=1, how="all"), out / f"{name}.csv")
            _draw(out / f"{name}.png", figure, finished)
            drawn.append(name)
    write_csv(summarize(frame).reset_index(), out / "summary.csv", float_format="%.4g")
    return drawn


def summarize(frame: pd.DataFrame) -> pd.DataFrame:
    """
    Return one row per setting, with means over its seeds.

    ``mean_return`` is over all updates, and the ``last_`` columns are over the last tenth of them. ``best_update`` is
    when a run first had its best return, and ``fall_after_best`` is how far below that it fell afterwards.
    """
    run = [*SETTING, "seed"]
    by_run = frame.groupby(run, sort=False)
    last = frame[frame["update"] > (1 - LAST_FRACTION) * by_run["update"].transform("max")]
    runs = last.drop(columns=["update", "steps"], errors="ignore").groupby(run, sort=False).mean().add_prefix("last_")
    runs.insert(0, "updates", by_run["update"].max())
    if "return" in frame:
        best = by_run["return"].transform("max")
        after_best = frame.assign(fall=best - frame["return"])[by_run["return"].cummax() == best].groupby(run)
        runs = runs.assign(
            steps=by_run["steps"].max(),
            mean_return=by_run["return"].mean(),
            best_return=by_run["return"].max(),
            best_update=after_best["update"].min(),
            fall_after_best=after_best["fall"].max(),
        )
    by_setting = runs.groupby(SETTING, sort=False)
    # The NaN of a diverged run must propagate to the mean
    means = by_setting.agg(lambda values: values.mean(skipna=False))
    return means.assign(seeds=by_setting.size())


def select_best(candidates: list[pd.DataFrame]) -> pd.DataFrame:
    """Return the setting with the highest mean return, among those with the most finished seeds."""
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda frame: (frame["seed"].nunique(), frame["return"].mean()))


def _draw(path: Path, figure: Figure, finished: dict[tuple, pd.DataFrame]) -> None:
    labels = list(dict.fromkeys(label for panel in figure.panels for label in panel.lines))
    with open_panels(path, [panel.title for panel in figure.panels], "", "") as all_axes:
        shared_axes: dict[tuple[str, str], Axes] = {}
        for axes, panel in zip(all_axes, figure.panels, strict=True):
            axes.sharey(shared_axes.setdefault((panel.trials[0].problem, panel.y), axes))
            for label, trials in panel.lines.items():
                if candidates := [finished[trial.key] for trial in trials if trial.key in finished]:
                    # The mean over seeds, shaded from the minimum to the maximum
                    by_update = select_best(candidates).groupby("update")
                    x, y = by_update[panel.x].mean(), by_update[panel.y]
                    mean = y.agg(lambda values: values.mean(skipna=False))
                    draw_band(axes, x, mean, y.min(), y.max(), label, labels.index(label))
        for axes, panel in zip(all_axes, figure.panels, strict=True):
            _set_axes(axes, panel)


def _set_axes(axes: Axes, panel: Panel) -> None:
    axes.set(xlabel=AXIS_LABELS[panel.x], ylabel=AXIS_LABELS[panel.y])
    if panel.x == "steps" and axes.lines:
        axes.set_xscale("log")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    if panel.y == "return" and axes.get_ylim()[0] < LOWEST_RETURN_SHOWN:
        axes.set_ylim(bottom=LOWEST_RETURN_SHOWN)
    if panel.y in LOG_THRESHOLDS:
        axes.set_yscale("symlog", linthresh=LOG_THRESHOLDS[panel.y])
        axes.set_ylim(0, LARGEST_LOSS_SHOWN if panel.y == "loss" else None)
