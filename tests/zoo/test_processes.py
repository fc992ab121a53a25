"""Whole processes, and signals."""

import multiprocessing
import os
import re
import runpy
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_polyak import TwinPolyakPG
from sb3_polyak.cli import main
from sb3_polyak.zoo.signals import handle_sigterm
from tests.zoo.helpers import SHORT_TRAIN, TRAIN, get_event_directory, get_model_path, load_model, read_logged_steps

DOCS = Path(__file__).parents[2] / "docs/zoo.md"


def start_process(function, *args):
    """Fork from the server that has imported torch, but not the zoo."""
    process = multiprocessing.get_context("forkserver").Process(target=function, args=args)
    process.start()
    return process


class CtrlCCallback(BaseCallback):
    """Signals the whole process group after 100 steps, as a terminal does."""

    def _on_step(self):
        if self.num_timesteps == 100:
            assert os.getpgrp() == os.getpid() and multiprocessing.parent_process()
            os.killpg(os.getpid(), signal.SIGINT)
        return True


def train_in_new_process_group(arguments):
    from sb3_polyak.zoo.vec_envs import CLASSES

    os.setsid()
    # A shell makes its background jobs ignore Ctrl-C
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Another fork server would import torch again
    CLASSES["subproc"] = partial(SubprocVecEnv, start_method="fork")
    main(arguments.split())


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_ctrl_c_with_subprocesses_leaves_a_model_that_resumes(run):
    arguments = f"{TRAIN} callback:{__name__}.CtrlCCallback --vec-env subproc --eval-freq -1 -tb runs"
    process = start_process(train_in_new_process_group, arguments)
    process.join()
    assert (process.exitcode, load_model().num_timesteps) == (0, 100)
    run(f"train -n 100 --vec-env dummy -tb runs --trained-agent {get_model_path()} --hyperparams callback:null")
    assert load_model(2).num_timesteps == max(read_logged_steps(get_event_directory(2))) == 200


class SigtermCallback(BaseCallback):
    """Sends SIGTERM after 100 steps and again during shutdown, then simulates a broken pipe to a worker."""

    def _on_step(self):
        if self.num_timesteps >= 100:
            signal.raise_signal(signal.SIGTERM)
        return True

    def _on_training_end(self):
        signal.raise_signal(signal.SIGTERM)
        raise BrokenPipeError


@pytest.mark.parametrize("algorithm, name", [(TwinPolyakPG, "twin_polyak_pg"), (A2C, "a2c")])
def test_sigterm_saves_the_model(algorithm, name, run, monkeypatch):
    def save(model, path, save=algorithm.save):
        signal.raise_signal(signal.SIGTERM)
        save(model, path)

    def fail(*_):
        pytest.fail("The signal would have killed the process.")

    monkeypatch.setattr(algorithm, "save", save)
    with handle_sigterm(fail):
        run(f"train --algo {name} -n 1000 --hyperparams n_envs:2 callback:{__name__}.SigtermCallback")
        assert signal.getsignal(signal.SIGTERM) is fail
    assert algorithm.load(f"logs/{name}/CartPole-v1_1/CartPole-v1.zip").num_timesteps == 100


@pytest.mark.filterwarnings("ignore:No learning signal")
@pytest.mark.parametrize(
    ("algorithm", "name", "failure", "vec_env", "expected_error"),
    [
        (TwinPolyakPG, "twin_polyak_pg", "raise", "dummy", RuntimeError),
        (TwinPolyakPG, "twin_polyak_pg", "exit", "subproc", EOFError),
        (A2C, "a2c", "raise", "dummy", RuntimeError),
    ],
)
def test_environment_failure_saves_the_model_and_is_raised(algorithm, name, failure, vec_env, expected_error, run):
    Path("config.yml").write_text("ZooFailing-v0: {policy: MlpPolicy, n_timesteps: 100, n_envs: 2, normalize: true}")
    train = f"train --algo {name} --conf-file config.yml --env ZooFailing-v0 --gym-packages tests.zoo.tasks --seed 0"
    with pytest.raises(expected_error):
        run(f"{train} --env-kwargs failure:{failure} --vec-env {vec_env} --eval-freq -1 --save-replay-buffer")
    run_directory = Path("logs", name, "ZooFailing-v0_1")
    assert (run_directory / "ZooFailing-v0/vecnormalize.pkl").is_file()
    assert algorithm.load(run_directory / "ZooFailing-v0.zip").num_timesteps == 40
    if algorithm is TwinPolyakPG:
        resume = f"--trained-agent {run_directory / 'ZooFailing-v0.zip'} -n 20 --env-kwargs failure:raise"
        assert "Loading replay buffer" in run(f"{train} {resume}")
        assert load_model(2, "ZooFailing-v0").num_timesteps == 60


def run_script(argv):
    """Do what ``python SCRIPT ARGUMENTS`` does."""
    assert "rl_zoo3" not in sys.modules
    sys.argv, sys.path = argv, [os.getcwd(), *sys.path]
    runpy.run_path(argv[0], run_name="__main__")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
def test_documented_launcher_resumes(run):
    run(f"{SHORT_TRAIN} -tb runs")
    (launcher,) = re.findall(r"```python\n(.*?)```", DOCS.read_text(encoding="utf-8"), re.DOTALL)
    Path("launcher.py").write_text(launcher)
    Path("my_envs.py").write_text("open('my_envs_imported', 'w').close()")
    arguments = f"launcher.py -n 100 -tb runs --gym-packages my_envs --trained-agent {get_model_path()}".split()
    process = start_process(run_script, arguments)
    process.join()
    assert process.exitcode == 0 and Path("my_envs_imported").exists()
    assert max(read_logged_steps(get_event_directory(2))) == 200
