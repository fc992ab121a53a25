"""Patches for the parsers of the zoo's scripts: other defaults, more choices and early validation."""

import argparse
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from rl_zoo3 import utils

from sb3_polyak.errors import UsageError
from sb3_polyak.parsing.key_values import read_value, split_pairs
from sb3_polyak.zoo import ALGO
from sb3_polyak.zoo.vec_envs import VEC_ENVS

LOG_DIRECTORY = "logs"

# Bound at import time, because `record-video` temporarily patches the method
_plain_parse_args = argparse.ArgumentParser.parse_args


class KeyValues(utils.StoreDict):
    """The zoo's ``key:value`` tokens. A value that is not Python is parsed as YAML, and a repeated flag accumulates."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        previous_values = getattr(namespace, self.dest) or {}
        texts = split_pairs(values, ":", owner=option_string)
        new_values = {key: read_value(key, text, vars(utils)) for key, text in texts.items()}
        setattr(namespace, self.dest, previous_values | new_values)


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line, with ``KeyValues`` in place of the zoo's ``StoreDict``."""
    for action in parser._actions:
        if isinstance(action, utils.StoreDict):
            action.__class__ = KeyValues
    return _plain_parse_args(parser)


def create_argparse_proxy(parse: Callable[[argparse.ArgumentParser], argparse.Namespace]) -> SimpleNamespace:
    """Return a proxy for the module ``argparse``, whose parsers delegate ``parse_args()`` to ``parse``."""
    return SimpleNamespace(ArgumentParser=type("ArgumentParser", (argparse.ArgumentParser,), {"parse_args": parse}))


def update_flag(parser: argparse.ArgumentParser, name: str, **changes: Any) -> None:
    """Change the ``default``, ``choices`` or ``help`` of the flag that sets ``name``."""
    (action,) = (action for action in parser._actions if action.dest == name)
    vars(action).update(changes)


def parse_train(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line with the parser of ``rl_zoo3.train``."""
    zoo_defaults = {name: parser.get_default(name) for name in ("vec_env", "eval_freq")}
    update_flag(parser, "algo", default=ALGO, help=f"RL algorithm (default: {ALGO})")
    update_flag(parser, "vec_env", choices=VEC_ENVS, help="VecEnv type (default: the config's vec_env, or dummy)")
    update_flag(parser, "conf_file", help=f"A YAML file, a Python file or module, or `paper` (default: that of {ALGO})")
    # None defers to the config
    parser.set_defaults(**dict.fromkeys(zoo_defaults))
    args = parse_flags(parser)
    if args.algo != ALGO:
        vars(args).update({name: value for name, value in zoo_defaults.items() if getattr(args, name) is None})
    check_env_registered(args.env, args.gym_packages)
    return args


def check_env_registered(env_id: str, packages: list[str]) -> None:
    """
    Raise ``UsageError`` unless ``env_id`` is registered.

    :param packages: The modules to import first
    """
    for package in packages:
        try:
            import_module(package)
        except ModuleNotFoundError as error:
            raise UsageError(f"--gym-packages {package}: {error}") from error
    try:
        gym.spec(env_id)
    except gym.error.Error as error:
        hint = 'For your own environment, add --gym-packages MODULE. For Atari games, run: pip install ".[atari]"'
        raise UsageError(f"{error}\n{hint}") from error
