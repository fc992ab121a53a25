import copy
import itertools
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch as th
from matplotlib.image import imread
from scipy.optimize import approx_fprime, linprog
from scipy.special import expit
from scipy.stats import bernoulli, zscore

from sb3_polyak import TwinPolyakPG, cli
from sb3_polyak.experiments.paper import command as reproduce
from sb3_polyak.experiments.paper import control, tree
from sb3_polyak.experiments.paper.estimator_variants import ESTIMATOR_VARIANTS
from sb3_polyak.experiments.paper.figures import all_figures
from sb3_polyak.experiments.paper.report import select_best, summarize
from sb3_polyak.experiments.paper.supervised import make_examples
from sb3_polyak.experiments.paper.trials import DEFAULT, FULL, QUICK, TASKS, Grid, Size, Trial
from sb3_polyak.experiments.report import STYLE
from tests.tasks import FunctionCallback, get_weights

PATHS = list(itertools.product([0, 1], repeat=2))


def path_probability(logits, path):
    return bernoulli.pmf(path, expit(logits[[0, 1 + path[0]]])).prod()


@pytest.mark.parametrize("alpha", [0, 100])
def test_trees_estimates_are_unbiased(alpha):
    def objective(logits):
        root, *children = bernoulli.entropy(expit(logits))
        value = sum(path_probability(logits, path) * tree.LEAF_REWARDS[path] for path in PATHS)
        return 0.99 * value + alpha * 0.01 * (root + 0.99 * expit([-logits[0], logits[0]]) @ children)

    logits = np.array([0.3, -1.0, 2.0])
    mean = sum(
        path_probability(logits, p) * np.hstack(tree.estimate_objective(logits, np.array(p), alpha)) for p in PATHS
    )
    assert mean == pytest.approx([objective(logits), *approx_fprime(logits, objective)], abs=1e-5)
    if alpha == 0:
        assert 0.99 * tree.compute_expected_return(logits) == pytest.approx(objective(logits))


def test_on_the_tree_a_large_entropy_term_makes_explosions_rare():
    def exploded(alpha):
        trial = Trial("tree", "sps", 40, 20, {"alpha": alpha, "c": 5, "max_step_size": None})
        return tree.train_on_tree(trial)[-1]["exploded"]

    assert exploded(0) > 0.8 and exploded(100) < 0.3


def test_plane_separates_the_logistic_data_and_not_the_deep_networks():
    def is_separable(problem):
        th.manual_seed(0)
        inputs, labels = make_examples(problem)
        return linprog(np.zeros(20), -labels[:, None] * inputs, -np.ones(1000), bounds=(None, None)).success

    assert is_separable("logistic") and not is_separable("deep")


def test_trial_of_the_twins_is_paper_mode_and_counts_both_batches():
    trial = Trial("CartPole-v1", "twins", 3, 8, {"c": 1.0}, seed=5)
    rows = control.learn_task(trial)
    model = TwinPolyakPG.paper("MlpPolicy", control.make_task_env(trial.problem, 4), c=1.0, n_episodes=8, seed=5)
    assert np.array_equal(
        get_weights(model), get_weights(control.build_model(trial, control.make_task_env(trial.problem, 4)))
    )

    returns = []  # CartPole's reward is 1 per step

    def record_batches(_):
        returns.append(sum(buffer.rewards.sum() for buffer in model.rollout_buffers))

    model.learn(10_000, FunctionCallback(lambda _: len(returns) < 3, record_batches))
    assert [row["steps"] for row in rows] == np.cumsum(returns).tolist()


def test_standardised_returns_cancel_the_rewards_scale_and_the_printed_gradient_does_not():
    def first_gradient_norm(reading, scale):
        trial = Trial("CartPole-v1", "sgd", 1, 8, {"learning_rate": 1e-3, "reading": reading})
        model = control.build_model(trial, control.make_task_env(trial.problem, 4))
        before = get_weights(model)
        model.learn(9999, FunctionCallback(lambda w: w.locals["rewards"].fill(scale) or model._n_updates == 0))
        return np.linalg.norm(get_weights(model) - before)

    for reading, ratio in {"printed": 10, "per_batch": 1, "per_episode": 1}.items():
        assert first_gradient_norm(reading, 10) / first_gradient_norm(reading, 1) == pytest.approx(ratio, rel=1e-2)


@pytest.mark.parametrize("reading", ["per_batch", "per_episode"])
def test_standardised_variant_matches_naive_reinforce(reading):
    trial = Trial("CartPole-v1", "sgd", 1, 8, {"learning_rate": 0.1, "reading": reading})
    model = control.build_model(trial, control.make_task_env(trial.problem, 4))
    naive, episodes = copy.deepcopy(model.policy), []
    model.learn(
        9999, FunctionCallback(lambda _: not episodes, lambda _: episodes.extend(model.rollout_buffer.episodes))
    )

    def compute_returns_to_go(rewards):
        return [sum(0.99**k * reward for k, reward in enumerate(rewards[t:])) for t in range(len(rewards))]

    returns = [compute_returns_to_go(episode.rewards) for episode in episodes]
    if reading == "per_batch":
        weights = zscore(np.concatenate(returns)) / sum(map(len, returns))
    else:
        weights = np.concatenate([zscore(each) for each in returns]) / len(episodes)
    observations = th.tensor(np.concatenate([episode.observations for episode in episodes]))
    actions = th.tensor(np.concatenate([episode.actions for episode in episodes]))
    (th.tensor(weights) * naive.get_distribution(observations).log_prob(actions.ravel())).sum().backward()
    th.optim.SGD(naive.parameters(), lr=0.1, maximize=True).step()
    assert model.policy.parameters_to_vector() == pytest.approx(naive.parameters_to_vector(), abs=1e-6)


