"""Find a config, read it, and pick an environment's entry."""

import runpy
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml

from sb3_polyak.errors import UsageError
from sb3_polyak.parsing.yaml_loader import ConfigLoader

# The build copies `zoo_configs/` into the package. An editable install reads the clone's own.
_INSTALLED_CONFIGS = Path(__file__).parent / "configs"
BUILTIN_CONFIGS = _INSTALLED_CONFIGS if _INSTALLED_CONFIGS.is_dir() else Path(__file__).parents[2] / "zoo_configs"
FALLBACKS = ("atari", "default")


def locate_config(name: str) -> str:
    """Return the path of the built-in config called ``name``, such as ``paper``, or else ``name`` unchanged."""
    for path in BUILTIN_CONFIGS.glob("*.yml"):
        if name in (path.stem, path.name, f"zoo_configs/{path.name}") and not Path(name).is_file():
            return str(path)
    return name


def read_config(source: str) -> dict[str, dict[str, Any]]:
    """
    Read all the entries of a config.

    :param source: A YAML file, or a Python file or module that defines ``hyperparams``
    """
    try:
        if source.lower().endswith((".yml", ".yaml")):
            with open(source, "rb") as file:
                config = yaml.load(file, ConfigLoader)
        elif source.endswith(".py"):
            config = runpy.run_path(source).get("hyperparams")
        elif all(part.isidentifier() for part in source.split(".")):
            config = getattr(import_module(source), "hyperparams", None)
        else:
            raise ModuleNotFoundError("it is not a module")
    except (OSError, ModuleNotFoundError) as error:
        raise UsageError(
            f"Cannot read the config {source}: {error}. Give a .yml or .py file, a module, or `paper`."
        ) from error
    except yaml.scanner.ScannerError as error:
        hint = "YAML requires spaces to indent, not tabs, and a plain space after each colon, not a no-break one."
        raise UsageError(f"{error}\n{hint}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{source}: {error}") from error

    layout = "an environment id or `default` at the margin, with its `key: value` lines indented below"
    if not isinstance(config, dict) or not config:
        raise UsageError(f"{source} has no entries. Write {layout}; in Python, a dict of dicts named `hyperparams`.")
    for name, entry in config.items():
        if not isinstance(entry, dict):
            raise UsageError(f"{source}: `{name}` is not an entry. Write {layout}.")
    return {str(name): entry for name, entry in config.items()}


def read_entry(source: str, env_id: str, is_atari: bool = False) -> tuple[str, dict[str, Any]]:
    """
    Read the entry for an environment: its own, else ``atari`` for an Atari game, else ``default``.

    :return: The entry's name, and a copy of it
    """
    config = read_config(source)
    candidates = [env_id, "atari", "default"] if is_atari else [env_id, "default"]
    name = next((name for name in candidates if name in config), None)
    if Path(source).parent != BUILTIN_CONFIGS:
        _warn_about_unused_entries(source, list(config))
    if name is None:
        raise UsageError(f"{source} has no entry for {env_id} and no `default`. It has: {', '.join(config)}.")
    return name, dict(config[name])


def _warn_about_unused_entries(source: str, names: list[str]) -> None:
    for name in names:
        if name in gym.registry or name in FALLBACKS or name.startswith(("_", ".")):
            continue
        # It may belong to a package that this run does not import.
        warnings.warn(
            f"{source}: `{name}` is no registered environment, so its entry is not used. "
            "If it only holds an anchor, start its name with an underscore.",
            stacklevel=1,
        )
