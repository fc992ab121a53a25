"""Make ``enjoy`` and ``record-video`` load the run that ``train`` last saved."""

import argparse
import inspect
import re
from collections import ChainMap
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import yaml
from gymnasium.envs.registration import load_env_creator
from huggingface_sb3 import EnvironmentName
from rl_zoo3.utils import ALGOS, create_test_env, get_model_path
from stable_baselines3.common.vec_env import VecEnv

from sb3_polyak import TwinPolyakPG
from sb3_polyak.errors import IncompatibleBytecodeError, UsageError
from sb3_polyak.zoo import ALGO
from sb3_polyak.zoo.evaluation import MaskedPredictor
from sb3_polyak.zoo.flags import LOG_DIRECTORY, check_env_registered, parse_flags, update_flag

# If the log directory's path contains this, the zoo downloads missing models
HUB_DIRECTORY = "rl-trained-agents"
# Valid constants for the arguments that take a schedule, which only training reads
SCHEDULE_PLACEHOLDERS = {"max_kl": 0.01, "ent_coef": 0.0}


def parse_replay(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line with the parser of ``rl_zoo3.enjoy``."""
    update_flag(parser, "algo", default=ALGO, help=f"RL algorithm (default: {ALGO})")
    update_flag(parser, "folder", default=LOG_DIRECTORY, help=f"Log directory (default: {LOG_DIRECTORY})")
    args = parse_flags(parser)
    if args.algo != ALGO and HUB_DIRECTORY in args.folder:
        return args

    selection = args.load_best, args.load_checkpoint, args.load_last_checkpoint
    *_, run_directory = find_model(args.exp_id, args.folder, args.algo, args.env, *selection)
    config, flags = (read_saved_yaml(Path(run_directory, args.env, name)) for name in ("config.yml", "args.yml"))
    check_env_registered(args.env.gym_id, args.gym_packages or flags.get("gym_packages", []))
    # `record_video` ignores the config's `env_kwargs`
    args.env_kwargs = (config.get("env_kwargs") or {}) | (args.env_kwargs or {})
    is_video = "output_folder" in args
    env_kwargs = (flags.get("env_kwargs") or {}) | args.env_kwargs
    if (is_video or not args.no_render) and not _has_renderer(args.env.gym_id, env_kwargs):
        problem = f"{args.env.gym_id} has no renderer (a `render_mode` argument and a `render` method)"
        if is_video:
            raise UsageError(f"{problem}, so it cannot be recorded.")
        print(f"{problem}. Running without rendering.")
        args.no_render = True
    return args


def _has_renderer(env_id: str, env_kwargs: dict[str, Any]) -> bool:
    entry_point: Any = gym.spec(env_id).entry_point
    try:
        creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        inspect.signature(creator).bind_partial(render_mode="human")
    except TypeError:
        return False
    with gym.make(env_id, **env_kwargs) as env:
        # Many environments render without declaring their modes
        modes = env.metadata.get("render_modes") or ["human"]
        has_render_method = env.unwrapped.render.__qualname__ != "Env.render"
    return has_render_method and not {"human", "rgb_array", "rgb_array_list"}.isdisjoint(modes)


def parse_video(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line with the parser of ``rl_zoo3.record_video``."""
    parser.add_argument("--gym-packages", nargs="+", default=[], help="Modules that register the environment")
    return parse_replay(parser)


def create_replay_globals() -> dict[str, Any]:
    """Return replacement globals for ``enjoy`` and ``record_video``, which create the environment before loading."""
    latest = SimpleNamespace()

    def create_env(*args: Any, **kwargs: Any) -> VecEnv:
        latest.env = create_test_env(*args, **kwargs)
        return latest.env

    loader: Any = SimpleNamespace(
        load=lambda *args, **kwargs: MaskedPredictor(_load_for_inference(*args, **kwargs), latest.env)
    )
    return {"create_test_env": create_env, "get_model_path": find_model, "ALGOS": ChainMap({ALGO: loader}, ALGOS)}


def _load_for_inference(path: str, custom_objects: dict[str, Any], **kwargs: Any) -> TwinPolyakPG:
    """Load a model, replacing any schedule that is bytecode from another Python version."""
    try:
        return TwinPolyakPG.load(path, custom_objects=custom_objects, **kwargs)
    except IncompatibleBytecodeError as error:
        placeholders = {name: value for name, value in SCHEDULE_PLACEHOLDERS.items() if name in error.entry_names}
    except ValueError as error:
        raise UsageError(str(error)) from error
    return TwinPolyakPG.load(path, custom_objects=custom_objects | placeholders, **kwargs)


def read_saved_yaml(path: Path) -> dict[str, Any]:
    """Read the zoo's ``config.yml`` or ``args.yml``, if it exists. Like the model, it may contain any object."""
    try:
        return dict(yaml.unsafe_load(path.read_bytes())) if path.is_file() else {}
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is truncated or corrupt: {error}") from error


def find_model(
    exp_id: int, log_directory: str, algo: str, env_name: EnvironmentName, *selection: Any
) -> tuple[str, str, str]:
    """
    Replace the zoo's ``get_model_path``, which misses ``--uuid`` runs and may select a run that saved no model.

    :param selection: The values of ``--load-best``, ``--load-checkpoint`` and ``--load-last-checkpoint``
    :return: The name prefix for a video, the model's path and the run's directory
    """
    if algo != ALGO and HUB_DIRECTORY in log_directory:
        return get_model_path(exp_id, log_directory, algo, env_name, *selection)
    run_directory = _find_run_directory(exp_id, Path(log_directory, algo), env_name)
    if exp_id == 0 and not any(run_directory.glob("*.zip")):
        raise UsageError(
            f"{run_directory} contains no model for {env_name.gym_id}. Pass the log directory with --folder, "
            f"or first run: sb3-polyak train --algo {algo} --env {env_name.gym_id}"
        )
    try:
        # With an id of -1 and no algorithm, the zoo searches this directory itself
        prefix, model_path, _ = get_model_path(-1, str(run_directory), "", env_name, *selection)
    except (AssertionError, ValueError) as error:
        raise UsageError(str(error).replace("for  on", f"for {algo} on")) from error
    return prefix.replace("--", f"-{algo}-", 1), model_path, str(run_directory)


def _find_run_directory(exp_id: int, algo_directory: Path, env_name: str) -> Path:
    """Return the newest run that saved a model: among all runs if ``exp_id`` is 0, else among those with that id."""
    runs = [
        # A run with `--uuid` does not use up its id, so the modification time breaks ties
        (int(match[1]), path.stat().st_mtime_ns, path.parent)
        for path in algo_directory.glob("*/*.zip")
        if (match := re.fullmatch(rf"{re.escape(env_name)}_(\d+)(_[0-9a-f-]{{36}})?", path.parent.name))
        and exp_id in (0, int(match[1]))
    ]
    if runs:
        return max(runs)[-1]
    return algo_directory / f"{env_name}_{exp_id}" if exp_id > 0 else algo_directory
