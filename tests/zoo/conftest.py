import shlex
import sys

import pytest

from sb3_polyak.cli import main


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch):
    """An empty directory, with no display and no network."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("rl_zoo3.enjoy.download_from_hub", lambda **_: pytest.fail("A download was tried."))


@pytest.fixture
def run(capsys):
    """Run a line of arguments to `sb3-polyak`, and return what it printed."""

    def run(line):
        capsys.readouterr()
        main(shlex.split(line))
        return capsys.readouterr().out

    return run


@pytest.fixture
def run_invalid(run):
    """Run a line that must fail, and return its message."""

    def run_invalid(line):
        with pytest.raises(SystemExit) as exit_info:
            run(line)
        assert isinstance(exit_info.value.code, str)
        return exit_info.value.code

    return run_invalid
