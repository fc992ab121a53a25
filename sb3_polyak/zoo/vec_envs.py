"""``--vec-env ray``, ``native`` and ``envpool``, for any of the zoo's algorithms."""

import os
import warnings
from copy import copy
from functools import partial
from typing import Any

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor

from sb3_polyak.errors import UsageError
from sb3_polyak.vec_env import RayVecEnv, make_envpool_vec_env, make_native_vec_env
from sb3_polyak.zoo.evaluation import get_default_time_limit
from sb3_polyak.zoo.monitor import apply_env_wrapper

CLASSES = {"dummy": DummyVecEnv, "subproc": SubprocVecEnv, "ray": RayVecEnv}
# These build one vector environment, with no individual environments to wrap
ADAPTERS = {"native": make_native_vec_env, "envpool": make_envpool_vec_env}
VEC_ENVS = [*CLASSES, *ADAPTERS]


class AdapterManager(ExperimentManager):
    """
    The zoo's manager, with the kinds of ``VecEnv`` in :mod:`sb3_polyak.vec_env`.

    :param vec_env_type: One of ``VEC_ENVS``, or None for ``dummy``. The other arguments are the zoo's.
    """

    def __init__(self, *args: Any, vec_env_type: str | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.vec_env_type = vec_env_type

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        # A copy, because the trials of a study call this from several threads
        manager: Any = copy(self)
        spec, native = gym.spec(self.env_name.gym_id), self.vec_env_type == "native"
        limit = get_default_time_limit(spec, self.eval_env_kwargs, native) if eval_env else None
        if limit:
            manager.eval_env_kwargs = self.eval_env_kwargs | {"max_episode_steps": limit}
        if self.env_wrapper is not None:
            manager.env_wrapper = partial(apply_env_wrapper, self.env_wrapper)
        if self.vec_env_type in ADAPTERS:
            log_file = None if eval_env or no_log else os.path.join(self.save_path, "0")
            env = self._create_adapter(n_envs, manager.eval_env_kwargs if eval_env else self.env_kwargs, log_file)
            # The zoo then adds its vector wrappers, normalisation and frame stack as usual.
            manager.vec_env_class = lambda _env_fns, **_kwargs: env
        elif self.vec_env_type is not None and self.default_vec_env_cls is None:
            manager.vec_env_class = CLASSES[self.vec_env_type]
        wrapped = ExperimentManager.create_envs(manager, n_envs, eval_env, no_log)
        if limit:
            # The zoo builds the evaluation callback, so only the environment can carry the limit to it
            vars(wrapped)["added_time_limit"] = limit
        return wrapped

    def _create_adapter(self, n_envs: int, env_kwargs: dict[str, Any], log_file: str | None) -> VecEnv:
        assert self.vec_env_type is not None
        unsupported = [f"`monitor_kwargs.{name}`" for name in self.monitor_kwargs if name != "info_keywords"]
        if self.env_wrapper is not None:
            unsupported.insert(0, "`env_wrapper`")
        if unsupported:
            raise UsageError(
                f"{unsupported[0]} acts on single environments, which --vec-env {self.vec_env_type} does not expose. "
                "Use --vec-env dummy, subproc or ray, or a `vec_env_wrapper`."
            )
        try:
            env: VecEnv = ADAPTERS[self.vec_env_type](self.env_name.gym_id, n_envs, self.seed, **env_kwargs)
        except (ImportError, ValueError, TypeError) as error:
            raise UsageError(f"--vec-env {self.vec_env_type}: {error}") from error
        with warnings.catch_warnings():
            # The adapter has the same statistics, but the plots need them in a file.
            warnings.filterwarnings("ignore", "The environment is already wrapped with a `Monitor`")
            env = VecMonitor(env, log_file, **self.monitor_kwargs)
        return env
