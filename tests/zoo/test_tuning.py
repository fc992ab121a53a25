"""`-optimize` and `--trial-id`."""

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from sb3_polyak import TwinPolyakPG
from sb3_polyak.zoo import tuning
from tests.zoo.helpers import SHORT_TRAIN, load_model

pytestmark = pytest.mark.filterwarnings("ignore:No update took place")

STUDY = "--storage study.log --study-name test"
TUNE = f"-optimize --n-trials 2 --eval-episodes 1 --no-optim-plots {STUDY}"


def load_trials():
    return optuna.load_study(study_name="test", storage=JournalStorage(JournalFileBackend("study.log"))).trials


def test_two_trials_and_a_run_with_the_first(run, run_invalid):
    run(f"{SHORT_TRAIN} {TUNE}")
    assert [trial.state.name for trial in load_trials()] == ["COMPLETE", "COMPLETE"]
    run(f"train -n 8 {STUDY} --trial-id 0")
    model, sampled = load_model(2), load_trials()[0].params
    assert (model.c, model.max_kl, model.gamma) == (sampled["c"], sampled["max_kl"], 1 - sampled["one_minus_gamma"])
    assert "no trial 2" in run_invalid(f"train {STUDY} --trial-id 2")
    assert "needs --storage" in run_invalid("train --trial-id 0")


def test_default_search_space():
    trial = optuna.create_study().ask()
    assert tuning.sample(trial, 0, 1, {}).keys() == {"c", "max_kl", "gamma", "gae_lambda"}
    assert (trial.distributions["c"].low, trial.distributions["c"].high) == (0.2, 5)


def test_study_with_another_search_space_is_replayed_and_extended(run):
    study = optuna.create_study(study_name="test", storage=JournalStorage(JournalFileBackend("study.log")))
    study.enqueue_trial({"c": 0.0625, "n_episodes": 3})
    study.optimize(lambda t: t.suggest_float("c", 0.05, 5, log=True) + t.suggest_int("n_episodes", 1, 16, log=True), 1)
    run(f"train -n 8 {STUDY} --trial-id 0")
    assert (load_model().c, load_model().n_episodes) == (0.0625, 3)
    run(f"train -n 8 {TUNE} --n-trials 1")
    assert [trial.state.name for trial in load_trials()] == ["COMPLETE", "COMPLETE"]


def test_papers_config_tunes_the_papers_inputs(run):
    run(f"{SHORT_TRAIN} n_episodes:2 --conf-file paper {TUNE}")
    assert [trial.params.keys() for trial in load_trials()] == [{"c", "max_step_size", "ent_coef"}] * 2


@pytest.mark.parametrize("end", ["low", "high"])
@pytest.mark.parametrize("estimator", ["critic", "gpomdp"])
def test_both_ends_of_the_search_space_are_accepted(estimator, end):
    study = optuna.create_study()
    study.set_user_attr("estimator", estimator)
    trial = study.ask()
    tuning.sample(trial, 0, 1, {})
    arguments = tuning.convert({name: getattr(bounds, end) for name, bounds in trial.distributions.items()})
    assert arguments.items() <= TwinPolyakPG("MlpPolicy", "CartPole-v1", **arguments).settings.items()


@pytest.mark.parametrize(
    ("hyperparam", "expected"),
    [("cc:1", "`cc`: there is no such argument"), ("policy_kwargs:dict(net_arc=[8])", "net_arc")],
)
def test_invalid_config_stops_before_the_first_trial(run_invalid, tmp_path, hyperparam, expected):
    assert expected in run_invalid(f"{SHORT_TRAIN} {hyperparam} {TUNE}")
    assert not (tmp_path / "study.log").exists()


def test_error_in_training_is_not_treated_as_a_pruned_trial(run):
    broken = "env_kwargs:\"dict(reward=float('nan'))\" --env ZooConstant-v0 --gym-packages tests.zoo.tasks"
    with pytest.raises(ValueError, match=r"(?i)reward"):
        run(f"{SHORT_TRAIN} {broken} {TUNE}")
    assert [trial.state.name for trial in load_trials()] == ["FAIL"]


def test_once_a_trial_has_completed_an_error_only_prunes(run):
    task = f"--env ZooConstant-v0 --gym-packages tests.zoo.tasks {TUNE} --n-trials 1"
    run(f"{SHORT_TRAIN} {task}")
    run(f"{SHORT_TRAIN} env_kwargs:\"dict(reward=float('nan'))\" {task}")
    assert [trial.state.name for trial in load_trials()] == ["COMPLETE", "PRUNED"]


def test_tuning_a_trained_agent_is_rejected(run_invalid, tmp_path):
    (tmp_path / "mine.zip").touch()
    assert "from scratch" in run_invalid(f"train {TUNE} --trained-agent mine.zip")
