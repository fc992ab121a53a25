import subprocess
import sys

import pandas as pd
import pytest

from sb3_polyak import cli
from sb3_polyak.experiments.workers import run_on_ray

pytest.importorskip("ray")

# A separate process, so that the benchmark connects as it would to a user's cluster. It exits when stdin closes.
HEAD = """
import sys, ray
with ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=80_000_000) as cluster:
    print(cluster.address_info["gcs_address"], flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    """A real Ray cluster that uses only the loopback interface."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Despite its name, this keeps Ray on loopback on Linux too. Without it, Ray swaps 127.0.0.1 for the node's IP.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Even with statistics and dashboard off, Ray asks the clouds' metadata servers where it is, unless this exists.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", HEAD], stdin=pipe, stdout=pipe, text=True, cwd=home) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address


@pytest.mark.slow
@pytest.mark.usefixtures("skip_plots")
def test_results_and_failures_are_returned_from_a_cluster(cluster, toy_directory, monkeypatch, capsys):
    import ray  # Only now: it reads the fixture's variables on import.

    assert dict(run_on_ray(lambda number: number**2, [2, 3], cluster, modules=[])) == {2: 4, 3: 9}

    def join_then_delete_the_module(*args, init=ray.init, **kwargs):
        # The nodes share this file system, so delete the original and leave only the uploaded copy
        context = init(*args, **kwargs)
        (toy_directory / "toy_tasks.py").unlink()
        return context

    monkeypatch.setattr(ray, "init", join_then_delete_the_module)
    command = "--algos a2c --tasks toy_tasks:Fragile-v0 steps=60 solved=9 --seeds 100 200 300 --eval-episodes 2"
    with pytest.raises(SystemExit, match="seed 200"):
        cli.main(["benchmark", *command.split(), "--ray", cluster])
    assert "the simulator broke" in capsys.readouterr().err
    runs = pd.read_csv("benchmark/runs.csv")
    assert runs[["seed", "final_return"]].to_numpy().tolist() == [[100, 5], [300, 5]]
