"""The command ``sb3-polyak``. Subcommands are imported lazily, so that ``--help`` does not import torch."""

import argparse
import os
import sys
from importlib import import_module
from typing import NamedTuple

from sb3_polyak import __version__
from sb3_polyak.errors import BOX2D_MESSAGE, UsageError, is_caused_by_missing_module, require
from sb3_polyak.zoo import MODULES as ZOO


class Command(NamedTuple):
    """
    :param summary: Its line in ``--help``
    :param target: The function that takes its arguments, as ``module:name`` within the package
    :param required_modules: The modules that must be installed
    :param extra: The extra that installs ``required_modules``
    """

    summary: str
    target: str
    required_modules: tuple[str, ...] = ()
    extra: str = "zoo"


PLOTS = ("rl_zoo3", "seaborn")
COMMANDS = {
    "train": Command("train, resume or tune an agent", "zoo.commands:train", ZOO),
    "enjoy": Command("watch a trained agent", "zoo.commands:enjoy", ZOO),
    "record-video": Command("record a trained agent", "zoo.commands:record_video", (*ZOO, "moviepy"), "video"),
    "plot-train": Command("plot the returns of the training episodes", "zoo.commands:plot_train", PLOTS),
    "all-plots": Command("plot and tabulate the evaluations of many runs", "zoo.commands:all_plots", PLOTS),
    "plot-from-file": Command("draw what all-plots saved", "zoo.commands:plot_from_file", PLOTS),
    "benchmark": Command("compare algorithms over tasks and seeds", "experiments.benchmark.command:main"),
    "reproduce": Command("repeat the paper's experiments and draw its figures", "experiments.paper.command:main"),
    "speed": Command("measure how fast training runs", "experiments.speed.command:main"),
}


def main(argv: list[str] | None = None) -> None:
    """
    Run a subcommand.

    :param argv: Its name, then its arguments; by default, those of the process
    """
    argv = sys.argv[1:] if argv is None else argv
    name = _create_parser().parse_args(argv[:1] or ["--help"]).command
    command = COMMANDS[name]
    module, function = command.target.split(":")
    # An installed script omits the working directory from `sys.path`, but a user's environments are there
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        require(command.extra, *command.required_modules)
        getattr(import_module(f"sb3_polyak.{module}"), function)(argv[1:])
    except Exception as error:
        if is_caused_by_missing_module(error, "Box2D"):
            sys.exit(f"sb3-polyak {name}: error: {BOX2D_MESSAGE}")
        if isinstance(error, UsageError):
            sys.exit(f"sb3-polyak {name}: error: {error}")
        raise


def _create_parser() -> argparse.ArgumentParser:
    summaries = "\n".join(f"  {name:<16}{command.summary}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="sb3-polyak",
        usage="%(prog)s [-h] [--version] COMMAND [ARGUMENT ...]",
        description=f"Policy gradient with no learning rate, for Stable-Baselines3.\n\ncommands:\n{summaries}",
        epilog="example:\n  sb3-polyak train --env CartPole-v1 --progress\n\nEach command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    # The zoo spells its commands with underscores.
    parser.add_argument(
        "command", metavar="COMMAND", choices=COMMANDS, type=lambda name: name.replace("_", "-"), help=argparse.SUPPRESS
    )
    return parser
