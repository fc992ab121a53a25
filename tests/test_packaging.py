"""A wheel and a git URL install the same files, which run the main job outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_polyak import TwinPolyakPG

ROOT = Path(__file__).parent.parent
# The README's command, as the installed script runs it
MAIN_JOB = """
import sys
from importlib.resources import files
from sb3_polyak.cli import main

main()
assert "ray" not in sys.modules
print(files("sb3_polyak"))
"""


def run(*command, **kwargs):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **kwargs).stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-build-isolation")


def wheel(directory):
    pip("wheel", ROOT, "--wheel-dir", directory)
    return next(directory.glob("*.whl"))


def git_url(directory):
    # A repository of the working tree, which may differ from the last commit
    for name in ("sb3_polyak", "zoo_configs"):
        shutil.copytree(ROOT / name, directory / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        run("git", *command.split(), cwd=directory)
    return f"git+{directory.as_uri()}"


def read_package_files(site):
    package = site / "sb3_polyak"
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*") if path.is_file()}


def train_with_installed_copy(tmp_path, *extra_arguments):
    """Check the installed files and the command's output, and return the saved model."""
    site, git_site = tmp_path / "site", tmp_path / "git_site"
    pip("install", wheel(tmp_path / "wheel"), "--target", site, "--no-compile")
    pip("install", git_url(tmp_path / "repository"), "--target", git_site, "--no-compile")
    assert read_package_files(site) == read_package_files(git_site)
    assert {Path("py.typed"), Path("zoo/configs/paper.yml")} <= read_package_files(site).keys()

    arguments = ["train", "--env", "CartPole-v1", "--progress", "--seed", "0", *extra_arguments]
    variables = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", MAIN_JOB, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    *lines, package_directory = result.stdout.splitlines()
    assert Path(package_directory) == site / "sb3_polyak" and len(lines) < 30
    model = TwinPolyakPG.load(tmp_path / "logs/twin_polyak_pg/CartPole-v1_1/CartPole-v1.zip")
    assert f"{model.num_timesteps:,}/{model.num_timesteps:,}" in result.stdout
    return model


def test_installed_copy_trains_with_the_main_command(tmp_path):
    model = train_with_installed_copy(tmp_path, "-n", "600")
    assert model.num_timesteps >= 600 and model._n_updates > 0


@pytest.mark.slow
def test_installed_copy_solves_cartpole_with_the_main_command(tmp_path):
    model = train_with_installed_copy(tmp_path)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 5, seed=0), 5) == (500, 0)