def test_summary_and_best_setting():
    def frame(setting, seed, returns):
        keys = {"problem": "task", "setting": setting, "batch": 1, "seed": seed}
        return pd.DataFrame(keys | {"update": [1, 2, 3], "steps": [10, 20, 30], "return": returns})

    unstable, late = (
        pd.concat([frame("unstable", 0, [6, 2, 4]), frame("unstable", 1, [1, 5, 3])]),
        frame("late", 0, [1, -1, 9]),
    )
    single_seed = frame("single seed", 0, [5, 5, 5])
    assert select_best([late, single_seed]) is single_seed and select_best([single_seed, unstable]) is unstable
    summary = summarize(pd.concat([unstable, late], ignore_index=True))
    columns = ["updates", "steps", "mean_return", "last_return", "best_return", "best_update", "fall_after_best"]
    assert summary[columns].to_numpy().tolist() == [[3, 30, 3.5, 3.5, 5.5, 1.5, 3], [3, 30, 3, 9, 9, 3, 0]]
    assert summary["seeds"].tolist() == [2, 1]


def test_every_figure_of_the_paper_is_defined_with_its_batch_size():
    assert {f"figure{n}" for n in [1, *range(3, 18)]} < all_figures(DEFAULT).keys()
    assert {trial.batch for trial in all_figures(FULL)["figure4"].trials(0)} == {500}
    assert DEFAULT.sizes["CartPole-v1"].batch == 500


def test_figure_3_uses_sps_without_backtracking():
    trials = all_figures(DEFAULT)["figure3"].trials(0)
    assert [trial.settings["max_step_size"] for trial in trials if trial.method == "sps"] == [None, 1]


def test_every_setting_builds_the_model_that_it_names():
    trials = {trial.label: trial for figure in all_figures(QUICK).values() for trial in figure.trials(0)}
    for trial in [trial for trial in trials.values() if trial.problem in TASKS and trial.method != "default"]:
        model = control.build_model(trial, control.make_task_env("CartPole-v1", 1))
        given = model.settings | model.policy_kwargs
        assert all(given[name] == value for name, value in trial.settings.items() if name != "reading")
        assert (model.estimator, model.max_kl, model.natural_gradient) == ("gpomdp", None, False)
        assert model.estimators["gpomdp"] is ESTIMATOR_VARIANTS[trial.settings["reading"]]
        assert getattr(model, "step_rule", "twins") == trial.method


def test_command_plots_and_resumes(tmp_path, monkeypatch, in_process_jobs):
    pytest.importorskip("envpool")
    sizes = dict.fromkeys(QUICK.sizes, Size(5, 4)) | dict.fromkeys(TASKS, Size(1, 1))
    grids = dict.fromkeys(QUICK.grids, Grid(alphas=(0.0,), constants=(5.0,), bounds=(1.0,)))
    tiny = replace(QUICK, sizes=sizes, grids=grids, adam_rates=(0.01,))
    monkeypatch.setattr(reproduce, "QUICK", tiny)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="nothing to report"):
        cli.main(["reproduce", "--quick", "--report-only"])

    for name in ("make_envpool_vec_env", "make_native_vec_env"):
        monkeypatch.setattr(control, name, partial(getattr(control, name), max_episode_steps=30))
    # One pass of the layout engine per figure, instead of two
    monkeypatch.setitem(STYLE, "savefig.bbox", "standard")
    reproduce.main(["--quick", "--jobs", "1", "tree", "figure3", "figure4"])
    before = {path: path.stat().st_mtime_ns for path in Path("reproduction/runs").iterdir()}
    reproduce.main(["--quick", "--jobs", "1", "figure5"])
    assert before == {path: path.stat().st_mtime_ns for path in Path("reproduction/runs").iterdir()}

    assert set(pd.read_csv("reproduction/figure4.csv")["problem"]) == set(TASKS)
    steps = pd.read_csv("reproduction/figure5.csv").set_index("setting")["step_size"]
    assert steps.filter(like="printed").between(0, 1, inclusive="right").tolist() == [True]
    assert steps.filter(like="per_episode").between(0, 1).tolist() == [True]  # Undiscounted scores can tie.
    pixels = (imread("reproduction/tree.png")[..., :3] * 255).round()
    assert (pixels == (0xCC, 0x79, 0xA7)).all(axis=-1).sum() > 200  # More of the last line than the legend shows.


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("figure2", "no experiment 'figure2'"), ("--quick --full", "not allowed"), ("figure6", '".[envpool]"')],
)
def test_invalid_input_is_rejected_before_any_run(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(SystemExit) as end:
        cli.main(["reproduce", *arguments.split()])
    assert cause in str(end.value) + capsys.readouterr().err
    assert not Path("reproduction").exists()
