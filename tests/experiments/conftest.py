import pickle
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from sb3_polyak.experiments import runner


@pytest.fixture
def in_process_jobs(monkeypatch):
    """Run jobs in the test process, which avoids starting workers. They must still be picklable."""

    def run_in_process(function, jobs, n_workers):
        return [(job, function(pickle.loads(pickle.dumps(job)))) for job in jobs]

    monkeypatch.setattr(runner, "run_locally", run_in_process)


@pytest.fixture
def unregister_toy_tasks():
    """Each test imports and registers its own copy."""
    yield
    sys.modules.pop("toy_tasks", None)
    for env_id, spec in list(gym.registry.items()):
        if getattr(spec.entry_point, "__module__", None) == "toy_tasks":
            del gym.registry[env_id]


@pytest.fixture
def toy_directory(tmp_path, monkeypatch, unregister_toy_tasks):
    """Use a working directory that contains a user's task module, and is not in `sys.path`."""
    shutil.copy(Path(__file__).with_name("toy_tasks.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


@pytest.fixture
def toy_tasks(monkeypatch, unregister_toy_tasks):
    monkeypatch.syspath_prepend(Path(__file__).parent)


def disable_plots(monkeypatch):
    for name in ("plot_curves", "plot_comparison"):
        monkeypatch.setattr(f"sb3_polyak.experiments.benchmark.report.{name}", lambda *_, **__: None)


@pytest.fixture
def skip_plots(monkeypatch):
    disable_plots(monkeypatch)
