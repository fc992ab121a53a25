"""The command's own part: help, version, dispatch and a missing extra."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from sb3_polyak import __version__
from sb3_polyak.cli import COMMANDS, main
from sb3_polyak.zoo import register


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("flags", "expected"), [(["--help"], COMMANDS), ([], COMMANDS), (["--version"], [__version__])]
)
def test_help_and_version_import_no_torch(flags, expected, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "sb3_polyak", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert all(word in result.stdout for word in expected)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "sb3_polyak.cli" in imported
    assert not imported & {"torch", "numpy", "rl_zoo3"}


@pytest.mark.parametrize(("name", "package"), [("benchmark", "benchmark"), ("reproduce", "paper"), ("speed", "speed")])
def test_experiment_receives_its_arguments_unchanged(name, package, monkeypatch):
    calls = []
    monkeypatch.setitem(sys.modules, f"sb3_polyak.experiments.{package}.command", SimpleNamespace(main=calls.append))
    main([name, "--help", "--version", "x"])
    assert calls == [["--help", "--version", "x"]]


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("train", "{dummy,subproc,ray,native,envpool}"),
        ("enjoy", "--load-best"),
        ("record-video", "--output-folder"),
        ("plot-train", "--episode-window"),
        ("all_plots", "--exp-folders"),
        ("plot-from-file", "--boxplot"),
    ],
)
def test_zoo_command_lists_the_zoos_flags(name, flag, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([name, "--help"])
    assert flag in capsys.readouterr().out


def test_unknown_command_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["trian"])
    assert "record-video" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("train", "rl_zoo3", "zoo"),
        ("enjoy", "requests", "zoo"),
        ("all-plots", "seaborn", "zoo"),
        ("record-video", "moviepy", "video"),
    ],
)
def test_missing_extra_is_named_with_its_command(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=rf'{module} is missing.*pip install "\.\[{extra}\]"'):
        main([name])


@pytest.mark.parametrize("command", ["train --env", "benchmark --algos ppo --tasks"])
def test_missing_box2d_is_reported_with_its_install_command(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(SystemExit, match=r"Box2D is missing.*--no-build-isolation"):
        main([*command.split(), "LunarLander-v3"])


def test_register_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rl_zoo3", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[zoo\]"'):
        register()
