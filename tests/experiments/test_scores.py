import numpy as np
import pandas as pd
import pytest

from sb3_polyak.experiments.benchmark import scores
from sb3_polyak.experiments.benchmark.report import format_report, format_time_to_solve
from sb3_polyak.experiments.benchmark.scores import compute_interquartile_mean, compute_interval, compute_mean
from sb3_polyak.experiments.benchmark.suites import Task


def create_run_frame(label, task, seed, curve, final, checkpoints=(), bound_share=np.nan):
    rows = [
        {"kind": kind, "step": step, "seconds": 2.0 * step, "return": raw}
        for kind, returns in {"training": curve, "checkpoint": checkpoints}.items()
        for step, raw in enumerate(returns, 1)
    ]
    rows.append({"kind": "final", "step": len(curve), "seconds": 7.0, "return": final, "bound_share": bound_share})
    return pd.DataFrame(rows).assign(label=label, task=task, seed=seed)


def test_table_matches_closed_form_values():
    tasks = [Task("A", 4, random=-100, solved=100), Task("B", 4, random=0, solved=10)]
    finished = [
        # Scores 0, 0, 0, 1 once the gaps are filled. The checkpoints fall from 1 to 0.6.
        create_run_frame("x", "A", 0, [None, -100, None, 100], 20, [100, 20], bound_share=0.2),
        create_run_frame("x", "B", 0, [5, 5, 10, 9], 8, [2, 8], bound_share=0.6),
        create_run_frame("y", "B", 0, [None] * 4, 1, [1, 1]),
    ]
    frame = scores.add_scores(pd.concat(finished, ignore_index=True), tasks)
    runs = scores.compute_run_scores(frame, tasks)
    assert runs["curve_score"].tolist() == pytest.approx([0.25, 0.725, np.nan], nan_ok=True)
    overall, _, task_b = format_report(runs, frame, ["x", "y"], tasks, stored=[]).split("## ")[1:]
    assert "| x | 2 | 0.49 | 0.49 | 0.70 | 0.70 | 0.60 | 0.40 (1) | 0.40 | 14 |" in overall
    assert "| y | 1 | - | - | - | - | - | - | - | - |" in overall
    assert "| 1 | 0.60 | - |\n| 2 | 0.70 | - |" in overall
    assert "| 1 | 0.20 (2) | 0.10 (1) |" in task_b
    assert (
        "| y | 1 | - | - | 0.10 | 0.10 | 1 | 1 | over 4 | over 7 s | over 7 s | 0.571 | - | - (0) | - | 7 |" in task_b
    )


@pytest.mark.parametrize(
    "checkpoints, steps, seconds",
    [
        ([[0, 10, 0], [10], [0]], "2", "4 s"),  # The first time counts, and the unsolved run lies beyond the median.
        ([[10], [0]], "over 2", "over 4.5 s"),
        ([[10], [0], [9.9]], "over 3", "over 7 s"),
    ],
)
def test_unsolved_run_is_censored_at_its_final_value(checkpoints, steps, seconds):
    tasks = [Task("A", 100, random=0, solved=10)]
    finished = [create_run_frame("x", "A", seed, [0] * 3, 0, returns) for seed, returns in enumerate(checkpoints)]
    runs = scores.compute_run_scores(scores.add_scores(pd.concat(finished, ignore_index=True), tasks), tasks)
    cells = format_time_to_solve(runs)
    assert (cells["Steps to solve"], cells["Time to solve"]) == (steps, seconds)
    assert runs["curve_score"].isna().all()  # They ended before their budget.


@pytest.mark.parametrize(
    "checkpoints, dip",
    [
        ([0.8, 0.1, 0.95, 0.7, 1.0, 0.9], 0.25),  # The fall before solving does not count.
        ([0.9, 0.95, 1.0], 0.0),
        ([1.5, 1.1, 0.8], 0.2),
        ([0.1, 0.8, 0.2], np.nan),
        ([0.1, 1.0], np.nan),
    ],
)
def test_max_drawdown(checkpoints, dip):
    assert scores.compute_max_drawdown(pd.Series(checkpoints)) == pytest.approx(dip, nan_ok=True)


def test_solved_defaults_to_the_best_return_seen_on_the_task():
    finished = pd.concat([create_run_frame("x", "A", 0, [1, None, 7], 3), create_run_frame("x", "B", 0, [99], 99)])
    assert scores.resolve_solved(Task("A", 3, random=1), finished).solved == 7
    with pytest.raises(ValueError, match="No run exceeded the random return on A"):
        scores.resolve_solved(Task("A", 3, random=7), finished)


def test_averages():
    assert compute_mean(np.array([0.0, 0.0, 3.0]), np.array([5.0])) == 3
    assert compute_interquartile_mean(np.array([-90.0, 1, 3, 50]), np.array([0.0, 2, 6, 70])) == 3


@pytest.mark.parametrize("statistic", [compute_mean, compute_interquartile_mean])
def test_differences_between_tasks_add_no_uncertainty(statistic):
    assert compute_interval(statistic, [np.zeros(4), np.ones(4)]) == (0.5, 0.5)


def test_interval_of_the_mean_agrees_with_the_central_limit_theorem():
    rng = np.random.default_rng(0)
    a, b = rng.normal(0, 1, 100), rng.normal(10, 2, 50)
    centre, error = (a.mean() + b.mean()) / 2, np.sqrt(a.var() / 100 + b.var() / 50) / 2
    assert compute_interval(compute_mean, [a, b]) == pytest.approx(
        (centre - 1.96 * error, centre + 1.96 * error), abs=0.1 * error
    )


@pytest.mark.parametrize(("checkpoints", "expected_scores"), [([], [0.15, 0.3]), ([10, 5], [0.75, 0.375])])
def test_average_over_tasks_prefers_checkpoints_and_omits_incomplete_seeds(checkpoints, expected_scores):
    tasks = [Task("A", 2, random=0, solved=10), Task("B", 2, random=0, solved=20)]
    finished = [
        create_run_frame("x", task, seed, [2, 4], 0, checkpoints) for task, seed in [("A", 0), ("B", 0), ("A", 1)]
    ]
    curves = scores.average_over_tasks(scores.add_scores(pd.concat(finished, ignore_index=True), tasks), tasks)
    assert curves[["seed", "step", "seconds"]].to_numpy().tolist() == [[0, 1, 2], [0, 2, 4]]
    assert curves["score"].tolist() == pytest.approx(expected_scores)
