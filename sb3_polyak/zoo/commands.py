"""The subcommands that delegate to the zoo's scripts. Each takes the flags of its script."""

import argparse
import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from unittest.mock import patch

from sb3_polyak.errors import UsageError
from sb3_polyak.zoo import ALGO, register
from sb3_polyak.zoo.flags import LOG_DIRECTORY
from sb3_polyak.zoo.replay import create_replay_globals, parse_video


def train(argv: list[str]) -> None:
    """Run ``rl_zoo3.train``."""
    register()
    _run("train", import_module("rl_zoo3.train").train, argv)


def enjoy(argv: list[str]) -> None:
    """Run ``rl_zoo3.enjoy``."""
    register()
    _run("enjoy", import_module("rl_zoo3.enjoy").enjoy, argv)


def record_video(argv: list[str]) -> None:
    """Run ``rl_zoo3.record_video``."""

    def script() -> None:
        runpy.run_module("rl_zoo3.record_video", run_name="__main__")

    register()
    # This script has no function to call, and so no globals to replace before it runs.
    with (
        patch.object(argparse.ArgumentParser, "parse_args", parse_video),
        patch.multiple("rl_zoo3.utils", **create_replay_globals()),
    ):
        _run("record-video", script, argv)


def plot_train(argv: list[str]) -> None:
    """Run ``rl_zoo3.plots.plot_train``."""
    _plot("plot_train", ["--algo", ALGO, "--env", "CartPole-v1", "--exp-folder", LOG_DIRECTORY, *argv])


def all_plots(argv: list[str]) -> None:
    """Run ``rl_zoo3.plots.all_plots``."""
    _plot("all_plots", ["--algos", ALGO, "--env", "CartPole-v1", "--exp-folders", LOG_DIRECTORY, *argv])


def plot_from_file(argv: list[str]) -> None:
    """Run ``rl_zoo3.plots.plot_from_file``."""
    try:
        _plot("plot_from_file", argv or ["--help"])
    except ValueError as error:
        raise UsageError(f"{error}. This plot needs at least two runs of each algorithm on each task.") from error


def _plot(name: str, argv: list[str]) -> None:
    script = getattr(import_module("rl_zoo3.plots"), name)
    try:
        _run(name, script, argv)
    except FileNotFoundError as error:
        raise UsageError(str(error)) from error


def _run(name: str, script: Callable[[], None], argv: list[str]) -> None:
    """:param argv: The script's flags. The last occurrence of a flag takes precedence, so defaults come first."""
    with patch.object(sys, "argv", [f"sb3-polyak {name}", *argv]):
        script()
