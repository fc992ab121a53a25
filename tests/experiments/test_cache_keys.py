"""A stored run is reused only for the same settings and the same code."""

import shutil
import sys
from dataclasses import fields, replace
from pathlib import Path

import gymnasium as gym
import pytest

from sb3_polyak.experiments import provenance
from sb3_polyak.experiments.benchmark.plan import Entry, Plan
from sb3_polyak.experiments.benchmark.suites import Task
from sb3_polyak.experiments.benchmark.training import Run
from sb3_polyak.experiments.jobs import Job
from sb3_polyak.experiments.paper.command import create_jobs
from sb3_polyak.experiments.paper.trials import Trial


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def clear_source_caches():
    provenance.describe_package_code.cache_clear()
    provenance.describe_experiment_code.cache_clear()


def test_file_name_depends_on_every_setting_but_not_on_their_order():
    def file_name(run):
        return Job("a/b:c", print, run, {}, {}).file_name

    run = Run("ppo", "a:B-v0", 100, 1, arguments={"x": 1, "y": 2})
    other = Run("trpo", "a/B-v0", 101, 2, 5, {"x": 2, "y": 1}, 2.0, 1, 21, "edge", 2, True, 1.0, 1.0, 2.0, 2)
    for field in fields(Run):
        assert file_name(replace(run, **{field.name: getattr(other, field.name)})) != file_name(run)
    assert file_name(replace(run, arguments={"y": 2, "x": 1})) == file_name(run)
    assert file_name(run).startswith("a_b_c-")


@pytest.fixture
def file_names(tmp_path, monkeypatch):
    """Return the file names of two algorithms of this package, a baseline and a paper trial, with cleared caches."""

    def file_names():
        clear_source_caches()
        entries = [Entry(name, name) for name in ("twin_polyak_pg", "policy_gradient_normalized", "ppo")]
        jobs = [
            *Plan(entries, [Task("CartPole-v1", 100)], [0]).create_jobs(),
            *create_jobs([Trial("tree", "sps", 1, 1)]),
        ]
        return [job.file_name for job in jobs]

    monkeypatch.setattr(provenance, "PACKAGE", tmp_path)
    yield file_names
    clear_source_caches()


@pytest.mark.parametrize(
    "path, changes_key", [("config.py", True), ("update/a.py", True), ("zoo/a.py", False), ("experiments/a.py", False)]
)
def test_editing_the_algorithm_keeps_only_the_baselines_cache_key(path, changes_key, file_names, tmp_path):
    write(tmp_path / path, "a = 1")
    before = file_names()
    write(tmp_path / path, "a = 2")
    assert [a != b for a, b in zip(before, file_names(), strict=True)] == [changes_key, changes_key, False, changes_key]


@pytest.mark.parametrize(
    ("path", "affects_benchmark", "affects_paper"),
    [
        ("benchmark/training.py", True, False),
        ("algorithms.py", True, False),
        ("evaluation.py", True, True),
        ("paper/estimator_variants.py", False, True),
        ("benchmark/report.py", False, False),
    ],
)
def test_editing_the_training_code_changes_the_cache_key(path, affects_benchmark, affects_paper, file_names, tmp_path):
    experiments = shutil.copytree(Path(provenance.__file__).parent, tmp_path / "experiments")
    before = file_names()
    write(experiments / path, (experiments / path).read_text() + "edited = True")
    assert [a != b for a, b in zip(before, file_names(), strict=True)] == [affects_benchmark] * 3 + [affects_paper]


def test_selecting_another_policy_changes_the_cache_key_of_a_baseline(file_names, monkeypatch):
    before = file_names()
    monkeypatch.setattr("sb3_polyak.experiments.benchmark.plan.get_policy_alias", lambda space: "CnnPolicy")
    assert file_names()[2] != before[2]


@pytest.mark.parametrize("distribution", ["Box2D", "box2d-py"])
def test_upgrading_box2d_changes_the_cache_key(distribution, file_names, monkeypatch):
    monkeypatch.setattr(provenance, "_get_distributions", lambda: {"Box2D": [distribution]})
    versions = {distribution: "1"}
    monkeypatch.setattr(provenance.metadata, "version", lambda name: versions.get(name, "0"))
    before = file_names()
    versions[distribution] = "2"
    assert not set(before) & set(file_names())


@pytest.mark.parametrize("library", ["stable_baselines3", "sb3_contrib", "gymnasium"])
def test_library_upgrade_changes_every_cache_key(library, file_names, monkeypatch):
    before, version = file_names(), provenance.metadata.version
    monkeypatch.setattr(provenance.metadata, "version", lambda name: "99" if name == library else version(name))
    assert not set(before) & set(file_names())


@pytest.mark.parametrize(
    "path, changes_key", [("registering.py", True), ("plant/pump.py", True), ("physics.py", True), ("notes.py", False)]
)
def test_task_digest_covers_its_modules_and_their_local_imports(path, changes_key, toy_directory, monkeypatch):
    write("registering.py", "import gymnasium, yaml\ngymnasium.register('Plant-v0', 'plant.env:Plant')\n")
    write("plant/env.py", "from toy_tasks import Toy\nfrom . import pump\nclass Plant(Toy): pass\n")
    write("plant/pump.py", "def flow():\n    import physics, not_installed\n")
    write("plant/draft.py", "def (")
    write("physics.py", "")
    write("notes.py", "")
    monkeypatch.syspath_prepend(toy_directory)
    before = provenance.describe_task_code("registering:Plant-v0")
    write(path, Path(path).read_text() + "edited = True")
    after = provenance.describe_task_code("registering:Plant-v0")
    del gym.registry["Plant-v0"]
    for name in ("registering", "plant", "plant.env", "plant.pump"):
        del sys.modules[name]
    assert (before != after) == changes_key
    assert before["PyYAML"] == provenance.metadata.version("pyyaml")


def test_builtin_task_digest_covers_only_its_module():
    assert provenance.describe_task_code(Task("Battery", 0).env_id).keys() == {"sb3_polyak.experiments.tasks"}
